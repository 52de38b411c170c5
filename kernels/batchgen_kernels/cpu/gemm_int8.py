"""The int8 format of the matrix product in gemm.py. It needs AVX2, or Arm's `sdot`.

An element of a panel or a strip is a 32-bit word that holds four inputs, though the tensors' dtype says
float32. A tile sums one group of inputs exactly, in integers, and is then scaled into floats. The weights
are stored EXCESS too high, and each sum starts from an offset that cancels this.

A panel is [words, WIDTH]. A strip is [groups, HEIGHT, RECORD], with a record for each group of each token.
For `sdot` it is [groups, RECORD, HEIGHT].
"""

from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.cpu import processor
from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.gemm import (
    HEIGHT,
    UNIT_PANELS,
    WIDTH,
    Format,
    PanelLinear,
    Scaling,
    in_lowest_tile,
    prefetch_row,
)
from batchgen_kernels.cpu.launch import IN_PARALLEL
from batchgen_kernels.cpu.numba_types import Pointer, Pointers, Tile
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import (
    largest,
    load,
    load_pair,
    load_up_to,
    maximum,
    prefetch,
    splat,
    store,
    total,
)
from batchgen_kernels.cpu.vnni import (
    EXCESS,
    SDOT,
    SPREAD,
    WIDENS,
    add_dots,
    add_half_dots,
    add_scaled,
    fill_rows,
    store_integer,
    store_rounded,
)
from batchgen_kernels.reference.int8 import GROUP, LARGEST, TINY, quantize_rows

# A record holds the words of one group, then the group's scale, and then the offset that its sums start from.
GROUP_WORDS = GROUP // 4
RECORD = SPREAD * GROUP_WORDS + 2
TOKEN_STRIDE, WORD_STRIDE = (1, HEIGHT) if SDOT else (RECORD, 1)
SCALE, OFFSET = (RECORD - 2) * WORD_STRIDE, (RECORD - 1) * WORD_STRIDE


def is_supported() -> bool:
    return (processor.has("avx2") or processor.has("dotprod")) and IN_PARALLEL is not None


class Int8Linear(PanelLinear):
    """A linear layer that rounds its weight and its inputs to int8, as reference/int8.py describes."""

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        outputs, inputs = weight.shape
        count = -(-outputs // WIDTH)
        panels = torch.empty(count, _panel_length(inputs), WIDTH, dtype=torch.int32)
        scales = torch.empty(count * WIDTH, dtype=torch.float32)
        # Rounding makes copies in float32, so it takes a few panels at a time.
        for at in range(0, count, UNIT_PANELS):
            rows = weight[at * WIDTH : (at + UNIT_PANELS) * WIDTH]
            values, scale = quantize_rows(functional.pad(rows, (0, -inputs % 4, 0, -len(rows) % WIDTH)))
            codes = values.to(torch.int8, memory_format=torch.contiguous_format).view(torch.uint8)
            words = codes.add_(EXCESS).view(torch.int32)  # The sum wraps around.
            panels[at : at + UNIT_PANELS] = words.unflatten(0, (-1, WIDTH)).transpose(1, 2)
            scales[at * WIDTH : (at + UNIT_PANELS) * WIDTH] = scale[:, 0]
        bias = None if bias is None else bias.float().contiguous()
        return cls(INT8, panels.view(torch.float32), Scaling(scales), bias, outputs, inputs)


@inlined
def _panel_length(inputs: int) -> int:
    return (inputs + 3) // 4


@inlined
def _strip_size(inputs: int) -> int:
    return (inputs + GROUP - 1) // GROUP * HEIGHT * RECORD


@routine
def _round_token(strip: Pointer, tokens: int, token: int, row: Pointer, stride: int, inputs: int) -> None:
    record = strip + token * TOKEN_STRIDE
    unused = HEIGHT - tokens if token == tokens - 1 else 0  # the strip's rows after its last token
    for start in range(0, inputs, GROUP):
        peak, sums = group_peak(row + start, inputs - start), splat(0)
        for at in range(0, GROUP, LANES):
            x = load_up_to(row + start + at, inputs - start - at, 0)
            sums += store_rounded(record + at // 4 * SPREAD * WORD_STRIDE, WORD_STRIDE, x * (LARGEST / peak))
        record[SCALE] = peak / LARGEST
        store_integer(record + OFFSET, -EXCESS * total(sums) if peak == peak else 0)
        for other in range(1, 1 + unused):
            record[other * TOKEN_STRIDE + SCALE] = 0  # what was there may be subnormal, which is slow
        record = record + HEIGHT * RECORD


@inlined
def group_peak(group: Pointer, count: int) -> float:
    """Return a group's largest magnitude. An integer cannot hold NaN or infinity, so those give NaN."""
    peaks, not_finite = splat(TINY), splat(0)
    for at in range(0, GROUP, LANES):
        x = load_up_to(group + at, count - at, 0)
        peaks, not_finite = maximum(x, maximum(0 - x, peaks)), not_finite + x * 0
    return largest(peaks) + total(not_finite)


@inlined
def _sum_strip(
    sums: Pointer, tokens: int, strip: Pointer, panel: Pointer, scaling: Pointers, column: int, start: int,
    words: int, ahead: Pointer, pace: int, turn: int, count: int, spare: Pointer,
) -> None:  # fmt: skip
    in_lowest_tile(tokens, _sum_tile, (sums, strip, panel, scaling[0] + column, words, ahead, pace))


@inlined
def _add_bytes(tile: Tile, strip: Pointer, panel: Pointer, words: int, ahead: Pointer, pace: int) -> Tile:
    for at in range(words):
        prefetch_row(ahead + at * pace, pace)
        left, right = load_pair(panel + at * WIDTH)
        tile = add_dots(tile, strip + at * WORD_STRIDE, TOKEN_STRIDE, left, right)
    return tile


@inlined
def _add_widened(tile: Tile, strip: Pointer, panel: Pointer, words: int, ahead: Pointer, pace: int) -> Tile:
    """One loop for both halves would need more registers than there are."""
    for at in range(words):
        prefetch(ahead + at * pace)
        left, right = load_pair(panel + at * WIDTH)
        tile = add_half_dots(tile, strip + 2 * at, RECORD, left, right, 0)
    for at in range(words):
        left, right = load_pair(panel + at * WIDTH)
        tile = add_half_dots(tile, strip + 2 * at + 1, RECORD, left, right, 1)
    return tile


_add_group = _add_widened if WIDENS else _add_bytes


@inlined
def _sum_tile(
    tile: Tile, sums: Pointer, strip: Pointer, panel: Pointer, scales: Pointer, words: int,
    ahead: Pointer, pace: int,
) -> None:  # fmt: skip
    for at in range(len(tile)):
        store(sums + at * LANES, 0)
    for start in range(0, words, GROUP_WORDS):
        tile = fill_rows(tile, strip + OFFSET, TOKEN_STRIDE)
        count = min(words - start, GROUP_WORDS)
        tile = _add_group(tile, strip, panel + start * WIDTH, count, ahead + start * pace, pace)
        add_scaled(sums, tile, strip + SCALE, TOKEN_STRIDE)
        strip = strip + HEIGHT * RECORD
    for at in range(len(tile)):
        store(sums + at * LANES, load(sums + at * LANES) * load(scales + at % 2 * LANES))


# Strips are at most half as long as in float32, so they stay in the cache without being cut into pieces.
INT8 = Format("int8", _panel_length, _strip_size, 0, 1, _round_token, _sum_strip)
