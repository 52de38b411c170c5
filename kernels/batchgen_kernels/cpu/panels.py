"""A matrix product in float32, over weights that are packed once.

The weight is cut into panels of WIDTH outputs and the tokens into strips of HEIGHT, both stored input by
input, so the innermost loop reads two plain streams and keeps a whole tile of sums in registers. While it
works on one piece of a panel it prefetches the next, which hides the trip to memory behind the arithmetic.
Each output is summed in one fixed order, whatever the other tokens and the number of threads.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.launch import Kernel, dense_rows
from batchgen_kernels.cpu.processor import LANES, REGISTERS
from batchgen_kernels.cpu.simd import (
    add_outer,
    integer_scratch,
    load,
    load_pair,
    load_up_to,
    prefetch,
    scratch,
    splat,
    store_pair,
    store_tile,
    store_up_to,
    transpose,
    zero_tile,
)
from batchgen_kernels.cpu.values import Pointer, Tile

WIDTH = 2 * LANES
HEIGHT = REGISTERS * 3 // 8  # the tile takes three quarters of the registers
THIRD = HEIGHT // 3  # the last strip may use a lower tile
DEPTH = 768  # most inputs in a piece of a panel
STRIPS = 12  # most in a task: at that depth they stay in the second-level cache
PANELS = 24  # most in a task
REUSE = 3

_third, _two_thirds, _whole = zero_tile(THIRD), zero_tile(2 * THIRD), zero_tile(HEIGHT)


@dataclass(frozen=True)
class PanelLinear:
    panels: Tensor  # [panels, inputs, WIDTH], in the order of `store_pair`
    outputs: int
    bias: Tensor | None  # [outputs] float32

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        weight = dense_rows(weight)
        outputs, inputs = weight.shape
        dtype = torch.bfloat16 if _fits_bfloat16(weight) else weight.dtype
        panels = torch.empty(-(-outputs // WIDTH), inputs, WIDTH, dtype=dtype)
        _pack_weight(len(panels), panels, weight, weight.stride(0), outputs, inputs)
        return cls(panels, outputs, None if bias is None else bias.float().contiguous())

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(len(x), self.outputs, dtype=torch.float32)
        return self._multiply(out, x, False).to(x.dtype)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self._multiply(residual.float().contiguous(), x, True).to(x.dtype)

    def _multiply(self, out: Tensor, x: Tensor, adds: bool) -> Tensor:
        x = dense_rows(x)
        tokens, inputs = x.shape
        panels = self.panels.shape[0]
        assert inputs == self.panels.shape[1] and out.shape == (tokens, self.outputs)
        strips = -(-tokens // HEIGHT)
        size = (inputs + LANES) * HEIGHT
        packed = torch.empty(strips, size, dtype=torch.float32)
        _pack_tokens(strips, packed, size, x, x.stride(0), tokens, inputs)
        threads = torch.get_num_threads()
        down, across = -(-strips // STRIPS), min(panels, -(-panels // (threads * PANELS)) * threads)
        _multiply(
            down * across,
            down,
            across,
            out,
            packed,
            self.panels,
            self.bias,
            tokens,
            inputs,
            self.outputs,
            adds,
        )
        return out


def _fits_bfloat16(weight: Tensor) -> bool:
    """As the float32 weights of a bfloat16 checkpoint do. They then take half the memory and its traffic."""
    if weight.dtype != torch.float32:
        return False
    return not np.bitwise_or.reduce(weight.view(torch.int32).numpy(), axis=None) & 0xFFFF


@Kernel
def _pack_weight(task: int, panels: Pointer, weight: Pointer, stride: int, outputs: int, inputs: int) -> None:
    rows, turned = integer_scratch(WIDTH), scratch(LANES * WIDTH)
    for row in range(WIDTH):
        rows[row] = min(task * WIDTH + row, outputs - 1) * stride  # the last fills up the last panel
    for start in range(0, inputs, LANES):
        for half in range(0, WIDTH, LANES):
            transpose(turned + half, WIDTH, weight + start, rows + half, inputs - start)
        for at in range(min(LANES, inputs - start)):
            left, right = load_pair(turned + at * WIDTH)
            store_pair(panels + (task * inputs + start + at) * WIDTH, left, right)


@Kernel
def _pack_tokens(
    task: int, strips: Pointer, size: int, x: Pointer, stride: int, tokens: int, inputs: int
) -> None:
    rows = integer_scratch(LANES)
    for row in range(LANES):
        rows[row] = min(task * HEIGHT + min(row, HEIGHT - 1), tokens - 1) * stride
    for start in range(0, inputs, LANES):
        # A vector is longer than HEIGHT. Each covers the excess of the one before, and the last has room.
        transpose(strips + task * size + start * HEIGHT, HEIGHT, x + start, rows, inputs - start)


@Kernel
def _multiply(
    task: int, down: int, across: int, out: Pointer, packed: Pointer, panels: Pointer, bias: Pointer,
    tokens: int, inputs: int, outputs: int, adds: int,
) -> None:  # fmt: skip
    first_strip, end_strip = _share(tokens, HEIGHT, task // across, down)
    first_panel, end_panel = _share(outputs, WIDTH, task % across, across)
    pieces = (inputs + DEPTH - 1) // DEPTH
    sums, widened = scratch(HEIGHT * WIDTH), scratch(DEPTH * WIDTH)
    reuses = end_strip - first_strip >= REUSE
    pace = -(-WIDTH // (end_strip - first_strip))  # the strips share the prefetching of a piece
    for piece in range(pieces):
        start, end = _share(inputs, 1, piece, pieces)
        for panel in range(first_panel, end_panel):
            weights = panels + (panel * inputs + start) * WIDTH
            ahead = (
                weights + inputs * WIDTH
                if panel + 1 < end_panel
                else panels + (first_panel * inputs + end) * WIDTH
            )
            for strip in range(first_strip, end_strip):
                x, rows = (
                    packed + (strip * (inputs + LANES) + start) * HEIGHT,
                    min(HEIGHT, tokens - strip * HEIGHT),
                )
                if not reuses:
                    _sum_strip(sums, rows, x, weights, end - start, ahead, pace)
                elif strip == first_strip:
                    _sum_tile(_whole(), sums, x, weights, end - start, ahead, pace, widened)
                else:
                    _sum_strip(sums, rows, x, widened, end - start, ahead, pace)
                ahead = ahead + pace * (end - start)

                for column in range(panel * WIDTH, (panel + 1) * WIDTH, LANES):
                    left = outputs - column
                    offset = load_up_to(bias + column, left, 0) if bias and piece == 0 else splat(0)
                    for row in range(rows):
                        place = out + (strip * HEIGHT + row) * outputs + column
                        result = load(sums + row * WIDTH + column % WIDTH) + offset
                        store_up_to(
                            place, left, result + load_up_to(place, left, 0) if adds or piece else result
                        )


@routine
def _sum_strip(
    sums: Pointer, rows: int, x: Pointer, weights: Pointer, depth: int, ahead: Pointer, pace: int
) -> None:
    if rows <= THIRD:
        _sum_tile(_third(), sums, x, weights, depth, ahead, pace, None)
    elif rows <= 2 * THIRD:
        _sum_tile(_two_thirds(), sums, x, weights, depth, ahead, pace, None)
    else:
        _sum_tile(_whole(), sums, x, weights, depth, ahead, pace, None)


@inlined
def _sum_tile(
    tile: Tile,
    sums: Pointer,
    x: Pointer,
    weights: Pointer,
    depth: int,
    ahead: Pointer,
    pace: int,
    widened: Pointer | None,
) -> None:
    for at in range(depth):
        prefetch(ahead + at * pace)
        left, right = load_pair(weights + at * WIDTH)
        if widened is not None:
            store_pair(widened + at * WIDTH, left, right)
        tile = add_outer(tile, x + at * HEIGHT, 1, left, right)
    store_tile(sums, tile)


@inlined
def _share(size: int, unit: int, part: int, parts: int) -> tuple[int, int]:
    """One of some nearly equal parts of a range, in whole units."""
    units = (size + unit - 1) // unit
    return units * part // parts, units * (part + 1) // parts
