"""A simulated CUDA device, on which the product's CUDA code runs unchanged. See docs/testing.md."""

import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from .cards import A100, CARDS, H100, L4, T4, Card

__all__ = ["A100", "CARDS", "H100", "L4", "T4", "Card", "Fault", "simulated"]


class Fault(RuntimeError):
    """Something that CUDA refuses, or that gives undefined results on a card."""


@contextmanager
def simulated(card=L4, **changes):
    """Yield a `Device` that this thread, new threads and new Python processes see as `cuda`.

    A fault fails the block even if the code inside caught it. A test that wants one clears `device.faults`.
    """
    card = replace(card, **changes)
    with ExitStack() as stack:
        variables = card.environment()
        if "TRITON_CACHE_DIR" not in os.environ:  # what a real card keeps there is not ours to touch
            variables["TRITON_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        for name, value in variables.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)

        # Triton reads TRITON_INTERPRET as it is imported.
        from . import launches, namespace, placement
        from .device import Device

        device = Device(card)
        for part in namespace, launches, placement:
            stack.enter_context(part.installed(device))
        _forget_the_card()
        stack.callback(_forget_the_card)
        yield device
        device.raise_faults()


def _set_variable(name, value):
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _forget_the_card():
    """The kernels cache what they learn of `cuda:0`, since a real one never changes."""
    for name, module in list(sys.modules.items()):
        if name.startswith("batchgen_kernels.gpu"):
            for value in list(vars(module).values()):
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()
