"""The instructions of the int8 product. In these, a lane of a vector may hold an int32 or four bytes."""

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba import types

from batchgen_kernels.cpu.numba_types import FLOATS, I8, I32, I64, VECTOR, PointerType, broadcast, constant
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import WORDS, Address, call, instruction

BYTES = ir.VectorType(I8, LANES)


@instruction(VECTOR, PointerType, VECTOR)
def store_rounded(builder: Builder, target: Address, vector: Value) -> Value:
    """Write each lane as a signed byte, and give the rounded numbers."""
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
    """A tile of that size whose row r is column[r * stride] throughout."""
    return _spread(builder, tile, column, stride)


@instruction(lambda tile, *others: tile, tuple, PointerType, types.int64, VECTOR, VECTOR)
def add_dots(
    builder: Builder, tile: list[Value], column: Address, stride: Value, left: Value, right: Value
) -> list[Value]:
    """`add_outer`, where a product is that of four signed bytes of the column and four unsigned ones."""
    triples = zip(tile, [left, right] * (len(tile) // 2), _spread(builder, tile, column, stride), strict=True)
    sums = (add_dot(builder, *(builder.bitcast(each, WORDS) for each in triple)) for triple in triples)
    return [builder.bitcast(each, FLOATS) for each in sums]


def add_dot(builder: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, unsigned, signed)


@instruction(types.none, PointerType, tuple, PointerType, types.int64)
def add_scaled(builder: Builder, target: Address, tile: list[Value], column: Address, stride: Value) -> None:
    """The floats of a stored tile gain this one's integers, those of row r times column[r * stride]."""
    for at, (vector, scale) in enumerate(zip(tile, _spread(builder, tile, column, stride), strict=True)):
        place = builder.bitcast(builder.gep(target[0], [I64(at * LANES)]), FLOATS.as_pointer())
        terms = builder.sitofp(builder.bitcast(vector, WORDS), FLOATS), scale, builder.load(place, align=1)
        builder.store(call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *terms), place, align=1)


def _spread(builder: Builder, tile: list[Value], column: Address, stride: Value) -> list[Value]:
    places = (builder.gep(column[0], [builder.mul(stride, I64(row))]) for row in range(len(tile) // 2))
    return [vector for place in places for vector in [broadcast(builder, builder.load(place))] * 2]
