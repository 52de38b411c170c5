"""The float32 format of the matrix product in gemm.py.

Panels and strips are both stored input by input: a panel is [inputs, WIDTH] and a strip is [inputs, HEIGHT].
The innermost loop therefore reads two sequential streams. A panel may hold 16-bit floats, which are widened
as they are read.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.gemm import HEIGHT, WIDTH, Format, PanelLinear, Scaling, in_lowest_tile
from batchgen_kernels.cpu.launch import Kernel, dense_rows
from batchgen_kernels.cpu.numba_types import Pointer, Pointers, Tile
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import (
    integer_scratch,
    line_length,
    load_pair,
    prefetch,
    scratch,
    store_pair,
    transpose,
)
from batchgen_kernels.cpu.tiles import add_outer, store_tile, zero_tile

UNROLL = 4
PIECE_LENGTH = 768  # inputs; that much of a unit's strips stays in the second-level cache


class FloatLinear(PanelLinear):
    """A linear layer that computes in float32. Each row of a panel is in the order of `store_pair`."""

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        weight = dense_rows(weight)
        outputs, inputs = weight.shape
        count, length = -(-outputs // WIDTH), _panel_length(inputs)
        dtype = torch.bfloat16 if _fits_bfloat16(weight) else weight.dtype
        panels = torch.empty(count, length, WIDTH, dtype=dtype)
        _pack_panel(count, panels, length, weight, weight.stride(0), outputs, inputs)
        return cls(
            FLOAT32, panels, Scaling(), None if bias is None else bias.float().contiguous(), outputs, inputs
        )


def _fits_bfloat16(weight: Tensor) -> bool:
    """Return whether a float32 weight loses no bit in bfloat16, which halves its memory and its traffic."""
    if weight.dtype != torch.float32:
        return False
    return not np.bitwise_or.reduce(weight.view(torch.int32).numpy(), axis=None) & 0xFFFF


@Kernel
def _pack_panel(
    task: int, panels: Pointer, length: int, weight: Pointer, stride: int, outputs: int, inputs: int
) -> None:
    rows, transposed = integer_scratch(WIDTH), scratch(LANES * WIDTH)
    for row in range(WIDTH):
        rows[row] = min(task * WIDTH + row, outputs - 1) * stride  # the last row pads the last panel
    for start in range(0, length, LANES):
        for half in range(0, WIDTH, LANES):
            transpose(transposed + half, WIDTH, weight + start, rows + half, inputs - start)
        for at in range(LANES):
            left, right = load_pair(transposed + at * WIDTH)
            store_pair(panels + (task * length + start + at) * WIDTH, left, right)


@inlined
def _panel_length(inputs: int) -> int:
    return (inputs + LANES - 1) // LANES * LANES


@inlined
def _strip_size(inputs: int) -> int:
    return (_panel_length(inputs) + LANES) * HEIGHT


@routine
def _transpose_tokens(strip: Pointer, tokens: int, first: int, x: Pointer, stride: int, inputs: int) -> None:
    starts = integer_scratch(LANES)
    for row in range(LANES):
        starts[row] = min(row, tokens - 1) * stride
    for at in range(0, inputs, LANES):
        # A vector is longer than HEIGHT. The next one overwrites the excess, and the strip ends in padding.
        transpose(strip + at * HEIGHT, HEIGHT, x + at, starts, inputs - at)


@inlined
def _sum_strip(
    sums: Pointer, tokens: int, strip: Pointer, weights: Pointer, scaling: Pointers, column: int, start: int,
    length: int, ahead: Pointer, pace: int, turn: int, count: int, widened: Pointer,
) -> None:  # fmt: skip
    # Widening 16-bit weights costs a twelfth of the arithmetic, so the first strip keeps them for the rest.
    reuses = count > 2 and line_length(weights) > line_length(sums)
    if not reuses:
        in_lowest_tile(tokens, sum_tile, (sums, strip, weights, length, ahead, pace, True, None))
    elif turn == 0:
        sum_tile(zero_tile(HEIGHT), sums, strip, weights, length, ahead, pace, False, widened)
    else:
        in_lowest_tile(tokens, sum_tile, (sums, strip, widened, length, ahead, pace, False, None))


@inlined
def sum_tile(
    tile: Tile, sums: Pointer, strip: Pointer, weights: Pointer, length: int,
    ahead: Pointer, pace: int, prefetch_each: bool, widened: Pointer | None,
) -> None:  # fmt: skip
    """Run the innermost loop. Prefetches cost time too, so there is one for each input only if asked for."""
    for start in range(0, length, UNROLL):
        for step in range(UNROLL):
            at = start + step
            if step == 0 or prefetch_each:
                prefetch(ahead + at * pace)
            left, right = load_pair(weights + at * WIDTH)
            if widened is not None:
                store_pair(widened + at * WIDTH, left, right)
            tile = add_outer(tile, strip + at * HEIGHT, 1, left, right)
    store_tile(sums, tile)


FLOAT32 = Format("float32", _panel_length, _strip_size, PIECE_LENGTH, HEIGHT, _transpose_tokens, _sum_strip)
