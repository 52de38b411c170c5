"""Paged attention. A task is one span for one KV head.

Its rows are the span's queries times the query heads that share that KV head. It walks the keys a chunk
at a time. The chunk comes from its blocks once, and while it is in the first-level cache every row is folded
with it, by two small matrix products and an online softmax. Prompts, shared keys and single tokens differ
only in the number of rows.
"""

import math

import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.launch import Kernel
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import (
    add_outer,
    any_lane,
    exp,
    integer_scratch,
    lane_numbers,
    largest,
    load,
    load_up_to,
    maximum,
    prefetch,
    scratch,
    splat,
    store,
    store_tile,
    store_up_to,
    total,
    transpose,
    where,
    zero_tile,
)
from batchgen_kernels.cpu.values import Pointer, Vector
from batchgen_kernels.interface import SPAN_FIELDS, Batch, PagedKV, SpanShape

CHUNK = 2 * LANES  # keys at a time, and the width of a tile
HEIGHT = 4  # of a tile
ROWS = 96  # most in one pass over the keys
FIELDS = len(SPAN_FIELDS)

# A key's weight is exp(score - base). The base follows a row's highest score only when that is this far
# ahead, so that most chunks need neither a maximum across the lanes nor a rescaling of the sums.
HEADROOM = 8.0
LOWEST = -(2.0**127)  # the base of a row that has seen no key: -inf - -inf would be NaN

_zeros = zero_tile(HEIGHT)


def span_shape(group: int) -> SpanShape:
    return SpanShape(wide=max(1, ROWS // group), narrow=1, min_shared=16)


def attend(
    queries: Tensor, cache: PagedKV, batch: Batch, scale: float, window: int, softcap: float
) -> Tensor:
    tokens, heads, dim = queries.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    if queries.stride()[1:] != (dim, 1):
        queries = queries.contiguous()
    out = torch.empty(tokens, heads * dim, dtype=queries.dtype)
    for launch in batch.launches:
        if count := int(launch.count.item()):
            _attend(
                count * kv_heads, launch.spans.contiguous(), queries, queries.stride(0), out,
                heads, kv_heads, dim, cache.keys, cache.values, block_size,
                batch.tables, batch.tables.stride(0), batch.positions,
                batch.partial, batch.partial_lse, scale, window, softcap,
            )  # fmt: skip
    return out


@Kernel
def _attend(
    task: int, spans: Pointer, queries: Pointer, stride: int, out: Pointer,
    heads: int, kv_heads: int, dim: int, keys: Pointer, values: Pointer, block_size: int,
    tables: Pointer, table_width: int, positions: Pointer,
    partial: Pointer, partial_lse: Pointer, scale: float, window: int, softcap: float,
) -> None:  # fmt: skip
    span, kv_head, group = spans + task // kv_heads * FIELDS, task % kv_heads, heads // kv_heads
    query, count, table, source, target = span[0], span[1], tables + span[2] * table_width, span[5], span[6]
    keys, values = keys + kv_head * block_size * dim, values + kv_head * block_size * dim
    width = (dim + CHUNK - 1) // CHUNK * CHUNK  # of a head in scratch memory
    scaled, sums = scratch(ROWS * width), scratch(ROWS * width)  # [row, width]
    bases, masses = scratch(ROWS), scratch(ROWS * LANES)  # a row's mass is the total of its vector
    lowest, highest = integer_scratch(ROWS), integer_scratch(ROWS)  # the keys that a row sees
    places, next_places = integer_scratch(CHUNK), integer_scratch(CHUNK)
    turned = scratch(width * CHUNK)  # [dim, CHUNK]: a chunk's keys

    for first in range(0, count * group, ROWS):
        rows = min(ROWS, count * group - first)
        start, end = span[4], span[3]  # these widen to the keys that some row sees
        for row in range((rows + HEIGHT - 1) // HEIGHT * HEIGHT):
            token, head = divmod(first + min(row, rows - 1), group)  # spare rows repeat the last
            head += kv_head * group
            position = positions[query + token]
            lowest[row] = max(span[3], position - window + 1 if window else 0)
            highest[row] = min(span[4] - 1, position)
            start, end = min(start, lowest[row]), max(end, highest[row] + 1)
            # An earlier result counts as one more key, whose score is its logsumexp.
            earlier = (source + token) * heads + head
            lse = partial_lse[earlier] if source >= 0 else LOWEST
            bases[row] = max(lse, LOWEST)
            store(masses + row * LANES, 1 / LANES if lse > LOWEST else 0)
            own = queries + (query + token) * stride + head * dim
            for at in range(0, width, LANES):
                store(scaled + row * width + at, load_up_to(own + at, dim - at, 0) * scale)
                before = load_up_to(partial + earlier * dim + at, dim - at, 0) if source >= 0 else splat(0)
                store(sums + row * width + at, before)

        if start < end:
            _locate(next_places, table, start, end, kv_heads, block_size, dim)
        for key in range(start, end, CHUNK):
            places, next_places = next_places, places
            _locate(next_places, table, min(key + CHUNK, end - 1), end, kv_heads, block_size, dim)
            _turn_keys(turned, keys, values, places, dim)
            for row in range(0, rows, HEIGHT):
                # The first tile prefetches the next keys. The others name what is cached, which is cheap.
                ahead, ahead_places = (keys, next_places) if row == 0 else (values, places)
                _fold(
                    sums + row * width, bases + row, masses + row * LANES, scaled + row * width,
                    lowest + row, highest + row, key, turned, values, places, ahead, ahead_places,
                    dim, width, softcap,
                )  # fmt: skip

        for row in range(rows):
            token, head = divmod(first + row, group)
            head += kv_head * group
            mass = total(load(masses + row * LANES))
            share, later = 1 / mass if mass != 0 else 0.0, (target + token) * heads + head
            if target >= 0:
                partial_lse[later] = bases[row] + math.log(mass)
            for at in range(0, dim, LANES):
                result = load(sums + row * width + at) * share
                if target >= 0:
                    store_up_to(partial + later * dim + at, dim - at, result)
                else:
                    store_up_to(out + ((query + token) * heads + head) * dim + at, dim - at, result)


@routine
def _locate(
    places: Pointer, table: Pointer, start: int, end: int, kv_heads: int, block_size: int, dim: int
) -> None:
    """Where in the cache the chunk of keys from `start` on is. The last key stands in for any past `end`."""
    entry, offset = divmod(start, block_size)
    for at in range(CHUNK):
        places[at] = (table[entry] * kv_heads * block_size + offset) * dim
        if start + at + 1 < end:
            offset += 1
            if offset == block_size:
                entry, offset = entry + 1, 0


@routine
def _turn_keys(turned: Pointer, keys: Pointer, values: Pointer, places: Pointer, dim: int) -> None:
    """Transpose a chunk's keys, so that a vector holds many keys' scores. Their values are prefetched."""
    for key in range(0, CHUNK, LANES):
        for at in range(0, dim, LANES):
            transpose(turned + at * CHUNK + key, CHUNK, keys + at, places + key, dim - at)
            for lane in range(LANES):
                prefetch(values + places[key + lane] + at)


@routine
def _fold(
    sums: Pointer, bases: Pointer, masses: Pointer, scaled: Pointer, lowest: Pointer, highest: Pointer,
    start: int, turned: Pointer, values: Pointer, places: Pointer, ahead: Pointer, ahead_places: Pointer,
    dim: int, width: int, softcap: float,
) -> None:  # fmt: skip
    """Fold the chunk that begins at position `start` into HEIGHT rows, and prefetch another."""
    count = 0
    for row in range(HEIGHT):
        count = max(count, min(CHUNK, highest[row] + 1 - start))
    if count == 0:
        return
    weights, products = scratch(HEIGHT * CHUNK), scratch(HEIGHT * CHUNK)
    tile = _zeros()
    for at in range(dim):
        left, right = load(turned + at * CHUNK), load(turned + at * CHUNK + LANES)
        tile = add_outer(tile, scaled + at, width, left, right)
    store_tile(weights, tile)

    for row in range(HEIGHT):
        scores, mass = weights + row * CHUNK, load(masses + row * LANES)
        left, right = load(scores), load(scores + LANES)
        if softcap:
            left, right = softcap * _tanh(left * (1 / softcap)), softcap * _tanh(right * (1 / softcap))
        first, last = lowest[row] - start, highest[row] - start
        if first > 0 or last < CHUNK - 1:
            left, right = _between(left, first, last), _between(right, first - LANES, last - LANES)
        if any_lane(maximum(left, right) > bases[row] + HEADROOM):
            peak = largest(maximum(left, right))
            decay = exp(bases[row] - peak)
            bases[row], mass = peak, mass * decay
            for at in range(0, width, LANES):
                store(sums + row * width + at, load(sums + row * width + at) * decay)
        left, right = exp(left - bases[row]), exp(right - bases[row])
        store(masses + row * LANES, mass + left + right)
        store(scores, left)
        store(scores + LANES, right)

    for column in range(0, dim, CHUNK):
        tile = _zeros()
        for at in range(count):
            value, wanted = values + places[at] + column, ahead + ahead_places[at] + column
            left = load_up_to(value, dim - column, 0)
            right = load_up_to(value + LANES, dim - column - LANES, 0)
            tile = add_outer(tile, weights + at, CHUNK, left, right)
            prefetch(wanted)
            prefetch(wanted + LANES)
        store_tile(products, tile)
        for row in range(HEIGHT):
            for half in range(0, CHUNK, LANES):
                place = sums + row * width + column + half
                store(place, load(place) + load(products + row * CHUNK + half))


@inlined
def _tanh(x: Vector) -> Vector:
    return 1 - 2 / (exp(2 * x) + 1)


@inlined
def _between(scores: Vector, first: int, last: int) -> Vector:
    return where((lane_numbers() >= first) & (lane_numbers() <= last), scores, -math.inf)
