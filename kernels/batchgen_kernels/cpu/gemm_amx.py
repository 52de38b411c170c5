"""The bfloat16 and int8 formats of the matrix product in gemm.py, on AMX.

They pack their inputs as gemm_bfloat16.py and gemm_int8.py do, and differ from those in the innermost loop.

The shapes of AMX's registers belong to a thread, and oneDNN sets its own on the same threads. So each piece
of a panel sets them for its first strip, and releases them after its last.
"""

from dataclasses import replace
from typing import Self

import torch
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.cpu import amx
from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.gemm import HEIGHT, WIDTH, PanelLinear
from batchgen_kernels.cpu.gemm_bfloat16 import BFLOAT16, Bfloat16Linear
from batchgen_kernels.cpu.gemm_int8 import GROUP_WORDS, INT8, RECORD, SCALE, Int8Linear
from batchgen_kernels.cpu.numba_types import FLOATS, VECTOR, Pointer, Pointers
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import WORDS, instruction, load, prefetch, scratch, store
from batchgen_kernels.cpu.vnni import EXCESS


class AmxBfloat16Linear(PanelLinear):
    """A `Bfloat16Linear` on AMX. `amx.is_supported` must have returned True."""

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        layer = Bfloat16Linear.pack(weight, bias)
        return cls(AMX_BFLOAT16, layer.panels, layer.scaling, layer.bias, *weight.shape)


class AmxInt8Linear(PanelLinear):
    """An `Int8Linear` on AMX, with the same results. `amx.is_supported` must have returned True."""

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        layer = Int8Linear.pack(functional.pad(weight, (0, -weight.shape[1] % (4 * LANES))), bias)
        layer.panels.view(torch.uint8).sub_(EXCESS)  # AMX takes signed weights, so its sums need no offset.
        return cls(AMX_INT8, layer.panels, layer.scaling, layer.bias, *weight.shape)


@inlined
def _prefetch_share(ahead: Pointer, pace: int) -> None:
    """Prefetch `pace` words for each of LANES rows."""
    for line in range(pace):
        prefetch(ahead + line * LANES)


@inlined
def _sum_bfloat16(
    sums: Pointer, tokens: int, strip: Pointer, panel: Pointer, scaling: Pointers, column: int, start: int,
    words: int, ahead: Pointer, pace: int, turn: int, count: int, spare: Pointer,
) -> None:  # fmt: skip
    if turn == 0:
        amx.configure()
    amx.zero_sums()
    for at in range(0, words, LANES):
        _prefetch_share(ahead + at * pace, pace)
        amx.add_bfloat16_product(strip + at * HEIGHT, LANES, panel + at * WIDTH, at & LANES)
    amx.store_sums(sums)
    if turn == count - 1:
        amx.release()


@routine
def _sum_int8(
    sums: Pointer, tokens: int, strip: Pointer, panel: Pointer, scaling: Pointers, column: int, start: int,
    words: int, ahead: Pointer, pace: int, turn: int, count: int, spare: Pointer,
) -> None:  # fmt: skip
    """AMX cannot scale its sums, so each group's go through memory to the vector registers."""
    if turn == 0:
        amx.configure()
    exact = scratch(HEIGHT * WIDTH)
    for at in range(0, tokens * WIDTH, LANES):
        store(sums + at, 0)
    for first in range(0, words, GROUP_WORDS):
        amx.zero_sums()
        for at in range(first, min(words, first + GROUP_WORDS), LANES):
            _prefetch_share(ahead + at * pace, pace)
            amx.add_int8_product(strip + (at - first), RECORD, panel + at * WIDTH, at & LANES)
        amx.store_sums(exact)
        for token in range(tokens):
            scale = strip[token * RECORD + SCALE]
            for at in (token * WIDTH, token * WIDTH + LANES):
                store(sums + at, load(sums + at) + _from_integers(load(exact + at)) * scale)
        strip = strip + HEIGHT * RECORD
    for at in range(0, tokens * WIDTH, LANES):
        store(sums + at, load(sums + at) * load(scaling[0] + column + at % WIDTH))
    if turn == count - 1:
        amx.release()


@instruction(VECTOR, VECTOR)
def _from_integers(builder: Builder, words: Value) -> Value:
    return builder.sitofp(builder.bitcast(words, WORDS), FLOATS)


@inlined
def _int8_panel_length(inputs: int) -> int:
    return (inputs + 4 * LANES - 1) // (4 * LANES) * LANES


AMX_BFLOAT16 = replace(BFLOAT16, name="amx bfloat16", sum_strip=_sum_bfloat16)
AMX_INT8 = replace(INT8, name="amx int8", panel_length=_int8_panel_length, sum_strip=_sum_int8)
