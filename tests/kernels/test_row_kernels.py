"""Norms, activations, matrix products and block copies."""

import pytest
import torch
from kernel_backends import ints
from torch.nn import functional

from batchgen_kernels import reference
from batchgen_kernels.interface import ClampedSwiglu, Norm


@pytest.mark.parametrize("width", [5, 576, 1001])
@pytest.mark.parametrize(("centered", "biased"), [(False, False), (True, True), (True, False)])
def test_normalize(backend, width, centered, biased):
    x = (backend.randn(19, width + 7, scale=3) + 2)[:, 3 : 3 + width]
    norm = Norm(torch.randn(width), 1e-5, torch.randn(width) if biased else None, centered)
    backend.assert_close(backend.run("normalize", x, norm), reference.normalize(x, norm))


@pytest.mark.interpreted_in_float16
def test_normalize_sums_in_float32_and_keeps_rows_apart(backend):
    x = backend.randn(4, 70, scale=3000)  # squares that overflow float16
    x[1], x[2, 69] = 0, torch.nan
    norm = Norm(torch.ones(70), 1e-6)
    result = backend.run("normalize", x, norm)
    backend.assert_close(result, reference.normalize(x, norm))
    assert result.isnan().any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.interpreted_in_float16
def test_activate(backend, activation, gated):
    x = backend.randn(11, 2 * 1003, scale=2)
    x[0, :7] = torch.tensor([0, 30, -30, 200, -200, 1e-3, -1e-3])
    expected = reference.activate(x.float(), activation, gated)
    backend.assert_close(backend.run("activate", x, activation, gated), expected)


@pytest.mark.interpreted_in_float16
def test_clamped_swiglu(backend):
    x, activation = backend.randn(11, 2 * 1003, scale=6), ClampedSwiglu(1.702, 7)
    x[0, :3], x[1, 0], x[2, 1003] = torch.tensor([0, 200, -200]), torch.nan, torch.nan
    result = backend.run("activate", x, activation, True)
    backend.assert_close(result, reference.activate(x.float(), activation, True))
    assert result.isnan().nonzero().tolist() == [[1, 0], [2, 0]]


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 19), (192, 64), (1001, 1100)])
def test_linear(backend, outputs, inputs, biased):
    weight = backend.randn(outputs, inputs, scale=inputs**-0.5)
    bias = backend.randn(outputs) if biased else None
    layer = backend.kernels.linear(*backend.copy((weight, bias)))
    for tokens in (1, 3, 5, 12, 21, 301):
        x, residual = backend.randn(tokens, inputs + 2)[:, :inputs], backend.randn(tokens, outputs)
        expected = functional.linear(x.double(), weight.double(), bias.double() if biased else None)
        backend.assert_close(layer(backend.copy(x)), expected)
        backend.assert_close(layer.add_to(*backend.copy((residual, x))), residual + expected)


def test_linear_keeps_a_token_of_nan_to_itself(backend):
    layer = backend.kernels.linear(backend.copy(backend.randn(40, 24)), None)
    x = backend.randn(7, 24)
    x[3, 23] = torch.nan
    assert layer(backend.copy(x)).isnan().sum(1).tolist() == [0, 0, 0, 40, 0, 0, 0]


@pytest.mark.parametrize(("heads", "block_size", "dim"), [(1, 3, 1), (7, 16, 80)])
@pytest.mark.interpreted_in_float16
def test_copy_blocks_within_a_pool_copies_only_the_filled_slots(backend, heads, block_size, dim):
    pool = backend.randn(4, 9, heads, block_size, dim)
    pairs, filled = ints([[1, 7], [1, 2], [8, 0], [3, 4]]), ints([block_size, 2, 1, 0])
    actual, plain, expected = backend.copy(pool), pool.clone(), pool.clone()
    backend.kernels.copy_blocks(actual, actual, *backend.copy((pairs, filled)))
    reference.copy_blocks(plain, plain, pairs, filled)
    for (origin, place), slots in zip(pairs, filled, strict=True):
        expected[:, place, :, :slots] = pool[:, origin, :, :slots]
    assert torch.equal(actual.cpu(), expected)
    assert torch.equal(plain, expected)


def test_copy_blocks_to_the_host_and_back(backend):
    pool, host = backend.randn(4, 5, 2, 5, 10), torch.zeros(4, 3, 2, 5, 10, dtype=backend.dtype)
    host = host.pin_memory() if backend.device == "cuda" else host
    actual, whole = backend.copy(pool), backend.copy(ints([5, 5]))
    backend.kernels.copy_blocks(actual, host, backend.copy(ints([[4, 0], [1, 2]])), whole)
    backend.kernels.copy_blocks(host, actual, backend.copy(ints([[0, 0], [2, 3]])), whole)
    assert torch.equal(actual.cpu(), pool[:, [4, 1, 2, 1, 4]])
    assert not host[:, 1].any()
