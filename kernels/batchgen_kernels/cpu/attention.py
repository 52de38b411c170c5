"""Paged attention. online_softmax.py holds its arithmetic, and this file feeds that with queries and keys.

The work is divided into items, each of which is one span for one KV head, and a task does a few items. An
item has a row for each of the span's tokens and each query head that shares the KV head. It reads the keys a
chunk at a time, and updates every row while that chunk is in the first-level cache. Meanwhile it prefetches
the next chunk, which may be the next item's. Prefill, a shared prefix and decoding differ only in the number
of rows.
"""

import math

import torch
from torch import Tensor

from batchgen_kernels.cpu import amx
from batchgen_kernels.cpu.compiler import inlined
from batchgen_kernels.cpu.launch import UNTIL_DONE, Kernel, empty
from batchgen_kernels.cpu.numba_types import Constant, Pointer
from batchgen_kernels.cpu.online_softmax import (
    CHUNK,
    HEIGHT,
    transpose_keys,
    update_from_cache,
    update_from_transposed,
)
from batchgen_kernels.cpu.online_softmax_amx import pack_queries, update_on_amx
from batchgen_kernels.cpu.processor import LANES, has
from batchgen_kernels.cpu.simd import (
    exp,
    integer_scratch,
    largest,
    load,
    load_up_to,
    prefetch_all,
    scratch,
    splat,
    store,
    store_up_to,
    total,
)
from batchgen_kernels.cpu.tiles import zero_tile
from batchgen_kernels.interface import SPAN_FIELDS, AttentionMetadata, PagedKV, SpanShape

ROWS = 96  # the most rows in one pass over the keys
FEW = 8  # with no more rows than this, the keys are not worth transposing
ITEMS, TASKS = 12, 16  # a task gets up to ITEMS items, as long as each thread still has TASKS tasks
FIELDS = len(SPAN_FIELDS)
# The kernel is compiled separately for heads of these sizes, which lets its short loops be unrolled.
USUAL_DIMS = (64, 128, 256)
HAS_AMX = has("amx-bf16")  # Numba drops the branches that this rules out before it compiles them.
LOWEST = -(2.0**127)  # the base of a row that has seen no key; with -inf, score - base could be NaN


def span_shape(group: int) -> SpanShape:
    return SpanShape(wide=max(1, ROWS // group), narrow=1, min_shared=16)


def attend(
    queries: Tensor, cache: PagedKV, batch: AttentionMetadata, scale: float, window: int, softcap: float,
    sinks: Tensor | None = None, invariant: bool = False,
) -> Tensor:  # fmt: skip
    """If `invariant`, the keys are always transposed, and chunks begin at multiples of their size."""
    tokens, heads, dim = queries.shape
    # Latent attention's values are summed at the width of their keys, and the surplus is never written.
    _, kv_heads, block_size, value_dim = cache.values.shape
    if queries.stride()[1:] != (dim, 1):
        queries = queries.contiguous()
    out = empty(tokens, heads * value_dim, dtype=queries.dtype)
    usual_dim, tasks = dim if dim in USUAL_DIMS else 0, TASKS * torch.get_num_threads()
    group = heads // kv_heads  # One token's rows are cut into equal tiles.
    few_height = math.ceil(group / math.ceil(group / HEIGHT)) if usual_dim else HEIGHT
    may_use_amx = (
        cache.keys.dtype == torch.bfloat16 and dim % CHUNK == 0 and not invariant and amx.is_supported()
    )
    for launch in batch.launches:
        _attend(
            UNTIL_DONE, launch.spans.contiguous(), launch.count, tasks, queries, queries.stride(0), out,
            heads, kv_heads, dim, usual_dim, few_height, value_dim, cache.keys, cache.values, sinks,
            block_size, batch.tables, batch.tables.stride(0), batch.positions, batch.last_seen,
            batch.partial, batch.partial_lse, scale, window, softcap, int(invariant), int(may_use_amx),
        )  # fmt: skip
    return out


@Kernel
def _attend(
    task: int, spans: Pointer, span_count: Pointer, tasks: int, queries: Pointer, stride: int, out: Pointer,
    heads: int, kv_heads: int, any_dim: int, usual_dim: Constant, few_height: Constant, value_dim: int,
    keys: Pointer, values: Pointer, sinks: Pointer, block_size: int, tables: Pointer, table_width: int,
    positions: Pointer, last_seen: Pointer, partial: Pointer, partial_lse: Pointer, scale: float, window: int,
    softcap: float, invariant: int, may_use_amx: Constant,
) -> int:  # fmt: skip
    items = span_count[0] * kv_heads
    each = max(1, min(ITEMS, items // tasks))
    if task * each >= items:
        return 1
    dim, group = usual_dim if usual_dim > 0 else any_dim, heads // kv_heads
    width = (dim + CHUNK - 1) // CHUNK * CHUNK  # a head's padded size in scratch memory
    scaled, sums = scratch(ROWS * width), scratch(ROWS * width)  # [row, width]
    bases, masses = scratch(ROWS), scratch(ROWS * LANES)  # a row's mass is the total of its vector
    lowest, highest = integer_scratch(ROWS), integer_scratch(ROWS)  # the first and last key that a row sees
    owners = integer_scratch(ROWS)  # each row's token * heads + head
    places, ahead = integer_scratch(CHUNK), integer_scratch(CHUNK)
    transposed = scratch(width * CHUNK)  # a chunk's keys as [dim, CHUNK], or its keys and values for AMX
    strips = scratch(ROWS * width // 2 if may_use_amx else 0)  # the queries for AMX

    number, next_head = divmod(task * each, kv_heads)
    next_span = spans + number * FIELDS
    for left in range(min(each, items - task * each) - 1, -1, -1):
        span, kv_head = next_span, next_head
        if left:
            next_span, next_head = (span + FIELDS, 0) if kv_head + 1 == kv_heads else (span, kv_head + 1)
        query, count, source, target = span[0], span[1], span[5], span[6]
        table, token, head = tables + span[2] * table_width, 0, 0
        # Another core's cache may hold the next item's queries and partial results, and this one's output.
        for at in range(next_span[1] if left else 0):
            prefetch_all(queries + (next_span[0] + at) * stride + next_head * group * dim, group * dim)
            if next_span[5] >= 0:
                prefetch_all(partial + ((next_span[5] + at) * heads + next_head * group) * dim, group * dim)
        for at in range(count if target < 0 else 0):
            prefetch_all(out + ((query + at) * heads + kv_head * group) * value_dim, group * value_dim)

        for first in range(0, count * group, ROWS):
            rows = min(ROWS, count * group - first)
            start, end = span[4], span[3]  # these grow to cover the keys that any row sees
            for row in range(rows):
                position = positions[query + token]
                lowest[row] = max(span[3], position - window + 1 if window else 0)
                highest[row] = min(span[4] - 1, last_seen[query + token])
                start, end = min(start, lowest[row]), max(end, highest[row] + 1)
                own = queries + (query + token) * stride + (kv_head * group + head) * dim
                for at in range(0, width, LANES):
                    store(scaled + row * width + at, load_up_to(own + at, dim - at, 0) * scale)
                owners[row] = token * heads + kv_head * group + head
                earlier = source * heads + owners[row]
                bases[row] = _resume(
                    sums + row * width, masses + row * LANES, partial + earlier * dim, partial_lse + earlier,
                    1 + span[7] if source >= 0 else 0, heads, dim, width,
                )  # fmt: skip
                token, head = (token + 1, 0) if head + 1 == group else (token, head + 1)
            is_few = rows <= FEW and dim % LANES == 0 and not invariant
            on_amx = may_use_amx > 0 and not is_few
            height = few_height if is_few else 1 if on_amx else HEIGHT
            for row in range(rows, (rows + height - 1) // height * height):
                lowest[row], highest[row], bases[row] = 0, -1, LOWEST  # a tile's spare rows see no key
                store(masses + row * LANES, 0)
                for at in range(row * width, (row + 1) * width, LANES):
                    store(scaled + at, 0)
                    store(sums + at, 0)
            if HAS_AMX and on_amx:
                pack_queries(strips, scaled, rows, dim)
                amx.configure(rows)

            skipped = start % CHUNK if invariant and start < end else 0
            if start < end:
                _locate(ahead, table, start, end, kv_head, kv_heads, block_size, dim, skipped)
            for key in range(start - skipped, end, CHUNK):
                places, ahead = ahead, places
                if key + CHUNK < end:
                    _locate(ahead, table, key + CHUNK, end, kv_head, kv_heads, block_size, dim, 0)
                elif next_span[3] < next_span[4]:
                    _locate(
                        ahead, tables + next_span[2] * table_width, next_span[3], next_span[4],
                        next_head, kv_heads, block_size, dim, 0,
                    )  # fmt: skip
                if HAS_AMX and on_amx:
                    update_on_amx(
                        sums, bases, masses, strips, lowest, highest, rows, key, transposed, keys, values,
                        places, ahead, dim, softcap,
                    )  # fmt: skip
                    continue
                if not is_few:
                    transpose_keys(transposed, keys, places, dim)
                    for at in range(CHUNK if rows <= HEIGHT else 0):  # There is no second tile to do this.
                        prefetch_all(values + ahead[at], dim)
                for row in range(0, rows, height):
                    own_sums, own_masses = sums + row * width, masses + row * LANES
                    if is_few:
                        update_from_cache(
                            zero_tile(few_height), own_sums, bases + row, own_masses, scaled + row * width,
                            lowest + row, highest + row, key, keys, values, places, ahead,
                            dim, width, softcap,
                        )  # fmt: skip
                    else:
                        update_from_transposed(
                            own_sums, bases + row, own_masses, scaled + row * width,
                            lowest + row, highest + row, key, transposed, values if row else keys, values,
                            places, ahead, dim, width, softcap,
                        )  # fmt: skip
            if HAS_AMX and on_amx:
                amx.release()

            for row in range(rows):
                mass = total(load(masses + row * LANES))
                if sinks and target < 0:
                    mass += largest(exp(sinks[owners[row] % heads] - bases[row]))
                share, later = 1 / mass if mass != 0 else 0.0, target * heads + owners[row]
                if target >= 0:
                    partial_lse[later] = bases[row] + math.log(mass)
                for at in range(0, dim, LANES):
                    result = load(sums + row * width + at) * share
                    if target >= 0:
                        store_up_to(partial + later * dim + at, dim - at, result)
                    else:
                        final = out + (query * heads + owners[row]) * value_dim
                        store_up_to(final + at, value_dim - at, result)
    return 0


@inlined
def _resume(
    sums: Pointer, mass: Pointer, partial: Pointer, lse: Pointer, parts: int, heads: int, dim: int, width: int
) -> float:
    """Initialize a row from its earlier partial results, if any, and return its base.

    Each of them counts as one key, whose score is its logsumexp.
    """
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


@inlined
def _locate(
    places: Pointer, table: Pointer, start: int, end: int,
    kv_head: int, kv_heads: int, block_size: int, dim: int, skipped: int,
) -> None:  # fmt: skip
    """Write the cache offset of each key of the chunk that begins `skipped` keys before `start`.

    The first key repeats before `start`, and the last past `end`, since other slots may hold anything.
    """
    entry, offset = divmod(start, block_size)
    at, count = skipped, min(CHUNK, end - start + skipped)
    while at < count:
        place = (table[entry] * kv_heads + kv_head) * block_size + offset
        run = min(block_size - offset, count - at)
        for step in range(run):
            places[at + step] = (place + step) * dim
        at, entry, offset = at + run, entry + 1, 0
    first, last = places[skipped], places[count - 1]
    for at in range(skipped):
        places[at] = first
    for at in range(count, CHUNK):
        places[at] = last
