"""The interface that the CPU and CUDA platforms share, through which the loader sizes and prepares a run."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch

from batchgen.model.spec import Spec
from batchgen_kernels.interface import Kernels, SpanShape

if TYPE_CHECKING:
    from batchgen.device.runner import ModelRunner


@dataclass(frozen=True)
class Optimizations:
    """Optional optimizations. Each has a cost too, so a platform enables those that pay off there."""

    # Finish the last layer only for the tokens that yield logits. That part then runs outside the graph.
    trim_last_layer: bool = False
    # Reuse even the part of a KV block that two prompts have in common. It takes host work and a copy.
    copy_partial_blocks: bool = False
    # Attend to pieces of a long sequence's keys in parallel. Their results must then be merged.
    split_kv: bool = False
    # Schedule a step while the one before it runs. Each sequence that ends then computes one token too many.
    overlap_scheduling: bool = False


class Platform(Protocol):
    """A kind of device, with its limits and its kernels."""

    device: torch.device
    max_seqs: int  # the most sequences that run at once
    token_budget: int  # the most tokens in a step
    max_logits: int  # the most logits that are held at once, as rows times the vocabulary
    optimizations: Optimizations

    @property
    def parallel_spans(self) -> int:
        """The number of (span, KV head) pairs that the device works on at once."""

    def kernels(self) -> Kernels: ...

    def computes(self, dtype: torch.dtype) -> bool:
        """Return whether the hardware has arithmetic for this dtype."""

    def free_bytes(self) -> int: ...

    def kv_cache_bytes(self, spec: Spec, dtype: torch.dtype) -> int:
        """Return the size of the KV cache if the user named none. The weights are already loaded."""

    def swap_bytes(self, asked_to_swap: bool) -> int:
        """Return the size of the swap space if the user named none."""

    def prepare(self, runner: "ModelRunner") -> None:
        """Do what must be done once before the first step, such as capturing graphs."""

    def synchronize(self) -> None: ...


def common_span_shape(kernels: Kernels, spec: Spec) -> SpanShape:
    """Return the span sizes for a whole model, since all its layers work through the same spans.

    Wide spans fill the tiles of every layer, and take several where a KV head has more query heads.
    """
    shapes = [kernels.span_shape(each.heads // each.kv_heads) for each in spec.attentions]
    wide, narrow, min_shared = zip(*shapes, strict=True)
    return SpanShape(max(wide), min(narrow), max(min_shared))


def fastest(work: Callable[[], object], platform: Platform, rounds: int = 5) -> float:
    """Return the seconds of the fastest round of `work`. The first round may include compiling."""
    times = []
    for _ in range(rounds):
        platform.synchronize()
        began = time.perf_counter()
        work()
        platform.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)
