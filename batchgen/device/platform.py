"""What the start-up needs to know of a device, whichever kind it is."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch

from batchgen.model.spec import Spec
from batchgen_kernels.interface import Kernels

if TYPE_CHECKING:
    from batchgen.device.runner import ModelRunner


@dataclass(frozen=True)
class Tricks:
    """Savings that also cost something. A kind of device has those on that were measured to pay there."""

    trim_last_layer: bool = False  # finish it only for tokens that yield logits, outside any graph
    copy_beginnings: bool = False  # copy the part of a block that prompts share, with work on the host
    split_keys: bool = False  # cut a long lane's keys into pieces, whose results must then be merged
    plan_early: bool = False  # plan a step while the one before runs, at a token for each lane that ends


class Machine(Protocol):
    device: torch.device
    lanes: int
    tokens: int  # in a step
    logits: int  # at a time
    tricks: Tricks

    @property
    def workers(self) -> int:
        """Spans of one KV head that it attends to at once."""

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
