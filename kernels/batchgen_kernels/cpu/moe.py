"""A mixture of experts. The tokens are sorted by expert, and one grouped product serves all the experts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from batchgen_kernels.cpu import activations, matmul
from batchgen_kernels.cpu.gemm_grouped import GroupedLinear, sort_by_expert
from batchgen_kernels.cpu.launch import Kernel, dense_rows, empty, rows_per_task
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import load_up_to, splat, store_up_to
from batchgen_kernels.interface import Activation, ActivationSpec, Experts, Linear
from batchgen_kernels.packed import Expert
from batchgen_kernels.reference.moe import SequentialExperts
from batchgen_kernels.reference.packed import sequential_experts

MakeLinear = Callable[[Tensor, Tensor | None], Linear]
Activate = Callable[[Tensor, Activation, bool], Tensor]


def experts(
    up: Tensor, down: Tensor, activation: Activation,
    linear: MakeLinear = matmul.linear, activate: Activate = activations.activate,
) -> Experts:  # fmt: skip
    each = (Expert([one_up], one_down) for one_up, one_down in zip(up, down, strict=True))
    return packed_experts(each, activation, up.dtype, linear, activate)


def packed_experts(
    experts: Iterable[Expert], activation: Activation, dtype: torch.dtype,
    linear: MakeLinear = matmul.linear, activate: Activate = activations.activate,
) -> Experts:  # fmt: skip
    """Group the experts if they use our own product. With a library's, they run one after another."""
    loop = sequential_experts(experts, activation, linear, matmul.packed_linear, activate)
    up, down = GroupedLinear.of(loop.ups), GroupedLinear.of(loop.downs)
    if not (up and down):
        return _Loop(loop)
    spec = ActivationSpec(activation, loop.gated)
    fused = down.fuse(spec)
    return GroupedExperts(up, fused or down, None if fused else lambda x: activate(x, *spec))


@dataclass(frozen=True)
class GroupedExperts:
    """Experts whose launches depend only on the number of tokens, so that a CPU graph can hold them."""

    up: GroupedLinear
    down: GroupedLinear
    activate: Callable[[Tensor], Tensor] | None  # None if `down` applies the activation

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        x, (tokens, top_k), width = dense_rows(x), topk_ids.shape, x.shape[1]
        layers = self.up.layers
        places, groups = sort_by_expert(topk_ids.contiguous(), len(layers), layers[0].format.height)
        each = rows_per_task(top_k * width)
        tasks, rows = -(-tokens // each), empty(tokens * top_k, width, dtype=torch.float32)
        _dispatch(tasks, each, tokens, top_k, width, places, x, x.stride(0), rows)
        rows = self.up(rows, groups)
        rows = self.down(self.activate(rows) if self.activate else rows, groups)
        out = empty(tokens, width, dtype=x.dtype)
        _combine(tasks, each, tokens, top_k, width, places, topk_weights.contiguous(), rows, out)
        return out


@dataclass(frozen=True)
class _Loop:
    experts: SequentialExperts

    # The loop depends on the routing, so a CPU graph has to see all of it as one call into torch.
    @wrap_torch_function(lambda self, x, topk_ids, topk_weights: (x,))
    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return self.experts(x, topk_ids, topk_weights)


@Kernel
def _dispatch(
    task: int, each: int, tokens: int, top_k: int, width: int, places: Pointer, x: Pointer, stride: int,
    rows: Pointer,
) -> None:  # fmt: skip
    """Copy each token to its row among those of each of its experts."""
    for token in range(task * each, min(tokens, (task + 1) * each)):
        for choice in range(token * top_k, (token + 1) * top_k):
            row = rows + places[choice] * width
            for at in range(0, width, LANES):
                store_up_to(row + at, width - at, load_up_to(x + token * stride + at, width - at, 0))


@Kernel
def _combine(
    task: int, each: int, tokens: int, top_k: int, width: int, places: Pointer, weights: Pointer,
    rows: Pointer, out: Pointer,
) -> None:  # fmt: skip
    """Add up each token's weighted rows, in the order of its choices."""
    for token in range(task * each, min(tokens, (task + 1) * each)):
        for at in range(0, width, LANES):
            sums = splat(0)
            for choice in range(token * top_k, (token + 1) * top_k):
                sums += load_up_to(rows + places[choice] * width + at, width - at, 0) * weights[choice]
            store_up_to(out + token * width + at, width - at, sums)
