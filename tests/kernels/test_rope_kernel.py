import pytest
import torch
from kernel_backends import batch_of, latent_cache, unwritten_cache

from batchgen_kernels import reference
from batchgen_kernels.interface import HeadNorms, Norm

POSITIONS = [0, 1, 2, 39, 17, 5, 6]


def angles_for(rotated):
    turns = torch.arange(40.0)[:, None] * 100 ** -(torch.arange(0, rotated, 2) / rotated)
    return torch.cat([turns.cos(), turns.sin()], dim=1)


def store_both_ways(backend, qkv, kv_heads, block_size, angles, norms):
    """Check the kernel against the reference, and return its cache and the slots."""
    cache = unwritten_cache(9, kv_heads, block_size, qkv.shape[2], backend.dtype)
    batch = batch_of(POSITIONS, torch.randperm(9 * block_size)[: len(POSITIONS)].tolist())
    own_qkv, own_cache = backend.copy((qkv, cache))
    backend.kernels.rope_store(own_qkv, own_cache, *backend.copy((batch, angles, norms)))
    reference.rope_store(qkv, cache, batch, angles, norms)
    heads = qkv.shape[1] - 2 * kv_heads
    backend.assert_close(own_qkv[:, :heads], qkv[:, :heads])
    backend.assert_close(own_cache.keys, cache.keys)  # the other slots are still NaN
    torch.testing.assert_close(own_cache.values.cpu(), cache.values, rtol=0, atol=0, equal_nan=True)
    return own_cache, batch.slots.tolist()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotated", "block_size", "normed"),
    [
        (9, 3, 64, 64, 16, False),
        (32, 1, 80, 80, 5, True),
        (4, 4, 80, 20, 1, False),
        (4, 2, 128, 64, 16, True),
        (3, 3, 6, 0, 4, False),
        (2, 1, 24, 0, 4, True),
    ],
)
def test_rope_store(backend, heads, kv_heads, dim, rotated, block_size, normed):
    qkv = backend.randn(len(POSITIONS), heads + 2 * kv_heads, dim)
    norms = (
        HeadNorms(Norm(torch.rand(dim) + 0.5, 1e-6), Norm(torch.rand(dim) + 0.5, 1e-6)) if normed else None
    )
    store_both_ways(backend, qkv, kv_heads, block_size, angles_for(rotated) if rotated else None, norms)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.interpreted_in_float16
def test_a_value_that_is_not_finite_becomes_zeros_under_a_key_of_nan(backend, poison):
    qkv = backend.randn(len(POSITIONS), 9 + 2 * 3, 64)
    qkv[4, 9 + 3 + 1, 63] = poison
    cache, slots = store_both_ways(backend, qkv, 3, 16, angles_for(64), None)
    keys, values = (plane[slots[4] // 16, :, slots[4] % 16] for plane in cache)
    assert keys.isnan().sum(1).tolist() == [0, 64, 0]
    assert values.any(1).tolist() == [True, False, True]


def test_values_may_have_a_norm_and_queries_may_come_alone(backend):
    qkv, norms = (
        backend.randn(len(POSITIONS), 4 + 2 * 2, 24),
        HeadNorms(*(Norm(torch.rand(24) + 0.5, 0.1) for _ in "qkv")),
    )
    cache, batch = unwritten_cache(2, 2, 4, 24, backend.dtype), batch_of(POSITIONS, range(len(POSITIONS)))
    own_qkv, own_cache, alone = backend.copy((qkv, cache, qkv[:, :4].contiguous()))
    backend.kernels.rope_store(own_qkv, own_cache, *backend.copy((batch, angles_for(8), norms)))
    backend.kernels.rope_store(alone, None, *backend.copy((batch, angles_for(8), HeadNorms(norms.queries))))
    reference.rope_store(qkv, cache, batch, angles_for(8), norms)
    backend.assert_close(own_cache.values, cache.values)
    backend.assert_close(alone, qkv[:, :4])


@pytest.mark.parametrize(("rank", "rotated"), [(512, 64), (20, 6)])
def test_rope_store_latent(backend, rank, rotated):
    latents, norm = backend.randn(len(POSITIONS), rank + rotated), Norm(torch.rand(rank) + 0.5, 0.1)
    latents[4, 3] = torch.inf
    cache = latent_cache(unwritten_cache(3, 1, 5, rank + rotated, backend.dtype).keys, rank)
    given = latents, cache, batch_of(POSITIONS, [14, 0, 3, 7, 6, 9, 10]), angles_for(rotated), norm
    own = backend.copy(given)
    backend.kernels.rope_store_latent(*own)
    reference.rope_store_latent(*given)
    backend.assert_close(own[1].keys, cache.keys)
    assert cache.keys[1, 0, 1].nan_to_num(1).tolist() == [0] * rank + [1] * rotated
