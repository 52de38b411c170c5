"""A mixture of experts, in two launches of one grouped matrix product.

The (token, expert) pairs are sorted by expert on the device, and each program finds out by itself which
expert its tile belongs to. The grid depends only on the number of tokens, so a CUDA graph can capture it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.gpu.activations import activation_of
from batchgen_kernels.gpu.tiles import Tile, expert_tile, gpu_properties, launch_fitted
from batchgen_kernels.interface import Activation, Experts


@triton.jit
def rows_of_tile(bounds_ptr, tile, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Return a tile's expert, its first row and the end of that expert's rows. A spare tile has no rows."""
    each = tl.arange(0, triton.next_power_of_2(EXPERTS))
    counts = tl.load(bounds_ptr + each + 1, each < EXPERTS, 0) - tl.load(bounds_ptr + each, each < EXPERTS, 0)
    tiles = tl.cdiv(counts, ROWS)
    before = (tl.cumsum(tiles, 0) <= tile) & (each < EXPERTS - 1)
    expert = tl.sum(before.to(tl.int32))
    first_row = tl.load(bounds_ptr + expert) + (tile - tl.sum(tl.where(before, tiles, 0))) * ROWS
    return expert, first_row, tl.load(bounds_ptr + expert + 1)


@triton.jit
def grouped_kernel(
    x_ptr, weights_ptr, out_ptr, order_ptr, bounds_ptr, topk_weights_ptr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the up projection if there is an activation, and otherwise of the down projection.

    The first writes its rows sorted by expert. The second reads those, and writes them in the router's order.
    """
    UP: tl.constexpr = ACTIVATION is not None
    ACROSS: tl.constexpr = triton.cdiv(OUTPUTS, COLUMNS)  # consecutive programs share rows in the cache
    tile = tl.program_id(0) // ACROSS
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    expert, first_row, end = rows_of_tile(bounds_ptr, tile, EXPERTS, ROWS)
    if first_row < end:
        row = first_row + tl.arange(0, ROWS)
        # Rows and columns past the edge repeat the last one, so that the loop needs no masks for them.
        inside = (row < end)[:, None] & (column < OUTPUTS)[None, :]
        place = tl.minimum(row, end - 1).to(tl.int64)
        pair = tl.load(order_ptr + place)
        depth = tl.arange(0, DEPTH)
        x = x_ptr + (pair // TOP_K if UP else place)[:, None] * INPUTS + depth[None, :]
        weights = weights_ptr + expert.to(tl.int64) * ((2 if GATED else 1) * OUTPUTS * INPUTS)
        weights += tl.minimum(column, OUTPUTS - 1)[None, :] * INPUTS + depth[:, None]

        total, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, INPUTS, DEPTH):
            live = depth < (DEPTH if INPUTS % DEPTH == 0 else INPUTS - first)
            part = tl.load(x + first, live[None, :], 0)
            total = tl.dot(part, tl.load(weights + first, live[:, None], 0), total, input_precision="ieee")
            if GATED:
                second = tl.load(weights + OUTPUTS * INPUTS + first, live[:, None], 0)
                up = tl.dot(part, second, up, input_precision="ieee")
        if UP:
            total = activation_of(total, ACTIVATION)
            if GATED:
                total *= up
            tl.store(out_ptr + place[:, None] * OUTPUTS + column[None, :], total, inside)
        else:
            total *= tl.load(topk_weights_ptr + pair)[:, None]
            tl.store(out_ptr + pair[:, None] * OUTPUTS + column[None, :], total, inside)


@dataclass(frozen=True)
class SortedPairs:
    """A step's (token, expert) pairs, sorted by expert."""

    experts: int
    top_k: int
    order: Tensor  # [pairs] int64: each one's index in the router's flattened output
    bounds: Tensor  # [experts + 1] int32: where each expert's pairs begin

    @classmethod
    def of(cls, topk_ids: Tensor, experts: int) -> Self:
        owners, order = topk_ids.flatten().short().sort(stable=True)
        edges = torch.arange(experts + 1, dtype=torch.int16, device=topk_ids.device)
        return cls(experts, topk_ids.shape[1], order, torch.searchsorted(owners, edges, out_int32=True))

    def programs(self, outputs: int, tile: Tile) -> int:
        """Return the size of a product's grid. Each expert may have one tile of rows that is not full."""
        pairs = len(self.order)
        return (pairs // tile.rows + min(self.experts, pairs)) * triton.cdiv(outputs, tile.columns)


@dataclass(frozen=True)
class GroupedExperts:
    up: Tensor  # [experts, 2 * inner, hidden], or half as many rows without a gate
    down: Tensor  # [experts, hidden, inner]
    activation: Activation

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        count, hidden, inner = self.down.shape
        pairs, card = SortedPairs.of(topk_ids, count), gpu_properties(x.device)

        def product(x: Tensor, weights: Tensor, outputs: int, activation: Activation | None) -> Tensor:
            out, gated = x.new_empty(len(pairs.order), outputs), weights.shape[1] > outputs
            launch_fitted(
                grouped_kernel, card, expert_tile(gated, x.dtype, card), partial(pairs.programs, outputs),
                x, weights, out, pairs.order, pairs.bounds, topk_weights, count, pairs.top_k, x.shape[1],
                outputs, activation, gated,
            )  # fmt: skip
            return out

        activated = product(x, self.up, inner, self.activation)
        return product(activated, self.down, hidden, None).view(*topk_ids.shape, hidden).sum(1)


def experts(up: Tensor, down: Tensor, activation: Activation) -> Experts:
    assert isinstance(activation, str), "`grouped_kernel` has only the activations of `activation_of`"
    return GroupedExperts(up, down, activation)
