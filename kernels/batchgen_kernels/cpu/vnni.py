"""The SIMD instructions of the int8 product. Here a vector's lane may hold an int32 or four bytes."""

from itertools import cycle

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba import types

from batchgen_kernels.cpu.numba_types import FLOATS, I8, I32, I64, VECTOR, PointerType, constant
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import WORDS, Address, broadcast_rows, call, instruction, multiply_add

BYTES = ir.VectorType(I8, LANES)


@instruction(VECTOR, PointerType, VECTOR)
def store_rounded(builder: Builder, target: Address, vector: Value) -> Value:
    """Round each lane, write it as a signed byte, and return the rounded numbers."""
    shift = constant(FLOATS, 1.5 * 2**23)  # adding it rounds, and leaves the integer in the lowest bits
    shifted = builder.fadd(vector, shift)
    lowest = builder.trunc(builder.bitcast(shifted, WORDS), BYTES)
    builder.store(lowest, builder.bitcast(target[0], BYTES.as_pointer()), align=1)
    return builder.fsub(shifted, shift)


@instruction(types.none, PointerType, types.int32)
def store_integer(builder: Builder, target: Address, number: Value) -> None:
    builder.store(number, builder.bitcast(target[0], I32.as_pointer()))


@instruction(lambda tile, *others: tile, tuple, PointerType, types.int64)
def fill_rows(builder: Builder, tile: list[Value], column: Address, stride: Value) -> list[Value]:
    """Return a tile of the same size, whose row r is filled with column[r * stride]."""
    return list(broadcast_rows(builder, tile, column, stride))


@instruction(lambda tile, *others: tile, tuple, PointerType, types.int64, VECTOR, VECTOR)
def add_dots(
    builder: Builder, tile: list[Value], column: Address, stride: Value, left: Value, right: Value
) -> list[Value]:
    """Like `add_outer`, but each product is a dot product of four signed bytes and four unsigned ones."""
    triples = zip(tile, cycle((left, right)), list(broadcast_rows(builder, tile, column, stride)))
    sums = (add_dot(builder, *(builder.bitcast(each, WORDS) for each in triple)) for triple in triples)
    return [builder.bitcast(each, FLOATS) for each in sums]


def add_dot(builder: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, unsigned, signed)


@instruction(types.none, PointerType, tuple, PointerType, types.int64)
def add_scaled(builder: Builder, target: Address, tile: list[Value], column: Address, stride: Value) -> None:
    """Add the tile's integers to the floats at `target`, with each row r scaled by column[r * stride]."""
    scales = list(broadcast_rows(builder, tile, column, stride))  # read before any store, which could alias
    for at, (vector, scale) in enumerate(zip(tile, scales, strict=True)):
        place = builder.bitcast(builder.gep(target[0], [I64(at * LANES)]), FLOATS.as_pointer())
        terms = builder.sitofp(builder.bitcast(vector, WORDS), FLOATS), scale, builder.load(place, align=1)
        builder.store(multiply_add(builder, *terms), place, align=1)
