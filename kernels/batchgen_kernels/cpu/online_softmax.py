"""Updates some rows of attention with one chunk of keys, by the online softmax of FlashAttention.

A row's state has three parts. Its `base` is subtracted from each score before the exponential. Its `mass` is
the sum of the weights so far, spread over the lanes of a vector. Its `sums` are the weighted sum of values.
`places` holds the cache offset of each key of the chunk, and `ahead` those of the next chunk, to prefetch.

Many rows are updated in tiles, by two small matrix products, for which the keys are transposed. A few rows
are updated one by one, straight from the cache, because transposing would take longer than all the rest.
"""

import math

from batchgen_kernels.cpu.compiler import inlined
from batchgen_kernels.cpu.numba_types import Pointer, Vector
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import (
    add_gathered,
    add_outer,
    any_lane,
    exp,
    lane_numbers,
    largest,
    line_length,
    load,
    load_up_to,
    maximum,
    prefetch,
    scratch,
    splat,
    store,
    store_tile,
    totals,
    transpose,
    where,
    zero_tile,
)

CHUNK = 2 * LANES  # the keys in a chunk, which is also the width of a tile
HEIGHT = 4  # the rows in a tile
RUN = 4 * LANES  # how many of its sums a single row updates at a time

# A key's weight is exp(score - base). The base is raised only when a score exceeds it by this much, so most
# chunks need neither a maximum across the lanes nor a rescaling of the sums.
HEADROOM = 8.0

_tile_of_zeros, _lanes_of_zeros = zero_tile(HEIGHT), zero_tile(LANES // 2)


@inlined
def update_row(
    sums: Pointer, base: Pointer, mass: Pointer, query: Pointer, first: int, last: int,
    keys: Pointer, values: Pointer, places: Pointer, ahead: Pointer, fetches_keys: bool, fetches_values: bool,
    dim: int, softcap: float,
) -> None:  # fmt: skip
    """Update one row, which sees the chunk's keys from `first` to `last`."""
    weights = scratch(CHUNK)
    for half in range(0, CHUNK, LANES):
        tile = _lanes_of_zeros()
        for at in range(0, dim if half <= last else 0, LANES):
            tile = add_gathered(tile, load(query + at), keys + at, places + half)
        store(weights + half, totals(tile))
    _weigh(weights, sums, base, mass, first, last, dim, softcap)

    for column in range(0, dim, RUN):
        a = b = c = d = splat(0)
        for key in range(min(CHUNK, last + 1)):
            value, weight = values + places[key] + column, weights[key]
            a, b = a + weight * load(value), b + weight * load(value + LANES)
            c, d = c + weight * load(value + 2 * LANES), d + weight * load(value + 3 * LANES)
            if fetches_keys:
                _fetch_run(keys + ahead[key] + column, RUN)
            if fetches_values:
                _fetch_run(values + ahead[key] + column, RUN)
        for at, vector in enumerate((a, b, c, d)):
            place = sums + column + at * LANES
            store(place, load(place) + vector)


@inlined
def transpose_keys(transposed: Pointer, keys: Pointer, values: Pointer, places: Pointer, dim: int) -> None:
    """Transpose a chunk's keys, so that one vector can hold many keys' scores, and prefetch its values."""
    for key in range(0, CHUNK, LANES):
        for at in range(0, dim, LANES):
            transpose(transposed + at * CHUNK + key, CHUNK, keys + at, places + key, dim - at)
            for lane in range(LANES):
                prefetch(values + places[key + lane] + at)


@inlined
def update_tile(
    sums: Pointer, bases: Pointer, masses: Pointer, queries: Pointer, lowest: Pointer, highest: Pointer,
    start: int, transposed: Pointer, keys: Pointer, values: Pointer, places: Pointer, ahead: Pointer,
    fetches_keys: bool, dim: int, width: int, softcap: float,
) -> None:  # fmt: skip
    """Update HEIGHT rows, which are `width` apart, with the chunk that begins at position `start`."""
    count = 0
    for row in range(HEIGHT):
        count = max(count, min(CHUNK, highest[row] + 1 - start))
    if count == 0:
        return
    weights, products = scratch(HEIGHT * CHUNK), scratch(HEIGHT * CHUNK)
    tile = _tile_of_zeros()
    for at in range(dim):
        left, right = load(transposed + at * CHUNK), load(transposed + at * CHUNK + LANES)
        tile = add_outer(tile, queries + at, width, left, right)
    store_tile(weights, tile)
    for row in range(HEIGHT):
        _weigh(
            weights + row * CHUNK, sums + row * width, bases + row, masses + row * LANES,
            lowest[row] - start, highest[row] - start, width, softcap,
        )  # fmt: skip

    for column in range(0, dim, CHUNK):
        tile = _tile_of_zeros()
        for key in range(count):
            value = values + places[key] + column
            left = load_up_to(value, dim - column, 0)
            right = load_up_to(value + LANES, dim - column - LANES, 0)
            tile = add_outer(tile, weights + key, CHUNK, left, right)
            if fetches_keys:
                _fetch_run(keys + ahead[key] + column, CHUNK)
        store_tile(products, tile)
        for row in range(HEIGHT):
            for half in range(0, CHUNK, LANES):
                place = sums + row * width + column + half
                store(place, load(place) + load(products + row * CHUNK + half))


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
def _fetch_run(start: Pointer, count: int) -> None:
    for at in range(0, count, line_length(start)):
        prefetch(start + at)


@inlined
def _tanh(x: Vector) -> Vector:
    return 1 - 2 / (exp(2 * x) + 1)


@inlined
def _between(scores: Vector, first: int, last: int) -> Vector:
    return where((lane_numbers() >= first) & (lane_numbers() <= last), scores, -math.inf)
