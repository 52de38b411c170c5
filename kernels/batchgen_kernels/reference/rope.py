"""Applies the rotary position embedding, and stores the keys and values in the KV cache."""

import torch
from torch import Tensor

from batchgen_kernels.interface import AttentionMetadata, HeadNorms, Norm, PagedKV
from batchgen_kernels.reference.fp8 import saturate
from batchgen_kernels.reference.norms import normalize


def rope_store(
    qkv: Tensor,
    cache: PagedKV | None,
    batch: AttentionMetadata,
    angles: Tensor | None,
    head_norms: HeadNorms | None,
) -> None:
    kv_heads = cache.keys.shape[1] if cache else 0
    heads = qkv.shape[1] - 2 * kv_heads
    parts = qkv.float().split([heads, kv_heads, kv_heads], dim=1)
    queries, keys, values = (
        normalize(part, norm) if norm else part
        for part, norm in zip(parts, head_norms or [None] * 3, strict=True)
    )
    if angles is not None:
        own = angles[batch.positions, None]  # [tokens, 1, rotated]
        queries, keys = _rotate(queries, own), _rotate(keys, own)
    qkv[:, :heads] = queries
    if cache:
        finite = values.isfinite().all(2, keepdim=True)
        _store(cache.keys, batch.slots, torch.where(finite, keys, torch.nan))
        _store(cache.values, batch.slots, torch.where(finite, values, 0))


def rope_store_latent(
    latents: Tensor, cache: PagedKV, batch: AttentionMetadata, angles: Tensor, norm: Norm
) -> None:
    values, rest = latents[:, None].float().split([cache.values.shape[3], angles.shape[1]], dim=2)
    values, rest = normalize(values, norm), _rotate(rest, angles[batch.positions, None])
    finite = values.isfinite().all(2, keepdim=True)
    keys = torch.cat([torch.where(finite, values, 0), torch.where(finite, rest, torch.nan)], dim=2)
    _store(cache.keys, batch.slots, keys)


def _store(plane: Tensor, slots: Tensor, x: Tensor) -> None:
    block_size = plane.shape[2]
    plane[slots // block_size, :, slots % block_size] = saturate(x, plane.dtype)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=2)
    half = cos.shape[2]
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)
