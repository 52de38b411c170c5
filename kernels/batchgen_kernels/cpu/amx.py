"""The instructions of AMX, which multiplies small matrices in eight tile registers.

A register has up to 16 rows of 16 words, and a word holds one sum, two bfloat16s or four int8s. Two registers
hold the left and the right half of gemm.py's tile of sums. The other six form two sets of factors. The
processor does not rename these registers, so one set is loaded while the other is being multiplied.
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
from batchgen_kernels.cpu.gemm import HEIGHT, WIDTH
from batchgen_kernels.cpu.launch import IN_PARALLEL
from batchgen_kernels.cpu.numba_types import I8, I64, PointerType
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import Address, call, instruction

SUMS = (0, 1)
FACTORS = ((2, 3, 4), (5, 6, 7))  # a strip's words, and the left and the right half of a panel's
ROWS = (HEIGHT, HEIGHT, *2 * (HEIGHT, LANES, LANES))
# This is palette 1, then the bytes in a row of each register, and then each one's number of rows.
CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *8 * [4 * LANES], *ROWS)
SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA = 158, 0x1023, 18


def is_supported() -> bool:
    """Return whether this process may use AMX. Without this call, Linux ends it at the first instruction."""
    features = all(map(processor.has, ("amx-bf16", "amx-int8", "avx512bw", "avx512vnni")))
    return features and IN_PARALLEL is not None and sys.platform == "linux" and _request_permission()


@cache
def _request_permission() -> bool:
    """The permission covers all of the process's threads, including those that already run."""
    arguments = map(ctypes.c_long, (SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


def emit(builder: Builder, name: str, *operands: Value) -> None:
    call(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


def _rows_at(builder: Builder, address: Address, offset: int, stride: Value) -> tuple[Value, Value]:
    """Return the operands for rows that begin `offset` words after `address`, and are `stride` apart."""
    start = builder.gep(address[0], [I64(offset)])
    return builder.bitcast(start, I8.as_pointer()), builder.mul(stride, I64(4))


@instruction(types.none)
def configure(builder: Builder) -> None:
    """Give this thread's registers their shapes."""
    place = cgutils.alloca_once_value(builder, cgutils.make_bytearray(CONFIGURATION))
    emit(builder, "ldtilecfg", builder.bitcast(place, I8.as_pointer()))


@instruction(types.none)
def release(builder: Builder) -> None:
    """Undo `configure`, so that a switch to another thread need not save the registers' 8 KiB."""
    emit(builder, "tilerelease")


@instruction(types.none)
def zero_sums(builder: Builder) -> None:
    for register in SUMS:
        emit(builder, "tilezero", I8(register))


@instruction(types.none, PointerType)
def store_sums(builder: Builder, target: Address) -> None:
    """Write the sums as [HEIGHT, WIDTH]."""
    for half, register in enumerate(SUMS):
        emit(builder, "tilestored64", I8(register), *_rows_at(builder, target, half * LANES, I64(WIDTH)))


def _product(name: str) -> Any:
    @instruction(types.none, PointerType, types.int64, PointerType, types.boolean)
    def add_product(builder: Builder, strip: Address, stride: Value, panel: Address, odd: Value) -> None:
        """Add the product of [HEIGHT, LANES] words and [LANES, WIDTH] words. `odd` chooses the registers."""
        with builder.if_else(odd) as branches:
            for branch, (inputs, *weights) in zip(branches, FACTORS, strict=True):
                with branch:
                    emit(builder, "tileloadd64", I8(inputs), *_rows_at(builder, strip, 0, stride))
                    for half, register in enumerate(weights):
                        rows = _rows_at(builder, panel, half * LANES, I64(WIDTH))
                        emit(builder, "tileloadd64", I8(register), *rows)
                        emit(builder, name, I8(SUMS[half]), I8(inputs), I8(register))

    return add_product


add_bfloat16_product, add_int8_product = _product("tdpbf16ps"), _product("tdpbssd")
