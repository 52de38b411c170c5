"""Applies the rotary position embedding, and stores the keys and values in the KV cache."""

import torch
from torch import Tensor

from batchgen_kernels.interface import AttentionMetadata, Norm, PagedKV
from batchgen_kernels.reference.fp8 import saturate
from batchgen_kernels.reference.norms import normalize


def rope_store(
    qkv: Tensor,
    cache: PagedKV,
    batch: AttentionMetadata,
    angles: Tensor | None,
    head_norms: tuple[Norm, Norm] | None,
) -> None:
    _, kv_heads, block_size, _ = cache.keys.shape
    heads = qkv.shape[1] - 2 * kv_heads
    queries, keys, values = qkv.float().split([heads, kv_heads, kv_heads], dim=1)
    if head_norms is not None:
        queries, keys = normalize(queries, head_norms[0]), normalize(keys, head_norms[1])
    if angles is not None:
        own = angles[batch.positions, None]  # [tokens, 1, rotated]
        queries, keys = _rotate(queries, own), _rotate(keys, own)
    qkv[:, :heads] = queries

    finite = values.isfinite().all(2, keepdim=True)
    block, offset = batch.slots // block_size, batch.slots % block_size
    cache.keys[block, :, offset] = saturate(torch.where(finite, keys, torch.nan), cache.keys.dtype)
    cache.values[block, :, offset] = saturate(torch.where(finite, values, 0), cache.values.dtype)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=2)
    half = cos.shape[2]
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)
