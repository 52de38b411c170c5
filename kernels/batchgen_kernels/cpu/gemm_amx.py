"""The bfloat16 and int8 formats of the matrix product in gemm.py, on AMX.

An element of a panel or a strip is a 32-bit word that holds two or four inputs, though the tensors' dtype
says float32. A panel is [words, WIDTH]. A strip is a series of blocks, each of which is [HEIGHT, SIDE]. In
int8, the blocks of each group of inputs are followed by that group's scale for each token.

The shapes of AMX's registers belong to a thread, and oneDNN sets its own on the same threads. So each task
sets them when it begins, and releases them when it ends.
"""

from functools import partial
from typing import Self

import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba import types
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.cpu import amx
from batchgen_kernels.cpu.amx import SIDE
from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.gemm import WIDTH, Format, PanelLinear, Scaling
from batchgen_kernels.cpu.gemm_int8 import GROUP_WORDS, Int8Linear, group_peak
from batchgen_kernels.cpu.launch import Kernel, as_operand
from batchgen_kernels.cpu.numba_types import FLOATS, I16, VECTOR, Pointer, Pointers, PointerType
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import (
    WORDS,
    Address,
    call,
    instruction,
    integer_scratch,
    load,
    load_up_to,
    prefetch,
    prefetch_near,
    scratch,
    store,
    transpose,
)
from batchgen_kernels.cpu.vnni import EXCESS, store_rounded
from batchgen_kernels.reference.int8 import GROUP, LARGEST

HEIGHT = 2 * SIDE
NEAR = 4 * SIDE  # rows of a panel
GROUP_SIZE = (GROUP_WORDS + 1) * HEIGHT  # the words that a group of inputs takes in a strip


class AmxBfloat16Linear(PanelLinear):
    """A linear layer that rounds its weight and its inputs to bfloat16. It needs `amx.is_supported()`."""

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        weight, (outputs, inputs) = as_operand(weight), weight.shape
        panels = torch.empty(-(-outputs // WIDTH), _bfloat16_words(inputs), WIDTH, dtype=torch.float32)
        _pack_panel(len(panels), panels, weight, weight.stride(0), outputs, inputs)
        bias = None if bias is None else bias.float().contiguous()
        return cls(AMX_BFLOAT16, panels, Scaling(), bias, outputs, inputs)


class AmxInt8Linear(PanelLinear):
    """An `Int8Linear` on AMX, with the same results. It needs `amx.is_supported()`."""

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        missing = -weight.shape[1] % (4 * SIDE)
        layer = Int8Linear.pack(functional.pad(weight, (0, missing)) if missing else weight, bias)
        layer.panels.view(torch.uint8).sub_(EXCESS)  # AMX takes signed weights, so its sums need no offset.
        return cls(AMX_INT8, layer.panels, layer.scaling, layer.bias, *weight.shape)


@inlined
def _prefetch_share(panel: Pointer, at: int, words: int, ahead: Pointer, pace: int) -> None:
    """Prefetch `pace` words for each of the SIDE rows of the panel that begin at row `at`."""
    if pace < WIDTH:
        for line in range(pace):
            prefetch(ahead + at * pace + line * SIDE)
    else:  # A lone strip reads each weight once, so the weights go straight to the first-level cache.
        soon = panel + (at + NEAR) * WIDTH if at + NEAR < words else ahead + (at + NEAR - words) * WIDTH
        for line in range(WIDTH):
            prefetch_near(soon + line * SIDE)


# bfloat16


@inlined
def _bfloat16_words(inputs: int) -> int:
    return (inputs + 2 * SIDE - 1) // (2 * SIDE) * SIDE


@inlined
def _bfloat16_strip_size(inputs: int) -> int:
    return _bfloat16_words(inputs) * HEIGHT


@inlined
def round_to_words(target: Pointer, x: Pointer, count: int) -> None:
    _store_bfloat16(target, load_up_to(x, count, 0), load_up_to(x + SIDE, count - SIDE, 0))


@Kernel
def _pack_panel(task: int, panels: Pointer, weight: Pointer, stride: int, outputs: int, inputs: int) -> None:
    words, starts, length = scratch(SIDE * SIDE), integer_scratch(SIDE), _bfloat16_words(inputs)
    for row in range(SIDE):
        starts[row] = row * SIDE
    for at in range(0, length, SIDE):
        for half in range(0, WIDTH, SIDE):
            for row in range(SIDE):
                output = min(task * WIDTH + half + row, outputs - 1)  # the last row pads the last panel
                round_to_words(words + row * SIDE, weight + output * stride + 2 * at, inputs - 2 * at)
            transpose(panels + (task * length + at) * WIDTH + half, WIDTH, words, starts, SIDE)


@routine
def _round_to_bfloat16(
    strip: Pointer, tokens: int, token: int, row: Pointer, stride: int, inputs: int
) -> None:
    for at in range(0, _bfloat16_words(inputs), SIDE):
        round_to_words(strip + at * HEIGHT + token * SIDE, row + 2 * at, inputs - 2 * at)


@inlined
def _sum_bfloat16(
    sums: Pointer, tokens: int, strip: Pointer, panel: Pointer, scaling: Pointers, column: int, start: int,
    words: int, ahead: Pointer, pace: int, turn: int, count: int, spare: Pointer,
) -> None:  # fmt: skip
    amx.zero_sums()
    for at in range(0, words, SIDE):
        _prefetch_share(panel, at, words, ahead, pace)
        amx.add_bfloat16_product(strip + at * HEIGHT, panel + at * WIDTH, tokens > SIDE)
    amx.store_sums(sums, tokens > SIDE)


@instruction(types.none, PointerType, VECTOR, VECTOR)
def _store_bfloat16(builder: Builder, target: Address, first: Value, second: Value) -> None:
    """Round two vectors, and write them as one vector of words. Subnormals become zero, as AMX reads them."""
    words = round_pair(builder, first, second)
    builder.store(words, builder.bitcast(target[0], words.type.as_pointer()), align=1)


def round_pair(builder: Builder, first: Value, second: Value) -> Value:
    kind = ir.VectorType(I16, 2 * SIDE)
    return call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", kind, second, first)


# int8


@inlined
def _int8_words(inputs: int) -> int:
    return (inputs + 4 * SIDE - 1) // (4 * SIDE) * SIDE


@inlined
def _int8_strip_size(inputs: int) -> int:
    return (inputs + GROUP - 1) // GROUP * GROUP_SIZE


@routine
def _round_to_int8(strip: Pointer, tokens: int, token: int, row: Pointer, stride: int, inputs: int) -> None:
    for start in range(0, inputs, GROUP):
        peak = group_peak(row + start, inputs - start)
        for at in range(0, GROUP, LANES):
            x = load_up_to(row + start + at, inputs - start - at, 0)
            block, word = divmod(at // 4, SIDE)
            store_rounded(strip + (block * HEIGHT + token) * SIDE + word, 1, x * (LARGEST / peak))
        strip[GROUP_WORDS * HEIGHT + token] = peak / LARGEST
        strip = strip + GROUP_SIZE


@routine
def _sum_int8(
    sums: Pointer, tokens: int, strip: Pointer, panel: Pointer, scaling: Pointers, column: int, start: int,
    words: int, ahead: Pointer, pace: int, turn: int, count: int, spare: Pointer,
) -> None:  # fmt: skip
    """AMX cannot scale its sums, so each group's go through memory to the vector registers."""
    exact, earlier = scratch(HEIGHT * WIDTH), scratch(HEIGHT * WIDTH)
    for at in range(0, tokens * WIDTH, LANES):
        store(sums + at, 0)
    for first in range(0, words, GROUP_WORDS):
        amx.zero_sums()
        for at in range(first, min(words, first + GROUP_WORDS), SIDE):
            _prefetch_share(panel, at, words, ahead, pace)
            amx.add_int8_product(strip + (at - first) * HEIGHT, panel + at * WIDTH, tokens > SIDE)
        if first:  # The vector units scale the last group while AMX multiplies this one.
            _add_scaled(sums, earlier, strip + -HEIGHT, tokens)
        amx.store_sums(exact, tokens > SIDE)
        strip, exact, earlier = strip + GROUP_SIZE, earlier, exact
    _add_scaled(sums, earlier, strip + -HEIGHT, tokens)
    left, right = load(scaling[0] + column), load(scaling[0] + column + LANES)
    for at in range(0, tokens * WIDTH, WIDTH):
        store(sums + at, load(sums + at) * left)
        store(sums + at + LANES, load(sums + at + LANES) * right)


@inlined
def _add_scaled(sums: Pointer, exact: Pointer, scales: Pointer, tokens: int) -> None:
    for token in range(tokens):
        scale = scales[token]
        for half in range(0, WIDTH, LANES):
            at = token * WIDTH + half
            store(sums + at, load(sums + at) + _from_integers(load(exact + at)) * scale)


@instruction(VECTOR, VECTOR)
def _from_integers(builder: Builder, words: Value) -> Value:
    return builder.sitofp(builder.bitcast(words, WORDS), FLOATS)


_format = partial(
    Format,
    tokens_at_once=1,
    height=HEIGHT,
    unit_tokens=256,
    pack_tasks=4,
    begin=amx.configure,
    end=amx.release,
)
AMX_BFLOAT16 = _format(
    "amx bfloat16", _bfloat16_words, _bfloat16_strip_size, 512, pack_tokens=_round_to_bfloat16,
    sum_strip=_sum_bfloat16,
)  # fmt: skip
AMX_INT8 = _format(
    "amx int8", _int8_words, _int8_strip_size, 0, pack_tokens=_round_to_int8, sum_strip=_sum_int8
)
