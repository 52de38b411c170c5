"""Paged attention. A task is one span for one KV head.

Its rows are the span's queries times the query heads that share that KV head. It walks the keys a chunk
at a time: the chunk goes from its blocks to the first-level cache, once, and every row is folded with it
there by two small matrix products and an online softmax. Prompts, shared keys and single tokens differ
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
    exp,
    lane_numbers,
    largest,
    load,
    load_up_to,
    maximum,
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
LOWEST = -3e38  # the peak of a row that has seen no key: -inf - -inf would be NaN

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
        if count := int(launch.count):
            _attend(
                count * kv_heads, launch.spans.contiguous(), queries, queries.stride(0), out,
                heads, kv_heads, dim, cache.keys, cache.values, block_size,
                batch.tables, batch.tables.stride(0), batch.positions,
                batch.partial, batch.partial_lse, float(scale), window, float(softcap),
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
    width = (dim + CHUNK - 1) // CHUNK * CHUNK  # of a head in scratch memory, filled up with zeros
    scaled, sums = scratch(ROWS * width), scratch(ROWS * width)  # [row, width]
    peaks, masses = scratch(ROWS), scratch(ROWS * LANES)  # a row's mass is the total of its vector
    own = scratch(ROWS)  # positions, from the span's start
    chunk_keys, chunk_values = scratch(width * CHUNK), scratch(CHUNK * width)  # the keys are transposed

    for first in range(0, count * group, ROWS):
        rows = min(ROWS, count * group - first)
        start, end = span[4], span[3]  # these widen to the keys that some row sees
        for row in range((rows + HEIGHT - 1) // HEIGHT * HEIGHT):
            token, head = divmod(first + min(row, rows - 1), group)  # spare rows repeat the last
            head += kv_head * group
            position = positions[query + token]
            start, end = min(start, position - window + 1 if window else 0), max(end, position + 1)
            own[row] = position - span[3]
            _widen(scaled + row * width, width, queries + (query + token) * stride + head * dim, dim, scale)
            # An earlier result is a key like any other, whose score is the logsumexp.
            earlier = (source + token) * heads + head
            _widen(sums + row * width, width, partial + earlier * dim, dim if source >= 0 else 0, 1.0)
            peaks[row] = partial_lse[earlier] if source >= 0 else -math.inf
            store(masses + row * LANES, 1 / LANES)
        start, end = max(start, span[3]), min(end, span[4])

        for key in range(start, end, CHUNK):
            head_at = kv_head * block_size * dim
            _gather(chunk_values, width, keys + head_at, table, key, end, kv_heads, block_size, dim)
            for column in range(0, CHUNK, LANES):
                for at in range(0, dim, LANES):
                    transpose(
                        chunk_keys + at * CHUNK + column, CHUNK, chunk_values + column * width + at, width
                    )
            _gather(chunk_values, width, values + head_at, table, key, end, kv_heads, block_size, dim)
            for row in range(0, rows, HEIGHT):
                _fold(
                    sums + row * width, peaks + row, masses + row * LANES, scaled + row * width, own + row,
                    chunk_keys, chunk_values, key - span[3], min(CHUNK, end - key),
                    dim, width, window, softcap,
                )  # fmt: skip

        for row in range(rows):
            token, head = divmod(first + row, group)
            head += kv_head * group
            mass = total(load(masses + row * LANES))
            share = 1 / mass if mass != 0 else 0.0
            if target >= 0:
                later = (target + token) * heads + head
                partial_lse[later] = peaks[row] + math.log(mass)
                _narrow(partial + later * dim, sums + row * width, dim, share)
            else:
                _narrow(out + ((query + token) * heads + head) * dim, sums + row * width, dim, share)


@routine
def _gather(
    chunk: Pointer, width: int, plane: Pointer, table: Pointer, start: int, end: int,
    kv_heads: int, block_size: int, dim: int,
) -> None:  # fmt: skip
    """Copy one head's keys or values from `start` on to [CHUNK, width], with zeros from `end` on."""
    place, offset = divmod(start, block_size)
    for at in range(CHUNK):
        if start + at < end:
            source = plane + (table[place] * kv_heads * block_size + offset) * dim
            _widen(chunk + at * width, width, source, dim, 1.0)
        else:
            _widen(chunk + at * width, width, plane, 0, 1.0)
        offset += 1
        if offset == block_size:
            place, offset = place + 1, 0


@routine
def _fold(
    sums: Pointer, peaks: Pointer, masses: Pointer, scaled: Pointer, own: Pointer,
    keys: Pointer, values: Pointer, start: int, count: int, dim: int, width: int, window: int, softcap: float,
) -> None:  # fmt: skip
    """Fold a chunk of `count` keys, which begins at position `start`, into HEIGHT rows."""
    weights, decays, products = scratch(HEIGHT * CHUNK), scratch(HEIGHT * LANES), scratch(HEIGHT * CHUNK)
    tile = _zeros()
    for at in range(dim):
        tile = add_outer(tile, scaled + at, width, load(keys + at * CHUNK), load(keys + at * CHUNK + LANES))
    store_tile(weights, tile)

    for row in range(HEIGHT):
        scores = weights + row * CHUNK
        last = min(own[row] - start, count - 1)
        first = own[row] - start - window + 1 if window else 0.0
        left = _visible(load(scores), lane_numbers(), first, last, softcap)
        right = _visible(load(scores + LANES), lane_numbers() + LANES, first, last, softcap)
        peak = maximum(peaks[row], largest(maximum(left, maximum(right, LOWEST))))
        decay, left, right = exp(peaks[row] - peak), exp(left - peak), exp(right - peak)
        store_up_to(peaks + row, 1, peak)
        store(masses + row * LANES, load(masses + row * LANES) * decay + left + right)
        store(decays + row * LANES, decay)
        store(scores, left)
        store(scores + LANES, right)

    for column in range(0, width, CHUNK):
        tile = _zeros()
        for at in range(count):
            value = values + at * width + column
            tile = add_outer(tile, weights + at, CHUNK, load(value), load(value + LANES))
        store_tile(products, tile)
        for row in range(HEIGHT):
            for half in range(0, CHUNK, LANES):
                place = sums + row * width + column + half
                store(place, load(place) * load(decays + row * LANES) + load(products + row * CHUNK + half))


@inlined
def _visible(scores: Vector, keys: Vector, first: float, last: float, softcap: float) -> Vector:
    if softcap:
        scores = softcap * (1 - 2 / (exp(scores * (2 / softcap)) + 1))  # tanh
    return where((keys >= first) & (keys <= last), scores, -math.inf)


@inlined
def _widen(target: Pointer, width: int, source: Pointer, count: int, factor: float) -> None:
    for at in range(0, width, LANES):
        store(target + at, load_up_to(source + at, count - at, 0) * factor if at < count else splat(0))


@inlined
def _narrow(target: Pointer, source: Pointer, count: int, factor: float) -> None:
    for at in range(0, count, LANES):
        store_up_to(target + at, count - at, load(source + at) * factor)
