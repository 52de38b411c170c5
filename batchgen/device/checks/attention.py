"""Checks the kernels that work on the paged KV cache: `rope_store`, `attend` and `copy_blocks`."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from batchgen.core.step import WIDE_LAUNCHES
from batchgen.device.checks.inputs import TOLERANCE, CheckInputs, Comparison, filled, integers
from batchgen.device.platform import common_span_shape
from batchgen.model.spec import AttentionSpec, LatentAttentionSpec
from batchgen_kernels import reference
from batchgen_kernels.interface import AttentionMetadata, HeadNorms, Kernels, Launch, PagedKV, SpanShape

COMMON_KEYS, SAMPLE_KEYS = 70, 9  # more than a tile of keys, and less than one


def rope_store(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    for layer in _variants(inputs, lambda each: len(each.rope.frequencies) if each.rope else 0):
        check = _rope_store_latent if isinstance(layer, LatentAttentionSpec) else _rope_store
        yield from check(kernels, inputs, layer)


def attend(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    for index, layer in enumerate(_variants(inputs, lambda each: each.window)):
        # There are more spans than the device has programs, so that programs must take some from the cursor.
        extra_spans = 4 * inputs.parallel_spans // layer.kv_heads if index == 0 else 0
        yield from _attend(kernels, inputs, layer, extra_spans)


def _variants(
    inputs: CheckInputs, setting: Callable[[AttentionSpec], object] = lambda each: None
) -> list[AttentionSpec]:
    """Return one layer's attention for each variant of a kernel: each shape, and each value of `setting`."""
    return list(
        {(each.qkv_widths, each.head_dim, setting(each)): each for each in inputs.spec.attentions}.values()
    )


def _projected_heads(layer: AttentionSpec) -> int:
    """Return the number of heads in the tensor that holds a layer's queries, and maybe keys and values."""
    return layer.heads if isinstance(layer, LatentAttentionSpec) else sum(layer.qkv_widths) // layer.head_dim


def _cache(layer: AttentionSpec, planes: Tensor) -> PagedKV:
    return PagedKV(planes[0], planes[-1, ..., : layer.cached_value_dim])


def _three_tokens(
    inputs: CheckInputs, layer: AttentionSpec
) -> tuple[AttentionMetadata, Tensor | None, Tensor]:
    """Return a batch of three tokens to store, a table of angles, and the planes of a cache."""
    size, unused, (planes, heads, dim) = inputs.block_size, integers([0]), layer.kv_shape
    slots = integers([4 * size - 1, 0, size + size // 2])
    batch = AttentionMetadata(integers([5, 0, 2]), slots, unused, (), unused, unused)
    angles = inputs.randn(6, 2 * len(layer.rope.frequencies), dtype=torch.float32) if layer.rope else None
    return batch, angles, inputs.randn(planes, 4, heads, size, dim, dtype=inputs.precision.cache_dtype)


def _rope_store(kernels: Kernels, inputs: CheckInputs, layer: AttentionSpec) -> Iterator[Comparison]:
    spec, stores, norms = inputs.spec, layer.kv_source is None, None
    if spec.names.qk_norms and spec.qk_norm_width == "head":
        norms = HeadNorms(*(inputs.norm(layer.head_dim) for _ in range(2 + spec.value_norm if stores else 1)))
    batch, angles, planes = _three_tokens(inputs, layer)
    qkv = inputs.randn(3, _projected_heads(layer), layer.head_dim)
    if stores:
        qkv[2, -1, -1] = torch.inf  # a value that must not reach the cache
    own_qkv, own_cache = inputs.place((qkv, PagedKV(*planes)))
    kernels.rope_store(own_qkv, own_cache if stores else None, *inputs.place((batch, angles, norms)))
    qkv, cache = qkv.float(), PagedKV(*planes.float())
    reference.rope_store(qkv, cache if stores else None, batch, angles, norms)
    yield Comparison("a query", own_qkv[:, : layer.heads], qkv[:, : layer.heads], inputs.tolerance)
    yield Comparison("a stored key", own_cache.keys, cache.keys, TOLERANCE[planes.dtype])
    yield Comparison("a stored value", own_cache.values, cache.values, TOLERANCE[planes.dtype])


def _rope_store_latent(kernels: Kernels, inputs: CheckInputs, layer: AttentionSpec) -> Iterator[Comparison]:
    (batch, angles, planes), norm = _three_tokens(inputs, layer), inputs.norm(layer.cached_value_dim)
    assert angles is not None
    latents, queries = inputs.randn(3, layer.head_dim), inputs.randn(3, layer.heads, angles.shape[1])
    latents[2, 0] = torch.inf  # a value that must not reach the cache
    own_cache, own_queries = _cache(layer, inputs.place(planes)), inputs.place(queries)
    kernels.rope_store_latent(inputs.place(latents), own_cache, *inputs.place((batch, angles, norm)))
    kernels.rope_store(own_queries, None, *inputs.place((batch, angles, None)))
    cache, queries = _cache(layer, planes.float()), queries.float()
    reference.rope_store_latent(latents, cache, batch, angles, norm)
    reference.rope_store(queries, None, batch, angles, None)
    yield Comparison("a query", own_queries, queries, inputs.tolerance)
    yield Comparison("a stored latent", own_cache.keys, cache.keys, TOLERANCE[planes.dtype])


def _attend(
    kernels: Kernels, inputs: CheckInputs, layer: AttentionSpec, extra_spans: int
) -> Iterator[Comparison]:
    scale, window, cap = layer.scale, layer.window, inputs.spec.attention_softcap
    shape = common_span_shape(kernels, inputs.spec)
    positions, launches = _spans(inputs, shape, window, extra_spans)
    batch, planes = _paged(inputs, layer, positions, launches, shape)
    qkv = inputs.randn(len(positions), _projected_heads(layer), layer.head_dim, dtype=torch.float32)
    qkv *= 1.5 / (scale * layer.head_dim**0.5)  # scores that differ enough for a single key to matter
    qkv[1] *= max(cap / 3, 1)  # and some that reach the soft cap
    qkv = qkv.to(inputs.precision.dtype)
    queries = inputs.place(qkv)[:, : layer.heads]
    own_cache, own_batch = _cache(layer, inputs.place(planes)), inputs.place(batch)
    # These sinks weigh about as much as all the keys of a span.
    sinks = inputs.randn(layer.heads, dtype=torch.float32) + 4 if inputs.spec.names.sinks else None
    actual = kernels.attend(queries, own_cache, own_batch, scale, window, cap, inputs.place(sinks))
    wide = _cache(layer, planes.float())
    expected = reference.attend(qkv[:, : layer.heads].float(), wide, batch, scale, window, cap, sinks)
    what = f"attention in a window of {window}" if window else "attention"
    # It rounds its weights too, and with AMX it rounds to bfloat16 whatever the type of the queries.
    yield Comparison(what, actual, expected, 4 * TOLERANCE[inputs.precision.torch_dtype])
    cursors = torch.cat([launch.cursor.cpu() for launch in own_batch.launches])
    yield Comparison("the cursor after a launch", cursors, cursors * 0)


def _spans(
    inputs: CheckInputs, shape: SpanShape, window: int, extra_spans: int
) -> tuple[list[int], list[list[list[int]]]]:
    """Return a step's positions, and each launch's spans. They use every feature that the scheduler uses.

    Tokens 0 and 1 share keys in both wide launches, token 2 merges pieces, and a prompt follows. A span
    may skip keys, so a window's edge falls among a few of them, however wide the window is.
    """
    shared = COMMON_KEYS + SAMPLE_KEYS
    late = max(window + COMMON_KEYS // 2, shared + 2)
    late = min(late, max(inputs.table_width * inputs.block_size - 2, window + 2, shared + 2))
    positions, prompt = [late, late + 1, late], min(shape.wide, COMMON_KEYS)
    positions += range(COMMON_KEYS - prompt, COMMON_KEYS)
    # The fields are those of SPAN_FIELDS: query, count, table, start, end, source, target, more.
    groups = [(0, 2)] if shape.wide > 1 else [(0, 1), (1, 1)]
    first = [[query, count, 0, 0, COMMON_KEYS, -1, query, 0] for query, count in groups]
    second = [[query, count, 1, COMMON_KEYS, shared, query, query, 0] for query, count in groups]
    second += [[2, 1, 0, 0, 40, -1, 2, 0], [2, 1, 0, 40, COMMON_KEYS, -1, 3, 0]]
    second += [[3, prompt, 0, 0, COMMON_KEYS, -1, -1, 0]]
    third = [[query, 1, 2, late - 2, positions[query] + 1, query, -1, int(query == 2)] for query in range(3)]
    third += [[len(positions), shape.narrow, 0, 0, COMMON_KEYS, -1, -1, 0]]  # as for drafts
    positions += range(COMMON_KEYS - shape.narrow, COMMON_KEYS)
    for seq in range(extra_spans):
        position = seq % (COMMON_KEYS - 3) + 3
        third += [[len(positions), 1, 0, position - 3, position + 1, -1, -1, 0]]
        positions += [position]
    return positions, [first, second, third]


def _paged(
    inputs: CheckInputs,
    layer: AttentionSpec,
    positions: list[int],
    launches: list[list[list[int]]],
    shape: SpanShape,
) -> tuple[AttentionMetadata, Tensor]:
    """Return a batch of these spans, and cache planes with their keys scattered and NaN elsewhere."""
    size = inputs.block_size
    used = {
        (table, key) for spans in launches for _, _, table, *keys, _, _, _ in spans for key in range(*keys)
    }
    seqs, keys = integers(sorted(used)).long().unbind(1)
    width = max(inputs.table_width, max(positions) // size + 1)
    entries = (seqs * width + keys // size).unique()
    tables = filled(0, 3, width).int()
    tables.view(-1)[entries] = inputs.shuffled(len(entries)) + 1
    planes = filled(torch.nan, layer.kv_shape[0], len(entries) + 1, layer.kv_heads, size, layer.head_dim)
    for plane in planes:
        stored = inputs.randn(len(used), layer.kv_heads, layer.head_dim, dtype=torch.float32)
        plane[tables[seqs, keys // size], :, keys % size] = stored
    partial = filled(torch.nan, 4, layer.heads, layer.head_dim)
    launched = tuple(
        Launch(integers(spans), integers([len(spans)]), wide, shape.wide * wide)
        for spans, wide in zip(launches, WIDE_LAUNCHES, strict=True)
    )
    # Some tokens of the prompt see each other, as those of an image may.
    last_keys = [COMMON_KEYS - 3 if COMMON_KEYS - 6 <= each < COMMON_KEYS - 3 else each for each in positions]
    lse = partial[..., 0].clone()
    batch = AttentionMetadata(
        integers(positions), integers([0]), tables, launched, partial, lse, integers(last_keys)
    )
    return batch, planes.to(inputs.precision.cache_dtype)


def copy_blocks(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    """Copy blocks of keys and values, and of token ids: within the pool, out to the host, and back in."""
    size, dtype = inputs.block_size, inputs.precision.cache_dtype
    kv = [inputs.randn(2, 5, each.kv_heads, size, each.head_dim, dtype=dtype) for each in _variants(inputs)]
    for layer in inputs.spec.recurrent_layers[:1]:  # A recurrent state is copied as a block of one token.
        for shape, own in (layer.history_shape, inputs.precision.dtype), (layer.matrix_shape, torch.float32):
            kv += [inputs.randn(1, 5, 1, 1, math.prod(shape), dtype=own)] if all(shape) else []
    for blocks in *kv, inputs.shuffled(5 * size).view(1, 5, 1, size, 1):
        copies = integers([[3, 0], [1, 2]]), integers([blocks.shape[3], (blocks.shape[3] + 1) // 2])
        other = (-1 - blocks.float())[:, :4].to(blocks.dtype).contiguous()
        host = torch.empty(
            other.shape, dtype=other.dtype, device="cpu", pin_memory=inputs.device.type == "cuda"
        )
        for what, source, target in (
            ("a copied block", "pool", "pool"),
            ("a block swapped out", "pool", "host"),
            ("a block swapped in", "host", "pool"),
        ):
            actual = {"pool": inputs.place(blocks), "host": host.copy_(other)}
            expected = {"pool": blocks.float().clone(), "host": other.float().clone()}
            kernels.copy_blocks(actual[source], actual[target], *inputs.place(copies))
            reference.copy_blocks(expected[source], expected[target], *copies)
            actual["pool"] = actual["pool"].cpu()  # which waits for the kernel, wherever it writes
            yield Comparison(what, actual[target].clone(), expected[target])
