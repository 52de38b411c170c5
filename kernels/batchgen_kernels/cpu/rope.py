"""Applies the rotary position embedding, and stores the keys and values in the KV cache."""

import math

from torch import Tensor

from batchgen_kernels.cpu.compiler import routine
from batchgen_kernels.cpu.launch import Kernel, rows_per_task
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import load_up_to, scratch, splat, store_up_to, total
from batchgen_kernels.interface import AttentionMetadata, HeadNorms, Norm, PagedKV


def rope_store(
    qkv: Tensor,
    cache: PagedKV | None,
    batch: AttentionMetadata,
    angles: Tensor | None,
    head_norms: HeadNorms | None,
) -> None:
    tokens, all_heads, dim = qkv.shape
    kv_heads, block_size = cache.keys.shape[1:3] if cache else (0, 1)
    assert qkv.stride()[1:] == (dim, 1) and (angles is None or angles.is_contiguous())
    weights = [norm and norm.weight for norm in head_norms or (None, None, None)]
    each = rows_per_task(all_heads * dim)
    _rope_store(
        -(-tokens // each), each, tokens, qkv, qkv.stride(0), all_heads - 2 * kv_heads, kv_heads, dim,
        *cache or (None, None), block_size, batch.slots, batch.positions,
        angles, 0 if angles is None else angles.shape[1],
        *weights, head_norms.queries.eps if head_norms else 0,
    )  # fmt: skip


def rope_store_latent(
    latents: Tensor, cache: PagedKV, batch: AttentionMetadata, angles: Tensor, norm: Norm
) -> None:
    tokens, dim = latents.shape
    each = rows_per_task(dim)
    _rope_store_latent(
        -(-tokens // each), each, tokens, latents.contiguous(), dim, cache.keys, batch.slots, batch.positions,
        angles, angles.shape[1], norm.weight, norm.eps,
    )  # fmt: skip


@Kernel
def _rope_store(
    task: int, each: int, tokens: int, qkv: Pointer, stride: int, heads: int, kv_heads: int, dim: int,
    keys: Pointer, values: Pointer, block_size: int, slots: Pointer, positions: Pointer,
    angles: Pointer, rotated: int,
    query_weight: Pointer, key_weight: Pointer, value_weight: Pointer, eps: float,
) -> None:  # fmt: skip
    head = scratch(dim)
    for token in range(task * each, min(tokens, (task + 1) * each)):
        own_angles = angles + positions[token] * rotated
        for at in range(heads):
            query = qkv + token * stride + at * dim
            copy(head, query, dim)
            if query_weight:
                _normalize(head, dim, query_weight, eps)
            _rotate(head, own_angles, rotated // 2)
            copy(query, head, dim)

        block, offset = slots[token] // block_size, slots[token] % block_size
        for at in range(kv_heads):
            key = qkv + token * stride + (heads + at) * dim
            value = key + kv_heads * dim
            place = ((block * kv_heads + at) * block_size + offset) * dim
            copy(head, key, dim)
            if key_weight:
                _normalize(head, dim, key_weight, eps)
            _rotate(head, own_angles, rotated // 2)
            copy(keys + place, head, dim)

            copy(head, value, dim)
            if value_weight:
                _normalize(head, dim, value_weight, eps)
            _store_value(values + place, head, dim, keys + place, dim)


@Kernel
def _rope_store_latent(
    task: int, each: int, tokens: int, latents: Pointer, dim: int, keys: Pointer, slots: Pointer,
    positions: Pointer, angles: Pointer, rotated: int, weight: Pointer, eps: float,
) -> None:  # fmt: skip
    head, rank = scratch(dim), dim - rotated
    for token in range(task * each, min(tokens, (task + 1) * each)):
        key = keys + slots[token] * dim
        copy(head, latents + token * dim, dim)
        _normalize(head, rank, weight, eps)
        _rotate(head + rank, angles + positions[token] * rotated, rotated // 2)
        copy(key + rank, head + rank, rotated)
        _store_value(key, head, rank, key + rank, rotated)


@routine
def _store_value(target: Pointer, value: Pointer, dim: int, key: Pointer, key_dim: int) -> None:
    """Store a value. If it or its stored key is not finite in the cache's type, store zeros and a NaN key."""
    zeros = splat(0)  # it becomes NaN if an element is not finite
    for at in range(0, dim, LANES):
        store_up_to(target + at, dim - at, load_up_to(value + at, dim - at, 0))
        zeros += load_up_to(target + at, dim - at, 0) * 0
    for at in range(0, key_dim, LANES):
        zeros += load_up_to(key + at, key_dim - at, 0) * 0
    if total(zeros) != 0:
        for at in range(0, dim, LANES):
            store_up_to(target + at, dim - at, 0)
        for at in range(0, key_dim, LANES):
            store_up_to(key + at, key_dim - at, math.nan)


@routine
def _normalize(head: Pointer, dim: int, weight: Pointer, eps: float) -> None:
    squares = splat(0)
    for at in range(0, dim, LANES):
        part = load_up_to(head + at, dim - at, 0)
        squares += part * part
    scale = 1 / math.sqrt(total(squares) / dim + eps)
    for at in range(0, dim, LANES):
        left = dim - at
        store_up_to(
            head + at, left, load_up_to(head + at, left, 0) * scale * load_up_to(weight + at, left, 0)
        )


@routine
def _rotate(head: Pointer, angles: Pointer, half: int) -> None:
    for at in range(0, half, LANES):
        left = half - at
        cos, sin = load_up_to(angles + at, left, 0), load_up_to(angles + half + at, left, 0)
        low, high = load_up_to(head + at, left, 0), load_up_to(head + half + at, left, 0)
        store_up_to(head + at, left, low * cos - high * sin)
        store_up_to(head + half + at, left, high * cos + low * sin)


@routine
def copy(target: Pointer, source: Pointer, count: int) -> None:
    """Copy `count` numbers, converting them to the target's type."""
    for at in range(0, count, LANES):
        store_up_to(target + at, count - at, load_up_to(source + at, count - at, 0))
