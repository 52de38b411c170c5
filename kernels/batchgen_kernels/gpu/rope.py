"""Applies the rotary position embedding and stores keys and values, with a program for each token."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.interface import AttentionMetadata, Norm, PagedKV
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
def rope_store_kernel(
    qkv_ptr, keys_ptr, values_ptr, positions_ptr, slots_ptr, angles_ptr, q_norm_ptr, k_norm_ptr, eps,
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

    kv_head = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
    live = kv_head < KV_HEADS
    slot = tl.load(slots_ptr + token).to(tl.int64)
    place = ((slot // BLOCK * KV_HEADS + kv_head) * BLOCK + slot % BLOCK) * DIM
    values = _load_heads(row + (HEADS + KV_HEADS + kv_head) * DIM, live, 0, DIM)
    finite = tl.min((tl.abs(values) < float("inf")).to(tl.int32), 1)[:, None] > 0
    _store_heads(values_ptr + place, tl.where(finite, values, 0), live, 0, DIM)
    nan_if_bad = tl.where(finite, 1.0, float("nan"))
    _norm_and_rotate(
        row + (HEADS + kv_head) * DIM, keys_ptr + place, live, nan_if_bad, k_norm_ptr, angles, eps, DIM, HALF
    )


def rope_store(
    qkv: Tensor,
    cache: PagedKV,
    batch: AttentionMetadata,
    angles: Tensor | None,
    head_norms: tuple[Norm, Norm] | None,
) -> None:
    _, kv_heads, block_size, dim = cache.keys.shape
    norms = (
        (head_norms[0].weight, head_norms[1].weight, head_norms[0].eps) if head_norms else (None, None, 0.0)
    )
    half = 0 if angles is None else angles.shape[1] // 2
    heads = qkv.shape[1] - 2 * kv_heads
    rope_store_kernel[(len(qkv),)](
        qkv, *cache, batch.positions, batch.slots, angles, *norms, heads, kv_heads, dim, half, block_size
    )
