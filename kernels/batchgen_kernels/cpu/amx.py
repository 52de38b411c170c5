"""The instructions of AMX, which multiplies small matrices in eight tile registers.

A register has 16 rows of 16 words, and a word holds one sum, two bfloat16s or four int8s. Four registers hold
the quarters of a tile of sums, two hold the upper and the lower half of a strip, and two hold the left and
the right half of a panel. So each register that is loaded is used twice.
"""

import ctypes
import struct
import sys
from functools import cache
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba import types
from numba.core import cgutils

from batchgen_kernels.cpu import processor
from batchgen_kernels.cpu.launch import IN_PARALLEL
from batchgen_kernels.cpu.numba_types import I8, I64, PointerType
from batchgen_kernels.cpu.simd import Address, call, instruction

SIDE = 16  # the rows of a register, and the words in a row
SUMS, INPUTS, WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)
# This is palette 1, then the bytes in a row of each register, and then each one's number of rows.
CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *8 * [4 * SIDE], *8 * [SIDE])
FIRST_ROWS = 48  # where those numbers of rows begin
# A panel is read again for each strip. So a strip is loaded with a hint that spares the first-level cache.
STRIP_LOAD, PANEL_LOAD = "tileloaddt164", "tileloadd64"
SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA = 158, 0x1023, 18


def is_supported() -> bool:
    """Return whether this process may use AMX. Without this call, Linux ends it at the first instruction."""
    features = all(map(processor.has, ("amx-bf16", "amx-int8", "avx512bw", "avx512vnni", "avx512bf16")))
    return features and IN_PARALLEL is not None and sys.platform == "linux" and _request_permission()


@cache
def _request_permission() -> bool:
    """The permission covers all of the process's threads, including those that already run."""
    arguments = map(ctypes.c_long, (SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


def emit(builder: Builder, name: str, *operands: Value) -> None:
    call(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


def _rows_at(builder: Builder, address: Address, offset: int, stride: int) -> tuple[Value, Value]:
    """Return the operands for rows that begin `offset` words after `address`, and are `stride` apart."""
    return builder.bitcast(builder.gep(address[0], [I64(offset)]), I8.as_pointer()), I64(4 * stride)


@instruction(types.none, types.int64)
def configure(builder: Builder, tokens: Value) -> None:
    """Give this thread's registers their shapes. With few tokens they get fewer rows, which saves time."""
    whole = cgutils.alloca_once_value(builder, cgutils.make_bytearray(CONFIGURATION))
    place = builder.bitcast(whole, I8.as_pointer())
    rows = builder.select(builder.icmp_signed("<", tokens, I64(SIDE)), builder.trunc(tokens, I8), I8(SIDE))
    for register in (*SUMS[0], INPUTS[0]):
        builder.store(rows, builder.gep(place, [I64(FIRST_ROWS + register)]))
    emit(builder, "ldtilecfg", place)


@instruction(types.none)
def release(builder: Builder) -> None:
    """Undo `configure`, so that a switch to another thread need not save the registers' 8 KiB."""
    emit(builder, "tilerelease")


@instruction(types.none)
def zero_sums(builder: Builder) -> None:
    for register in (*SUMS[0], *SUMS[1]):
        emit(builder, "tilezero", I8(register))


@instruction(types.none, PointerType, types.boolean)
def store_sums(builder: Builder, target: Address, both_halves: Value) -> None:
    """Write the sums as [2 * SIDE, 2 * SIDE], or only their upper half."""

    def store_half(half: int) -> None:
        for side, register in enumerate(SUMS[half]):
            corner = (half * 2 * SIDE + side) * SIDE
            emit(builder, "tilestored64", I8(register), *_rows_at(builder, target, corner, 2 * SIDE))

    store_half(0)
    with builder.if_then(both_halves):
        store_half(1)


def _product(name: str) -> Any:
    @instruction(types.none, PointerType, PointerType, types.boolean)
    def add_product(builder: Builder, strip: Address, panel: Address, both_halves: Value) -> None:
        """Add the product of [2 * SIDE, SIDE] words of a strip and [SIDE, 2 * SIDE] words of a panel."""
        emit(builder, STRIP_LOAD, I8(INPUTS[0]), *_rows_at(builder, strip, 0, SIDE))
        for side, register in enumerate(WEIGHTS):
            emit(builder, PANEL_LOAD, I8(register), *_rows_at(builder, panel, side * SIDE, 2 * SIDE))
            emit(builder, name, I8(SUMS[0][side]), I8(INPUTS[0]), I8(register))
        with builder.if_then(both_halves):
            emit(builder, STRIP_LOAD, I8(INPUTS[1]), *_rows_at(builder, strip, SIDE * SIDE, SIDE))
            for sums, register in zip(SUMS[1], WEIGHTS, strict=True):
                emit(builder, name, I8(sums), I8(INPUTS[1]), I8(register))

    return add_product


add_bfloat16_product, add_int8_product = _product("tdpbf16ps"), _product("tdpbssd")
