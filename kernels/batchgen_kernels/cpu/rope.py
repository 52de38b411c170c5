"""Applies the rotary position embedding, and stores the keys and values in the KV cache."""

import math

from torch import Tensor

from batchgen_kernels.cpu.compiler import routine
from batchgen_kernels.cpu.launch import Kernel, rows_per_task
from batchgen_kernels.cpu.norms import norm_arguments, normalize_row
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import load_up_to, scratch, splat, store_up_to, total
from batchgen_kernels.interface import AttentionMetadata, Norm, PagedKV


def rope_store(
    qkv: Tensor,
    cache: PagedKV,
    batch: AttentionMetadata,
    angles: Tensor | None,
    head_norms: tuple[Norm, Norm] | None,
) -> None:
    tokens, all_heads, dim = qkv.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    assert qkv.stride()[1:] == (dim, 1) and (angles is None or angles.is_contiguous())
    query_norm, key_norm = map(norm_arguments, head_norms or (None, None))
    each = rows_per_task(all_heads * dim)
    _rope_store(
        -(-tokens // each), each, tokens, qkv, qkv.stride(0), all_heads - 2 * kv_heads, kv_heads, dim,
        cache.keys, cache.values, block_size, batch.slots, batch.positions,
        angles, 0 if angles is None else angles.shape[1], *query_norm, *key_norm,
    )  # fmt: skip


@Kernel
def _rope_store(
    task: int, each: int, tokens: int, qkv: Pointer, stride: int, heads: int, kv_heads: int, dim: int,
    keys: Pointer, values: Pointer, block_size: int, slots: Pointer, positions: Pointer,
    angles: Pointer, rotated: int,
    query_weight: Pointer, query_bias: Pointer, query_eps: float, query_centered: int,
    key_weight: Pointer, key_bias: Pointer, key_eps: float, key_centered: int,
) -> None:  # fmt: skip
    head = scratch(dim)
    for token in range(task * each, min(tokens, (task + 1) * each)):
        own_angles = angles + positions[token] * rotated
        for at in range(heads):
            query = qkv + token * stride + at * dim
            copy(head, query, dim)
            if query_weight:
                normalize_row(head, head, dim, query_weight, query_bias, query_eps, query_centered)
            _rotate(head, own_angles, rotated // 2)
            copy(query, head, dim)

        block, offset = slots[token] // block_size, slots[token] % block_size
        for at in range(kv_heads):
            key = qkv + token * stride + (heads + at) * dim
            value = key + kv_heads * dim
            place = ((block * kv_heads + at) * block_size + offset) * dim
            copy(head, key, dim)
            if key_weight:
                normalize_row(head, head, dim, key_weight, key_bias, key_eps, key_centered)
            _rotate(head, own_angles, rotated // 2)
            copy(keys + place, head, dim)

            zeros = splat(0)  # it becomes NaN if an element is not finite
            for lane in range(0, dim, LANES):
                part = load_up_to(value + lane, dim - lane, 0)
                store_up_to(values + place + lane, dim - lane, part)
                zeros += part * 0
            if total(zeros) != 0:
                for lane in range(0, dim, LANES):
                    store_up_to(keys + place + lane, dim - lane, math.nan)
                    store_up_to(values + place + lane, dim - lane, 0)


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
