"""The update of online_softmax.py for many rows, with both matrix products on AMX.

It needs a KV cache in bfloat16, and rounds the queries and the weights to that type, as a GPU does. Those two
take the place of a product's strips in gemm_amx.py, and the keys and values take the place of its panels.
"""

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba import types

from batchgen_kernels.cpu import amx
from batchgen_kernels.cpu.amx import SIDE
from batchgen_kernels.cpu.compiler import inlined
from batchgen_kernels.cpu.gemm_amx import HEIGHT, round_to_words
from batchgen_kernels.cpu.numba_types import F32, I16, Pointer, PointerType, constant
from batchgen_kernels.cpu.online_softmax import CHUNK, add_to_sums, keys_seen, weigh_rows
from batchgen_kernels.cpu.simd import (
    WORDS,
    Address,
    instruction,
    integer_scratch,
    prefetch_all,
    scratch,
    transpose,
)

BLOCK = HEIGHT * SIDE  # the words that one step of a product takes from a strip, and from a panel


@inlined
def pack_queries(strips: Pointer, queries: Pointer, rows: int, dim: int) -> None:
    for row in range(rows):
        strip = strips + row // HEIGHT * HEIGHT * (dim // 2)
        for at in range(0, dim // 2, SIDE):
            round_to_words(strip + at * HEIGHT + row % HEIGHT * SIDE, queries + row * dim + 2 * at, 2 * SIDE)


@inlined
def update_on_amx(
    sums: Pointer, bases: Pointer, masses: Pointer, strips: Pointer, lowest: Pointer, highest: Pointer,
    rows: int, start: int, panels: Pointer, keys: Pointer, values: Pointer, places: Pointer, ahead: Pointer,
    dim: int, softcap: float,
) -> None:  # fmt: skip
    """Update all rows with the chunk that begins at position `start`. `panels` has room for that chunk."""
    words = dim // 2
    value_panels = panels + words * CHUNK
    _pack_chunk(panels, value_panels, keys, values, places, ahead, dim)
    tile, weights = scratch(HEIGHT * CHUNK), scratch(BLOCK)
    for first in range(0, rows, HEIGHT):
        count, own_sums = min(HEIGHT, rows - first), sums + first * dim
        if keys_seen(highest + first, count, start) == 0:
            continue
        amx.zero_sums()
        for at in range(0, words, SIDE):
            amx.add_bfloat16_product(strips + first * words + at * HEIGHT, panels + at * CHUNK, count > SIDE)
        amx.store_sums(tile, count > SIDE)
        weigh_rows(
            tile, own_sums, bases + first, masses + first * SIDE, lowest + first, highest + first,
            start, count, dim, softcap,
        )  # fmt: skip
        for row in range(count):
            round_to_words(weights + row * SIDE, tile + row * CHUNK, CHUNK)
        for column in range(0, dim, CHUNK):
            amx.zero_sums()
            amx.add_bfloat16_product(weights, value_panels + column * SIDE, count > SIDE)
            amx.store_sums(tile, count > SIDE)
            add_to_sums(own_sums + column, dim, tile, count)


@inlined
def _pack_chunk(
    key_panel: Pointer, value_panels: Pointer, keys: Pointer, values: Pointer, places: Pointer,
    ahead: Pointer, dim: int,
) -> None:  # fmt: skip
    """Write the keys as [dim / 2, CHUNK] words, and the values as [dim / CHUNK, CHUNK / 2, CHUNK] words."""
    starts = integer_scratch(CHUNK)
    for key in range(CHUNK):
        starts[key] = places[key] // 2
    for half in range(0, CHUNK, SIDE):
        for at in range(0, dim // 2, SIDE):
            transpose(key_panel + at * CHUNK + half, CHUNK, _as_words(keys) + at, starts + half, SIDE)
            for key in range(half, half + SIDE):
                prefetch_all(keys + ahead[key] + 2 * at, 2 * SIDE)
    for key in range(0, CHUNK, 2):
        for at in range(0, dim, SIDE):
            target = value_panels + at // CHUNK * BLOCK + key * SIDE + at % CHUNK
            _interleave(target, values + places[key] + at, values + places[key + 1] + at)
        prefetch_all(values + ahead[key], dim)
        prefetch_all(values + ahead[key + 1], dim)


@instruction(PointerType("float32"), PointerType)
def _as_words(builder: Builder, address: Address) -> Value:
    return builder.bitcast(address[0], F32.as_pointer())


@instruction(types.none, PointerType, PointerType, PointerType)
def _interleave(builder: Builder, target: Address, first: Address, second: Address) -> None:
    """Write SIDE words, each of which holds an element of `first` and one of `second`."""
    halves = (builder.bitcast(each[0], ir.VectorType(I16, SIDE).as_pointer()) for each in (first, second))
    lower, upper = (builder.zext(builder.load(each, align=1), WORDS) for each in halves)
    words = builder.or_(lower, builder.shl(upper, constant(WORDS, 16)))
    builder.store(words, builder.bitcast(target[0], WORDS.as_pointer()), align=1)
