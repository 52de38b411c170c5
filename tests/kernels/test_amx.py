"""The products on AMX. Where the processor lacks its instructions, models of them stand in."""

import ctypes
import platform
import sys

import instruction_models as models
import pytest
import torch
from kernel_backends import step_before_product
from torch.nn import functional

from batchgen_kernels import cpu
from batchgen_kernels.cpu import amx, gemm_amx, gemm_int8, matmul, moe, processor, vnni
from batchgen_kernels.cpu.gemm_amx import AmxBfloat16Linear, AmxInt8Linear
from batchgen_kernels.cpu.gemm_int8 import Int8Linear
from batchgen_kernels.cpu.graphs import CpuGraphs
from batchgen_kernels.reference.moe import SequentialExperts

X86_LINUX = platform.machine() == "x86_64" and sys.platform == "linux"

pytestmark = pytest.mark.skipif(
    not processor.has("avx512bw"), reason="these products need vectors of 16 floats"
)


@pytest.fixture(scope="module")
def modelled_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(
    params=[
        pytest.param(each, marks=[] if amx.is_supported() else pytest.mark.slow)
        for each in (AmxBfloat16Linear, AmxInt8Linear)
    ]
)
def product(request, monkeypatch, modelled_cache):
    torch.manual_seed(0)
    if request.param is AmxInt8Linear and (vnni.WIDENS or not gemm_int8.is_supported()):
        pytest.skip("without VNNI, the int8 product packs its inputs in another way")
    if not amx.is_supported():
        monkeypatch.setattr(gemm_amx, "round_pair", models.round_pair)
        monkeypatch.setattr(amx, "emit", models.call_model)
        monkeypatch.setenv("XDG_CACHE_HOME", str(modelled_cache))
    models.faults.clear()
    models.registers.clear()
    yield request.param
    assert not models.faults
    assert not models.registers, "a thread did not release its registers"


def expected_of(product, weight, bias, x):
    """test_int8_kernel.py holds VNNI's product against torch's, and AMX's must equal it bit for bit."""
    if product is AmxInt8Linear:
        return Int8Linear.pack(weight, bias)(x), {"rtol": 0, "atol": 0}
    exact = functional.linear(x.bfloat16().double(), weight.bfloat16().double())
    return (exact if bias is None else exact + bias).float(), {"rtol": 1e-5, "atol": 1e-5}


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 19), (64, 128), (70, 576), (45, 3301)])
def test_it_is_the_product_of_the_rounded_numbers(product, outputs, inputs):
    weight = (torch.randn(inputs, outputs) / inputs**0.5).T
    for tokens in (1, 16, 17, 33, 300):
        bias = torch.randn(outputs) if tokens % 2 else None
        x = functional.pad(torch.randn(tokens, inputs), (0, 70), value=torch.nan)[:, :inputs]
        layer, residual = product.pack(weight, bias), torch.randn(tokens, outputs)
        expected, within = expected_of(product, weight, bias, x)
        torch.testing.assert_close(layer(x), expected, **within)
        torch.testing.assert_close(layer.add_to(residual.clone(), x), residual + expected, **within)


def test_the_largest_sums_do_not_saturate(product):
    signs = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 5000)
    torch.testing.assert_close(product.pack(signs, None)(signs), signs @ signs.T)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_token_and_no_other(product, value):
    x = torch.randn(7, 300)
    x[3, 299] = x[6, 0] = value
    found = product.pack(torch.randn(40, 300), None)(x)
    assert found.isfinite().sum(1).tolist() == [40, 40, 40, 0, 40, 40, 0]


def test_half_types_go_in_and_come_out(product):
    layer, x = product.pack(torch.randn(40, 200).bfloat16(), None), torch.randn(5, 200).bfloat16()
    assert torch.equal(layer(x), layer(x.float()).bfloat16())


@pytest.mark.parametrize("kind", ["rms", "layer", "gate", "gelu_tanh"])
def test_a_norm_or_activation_is_fused(product, kind):
    x = torch.randn(29, 310)[:, 4:] + 1
    first, between = step_before_product(kind, x)
    found = product.pack(torch.eye(between.shape[1]), None).fuse(first)(x)
    step = between.abs().amax(1, keepdim=True) / 127 if product is AmxInt8Linear else between.abs() / 128
    assert ((found - between).abs() <= 0.501 * step + 1e-5).all()


def test_a_result_depends_on_neither_batch_nor_threads_nor_graph(product):
    layer, x = product.pack(torch.randn(200, 300), torch.randn(200)), torch.randn(100, 300)
    together, before, cpu_graphs = layer(x), torch.get_num_threads(), CpuGraphs()
    try:
        for threads, rows in ((1, 1), (3, 7), (5, 90), (5, 90)):
            torch.set_num_threads(threads)
            torch.ones(64, 64).bfloat16().mm(torch.ones(64, 64).bfloat16())  # oneDNN may use AMX for this
            assert torch.equal(cpu_graphs.replay(lambda count: layer(x[-count:]), rows), together[-rows:])
    finally:
        torch.set_num_threads(before)
    assert cpu_graphs.capturable or sys.platform != "linux"


def test_experts_are_grouped(product):
    up, down, x = torch.randn(5, 48, 70) / 8, torch.randn(5, 70, 48) / 7, torch.randn(91, 70)
    shares, chosen = torch.rand(91, 5).topk(2)
    grouped = moe.experts(up, down, "relu", linear=product.pack)
    ups, downs = ([product.pack(each, None) for each in weights] for weights in (up, down))
    loop = SequentialExperts(ups, downs, "relu", False, cpu.activate)
    assert isinstance(grouped, moe.GroupedExperts)
    torch.testing.assert_close(grouped(x, chosen, shares), loop(x, chosen, shares))


@pytest.mark.skipif(not amx.is_supported(), reason="it needs AMX")
def test_int8_uses_amx_only_if_linux_permits_it(monkeypatch):
    assert type(matmul.int8_linear(torch.ones(3, 2), None)) is AmxInt8Linear
    monkeypatch.setattr(amx, "_request_permission", lambda: False)
    assert type(matmul.int8_linear(torch.ones(3, 2), None)) is Int8Linear


@pytest.mark.skipif(not X86_LINUX, reason="it asks Linux")
def test_the_permission_is_what_linux_reports():
    granted, permitted = amx._request_permission(), ctypes.c_uint64()
    ctypes.CDLL(None).syscall(ctypes.c_long(158), ctypes.c_long(0x1022), ctypes.byref(permitted))
    assert granted == bool(permitted.value >> 18 & 1)
