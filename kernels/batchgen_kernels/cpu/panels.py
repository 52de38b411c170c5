"""A matrix product in float32, over weights that are packed once.

The weight is cut into panels of WIDTH outputs and the tokens into strips of HEIGHT, both stored input by
input, so the innermost loop reads two plain streams and keeps a whole tile of sums in registers. While it
works on one piece of a panel it prefetches the next, which hides the trip to memory behind the arithmetic.
Each output is summed in one fixed order, whatever the other tokens and the number of threads.
"""

import math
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
    line_length,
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
UNROLL = 4
# The most that a task takes at a time. Its strips stay in the second-level cache, and are worth packing.
TOKENS, DEPTH, PANELS = 72, 768, 96

_third, _two_thirds, _whole = zero_tile(THIRD), zero_tile(2 * THIRD), zero_tile(HEIGHT)


@dataclass(frozen=True)
class PanelLinear:
    panels: Tensor  # [panels, inputs filled up to whole vectors, WIDTH], in the order of `store_pair`
    bias: Tensor | None  # [outputs] float32
    outputs: int
    inputs: int

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        weight = dense_rows(weight)
        outputs, inputs = weight.shape
        count, length = -(-outputs // WIDTH), -(-inputs // LANES) * LANES
        dtype = torch.bfloat16 if _fits_bfloat16(weight) else weight.dtype
        panels = torch.empty(count, length, WIDTH, dtype=dtype)
        _pack_panel(count, panels, length, weight, weight.stride(0), outputs, inputs)
        return cls(panels, None if bias is None else bias.float().contiguous(), outputs, inputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(torch.empty(x.shape[0], self.outputs, dtype=torch.float32), x, False)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        assert residual.shape == (x.shape[0], self.outputs)
        return self._multiply(residual.float().contiguous(), x, True)

    def _multiply(self, out: Tensor, x: Tensor, adds: bool) -> Tensor:
        x = dense_rows(x)
        tokens, inputs = x.shape
        assert inputs == self.inputs
        down, across = _grid(tokens, self.outputs, torch.get_num_threads())
        _multiply(
            down * across, down, across, out, x, x.stride(0), self.panels, self.bias,
            adds, tokens, inputs, self.outputs,
        )  # fmt: skip
        return out if x.dtype == torch.float32 else out.to(x.dtype)


def _fits_bfloat16(weight: Tensor) -> bool:
    """As the float32 weights of a bfloat16 checkpoint do. They then take half the memory and its traffic."""
    if weight.dtype != torch.float32:
        return False
    return not np.bitwise_or.reduce(weight.view(torch.int32).numpy(), axis=None) & 0xFFFF


def _grid(tokens: int, outputs: int, threads: int) -> tuple[int, int]:
    """Into how many parts to cut the tokens and the panels, so that the threads get equal shares."""
    down, panels = -(-tokens // TOKENS), -(-outputs // WIDTH)
    if down > threads and tokens >= (down + threads) * TOKENS // 2:
        down += -down % threads
    least = threads // math.gcd(down, threads)
    return down, min(panels, -(-panels // (least * PANELS)) * least)


@Kernel
def _pack_panel(
    task: int, panels: Pointer, length: int, weight: Pointer, stride: int, outputs: int, inputs: int
) -> None:
    rows, turned = integer_scratch(WIDTH), scratch(LANES * WIDTH)
    for row in range(WIDTH):
        rows[row] = min(task * WIDTH + row, outputs - 1) * stride  # the last fills up the last panel
    for start in range(0, length, LANES):
        for half in range(0, WIDTH, LANES):
            transpose(turned + half, WIDTH, weight + start, rows + half, inputs - start)
        for at in range(LANES):
            left, right = load_pair(turned + at * WIDTH)
            store_pair(panels + (task * length + start + at) * WIDTH, left, right)


@Kernel
def _multiply(
    task: int, down: int, across: int, out: Pointer, x: Pointer, stride: int, panels: Pointer, bias: Pointer,
    adds: int, tokens: int, inputs: int, outputs: int,
) -> None:  # fmt: skip
    # Tasks that run at the same time have the same panels, which then come from memory once.
    top, bottom = _share(tokens, THIRD, task % down, down)
    left, right = _share(outputs, WIDTH, task // down, across)
    length, pieces = (inputs + LANES - 1) // LANES * LANES, (inputs + DEPTH - 1) // DEPTH
    count = (bottom - top + HEIGHT - 1) // HEIGHT
    strips, sums = scratch(count * (DEPTH + LANES) * HEIGHT), scratch(HEIGHT * WIDTH)
    pace = (WIDTH + count - 1) // count  # the strips share the prefetching of a piece
    # Widening 16-bit weights costs a twelfth of the arithmetic, so the first strip keeps them for the rest.
    widened, reuses = scratch(DEPTH * WIDTH), count > 2 and line_length(panels) > line_length(sums)

    for piece in range(pieces):
        start, end = _share(length, LANES, piece, pieces)
        depth, size = end - start, (end - start + LANES) * HEIGHT
        for strip in range(count):
            row = top + strip * HEIGHT
            source, rows = x + row * stride + start, min(HEIGHT, bottom - row)
            _pack_strip(strips + strip * size, source, stride, rows, min(end, inputs) - start)

        for column in range(left, right, WIDTH):
            weights = panels + column * length + start * WIDTH
            ahead = (
                weights + length * WIDTH if column + WIDTH < right else panels + left * length + end * WIDTH
            )
            for strip in range(count):
                row = top + strip * HEIGHT
                rows, corner = min(HEIGHT, bottom - row), out + row * outputs + column
                for at in range(rows):
                    prefetch(corner + at * outputs)
                    prefetch(corner + at * outputs + LANES)
                if not reuses:
                    _sum_strip(sums, rows, strips + strip * size, weights, depth, ahead, pace, True)
                elif strip == 0:
                    _sum_tile(_whole(), sums, strips, weights, depth, ahead, pace, False, widened)
                else:
                    _sum_strip(sums, rows, strips + strip * size, widened, depth, ahead, pace, False)
                ahead = ahead + pace * depth
                biased = bool(bias) and piece == 0
                _write(corner, outputs, sums, rows, outputs - column, bias + column, biased, adds + piece > 0)


@routine
def _pack_strip(strip: Pointer, x: Pointer, stride: int, rows: int, inputs: int) -> None:
    starts = integer_scratch(LANES)
    for row in range(LANES):
        starts[row] = min(row, rows - 1) * stride
    for at in range(0, inputs, LANES):
        # A vector is longer than HEIGHT. Each covers the excess of the one before, and the last has room.
        transpose(strip + at * HEIGHT, HEIGHT, x + at, starts, inputs - at)


@inlined
def _sum_strip(
    sums: Pointer,
    rows: int,
    strip: Pointer,
    weights: Pointer,
    depth: int,
    ahead: Pointer,
    pace: int,
    hurries: bool,
) -> None:
    if rows <= THIRD:
        _sum_tile(_third(), sums, strip, weights, depth, ahead, pace, hurries, None)
    elif rows <= 2 * THIRD:
        _sum_tile(_two_thirds(), sums, strip, weights, depth, ahead, pace, hurries, None)
    else:
        _sum_tile(_whole(), sums, strip, weights, depth, ahead, pace, hurries, None)


@inlined
def _sum_tile(
    tile: Tile, sums: Pointer, strip: Pointer, weights: Pointer, depth: int,
    ahead: Pointer, pace: int, hurries: bool, widened: Pointer | None,
) -> None:  # fmt: skip
    """The innermost loop. For each input it also prefetches `pace` elements of `ahead`: in a hurry with
    an instruction for each, and otherwise with one for several, since they are not free."""
    for start in range(0, depth, UNROLL):
        for step in range(UNROLL):
            at = start + step
            if step == 0 or hurries:
                prefetch(ahead + at * pace)
            left, right = load_pair(weights + at * WIDTH)
            if widened is not None:
                store_pair(widened + at * WIDTH, left, right)
            tile = add_outer(tile, strip + at * HEIGHT, 1, left, right)
    store_tile(sums, tile)


@routine
def _write(
    out: Pointer, stride: int, sums: Pointer, rows: int, columns: int, bias: Pointer, biased: bool, adds: bool
) -> None:
    for half in range(0, WIDTH, LANES):
        left = columns - half
        offset = load_up_to(bias + half, left, 0) if biased else splat(0)
        for row in range(rows):
            place, result = out + row * stride + half, load(sums + row * WIDTH + half) + offset
            store_up_to(place, left, result + load_up_to(place, left, 0) if adds else result)


@inlined
def _share(size: int, unit: int, part: int, parts: int) -> tuple[int, int]:
    """The start and end of one of some nearly equal parts of a range, cut at multiples of `unit`."""
    units = (size + unit - 1) // unit
    return units * part // parts * unit, min(size, units * (part + 1) // parts * unit)
