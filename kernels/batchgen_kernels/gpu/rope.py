"""Applies the rotary position embedding and stores keys and values, with a program for each token."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.interface import AttentionMetadata, HeadNorms, Norm, PagedKV
from batchgen_kernels.reference import fp8

FP8_MAX = tl.constexpr(fp8.LARGEST)


@triton.jit
def _load_heads(ptr, live, first: tl.constexpr, COUNT: tl.constexpr):
    """Load dimensions [first, first + COUNT) of each head in float32, padded with zeros to a power of 2."""
    dim = tl.arange(0, triton.next_power_of_2(max(COUNT, 1)))[None, :]
    return tl.load(ptr + first + dim, live & (dim < COUNT), 0).to(tl.float32)


@triton.jit
def _store_heads(ptr, x, live, first: tl.constexpr, COUNT: tl.constexpr):
    dim = tl.arange(0, x.shape[1])[None, :]
    if ptr.dtype.element_ty.is_fp8():  # it has no infinity; NaN stays NaN
        x = tl.where(x > FP8_MAX, FP8_MAX, tl.where(x < -FP8_MAX, -FP8_MAX, x))
    tl.store(ptr + first + dim, x, live & (dim < COUNT))


@triton.jit
def _norm_and_rotate(
    source, target, live, factor, norm_ptr, angles, eps, DIM: tl.constexpr, HALF: tl.constexpr
):
    """Normalize and rotate some heads. A head has three parts: two halves that pair up, and the rest."""
    REST: tl.constexpr = DIM - 2 * HALF
    always = tl.full((1, 1), 1, tl.int1)
    low, high = _load_heads(source, live, 0, HALF), _load_heads(source, live, HALF, HALF)
    rest = _load_heads(source, live, 2 * HALF, REST)
    if norm_ptr is not None:
        squares = tl.sum(low * low + high * high, 1) + tl.sum(rest * rest, 1)
        factor *= tl.rsqrt(squares / DIM + eps)[:, None]
        low *= _load_heads(norm_ptr, always, 0, HALF)
        high *= _load_heads(norm_ptr, always, HALF, HALF)
        rest *= _load_heads(norm_ptr, always, 2 * HALF, REST)
    if HALF > 0:
        cos, sin = _load_heads(angles, always, 0, HALF), _load_heads(angles, always, HALF, HALF)
        _store_heads(target, (low * cos - high * sin) * factor, live, 0, HALF)
        _store_heads(target, (high * cos + low * sin) * factor, live, HALF, HALF)
    if REST > 0:
        _store_heads(target, rest * factor, live, 2 * HALF, REST)


@triton.jit
def _store_values(source, target, live, norm_ptr, eps, DIM: tl.constexpr):
    """Store some heads' values, or zeros if they are not finite. Return a factor for their keys: 1 or NaN."""
    values = _load_heads(source, live, 0, DIM)
    if norm_ptr is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
        values *= _load_heads(norm_ptr, tl.full((1, 1), 1, tl.int1), 0, DIM)
    finite = tl.min((tl.abs(values) < float("inf")).to(tl.int32), 1)[:, None] > 0
    _store_heads(target, tl.where(finite, values, 0), live, 0, DIM)
    return tl.where(finite, 1.0, float("nan"))


@triton.jit
def rope_store_kernel(
    qkv_ptr, keys_ptr, values_ptr, positions_ptr, slots_ptr, angles_ptr,
    q_norm_ptr, k_norm_ptr, v_norm_ptr, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = qkv_ptr + token * (HEADS + 2 * KV_HEADS) * DIM
    angles = angles_ptr
    if HALF > 0:
        angles = angles_ptr + tl.load(positions_ptr + token).to(tl.int64) * (2 * HALF)

    if HALF > 0 or q_norm_ptr is not None:
        head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
        queries, one = row + head * DIM, tl.full(head.shape, 1, tl.float32)
        _norm_and_rotate(queries, queries, head < HEADS, one, q_norm_ptr, angles, eps, DIM, HALF)

    if KV_HEADS > 0:
        kv_head = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
        live, keys = kv_head < KV_HEADS, row + (HEADS + kv_head) * DIM
        slot = tl.load(slots_ptr + token).to(tl.int64)
        place = ((slot // BLOCK * KV_HEADS + kv_head) * BLOCK + slot % BLOCK) * DIM
        nan_if_bad = _store_values(keys + KV_HEADS * DIM, values_ptr + place, live, v_norm_ptr, eps, DIM)
        _norm_and_rotate(keys, keys_ptr + place, live, nan_if_bad, k_norm_ptr, angles, eps, DIM, HALF)


@triton.jit
def rope_store_latent_kernel(
    latents_ptr, keys_ptr, positions_ptr, slots_ptr, angles_ptr, norm_ptr, eps,
    RANK: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    DIM: tl.constexpr = RANK + 2 * HALF
    token, live = tl.program_id(0).to(tl.int64), tl.full((1, 1), 1, tl.int1)
    source, target = latents_ptr + token * DIM, keys_ptr + tl.load(slots_ptr + token).to(tl.int64) * DIM
    angles = angles_ptr + tl.load(positions_ptr + token).to(tl.int64) * (2 * HALF)
    nan_if_bad = _store_values(source, target, live, norm_ptr, eps, RANK)
    _norm_and_rotate(source + RANK, target + RANK, live, nan_if_bad, None, angles, eps, 2 * HALF, HALF)


def rope_store(
    qkv: Tensor,
    cache: PagedKV | None,
    batch: AttentionMetadata,
    angles: Tensor | None,
    head_norms: HeadNorms | None,
) -> None:
    kv_heads, block_size = cache.keys.shape[1:3] if cache else (0, 1)
    weights = [norm and norm.weight for norm in head_norms or (None, None, None)]
    rope_store_kernel[(len(qkv),)](
        qkv, *cache or (None, None), batch.positions, batch.slots, angles,
        *weights, head_norms.queries.eps if head_norms else 0.0,
        qkv.shape[1] - 2 * kv_heads, kv_heads, qkv.shape[2], 0 if angles is None else angles.shape[1] // 2,
        block_size,
    )  # fmt: skip


def rope_store_latent(
    latents: Tensor, cache: PagedKV, batch: AttentionMetadata, angles: Tensor, norm: Norm
) -> None:
    rope_store_latent_kernel[(len(latents),)](
        latents, cache.keys, batch.positions, batch.slots, angles, norm.weight, norm.eps,
        cache.values.shape[3], angles.shape[1] // 2,
    )  # fmt: skip
