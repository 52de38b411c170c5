"""Paged attention over spans, with an online softmax. reference/attention.py is the short version.

The kernel is persistent: a fixed number of programs take (span, KV head) pairs from a shared counter until
none is left. The grid therefore never changes, and one CUDA graph serves any mix of prefill, decoding and
shared prefixes. A tile has a row for each of the span's tokens and each query head that shares the KV head.
If those rows do not fit in one tile, as with very large heads, a pair becomes several items of work.

In latent attention a key has ROTATED more dimensions than its value, and the value is the rest of the key.
"""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.gpu.tiles import (
    NARROW,
    WIDE,
    attention_tile,
    gpu_properties,
    launch_fitted,
    padded_dim,
    rows_for,
)
from batchgen_kernels.interface import SPAN_FIELDS, AttentionMetadata, PagedKV, SpanShape

FIELDS = tl.constexpr(len(SPAN_FIELDS))
LOG2E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # the running maximum before any key; with -inf, score - maximum could be NaN


@triton.jit
def _scores_in_slices(queries, keys, live, DIM: tl.constexpr, DEPTH: tl.constexpr):
    """Return the scores [rows, keys] of the queries and keys at these pointers, [rows, 1] and [keys, 1].

    Without tensor cores, a thread holds the whole depth of its operands in registers. A whole head would
    spill, so the product takes DEPTH dimensions at a time.
    """
    score = tl.zeros((queries.shape[0], keys.shape[0]), tl.float32)
    for first in range(0, DIM, DEPTH):
        dim = first + tl.arange(0, DEPTH)[None, :]
        q = tl.load(queries + dim, dim < DIM, 0.0).to(tl.float32)
        k = tl.load(keys + dim, live & (dim < DIM), 0.0).to(tl.float32)
        score = tl.dot(q, tl.trans(k), score, input_precision="ieee")
    return score


@triton.jit
def _attend_to_keys(
    q, q_rotated, top, mass, acc, keys_ptr, values_ptr, table, start, end, position, last_seen, scale,
    BLOCK_STRIDE: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr, BLOCK: tl.constexpr,
    KEYS: tl.constexpr, DEPTH: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    INDEX: tl.constexpr, MASKED: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """Update each row's maximum score, sum of weights and weighted sum of values with keys [start, end).

    `q` holds the queries, [rows, padded dim]. If DEPTH is less than that, it holds their pointers, [rows, 1].
    """
    dim = tl.arange(0, acc.shape[1])[None, :]
    for first in range(start - start % KEYS if ALIGNED else start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        live = (key < end) & (key >= start) if ALIGNED else key < end
        place, offset = key.to(tl.uint32) // BLOCK, key.to(tl.uint32) % BLOCK  # unsigned is cheaper
        block = tl.load(table + place, live, 0) if MASKED else tl.load(table + place)
        slot = (block.to(INDEX) * BLOCK_STRIDE + offset.to(tl.int32) * (DIM + ROTATED))[:, None]
        at, inside = slot + dim, live[:, None] & (dim < DIM)
        if acc.shape[1] > DEPTH:
            score = _scores_in_slices(q, keys_ptr + slot, live[:, None], DIM + ROTATED, DEPTH)
            v = tl.load(values_ptr + at, inside, 0.0).to(tl.float32)
        elif ROTATED:
            v = tl.load(values_ptr + at, inside, 0.0).to(q.dtype)
            more = tl.arange(0, q_rotated.shape[1])[None, :]
            k = tl.load(keys_ptr + slot + DIM + more, live[:, None] & (more < ROTATED), 0.0)
            score = tl.dot(q_rotated, tl.trans(k.to(q.dtype)), input_precision="ieee")
            score = tl.dot(q, tl.trans(v), score, input_precision="ieee")
        else:
            if MASKED or acc.shape[1] > DIM:
                k, v = tl.load(keys_ptr + at, inside, 0.0), tl.load(values_ptr + at, inside, 0.0)
            else:
                k, v = tl.load(keys_ptr + at), tl.load(values_ptr + at)
            k, v = k.to(q.dtype), v.to(q.dtype)  # the cache may be in FP8
            score = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SOFTCAP > 0:  # tanh(x) is 2 sigmoid(2x) - 1
            score = (2 * tl.sigmoid(score * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP / scale)
        if MASKED:
            seen = key[None, :] < tl.minimum(last_seen + 1, end)[:, None]
            if ALIGNED:
                seen &= live[None, :]
            if WINDOW:
                seen &= key[None, :] > (position - WINDOW)[:, None]
            score = tl.where(seen, score, -float("inf"))
        new_top = tl.maximum(top, tl.max(score, 1) * (scale * LOG2E))
        weight = tl.exp2(score * (scale * LOG2E) - new_top[:, None])
        rescale = tl.exp2(top - new_top)
        mass = mass * rescale + tl.sum(weight, 1)
        acc = tl.dot(weight.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        top = new_top
    return top, mass, acc


@triton.jit
def attend_kernel(
    queries_ptr, keys_ptr, values_ptr, sinks_ptr, out_ptr, partial_ptr, lse_ptr, positions_ptr, last_seen_ptr,
    tables_ptr, spans_ptr, count_ptr, cursor_ptr, scale,
    QUERY_STRIDE: tl.constexpr, TABLE_WIDTH: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, ROTATED: tl.constexpr, BLOCK: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, WIDE: tl.constexpr, LARGE: tl.constexpr, TILES: tl.constexpr,
    INVARIANT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    BLOCK_STRIDE: tl.constexpr = KV_HEADS * BLOCK * (DIM + ROTATED)
    INDEX: tl.constexpr = tl.int64 if LARGE else tl.int32  # 64 bits make the loop a tenth longer
    items = tl.load(count_ptr) * KV_HEADS * TILES
    item = tl.program_id(0)
    while item < items:
        span, kv_head = spans_ptr + item // (KV_HEADS * TILES) * FIELDS, item // TILES % KV_HEADS
        query, count, start, end = tl.load(span), tl.load(span + 1), tl.load(span + 3), tl.load(span + 4)
        table = tables_ptr + tl.load(span + 2).to(tl.int64) * TABLE_WIDTH
        source, target = tl.load(span + 5), tl.load(span + 6)

        row, dim = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
        if TILES > 1:
            row += item % TILES * ROWS
            end = tl.where(item % TILES * ROWS < count * GROUP, end, start)  # A spare tile reads no keys.
        # The tile's spare rows repeat the last query, so they need no masks until the results are stored.
        offset, head = tl.minimum(row // GROUP, count - 1), kv_head * GROUP + row % GROUP
        position, last_seen = tl.load(positions_ptr + query + offset), tl.load(last_seen_ptr + query + offset)
        q = queries_ptr + ((query + offset) * QUERY_STRIDE + head * (DIM + ROTATED))[:, None]
        q_rotated = q
        if DEPTH == PADDED_DIM:
            if ROTATED:
                extra = tl.arange(0, max(triton.next_power_of_2(ROTATED), 16))[None, :]
                q_rotated = tl.load(q + DIM + extra, extra < ROTATED, 0)
            q = tl.load(q + dim, dim < DIM, 0)

        # A partial result resumes as a softmax whose maximum is its logsumexp and whose weights sum to 1.
        earlier = (source + offset) * HEADS + head
        resumed = row < tl.where(source >= 0, TILES * ROWS, 0)
        top, mass = tl.load(lse_ptr + earlier, resumed, LOWEST), resumed.to(tl.float32)
        acc = tl.load(partial_ptr + earlier[:, None] * DIM + dim, resumed[:, None] & (dim < DIM), 0)
        if not WIDE:
            for more in range(tl.load(span + 7)):
                piece = earlier + (more + 1) * HEADS
                lse = tl.load(lse_ptr + piece)
                new_top = tl.maximum(top, lse)
                rescale, weight = tl.exp2(top - new_top), tl.exp2(lse - new_top)
                part = tl.load(partial_ptr + piece[:, None] * DIM + dim, dim < DIM, 0)
                top, mass, acc = (
                    new_top,
                    mass * rescale + weight,
                    acc * rescale[:, None] + part * weight[:, None],
                )

        keys, values = keys_ptr + kv_head * BLOCK * DIM, values_ptr + kv_head * BLOCK * DIM
        if WINDOW:
            start = tl.maximum(start, tl.min(position) + 1 - WINDOW)
        elif WIDE and DEPTH == PADDED_DIM and not INVARIANT:  # keys that every query sees need no masks
            whole = start + tl.maximum(tl.minimum(tl.min(position) + 1, end) - start, 0) // COLUMNS * COLUMNS
            top, mass, acc = _attend_to_keys(
                q, q_rotated, top, mass, acc, keys, values, table, start, whole, position, last_seen, scale,
                BLOCK_STRIDE, DIM, ROTATED, BLOCK, COLUMNS, DEPTH, WINDOW, SOFTCAP, INDEX, False, False,
            )  # fmt: skip
            start = whole
        top, mass, acc = _attend_to_keys(
            q, q_rotated, top, mass, acc, keys, values, table, start, end, position, last_seen, scale,
            BLOCK_STRIDE, DIM, ROTATED, BLOCK, COLUMNS, DEPTH, WINDOW, SOFTCAP, INDEX, True, INVARIANT,
        )  # fmt: skip

        if sinks_ptr is not None:
            sink = tl.exp2(tl.minimum(tl.load(sinks_ptr + head) * LOG2E - top, 120))
            mass += tl.where(target < 0, sink, 0)
        mass = tl.where(mass == 0, 1, mass)  # 0 means that the row has seen no key
        result, live = acc / mass[:, None], row < count * GROUP
        if target >= 0:
            place = (target + offset) * HEADS + head
            tl.store(partial_ptr + place[:, None] * DIM + dim, result, live[:, None] & (dim < DIM))
            tl.store(lse_ptr + place, top + tl.log2(mass), live)
        else:
            place = (query + offset) * HEADS + head
            tl.store(out_ptr + place[:, None] * DIM + dim, result, live[:, None] & (dim < DIM))
        # Each item increments the cursor once, so no program touches it after the last increment. The
        # program that makes that one resets it for the next launch, which starts after this one has ended.
        taken = tl.atomic_add(cursor_ptr, 1, sem="relaxed")
        if taken == items - 1:
            tl.atomic_xchg(cursor_ptr, 0, sem="relaxed")
        item = tl.num_programs(0) + taken


def span_shape(group: int) -> SpanShape:
    # On an H100, shared spans double the speed at 1,000 common keys and gain nothing at about 128.
    return SpanShape(rows_for(WIDE, group) // group, rows_for(NARROW, group) // group, min_shared=192)


def attend(
    queries: Tensor, cache: PagedKV, batch: AttentionMetadata, scale: float, window: int, softcap: float,
    sinks: Tensor | None = None, invariant: bool = False,
) -> Tensor:  # fmt: skip
    """If `invariant`, one loop takes all keys, in tiles that begin at multiples of their size."""
    tokens, heads, key_dim = queries.shape
    _, kv_heads, block_size, dim = cache.values.shape
    card, group = gpu_properties(queries.device), heads // kv_heads
    out, shape = queries.new_empty(tokens, heads * dim), span_shape(group)
    for launch in batch.launches:
        tile = attention_tile(launch.wide, group, dim, queries.dtype, card)
        longest = max(launch.longest, shape.wide if launch.wide else shape.narrow)
        launch_fitted(
            attend_kernel, card, tile, lambda tile: card.processors * tile.programs,
            queries, *cache, sinks, out, batch.partial, batch.partial_lse, batch.positions, batch.last_seen,
            batch.tables, launch.spans, launch.count, launch.cursor, scale,
            queries.stride(0), batch.tables.shape[1], heads, kv_heads, dim, padded_dim(dim), key_dim - dim,
            block_size, window, float(softcap), launch.wide, cache.keys.numel() >= 2**31,
            triton.cdiv(longest * group, tile.rows), invariant,
        )  # fmt: skip
    return out
