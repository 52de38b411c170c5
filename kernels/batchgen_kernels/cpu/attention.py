"""Paged attention. A task is one span for one KV head.

Its rows are the span's queries times the query heads that share that KV head. It walks the keys a chunk
at a time. The chunk comes from its blocks once, and while it is in the first-level cache every row is folded
with it, as folds.py shows. Prompts, shared keys and single tokens differ
only in the number of rows.
"""

import math

from torch import Tensor

from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.folds import CHUNK, HEIGHT, RUN, fetch, fold_row, fold_tile, turn_keys
from batchgen_kernels.cpu.launch import UNTIL_DONE, Kernel, empty
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import (
    exp,
    integer_scratch,
    load,
    load_up_to,
    scratch,
    splat,
    store,
    store_up_to,
    total,
)
from batchgen_kernels.cpu.values import Pointer
from batchgen_kernels.interface import SPAN_FIELDS, Batch, PagedKV, SpanShape

ROWS = 96  # most in one pass over the keys
FEW = 8  # rows, for which the keys are not worth transposing
FIELDS = len(SPAN_FIELDS)
LOWEST = -(2.0**127)  # the base of a row that has seen no key: -inf - -inf would be NaN


def span_shape(group: int) -> SpanShape:
    return SpanShape(wide=max(1, ROWS // group), narrow=1, min_shared=16)


def attend(
    queries: Tensor, cache: PagedKV, batch: Batch, scale: float, window: int, softcap: float
) -> Tensor:
    tokens, heads, dim = queries.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    if queries.stride()[1:] != (dim, 1):
        queries = queries.contiguous()
    out = empty(tokens, heads * dim, dtype=queries.dtype)
    for launch in batch.launches:
        _attend(
            UNTIL_DONE, launch.spans.contiguous(), launch.count, queries, queries.stride(0), out,
            heads, kv_heads, dim, cache.keys, cache.values, block_size,
            batch.tables, batch.tables.stride(0), batch.positions,
            batch.partial, batch.partial_lse, scale, window, softcap,
        )  # fmt: skip
    return out


@Kernel
def _attend(
    task: int, spans: Pointer, span_count: Pointer, queries: Pointer, stride: int, out: Pointer,
    heads: int, kv_heads: int, dim: int, keys: Pointer, values: Pointer, block_size: int,
    tables: Pointer, table_width: int, positions: Pointer,
    partial: Pointer, partial_lse: Pointer, scale: float, window: int, softcap: float,
) -> int:  # fmt: skip
    if task >= span_count[0] * kv_heads:
        return 1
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
            own = queries + (query + token) * stride + head * dim
            for at in range(0, width, LANES):
                store(scaled + row * width + at, load_up_to(own + at, dim - at, 0) * scale)
            earlier = (source + token) * heads + head
            bases[row] = _resume(
                sums + row * width, masses + row * LANES, partial + earlier * dim, partial_lse + earlier,
                1 + span[7] if source >= 0 else 0, heads, dim, width,
            )  # fmt: skip

        if start < end:
            _locate(next_places, table, start, end, kv_heads, block_size, dim)
            fetch(keys, next_places, dim)
            fetch(values, next_places, dim)
        for key in range(start, end, CHUNK):
            places, next_places = next_places, places
            _locate(next_places, table, min(key + CHUNK, end - 1), end, kv_heads, block_size, dim)
            if rows <= FEW and dim % RUN == 0:
                for row in range(rows):
                    fold_row(
                        sums + row * width, bases + row, masses + row * LANES, scaled + row * width,
                        lowest[row] - key, highest[row] - key, keys, values, places, next_places,
                        row == 0, row == min(1, rows - 1), dim, softcap,
                    )  # fmt: skip
                continue
            turn_keys(turned, keys, values, places, dim)
            for row in range(0, rows, HEIGHT):
                fold_tile(
                    sums + row * width, bases + row, masses + row * LANES, scaled + row * width,
                    lowest + row, highest + row, key, turned, keys, values, places, next_places, row == 0,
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
    return 0


@inlined
def _resume(
    sums: Pointer, mass: Pointer, partial: Pointer, lse: Pointer, parts: int, heads: int, dim: int, width: int
) -> float:
    """Start a row, and give its base. Each earlier result counts as a key whose score is its logsumexp."""
    base, weights = LOWEST, splat(0)
    for part in range(parts):
        base = max(base, lse[part * heads])
    for at in range(0, width, LANES):
        store(sums + at, 0)
    for part in range(parts):
        weight, result = exp(lse[part * heads] - base), partial + part * heads * dim
        weights += weight
        for at in range(0, dim, LANES):
            store(sums + at, load(sums + at) + weight * load_up_to(result + at, dim - at, 0))
    store(mass, weights * (1 / LANES))
    return base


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
