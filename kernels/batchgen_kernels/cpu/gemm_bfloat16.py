"""The bfloat16 format of the matrix product in gemm.py. It needs AVX-512 BF16.

An element of a panel or a strip is a 32-bit word that holds two inputs, though the tensors' dtype says
float32. One instruction multiplies both, and adds them to a sum in float32. It reads subnormals as zero.

A panel is [words, WIDTH]. A strip is [words / LANES, HEIGHT, LANES], which is also the layout that AMX needs.
"""

from itertools import cycle
from typing import Self

import torch
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.cpu import processor
from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.gemm import HEIGHT, WIDTH, Format, PanelLinear, Scaling, in_lowest_tile
from batchgen_kernels.cpu.gemm_float import PIECE_LENGTH
from batchgen_kernels.cpu.launch import IN_PARALLEL
from batchgen_kernels.cpu.numba_types import FLOATS, I16, I64, VECTOR, Pointer, Pointers, PointerType, Tile
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import (
    WORDS,
    Address,
    broadcast_rows,
    call,
    instruction,
    load_pair,
    load_up_to,
    prefetch,
    store,
    store_tile,
)


def is_supported() -> bool:
    return processor.has("avx512bf16") and IN_PARALLEL is not None


class Bfloat16Linear(PanelLinear):
    """A linear layer that rounds its weight and its inputs to bfloat16."""

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        outputs, inputs = weight.shape
        whole = functional.pad(weight.bfloat16(), (0, -inputs % (2 * LANES), 0, -outputs % WIDTH))
        words = whole.flatten().view(torch.int32).view(-1, WIDTH, _panel_length(inputs))
        panels = words.transpose(1, 2).contiguous().view(torch.float32)
        bias = None if bias is None else bias.float().contiguous()
        return cls(BFLOAT16, panels, Scaling(), bias, outputs, inputs)


@inlined
def _panel_length(inputs: int) -> int:
    return (inputs + 2 * LANES - 1) // (2 * LANES) * LANES


@inlined
def _strip_size(inputs: int) -> int:
    return _panel_length(inputs) * HEIGHT


@routine
def _round_token(strip: Pointer, tokens: int, token: int, row: Pointer, stride: int, inputs: int) -> None:
    for start in range(0, _panel_length(inputs), LANES):
        target = _as_bfloat16(strip + start * HEIGHT + token * LANES)
        for half in range(0, 2 * LANES, LANES):
            store(target + half, load_up_to(row + 2 * start + half, inputs - 2 * start - half, 0))


@inlined
def _sum_strip(
    sums: Pointer, tokens: int, strip: Pointer, panel: Pointer, scaling: Pointers, column: int, start: int,
    words: int, ahead: Pointer, pace: int, turn: int, count: int, spare: Pointer,
) -> None:  # fmt: skip
    in_lowest_tile(tokens, _sum_tile, (sums, strip, panel, words, ahead, pace))


@inlined
def _sum_tile(
    tile: Tile, sums: Pointer, strip: Pointer, panel: Pointer, words: int, ahead: Pointer, pace: int
) -> None:
    for start in range(0, words, LANES):
        for word in range(LANES):
            at = start + word
            prefetch(ahead + at * pace)
            if pace > LANES:  # A lone strip has to prefetch two cache lines for each row.
                prefetch(ahead + at * pace + LANES)
            left, right = load_pair(panel + at * WIDTH)
            tile = _add_dots(tile, strip + start * HEIGHT + word, left, right)
    store_tile(sums, tile)


@instruction(PointerType("bfloat16"), PointerType)
def _as_bfloat16(builder: Builder, address: Address) -> Value:
    return builder.bitcast(address[0], I16.as_pointer())


@instruction(lambda tile, *others: tile, tuple, PointerType, VECTOR, VECTOR)
def _add_dots(builder: Builder, tile: list[Value], column: Address, left: Value, right: Value) -> list[Value]:
    """Like `add_outer`, but each product is a dot product of two pairs of bfloat16s."""
    terms = zip(tile, cycle((left, right)), broadcast_rows(builder, tile, column, I64(LANES)))
    return [add_dot(builder, sums, *(builder.bitcast(x, WORDS) for x in pairs)) for sums, *pairs in terms]


def add_dot(builder: Builder, sums: Value, first: Value, second: Value) -> Value:
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, first, second)


BFLOAT16 = Format("bfloat16", _panel_length, _strip_size, PIECE_LENGTH, 1, _round_token, _sum_strip)
