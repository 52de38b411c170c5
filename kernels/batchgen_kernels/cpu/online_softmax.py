"""Updates some rows of attention with one chunk of keys, by the online softmax of FlashAttention.

A row's state has three parts. Its `base` is subtracted from each score before the exponential. Its `mass` is
the sum of the weights so far, spread over the lanes of a vector. Its `sums` are the weighted sum of values.
`places` holds the cache offset of each key of the chunk, and `ahead` those of the next chunk, to prefetch.

Rows are updated in tiles, by two small matrix products, so that they share each key and value that is loaded.
For many rows the keys are transposed first. A few rows read them straight from the cache, because transposing
would take longer than all the rest.
"""

import math

from batchgen_kernels.cpu.compiler import inlined
from batchgen_kernels.cpu.numba_types import Pointer, Tile, Vector
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import (
    any_lane,
    exp,
    lane_numbers,
    largest,
    load,
    load_up_to,
    maximum,
    prefetch_all,
    scratch,
    store,
    totals,
    transpose,
    where,
)
from batchgen_kernels.cpu.tiles import add_lanewise, add_outer, store_rows, store_tile, zero_tile

CHUNK = 2 * LANES  # the keys in a chunk, which is also the width of a tile
HEIGHT = 4  # the most rows in a tile

# A key's weight is exp(score - base). The base is raised only when a score exceeds it by this much, so most
# chunks need neither a maximum across the lanes nor a rescaling of the sums.
HEADROOM = 8.0


@inlined
def update_from_cache(
    zeros: Tile, sums: Pointer, bases: Pointer, masses: Pointer, queries: Pointer,
    lowest: Pointer, highest: Pointer, start: int, keys: Pointer, values: Pointer,
    places: Pointer, ahead: Pointer, dim: int, width: int, softcap: float,
) -> None:  # fmt: skip
    """Update a tile's rows, which are `width` apart, with the chunk that begins at position `start`."""
    rows = len(zeros) // 2
    count = keys_seen(highest, rows, start)
    weights, terms = scratch(rows * CHUNK), scratch(rows * CHUNK * LANES)  # A score is the total of a vector.
    for key in range(0, count, 2):
        tile, left, right = zeros, keys + places[key], keys + places[key + 1]
        for at in range(0, dim, LANES):
            tile = add_lanewise(tile, queries + at, width, load(left + at), load(right + at))
        store_rows(terms + key * LANES, CHUNK * LANES, tile)
        prefetch_all(keys + ahead[key], dim)
        prefetch_all(keys + ahead[key + 1], dim)
    for half in range(0, count, LANES):
        for row in range(rows):
            store(weights + row * CHUNK + half, totals(terms + (row * CHUNK + half) * LANES))
    weigh_rows(weights, sums, bases, masses, lowest, highest, start, rows, width, softcap)
    _add_values(zeros, sums, weights, count, values, places, values, ahead, dim, width)
    for key in range(count, CHUNK):
        prefetch_all(keys + ahead[key], dim)
        prefetch_all(values + ahead[key], dim)


@inlined
def transpose_keys(transposed: Pointer, keys: Pointer, places: Pointer, dim: int) -> None:
    """Transpose a chunk's keys, so that one vector can hold many keys' scores."""
    for key in range(0, CHUNK, LANES):
        for at in range(0, dim, LANES):
            count = LANES if dim % LANES == 0 else dim - at
            transpose(transposed + at * CHUNK + key, CHUNK, keys + at, places + key, count)


@inlined
def update_from_transposed(
    sums: Pointer, bases: Pointer, masses: Pointer, queries: Pointer, lowest: Pointer, highest: Pointer,
    start: int, transposed: Pointer, fetched: Pointer, values: Pointer, places: Pointer, ahead: Pointer,
    dim: int, width: int, softcap: float,
) -> None:  # fmt: skip
    """Do the same for HEIGHT rows and transposed keys. `fetched` is the keys or the values, to prefetch."""
    count = keys_seen(highest, HEIGHT, start)
    if count == 0:
        return
    weights, tile = scratch(HEIGHT * CHUNK), zero_tile(HEIGHT)
    for at in range(dim):
        left, right = load(transposed + at * CHUNK), load(transposed + at * CHUNK + LANES)
        tile = add_outer(tile, queries + at, width, left, right)
    store_tile(weights, tile)
    weigh_rows(weights, sums, bases, masses, lowest, highest, start, HEIGHT, width, softcap)
    _add_values(zero_tile(HEIGHT), sums, weights, count, values, places, fetched, ahead, dim, width)


@inlined
def keys_seen(highest: Pointer, rows: int, start: int) -> int:
    count = 0
    for row in range(rows):
        count = max(count, min(CHUNK, highest[row] + 1 - start))
    return count


@inlined
def _add_values(
    zeros: Tile, sums: Pointer, weights: Pointer, count: int, values: Pointer, places: Pointer,
    fetched: Pointer, ahead: Pointer, dim: int, width: int,
) -> None:  # fmt: skip
    products = scratch(len(zeros) * LANES)
    for column in range(0, dim, CHUNK):
        tile, size = zeros, CHUNK if dim % CHUNK == 0 else dim - column  # The first case needs no branches.
        for key in range(count):
            value = values + places[key] + column
            left, right = load_up_to(value, size, 0), load_up_to(value + LANES, size - LANES, 0)
            tile = add_outer(tile, weights + key, CHUNK, left, right)
            prefetch_all(fetched + ahead[key] + column, CHUNK)
        store_tile(products, tile)
        add_to_sums(sums + column, width, products, len(zeros) // 2)


@inlined
def add_to_sums(sums: Pointer, width: int, products: Pointer, rows: int) -> None:
    for row in range(rows):
        for half in range(0, CHUNK, LANES):
            place = sums + row * width + half
            store(place, load(place) + load(products + row * CHUNK + half))


@inlined
def weigh_rows(
    scores: Pointer, sums: Pointer, bases: Pointer, masses: Pointer, lowest: Pointer, highest: Pointer,
    start: int, rows: int, width: int, softcap: float,
) -> None:  # fmt: skip
    for row in range(rows):
        _weigh(
            scores + row * CHUNK, sums + row * width, bases + row, masses + row * LANES,
            lowest[row] - start, highest[row] - start, width, softcap,
        )  # fmt: skip


@inlined
def _weigh(
    scores: Pointer,
    sums: Pointer,
    base: Pointer,
    mass: Pointer,
    first: int,
    last: int,
    width: int,
    softcap: float,
) -> None:
    """Turn a row's scores into weights, and add those to its mass."""
    left, right, before = load(scores), load(scores + LANES), load(mass)
    if softcap:
        left, right = softcap * _tanh(left * (1 / softcap)), softcap * _tanh(right * (1 / softcap))
    if first > 0 or last < CHUNK - 1:
        left, right = _between(left, first, last), _between(right, first - LANES, last - LANES)
    if any_lane(maximum(left, right) > base[0] + HEADROOM):
        peak = largest(maximum(left, right))
        decay = exp(base[0] - peak)
        base[0], before = peak, before * decay
        for at in range(0, width, LANES):
            store(sums + at, load(sums + at) * decay)
    left, right = exp(left - base[0]), exp(right - base[0])
    store(mass, before + left + right)
    store(scores, left)
    store(scores + LANES, right)


@inlined
def _tanh(x: Vector) -> Vector:
    return 1 - 2 / (exp(2 * x) + 1)


@inlined
def _between(scores: Vector, first: int, last: int) -> Vector:
    return where((lane_numbers() >= first) & (lane_numbers() <= last), scores, -math.inf)
