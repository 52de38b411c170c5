"""The int16 format of the matrix product in gemm.py, which is more exact than one in float16.

An x86 instruction multiplies twice as many 16-bit integers as floats. Each group of a weight's row, and of a
token's inputs, is rounded with a scale of its own. A tile sums one group exactly, in 32 bits, and is then
scaled into floats. A dot product is at most the product of the two norms, so the scales bound the norms, and
no sum overflows.

A panel is [rows, WIDTH] and a strip is [rows, HEIGHT]. Each group takes a row of scales, and then rows of
32-bit words that hold two inputs each, though the tensors' dtype says float32.
"""

import math
from itertools import cycle
from typing import Self

import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba import types
from torch import Tensor

from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.gemm import (
    HEIGHT,
    WIDTH,
    Format,
    PanelLinear,
    Scaling,
    in_lowest_tile,
    prefetch_row,
)
from batchgen_kernels.cpu.launch import Kernel, as_operand
from batchgen_kernels.cpu.numba_types import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    VECTOR,
    Pointer,
    Pointers,
    PointerType,
    Tile,
    constant,
)
from batchgen_kernels.cpu.processor import LANES, has
from batchgen_kernels.cpu.simd import (
    WORDS,
    Address,
    call,
    instruction,
    integer_scratch,
    largest,
    load,
    load_pair,
    load_up_to,
    maximum,
    multiply_add,
    scratch,
    splat,
    store,
    total,
    transpose,
)
from batchgen_kernels.cpu.tiles import broadcast_rows
from batchgen_kernels.interface import Linear

GROUP = 256  # inputs
GROUP_ROWS = 1 + GROUP // 2
# The product of these two norms is under 2**31, even if rounding adds the most that it can to each.
WEIGHT_NORM, INPUT_NORM, LARGEST = 32700, 65400, 32700
TINY = 1e-30  # it covers the squares that are too small for a float32
HAS_VNNI = has("avx512vnni" if LANES == 16 else "avxvnni")


def linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> Linear:
    """Take the place of the back end's `linear`. The layer returns the dtype that it is given."""
    return Int16Linear.pack(weight, bias)


class Int16Linear(PanelLinear):
    """A linear layer that rounds its weight and its inputs to int16."""

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        weight, (outputs, inputs) = as_operand(weight), weight.shape
        panels = torch.empty(-(-outputs // WIDTH), _panel_length(inputs), WIDTH, dtype=torch.float32)
        _pack_panel(len(panels), panels, weight, weight.stride(0), outputs, inputs)
        bias = None if bias is None else bias.float().contiguous()
        return cls(INT16, panels, Scaling(), bias, outputs, inputs)


@inlined
def _panel_length(inputs: int) -> int:
    return (inputs + 2 * LANES - 1) // (2 * LANES) * LANES + (inputs + GROUP - 1) // GROUP


@inlined
def _strip_size(inputs: int) -> int:
    return (_panel_length(inputs) // LANES + 2) * LANES * HEIGHT


@Kernel
def _pack_panel(task: int, panels: Pointer, weight: Pointer, stride: int, outputs: int, inputs: int) -> None:
    for half in range(0, WIDTH, LANES):
        first = min(task * WIDTH + half, outputs - 1)  # the last row pads the last panel
        panel = panels + task * _panel_length(inputs) * WIDTH + half
        _round_rows(panel, WIDTH, weight + first * stride, stride, min(LANES, outputs - first), inputs, True)


@inlined
def _round_tokens(strip: Pointer, tokens: int, first: int, x: Pointer, stride: int, inputs: int) -> None:
    # A vector is longer than HEIGHT. The next one overwrites the excess, and the strip ends in padding.
    _round_rows(strip, HEIGHT, x, stride, tokens, inputs, False)


@routine
def _round_rows(
    target: Pointer, width: int, x: Pointer, stride: int, rows: int, inputs: int, are_weights: bool
) -> None:
    """Round up to LANES rows, and write them as columns of `target`, whose rows are `width` apart."""
    words, scales, starts = scratch(LANES * GROUP // 2), scratch(LANES), integer_scratch(LANES)
    store(scales, 0)
    for row in range(LANES):
        starts[row] = min(row, rows - 1) * (GROUP // 2)
    for start in range(0, inputs, GROUP):
        count = min(GROUP, inputs - start)
        for row in range(rows):
            scales[row] = _scale(x + row * stride + start, count, are_weights)
        for row in range(rows):
            numbers, factor = x + row * stride + start, 1 / splat(scales[row])
            for at in range(0, (count + 2 * LANES - 1) // (2 * LANES) * 2 * LANES, LANES):
                _store_rounded(
                    words + starts[row] + at // 2, load_up_to(numbers + at, count - at, 0) * factor
                )
        store(target, load(scales))
        for at in range(0, (count + 1) // 2, LANES):
            transpose(target + (1 + at) * width, width, words + at, starts, LANES)
        target = target + GROUP_ROWS * width


@inlined
def _scale(numbers: Pointer, count: int, are_weights: bool) -> float:
    """Return a group's scale. An integer cannot hold NaN or infinity, so the scale is then NaN."""
    squares, peaks = splat(TINY), splat(0)
    for at in range(0, count, LANES):
        part = load_up_to(numbers + at, count - at, 0)
        squares, peaks = squares + part * part, maximum(part * part, peaks)
    norm = math.sqrt(total(squares))
    if are_weights:  # With a power of two, all but the smallest bfloat16 weights keep every bit.
        return _power_of_two_below(norm * (2 / WEIGHT_NORM)) + norm * 0
    return max(norm / INPUT_NORM, math.sqrt(largest(peaks)) / LARGEST) + norm * 0


@inlined
def _sum_strip(
    sums: Pointer, tokens: int, strip: Pointer, panel: Pointer, scaling: Pointers, column: int, start: int,
    length: int, ahead: Pointer, pace: int, turn: int, count: int, spare: Pointer,
) -> None:  # fmt: skip
    in_lowest_tile(tokens, _sum_tile, (sums, strip, panel, length, ahead, pace))


@inlined
def _sum_tile(
    zeros: Tile, sums: Pointer, strip: Pointer, panel: Pointer, length: int, ahead: Pointer, pace: int
) -> None:
    for at in range(len(zeros)):
        store(sums + at * LANES, 0)
    for first in range(0, length, GROUP_ROWS):
        tile = zeros
        for at in range(first + 1, min(length, first + GROUP_ROWS)):
            prefetch_row(ahead + at * pace, pace)
            left, right = load_pair(panel + at * WIDTH)
            tile = _add_dots(tile, strip + at * HEIGHT, left, right)
        left, right = load_pair(panel + first * WIDTH)
        _add_scaled(sums, tile, strip + first * HEIGHT, left, right)


@instruction(types.float32, types.float32)
def _power_of_two_below(builder: Builder, number: Value) -> Value:
    return builder.bitcast(builder.and_(builder.bitcast(number, I32), I32(0xFF << 23)), F32)


@instruction(types.none, PointerType, VECTOR)
def _store_rounded(builder: Builder, target: Address, vector: Value) -> None:
    """Round each lane, and write it as an int16."""
    shifted = builder.fadd(vector, constant(FLOATS, 1.5 * 2**23))  # The lowest bits now hold the integer.
    lowest = builder.trunc(builder.bitcast(shifted, WORDS), ir.VectorType(I16, LANES))
    builder.store(lowest, builder.bitcast(target[0], lowest.type.as_pointer()), align=1)


@instruction(lambda tile, *others: tile, tuple, PointerType, VECTOR, VECTOR)
def _add_dots(builder: Builder, tile: list[Value], column: Address, left: Value, right: Value) -> list[Value]:
    """Like `add_outer`, but the sums are int32s, and each product is a dot product of two int16s."""
    sums = []
    for terms in zip(tile, cycle((left, right)), broadcast_rows(builder, tile, column, I64(1))):
        earlier, *factors = (builder.bitcast(each, WORDS) for each in terms)
        if HAS_VNNI:
            sums.append(call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", WORDS, earlier, *factors))
        else:
            name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
            pairs = (builder.bitcast(each, ir.VectorType(I16, 2 * LANES)) for each in factors)
            sums.append(builder.add(earlier, call(builder, name, WORDS, *pairs)))
    return [builder.bitcast(each, FLOATS) for each in sums]


@instruction(types.none, PointerType, tuple, PointerType, VECTOR, VECTOR)
def _add_scaled(
    builder: Builder, target: Address, tile: list[Value], column: Address, left: Value, right: Value
) -> None:
    """Add the tile's integers to the floats at `target`. Row r is scaled by column[r] * (left, right)."""
    terms = zip(tile, cycle((left, right)), broadcast_rows(builder, tile, column, I64(1)))
    for at, (vector, of_weights, of_inputs) in enumerate(terms):
        place = builder.bitcast(builder.gep(target[0], [I64(at * LANES)]), FLOATS.as_pointer())
        scaled = builder.fmul(builder.sitofp(builder.bitcast(vector, WORDS), FLOATS), of_weights)
        builder.store(multiply_add(builder, scaled, of_inputs, builder.load(place, align=1)), place, align=1)


INT16 = Format(
    "int16",
    _panel_length,
    _strip_size,
    6 * GROUP_ROWS,
    HEIGHT,
    _round_tokens,
    _sum_strip,
    piece_step=GROUP_ROWS,
)
