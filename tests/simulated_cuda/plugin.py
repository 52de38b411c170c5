"""The pytest plugin that runs tests marked `gpu` on a simulated card, where there is no real one."""

import importlib.util
import logging
import os
import re
import tempfile
from contextlib import ExitStack

import pytest
import torch

from . import CARDS, simulated

HAS_CARD = torch.cuda.is_available() and "SIMULATED_CUDA" not in os.environ
FALLBACK = re.compile("failed its check|could not be checked")


def pytest_addoption(parser):
    parser.addoption(
        "--simulate", choices=CARDS, help="without a GPU, run all its tests on this simulated card"
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "simulated: a gpu test that runs on a simulated card without --simulate"
    )
    config.addinivalue_line("markers", "real_card(reason): a gpu test that the simulated card cannot run")
    config.pluginmanager.register(GpuTests(config))


def chosen_card(config):
    return CARDS[config.getoption("simulate") or "L4"]


@pytest.fixture
def simulated_cuda(request):
    """A fresh simulated card as `cuda`: an L4, or the `Card` that is given by indirect parametrization."""
    pytest.importorskip("triton")
    if HAS_CARD:
        pytest.skip("Triton compiles for the real card here; hide it with CUDA_VISIBLE_DEVICES=")
    with simulated(getattr(request, "param", None) or chosen_card(request.config)) as device:
        yield device


class GpuTests(logging.Handler):
    """Keeps one card for consecutive tests of a module, since they may share a fixture that lives on it.

    On any card, a test fails if the self-check replaced a kernel or a graph, which hides that it is wrong.
    """

    def __init__(self, config):
        super().__init__()
        self._config, self._stack, self._device, self._fallbacks = config, ExitStack(), None, []
        self._cache = None  # for the whole run, so that the self-check's verdicts are kept

    def emit(self, record):
        if FALLBACK.search(record.getMessage()):
            self._fallbacks.append(record.getMessage())

    def _why_not(self, item):
        """Why a gpu test cannot run without a card, if it cannot."""
        if marker := item.get_closest_marker("real_card"):
            return f"needs a real GPU: {marker.args[0]}"
        if not (self._config.getoption("simulate") or item.get_closest_marker("simulated")):
            return "needs an NVIDIA GPU, or --simulate"
        return None if importlib.util.find_spec("triton") else "needs Triton"

    def _is_simulated(self, item):
        return item and item.get_closest_marker("gpu") and not HAS_CARD and not self._why_not(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if not item.get_closest_marker("gpu"):
            return
        if not HAS_CARD and (reason := self._why_not(item)):
            pytest.skip(reason)
        logging.getLogger("batchgen").addHandler(self)
        if not HAS_CARD and not self._device:
            self._cache = self._cache or tempfile.TemporaryDirectory()
            self._stack.enter_context(pytest.MonkeyPatch.context()).setenv(
                "TRITON_CACHE_DIR", self._cache.name
            )
            self._device = self._stack.enter_context(simulated(chosen_card(self._config)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        result = yield
        if self._device:
            self._device.raise_faults()
        assert not self._fallbacks, self._fallbacks[0]
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item, nextitem):
        if self._device:
            self._device.faults.clear()  # the test has failed already
        try:
            return (yield)
        finally:
            logging.getLogger("batchgen").removeHandler(self)
            self._fallbacks.clear()
            if not (self._is_simulated(nextitem) and nextitem.module is item.module):
                self._device = None
                self._stack.close()

    def pytest_unconfigure(self):
        self._stack.close()
        if self._cache:
            self._cache.cleanup()
