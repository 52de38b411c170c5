"""A matrix product in float32, over weights that are packed once.

The weight is cut into panels of WIDTH outputs and the tokens into strips of HEIGHT, both stored input by
input, so the innermost loop reads two plain streams and keeps a whole tile of sums in registers. While it
works on one piece of a panel it prefetches the next, which hides the trip to memory behind the arithmetic.
Each output is summed in one fixed order, whatever the other tokens and the number of threads.
"""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.gemm import FLOAT_STRIPS, HEAD, HEIGHT, StripLinear, strip_size
from batchgen_kernels.cpu.launch import Kernel, dense_rows
from batchgen_kernels.cpu.numba_types import Pointer, Tile
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import (
    add_outer,
    claim,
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

WIDTH = 2 * LANES
THIRD = HEIGHT // 3  # the last strip may use a lower tile
UNROLL = 4
# The most in a unit of work, and in a piece of its inputs. A piece's strips stay in the second-level cache.
STRIPS, PANELS, DEPTH = 72 // HEIGHT, 16, 768
# Units for each thread. Cores differ, by design or by what else they run, so equal shares would wait.
UNITS = 16

_third, _two_thirds, _whole = zero_tile(THIRD), zero_tile(2 * THIRD), zero_tile(HEIGHT)


class PackedLinear(StripLinear):
    """Its panels are [panels, inputs filled up to whole vectors, WIDTH], in the order of `store_pair`."""

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        weight = dense_rows(weight)
        outputs, inputs = weight.shape
        count, length = -(-outputs // WIDTH), -(-inputs // LANES) * LANES
        dtype = torch.bfloat16 if _fits_bfloat16(weight) else weight.dtype
        panels = torch.empty(count, length, WIDTH, dtype=dtype)
        _pack_panel(count, panels, length, weight, weight.stride(0), outputs, inputs)
        return cls(FLOAT_STRIPS, panels, None if bias is None else bias.float().contiguous(), outputs, inputs)

    def _multiply(self, tasks: int, out: Tensor, strips: Tensor, adds: bool) -> None:
        _multiply(
            tasks, tasks, out, strips, self.panels, self.bias, adds, len(out), self.inputs, self.outputs
        )


def _fits_bfloat16(weight: Tensor) -> bool:
    """As the float32 weights of a bfloat16 checkpoint do. They then take half the memory and its traffic."""
    if weight.dtype != torch.float32:
        return False
    return not np.bitwise_or.reduce(weight.view(torch.int32).numpy(), axis=None) & 0xFFFF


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
    task: int, tasks: int, out: Pointer, strips: Pointer, panels: Pointer, bias: Pointer,
    adds: int, tokens: int, inputs: int, outputs: int,
) -> None:  # fmt: skip
    """A task does the unit of its own number, and then whichever are left. It claims each a little early,
    to prefetch it. Units that run at the same time have the same panels, which come from memory once."""
    length, pieces = (inputs + LANES - 1) // LANES * LANES, (inputs + DEPTH - 1) // DEPTH
    down, all_panels = (tokens + STRIPS * HEIGHT - 1) // (STRIPS * HEIGHT), (outputs + WIDTH - 1) // WIDTH
    # Strips of many pieces leave the cache between units, so those units are larger.
    each = max(1, min(PANELS, all_panels * down * min(max(pieces - 1, 1), 4) // (tasks * UNITS)))
    sums, widened = scratch(HEIGHT * WIDTH), scratch(DEPTH * WIDTH)
    unit = task
    while unit < down * ((all_panels + each - 1) // each):
        top, bottom = share(tokens, HEIGHT, unit % down, down)
        left = unit // down * each * WIDTH
        right = min(outputs, left + each * WIDTH)
        for piece in range(pieces):
            start, end = share(length, LANES, piece, pieces)
            first = strips + HEAD + top // HEIGHT * strip_size(inputs) + start * HEIGHT
            for column in range(left, right, WIDTH):
                if column + WIDTH < right:
                    ahead = (column + WIDTH) * length + start * WIDTH
                elif end < length:
                    ahead = left * length + end * WIDTH
                else:
                    unit = tasks + claim(strips)
                    ahead = unit // down * each * WIDTH * length
                _multiply_piece(
                    out + top * outputs + column, outputs, bottom - top, outputs - column,
                    first, strip_size(inputs), panels + column * length + start * WIDTH, end - start,
                    panels + ahead, bias + column, bool(bias) and piece == 0, adds + piece > 0, sums, widened,
                )  # fmt: skip


@routine
def _multiply_piece(
    out: Pointer, stride: int, tokens: int, columns: int,
    strips: Pointer, size: int, weights: Pointer, depth: int,
    ahead: Pointer, bias: Pointer, biased: bool, adds: bool, sums: Pointer, widened: Pointer,
) -> None:  # fmt: skip
    count = (tokens + HEIGHT - 1) // HEIGHT
    pace = (WIDTH + count - 1) // count  # the strips share the prefetching of the next piece
    # Widening 16-bit weights costs a twelfth of the arithmetic, so the first strip keeps them for the rest.
    reuses = count > 2 and line_length(weights) > line_length(sums)
    for strip in range(count):
        rows, corner = min(HEIGHT, tokens - strip * HEIGHT), out + strip * HEIGHT * stride
        for at in range(rows):
            prefetch(corner + at * stride)
            prefetch(corner + at * stride + LANES)
        if not reuses:
            _sum_strip(sums, rows, strips + strip * size, weights, depth, ahead, pace, True)
        elif strip == 0:
            _sum_tile(_whole(), sums, strips, weights, depth, ahead, pace, False, widened)
        else:
            _sum_strip(sums, rows, strips + strip * size, widened, depth, ahead, pace, False)
        ahead = ahead + pace * depth
        write_tile(corner, stride, sums, rows, columns, bias, biased, adds)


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
def write_tile(
    out: Pointer, stride: int, sums: Pointer, rows: int, columns: int, bias: Pointer, biased: bool, adds: bool
) -> None:
    for half in range(0, WIDTH, LANES):
        left = columns - half
        offset = load_up_to(bias + half, left, 0) if biased else splat(0)
        for row in range(rows):
            place, result = out + row * stride + half, load(sums + row * WIDTH + half) + offset
            store_up_to(place, left, result + load_up_to(place, left, 0) if adds else result)


@inlined
def share(size: int, unit: int, part: int, parts: int) -> tuple[int, int]:
    """The start and end of one of some nearly equal parts of a range, cut at multiples of `unit`."""
    units = (size + unit - 1) // unit
    return units * part // parts * unit, min(size, units * (part + 1) // parts * unit)
