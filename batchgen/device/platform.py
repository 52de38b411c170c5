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
class Optimizations:
    """Savings that also cost something. A kind of device has those on that were measured to pay there."""

    trim_last_layer: bool = False  # finish it only for tokens that yield logits, outside any graph
    copy_partial_blocks: bool = False  # copy the part of a block that prompts share, with work on the host
    split_kv: bool = False  # cut a long sequence's keys into pieces, whose results must then be merged
    overlap_scheduling: bool = (
        False  # plan a step while the one before runs, at a token for each sequence that ends
    )


class Platform(Protocol):
    device: torch.device
    max_seqs: int
    token_budget: int  # in a step
    max_logits: int  # at a time
    optimizations: Optimizations

    @property
    def parallel_spans(self) -> int:
        """Spans of one KV head that it attends to at once."""

    def kernels(self) -> Kernels: ...

    def computes(self, dtype: torch.dtype) -> bool:
        """Whether the hardware has this type."""

    def free_bytes(self) -> int: ...

    def kv_cache_bytes(self, spec: Spec, dtype: torch.dtype) -> int:
        """What to give the KV cache, once the weights are loaded."""

    def swap_bytes(self, asked_to_swap: bool) -> int:
        """What to give the swap space, if the user named no size."""

    def prepare(self, runner: "ModelRunner") -> None:
        """Whatever must be done once before the first step."""

    def synchronize(self) -> None: ...


def fastest(work: Callable[[], object], platform: Platform, rounds: int = 5) -> float:
    """The seconds that `work` takes at best. Its first round may compile something."""
    times = []
    for _ in range(rounds):
        platform.synchronize()
        began = time.perf_counter()
        work()
        platform.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)
