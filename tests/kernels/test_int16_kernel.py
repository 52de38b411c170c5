"""The int16 product, against torch's in float64."""

import pytest
import torch
from kernel_backends import step_before_product
from torch.nn import functional

from batchgen_kernels.cpu import processor
from batchgen_kernels.cpu.gemm_int16 import GROUP, Int16Linear
from batchgen_kernels.cpu.graphs import CpuGraphs

pytestmark = pytest.mark.skipif(not processor.has("avx2"), reason="the product needs AVX2")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 1), (37, 19), (64, 256), (17, 257), (192, 576), (101, 3331)]
)
def test_it_is_the_product_to_a_part_in_thousands_of_each_output(outputs, inputs, biased):
    weight = (torch.randn(outputs, inputs) * 10 ** (torch.rand(outputs, 1) * 6 - 5)).T.contiguous().T
    bias = torch.randn(outputs) * weight.norm(dim=1) if biased else None
    layer = Int16Linear.pack(weight, bias)
    for tokens in (1, 3, 5, 12, 21, 151):
        x = torch.randn(tokens, inputs) * 10 ** (torch.rand(tokens, 1) * 4 - 1)
        x = functional.pad(x, (0, 2), value=1e9)[:, :inputs]
        expected = functional.linear(x.double(), weight.double(), bias.double() if biased else None)
        typical = x.norm(dim=1, keepdim=True) * weight.norm(dim=1) / inputs**0.5 + expected.abs()
        residual = torch.randn(tokens, outputs) * typical.float()
        assert ((layer(x) - expected).abs() < 2e-3 * typical).all()
        assert ((layer.add_to(residual.clone(), x) - residual - expected).abs() < 2e-3 * typical).all()


@pytest.mark.parametrize("outlier", [1, 30, 3000])
def test_it_is_more_exact_than_rounding_the_input_to_float16(outlier):
    weight, x = (torch.randn(200, 2048) * 0.02).bfloat16(), torch.randn(50, 2048)
    x[:, ::700] *= outlier
    exact = x.double() @ weight.double().T
    in_float16 = x.half().double() @ weight.double().T
    assert error(Int16Linear.pack(weight, None)(x), exact) < error(in_float16, exact)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, GROUP, 5000])
def test_the_largest_sums_do_not_overflow(width):
    """A sum is largest if the two rows are parallel. The sizes sweep the gap between two powers of two."""
    sizes = 2 ** torch.linspace(0, 1, 1500)[:, None] * (-1) ** torch.arange(1500)[:, None]
    weight = (sizes * torch.ones(width)).contiguous()
    x = weight[::100]
    torch.testing.assert_close(Int16Linear.pack(weight, None)(x), x @ weight.T, rtol=1e-3, atol=0)


def test_zeros_and_numbers_too_small_to_square_give_next_to_nothing():
    x = torch.tensor([[0.0], [1e-20], [1e-25], [1e-40]]).repeat(1, 600)
    assert Int16Linear.pack(torch.ones(3, 600), None)(x).abs().max() < 1e-16
    assert Int16Linear.pack(x, None)(torch.ones(3, 600)).abs().max() < 1e-16


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_a_value_that_is_not_finite_or_cannot_be_squared_spoils_its_row_and_no_other(value):
    x, plain = torch.randn(7, 300), torch.randn(40, 300)
    x[3, 299] = x[6, 0] = value
    assert Int16Linear.pack(plain, None)(x).isnan().sum(1).tolist() == [0, 0, 0, 40, 0, 0, 40]
    assert Int16Linear.pack(x, None)(plain).isnan().sum(0).tolist() == [0, 0, 0, 40, 0, 0, 40]


@pytest.mark.parametrize("kind", ["rms", "layer", "gate", "gelu_tanh"])
def test_a_norm_or_activation_is_fused_into_the_rounding(kind):
    x = torch.randn(29, 310)[:, 4:] + 1
    first, between = step_before_product(kind, x)
    found = Int16Linear.pack(torch.eye(between.shape[1]), None).fuse(first)(x)
    assert ((found - between).abs() <= between.norm(dim=1, keepdim=True) / 60000).all()


def test_a_result_depends_on_neither_batch_nor_threads_nor_graph():
    layer, x = Int16Linear.pack(torch.randn(900, 2000), torch.randn(900)), torch.randn(200, 2000)
    together, before, cpu_graphs = layer(x), torch.get_num_threads(), CpuGraphs()
    try:
        for threads, rows in ((1, 1), (3, 7), (5, 150)):
            torch.set_num_threads(threads)
            assert torch.equal(cpu_graphs.replay(lambda count: layer(x[-count:]), rows), together[-rows:])
    finally:
        torch.set_num_threads(before)
