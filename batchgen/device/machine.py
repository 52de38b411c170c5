"""What the start-up needs to know of a device, whichever kind it is."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import torch

from batchgen.model.spec import Spec
from batchgen_kernels.interface import Kernels

if TYPE_CHECKING:
    from batchgen.device.runner import ModelRunner


class Machine(Protocol):
    device: torch.device
    lanes: int
    tokens: int  # in a step
    logits: int  # at a time
    trims: bool  # the last layer is finished only for the tokens that yield logits

    def kernels(self) -> Kernels: ...

    def computes(self, dtype: torch.dtype) -> bool:
        """Whether the hardware has this type."""

    def free_bytes(self) -> int: ...

    def pool_bytes(self, spec: Spec, dtype: torch.dtype) -> int:
        """What to give the KV cache, once the weights are loaded."""

    def swap_bytes(self, asked_to_swap: bool) -> int:
        """What to give the swap space, if the user named no size."""

    def prepare(self, runner: "ModelRunner") -> None:
        """Whatever must be done once before the first step."""

    def synchronize(self) -> None: ...


def fastest(work: Callable[[], object], machine: Machine, rounds: int = 5) -> float:
    """The seconds that `work` takes at best. Its first round may compile something."""
    times = []
    for _ in range(rounds):
        machine.synchronize()
        began = time.perf_counter()
        work()
        machine.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)
