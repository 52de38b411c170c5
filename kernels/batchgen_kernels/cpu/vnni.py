"""The SIMD instructions of the int8 product. Here a vector's lane may hold an int32 or four bytes.

VNNI and Arm's `sdot` multiply four pairs of bytes in each lane. AVX2's own product of bytes saturates, so
there the numbers are widened to 16 bits, and multiplied two pairs at a time. All give the same exact sums.
"""

from collections.abc import Iterator
from itertools import cycle

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba import types

from batchgen_kernels.cpu.numba_types import FLOATS, I8, I16, I32, I64, VECTOR, PointerType, constant, shuffle
from batchgen_kernels.cpu.processor import LANES, has
from batchgen_kernels.cpu.simd import WORDS, Address, call, instruction, multiply_add
from batchgen_kernels.cpu.tiles import broadcast_rows

SDOT = has("dotprod")
WIDENS = has("avx2") and not has("avx512vnni" if LANES == 16 else "avxvnni")
SPREAD = 2 if WIDENS else 1  # the words that four rounded inputs take
EXCESS = 0 if SDOT else 128  # This is added to each weight, since x86 needs one side to be unsigned.
BYTES, SHORTS = ir.VectorType(I8, LANES), ir.VectorType(I16, 2 * LANES)


@instruction(VECTOR, PointerType, types.int64, VECTOR)
def store_rounded(builder: Builder, target: Address, stride: Value, vector: Value) -> Value:
    """Round each lane, write it as a signed byte, and return the rounded numbers.

    If they are widened, each four are written in the order 0, 2, 1, 3, to match `add_half_dots`.
    The words are `stride` apart, which must be 1 on x86.
    """
    shift = constant(FLOATS, 1.5 * 2**23)  # adding it rounds, and leaves the integer in the lowest bits
    shifted = builder.fadd(vector, shift)
    lowest = builder.trunc(builder.bitcast(shifted, WORDS), ir.VectorType(I16, LANES) if WIDENS else BYTES)
    if WIDENS:
        order = [first + at for first in range(0, LANES, 4) for at in (0, 2, 1, 3)]
        lowest = shuffle(builder, lowest, lowest, order)
    for at, part in enumerate(_in_fours(builder, lowest) if SDOT else [lowest]):
        place = builder.gep(target[0], [builder.mul(stride, I64(at))])
        builder.store(part, builder.bitcast(place, part.type.as_pointer()), align=1)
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
    """Like `add_outer`, but each product is a dot product of four inputs and four weights, all bytes."""
    inputs = _rows_in_pairs(builder, tile, column) if SDOT else broadcast_rows(builder, tile, column, stride)
    triples = zip(tile, cycle((left, right)), list(inputs))
    sums = (add_dot(builder, *(builder.bitcast(each, WORDS) for each in triple)) for triple in triples)
    return [builder.bitcast(each, FLOATS) for each in sums]


@instruction(lambda tile, *others: tile, tuple, PointerType, types.int64, VECTOR, VECTOR, types.int16)
def add_half_dots(
    builder: Builder, tile: list[Value], column: Address, stride: Value, left: Value, right: Value, odd: Value
) -> list[Value]:
    """Do half of `add_dots` in 16 bits: the even bytes of `left` and `right`, or the odd ones."""
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    is_odd, pairs = builder.icmp_signed("!=", odd, I16(0)), []
    for words in (left, right):
        both = builder.bitcast(words, SHORTS)
        upper, lower = builder.lshr(both, constant(SHORTS, 8)), builder.and_(both, constant(SHORTS, 255))
        pairs.append(builder.select(is_odd, upper, lower))
    sums = []
    for earlier, weights, inputs in zip(tile, cycle(pairs), broadcast_rows(builder, tile, column, stride)):
        products = call(builder, name, WORDS, weights, builder.bitcast(inputs, SHORTS))
        sums.append(builder.bitcast(builder.add(builder.bitcast(earlier, WORDS), products), FLOATS))
    return sums


def add_dot(builder: Builder, sums: Value, weights: Value, inputs: Value) -> Value:
    if not SDOT:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, weights, inputs)
    halves = []
    for earlier, *pair in zip(*(_in_fours(builder, each) for each in (sums, weights, inputs)), strict=True):
        factors = (builder.bitcast(each, ir.VectorType(I8, 16)) for each in pair)
        halves.append(call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", earlier.type, earlier, *factors))
    return shuffle(builder, halves[0], halves[1], list(range(LANES)))


def _in_fours(builder: Builder, vector: Value) -> list[Value]:
    """Cut a vector into parts of four lanes. Four words fill one of Arm's registers."""
    return [shuffle(builder, vector, vector, list(range(at, at + 4))) for at in range(0, LANES, 4)]


def _rows_in_pairs(builder: Builder, tile: list[Value], column: Address) -> Iterator[Value]:
    """Do what `broadcast_rows` does with a stride of 1, but load two rows at once.

    `sdot` can then take its inputs from a lane of that register. Of a single row's load, LLVM would make a
    broadcast, which occupies the same execution units as `sdot`.
    """
    pairs = builder.bitcast(column[0], ir.VectorType(I32, 2).as_pointer())
    for at in range(len(tile) // 4):
        pair = builder.load(builder.gep(pairs, [I64(at)]), align=4)
        yield from (shuffle(builder, pair, pair, [row] * LANES) for row in (0, 0, 1, 1))


@instruction(types.none, PointerType, tuple, PointerType, types.int64)
def add_scaled(builder: Builder, target: Address, tile: list[Value], column: Address, stride: Value) -> None:
    """Add the tile's integers to the floats at `target`, with each row r scaled by column[r * stride]."""
    scales = broadcast_rows(builder, tile, column, stride)
    for at, (vector, scale) in enumerate(zip(tile, scales, strict=True)):
        place = builder.bitcast(builder.gep(target[0], [I64(at * LANES)]), FLOATS.as_pointer())
        terms = builder.sitofp(builder.bitcast(vector, WORDS), FLOATS), scale, builder.load(place, align=1)
        builder.store(multiply_add(builder, *terms), place, align=1)
