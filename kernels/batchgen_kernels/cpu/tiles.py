"""The instructions on tiles, which hold sums of a matrix product in registers.

A tile is a tuple of vectors, whose row r is vectors 2r and 2r + 1.
"""

from collections.abc import Iterator
from itertools import cycle

from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba import types

from batchgen_kernels.cpu.numba_types import FLOATS, I64, VECTOR, PointerType, broadcast, constant
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import Address, emit_load, instruction, multiply_add, vector_at


@instruction(lambda rows: types.UniTuple(VECTOR, 2 * rows.literal_value), int)
def zero_tile(builder: Builder, rows: int) -> list[Value]:
    return [constant(FLOATS, 0.0)] * (2 * rows)


@instruction(lambda tile, *others: tile, tuple, PointerType, types.int64, VECTOR, VECTOR)
def add_outer(
    builder: Builder, tile: list[Value], column: Address, stride: Value, left: Value, right: Value
) -> list[Value]:
    """Add column[r * stride] * (left, right) to each row r of the tile."""
    terms = zip(broadcast_rows(builder, tile, column, stride), cycle((left, right)), tile)
    return [multiply_add(builder, *each) for each in terms]


def broadcast_rows(builder: Builder, tile: list[Value], column: Address, stride: Value) -> Iterator[Value]:
    """Yield the vectors of a tile like `tile`, whose row r is filled with column[r * stride]."""
    for row in range(len(tile) // 2):
        vector = broadcast(builder, builder.load(builder.gep(column[0], [builder.mul(stride, I64(row))])))
        yield from (vector, vector)


@instruction(types.none, PointerType, types.int64, tuple)
def store_rows(builder: Builder, target: Address, stride: Value, tile: list[Value]) -> None:
    """Write the rows `stride` apart, as float32s."""
    _store_rows(builder, target, stride, tile)


@instruction(types.none, PointerType, tuple)
def store_tile(builder: Builder, target: Address, tile: list[Value]) -> None:
    """Write the rows one after another."""
    _store_rows(builder, target, I64(2 * LANES), tile)


def _store_rows(builder: Builder, target: Address, stride: Value, tile: list[Value]) -> None:
    for at, vector in enumerate(tile):
        offset = builder.add(builder.mul(stride, I64(at // 2)), I64(at % 2 * LANES))
        builder.store(vector, vector_at(builder, builder.gep(target[0], [offset])), align=1)


@instruction(lambda tile, *others: tile, tuple, PointerType, types.int64, VECTOR, VECTOR)
def add_lanewise(
    builder: Builder, tile: list[Value], rows: Address, stride: Value, left: Value, right: Value
) -> list[Value]:
    """Add load(rows + r * stride) * (left, right) to each row r of the tile."""
    sums = []
    for row in range(len(tile) // 2):
        vector = emit_load(builder, (builder.gep(rows[0], [builder.mul(stride, I64(row))]), rows[1]))
        sums += [
            multiply_add(builder, vector, *each) for each in zip((left, right), tile[2 * row :], strict=False)
        ]
    return sums
