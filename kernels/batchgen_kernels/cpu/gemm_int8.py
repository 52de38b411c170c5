"""A matrix product in 8-bit integers, for processors with VNNI, which do four of those for one float.

It has the panels, strips and tiles of the float32 product, but an element is a word of four inputs. A tile
sums one group of inputs exactly, and is then scaled into floats. The instruction needs one side unsigned, so
the weights are stored 128 too high, and each sum starts from the offset that makes up for that.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.cpu import processor
from batchgen_kernels.cpu.activations import activate_row
from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.gemm import HEAD, HEIGHT, Packing, StripLinear
from batchgen_kernels.cpu.gemm_float import PANELS, STRIPS, THIRD, UNITS, WIDTH, share, write_tile
from batchgen_kernels.cpu.launch import IN_PARALLEL, Kernel
from batchgen_kernels.cpu.norms import normalize_row
from batchgen_kernels.cpu.numba_types import Pointer, Tile
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import (
    claim,
    largest,
    load,
    load_pair,
    load_up_to,
    maximum,
    prefetch,
    scratch,
    splat,
    store,
    total,
    zero_tile,
)
from batchgen_kernels.cpu.vnni import add_dots, add_scaled, fill_rows, store_integer, store_rounded
from batchgen_kernels.reference.int8 import GROUP, LARGEST, TINY, quantize_rows

DEPTH = GROUP // 4  # words in a group
SCALE, OFFSET, RECORD = DEPTH, DEPTH + 1, DEPTH + 2  # a token's record of a group is its words and these two

_third, _two_thirds, _whole = zero_tile(THIRD), zero_tile(2 * THIRD), zero_tile(HEIGHT)


def is_supported() -> bool:
    return processor.has("avx512vnni" if LANES == 16 else "avxvnni") and IN_PARALLEL is not None


@dataclass(frozen=True)
class Int8Linear(StripLinear):
    """Its panels are [panels, words, WIDTH], and a strip [groups, HEIGHT, RECORD]: floats only in name."""

    scales: Tensor  # [panels * WIDTH] float32

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        outputs, inputs = weight.shape
        count = -(-outputs // WIDTH)
        panels = torch.empty(count, -(-inputs // 4), WIDTH, dtype=torch.int32)
        scales = torch.empty(count * WIDTH, dtype=torch.float32)
        # A few panels at a time, since rounding makes copies in float32.
        for at in range(0, count, PANELS):
            rows = weight[at * WIDTH : (at + PANELS) * WIDTH]
            values, scale = quantize_rows(functional.pad(rows, (0, -inputs % 4, 0, -len(rows) % WIDTH)))
            words = values.add_(128).to(torch.uint8, memory_format=torch.contiguous_format).view(torch.int32)
            panels[at : at + PANELS] = words.unflatten(0, (-1, WIDTH)).transpose(1, 2)
            scales[at * WIDTH : (at + PANELS) * WIDTH] = scale[:, 0]
        bias = None if bias is None else bias.float().contiguous()
        packing = Packing(_strip_size, 1, _round, _round_normalized, _round_activated)
        return cls(packing, panels.view(torch.float32), bias, outputs, inputs, scales)

    def _multiply(self, tasks: int, out: Tensor, strips: Tensor, adds: bool) -> None:
        _multiply_words(
            tasks, tasks, out, strips, self.panels, self.scales, self.bias,
            adds, len(out), self.inputs, self.outputs,
        )  # fmt: skip


@inlined
def _strip_size(inputs: int) -> int:
    return (inputs + GROUP - 1) // GROUP * HEIGHT * RECORD


@Kernel
def _round(task: int, strips: Pointer, x: Pointer, stride: int, tokens: int, inputs: int) -> None:
    for token in range(task * HEIGHT, min(tokens, (task + 1) * HEIGHT)):
        _round_row(strips, token, tokens, x + token * stride, inputs)


@Kernel
def _round_normalized(
    task: int, strips: Pointer, x: Pointer, stride: int, tokens: int, inputs: int,
    weight: Pointer, bias: Pointer, eps: float, centered: int,
) -> None:  # fmt: skip
    row = scratch(inputs)
    for token in range(task * HEIGHT, min(tokens, (task + 1) * HEIGHT)):
        normalize_row(row, x + token * stride, inputs, weight, bias, eps, centered)
        _round_row(strips, token, tokens, row, inputs)


@Kernel
def _round_activated(
    task: int, strips: Pointer, x: Pointer, stride: int, tokens: int, inputs: int,
    a: float, b: float, gated: int,
) -> None:  # fmt: skip
    row = scratch(inputs)
    for token in range(task * HEIGHT, min(tokens, (task + 1) * HEIGHT)):
        activate_row(row, x + token * stride, inputs, a, b, gated)
        _round_row(strips, token, tokens, row, inputs)


@routine
def _round_row(strips: Pointer, token: int, tokens: int, row: Pointer, inputs: int) -> None:
    if token == 0:
        strips[0] = 0
    record = strips + HEAD + token // HEIGHT * _strip_size(inputs) + token % HEIGHT * RECORD
    spare = HEIGHT - 1 - token % HEIGHT if token == tokens - 1 else 0
    for start in range(0, inputs, GROUP):
        peaks, spoiled, sums = splat(TINY), splat(0), splat(0)
        for at in range(start, start + GROUP, LANES):
            x = load_up_to(row + at, inputs - at, 0)
            peaks, spoiled = maximum(x, maximum(0 - x, peaks)), spoiled + x * 0
        peak = largest(peaks) + total(spoiled)  # an integer cannot carry NaN or infinity on, so this does
        for at in range(0, GROUP, LANES):
            x = load_up_to(row + start + at, inputs - start - at, 0)
            sums += store_rounded(record + at // 4, x * (LARGEST / peak))
        record[SCALE] = peak / LARGEST
        store_integer(record + OFFSET, -128 * total(sums) if peak == peak else 0)
        for other in range(1, 1 + spare):
            record[other * RECORD + SCALE] = 0  # whatever was there may be subnormal, which is slow
        record = record + HEIGHT * RECORD


@Kernel
def _multiply_words(
    task: int, tasks: int, out: Pointer, strips: Pointer, panels: Pointer, scales: Pointer, bias: Pointer,
    adds: int, tokens: int, inputs: int, outputs: int,
) -> None:  # fmt: skip
    """Tasks claim units as in the float32 product. Strips are a quarter as long here, so need no pieces."""
    words = (inputs + 3) // 4
    down, all_panels = (tokens + STRIPS * HEIGHT - 1) // (STRIPS * HEIGHT), (outputs + WIDTH - 1) // WIDTH
    each = max(1, min(PANELS, all_panels * down // (tasks * UNITS)))
    sums, unit = scratch(HEIGHT * WIDTH), task
    while unit < down * ((all_panels + each - 1) // each):
        top, bottom = share(tokens, HEIGHT, unit % down, down)
        left = unit // down * each * WIDTH
        right, count = min(outputs, left + each * WIDTH), (bottom - top + HEIGHT - 1) // HEIGHT
        pace = (WIDTH + count - 1) // count  # the strips share the prefetching of the next panel
        for column in range(left, right, WIDTH):
            panel = panels + column * words
            ahead = panel + WIDTH * words
            if column + WIDTH >= right:
                unit = tasks + claim(strips)
                ahead = panels + unit // down * each * WIDTH * words
            for first in range(top, bottom, HEIGHT):
                rows, corner = min(HEIGHT, bottom - first), out + first * outputs + column
                strip = strips + HEAD + first // HEIGHT * _strip_size(inputs)
                for row in range(rows):
                    prefetch(corner + row * outputs)
                    prefetch(corner + row * outputs + LANES)
                if rows <= THIRD:
                    _sum_tile(_third(), sums, strip, panel, scales + column, words, ahead, pace)
                elif rows <= 2 * THIRD:
                    _sum_tile(_two_thirds(), sums, strip, panel, scales + column, words, ahead, pace)
                else:
                    _sum_tile(_whole(), sums, strip, panel, scales + column, words, ahead, pace)
                write_tile(corner, outputs, sums, rows, outputs - column, bias + column, bool(bias), adds > 0)
                ahead = ahead + pace * words


@inlined
def _sum_tile(
    tile: Tile, sums: Pointer, strip: Pointer, panel: Pointer, scales: Pointer, words: int,
    ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    for at in range(len(tile)):
        store(sums + at * LANES, 0)
    for start in range(0, words, DEPTH):
        tile = fill_rows(tile, strip + OFFSET, RECORD)
        for at in range(start, min(words, start + DEPTH)):
            prefetch(ahead + at * pace)
            left, right = load_pair(panel + at * WIDTH)
            tile = add_dots(tile, strip + (at - start), RECORD, left, right)
        add_scaled(sums, tile, strip + SCALE, RECORD)
        strip = strip + HEIGHT * RECORD
    for at in range(len(tile)):
        store(sums + at * LANES, load(sums + at * LANES) * load(scales + at % 2 * LANES))
