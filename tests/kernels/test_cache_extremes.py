"""A cache past 2**31 elements, and one in FP8."""

import pytest
import torch
from kernel_backends import batch_of, ints, step_before_product
from torch.nn import functional

from batchgen_kernels import reference
from batchgen_kernels.interface import Launch, PagedKV
from batchgen_kernels.reference import fp8

HEADS, KV_HEADS, DIM, BLOCK, TOKENS = 4, 2, 64, 16, 7


def store_and_attend(backend, cache, qkv, written, read):
    """Store a prompt in one block, copy that to another, and attend through the copy."""
    launch = Launch(ints([[0, TOKENS, 0, 0, TOKENS, -1, -1, 0]]), ints([1]), wide=True)
    slots = range(written * BLOCK, written * BLOCK + TOKENS)
    batch = backend.copy(batch_of(list(range(TOKENS)), list(slots), [[read]], [launch], HEADS, DIM))
    qkv = qkv.to(backend.device)
    backend.kernels.rope_store(qkv, cache, batch, None, None)
    for plane in cache:
        copies = backend.copy((ints([[written, read]]), ints([BLOCK])))
        backend.kernels.copy_blocks(plane[None], plane[None], *copies)
    return backend.kernels.attend(qkv[:, :HEADS], cache, batch, DIM**-0.5, 0, 0.0).cpu()


def plain_attention(qkv):
    parts = qkv.float().transpose(0, 1).split([HEADS, KV_HEADS, KV_HEADS])
    mixed = functional.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1).to(qkv.dtype)


@pytest.mark.interpreted_in_float16
def test_blocks_past_two_to_the_31_elements(backend):
    if backend.dtype != torch.float16:
        pytest.skip("one type is enough, and it takes 4 GiB of addresses")
    blocks = 2**31 // (KV_HEADS * BLOCK * DIM) + 8
    memory = torch.empty(blocks + 1, KV_HEADS, BLOCK, DIM, dtype=backend.dtype, device=backend.device)
    qkv = backend.randn(TOKENS, HEADS + 2 * KV_HEADS, DIM)
    found = store_and_attend(backend, PagedKV(memory[:-1], memory[1:]), qkv, blocks - 5, blocks - 2)
    backend.assert_close(found, plain_attention(qkv))


def needs_fp8(backend):
    if not backend.kernels.__name__.endswith("gpu"):
        pytest.skip("a CPU only imitates FP8")
    if backend.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")


def test_a_cache_in_fp8(backend):
    needs_fp8(backend)
    qkv = backend.randn(TOKENS, HEADS + 2 * KV_HEADS, DIM).to(fp8.FP8).to(backend.dtype)
    cache = PagedKV(*torch.empty(2, 3, KV_HEADS, BLOCK, DIM, dtype=fp8.FP8, device=backend.device))
    backend.assert_close(store_and_attend(backend, cache, qkv, 1, 2), plain_attention(qkv))


def test_a_cache_in_fp8_clamps_what_is_beyond_its_range(backend):
    needs_fp8(backend)
    qkv = torch.tensor([-3000.0, -500, -448, 1, 448, 480, 500, 3000]).repeat(1, 3, 2).to(backend.dtype)
    wanted = [-448, -448, -448, 1, 448, 448, 448, 448] * 2
    for kernels, device in ((backend.kernels, backend.device), (reference, "cpu")):
        cache = PagedKV(*torch.empty(2, 1, 1, 1, 16, dtype=fp8.FP8, device=device))
        batch = backend.copy(batch_of([0], [0])) if device != "cpu" else batch_of([0], [0])
        kernels.rope_store(qkv.to(device), cache, batch, None, None)
        assert [plane.cpu().float().flatten().tolist() for plane in cache] == [wanted, wanted]


def test_rows_are_scaled_to_the_range_of_fp8(backend):
    needs_fp8(backend)
    from batchgen_kernels.gpu.fp8 import quantize_rows

    # Multiples of FP8's own values, since the interpreter does not round to it as a card does.
    exact = backend.randn(3, 200, scale=50).to(fp8.FP8).float()
    exact[:, 7], exact[2] = -fp8.LARGEST, 0
    x = (exact * torch.tensor([[4.0], [1 / 64], [1.0]])).to(backend.dtype)
    values, scale = (each.cpu() for each in quantize_rows(x.to(backend.device)))
    assert torch.equal(values.float(), exact)
    torch.testing.assert_close(scale, fp8.quantize_rows(x)[1])


@pytest.mark.parametrize("kind", ["rms", "layer", "gate", "relu"])
def test_a_norm_or_activation_is_folded_into_the_scaling(backend, kind):
    needs_fp8(backend)
    from batchgen_kernels.gpu.fp8 import quantize_rows

    x = backend.randn(3, 200, scale=2) + 1
    first, wanted = step_before_product(kind, x)
    values, scale = (each.cpu() for each in quantize_rows(*backend.copy((x, first))))
    torch.testing.assert_close(scale, fp8.quantize_rows(wanted)[1])
    # The interpreter drops the carry when it rounds up to a power of two, so those are left to a card.
    wanted /= scale
    sound = (wanted.frexp().mantissa.abs() < 0.96) | (backend.device == "cuda")
    torch.testing.assert_close(values.float()[sound], wanted[sound], rtol=2**-4, atol=2**-6)
