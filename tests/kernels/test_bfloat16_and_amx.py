"""The products on AVX-512 BF16 and on AMX.

Where the processor lacks a product's instructions, models of them stand in. Where it has them, the same tests
run in a child process, so that a fault fails one test and does not end the run.
"""

import ctypes
import os
import platform
import re
import subprocess
import sys

import instruction_models as models
import pytest
import torch
from kernel_backends import step_before_product
from torch.nn import functional

from batchgen_kernels import cpu
from batchgen_kernels.cpu import amx, gemm_bfloat16, matmul, moe, processor, vnni
from batchgen_kernels.cpu.graphs import CpuGraphs
from batchgen_kernels.cpu.matmul import AMX_BFLOAT16, AMX_INT8, BFLOAT16, INT8
from batchgen_kernels.reference.moe import SequentialExperts

PRODUCTS = {"on_vdpbf16ps": BFLOAT16, "on_tdpbf16ps": AMX_BFLOAT16, "on_tdpbssd": AMX_INT8}
IS_CHILD = "BATCHGEN_TEST_CHILD" in os.environ
X86_LINUX = platform.machine() == "x86_64" and sys.platform == "linux"

pytestmark = pytest.mark.skipif(processor.IS_ARM, reason="these products are for x86")


@pytest.fixture(scope="module")
def modelled_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(
    params=[pytest.param(each, id=name, marks=pytest.mark.slow) for name, each in PRODUCTS.items()]
)
def product(request, monkeypatch, modelled_cache):
    torch.manual_seed(0)
    if request.param.is_supported() != IS_CHILD:
        pytest.skip("the child process runs the real instructions, and its parent runs the models")
    if request.param is AMX_INT8 and (vnni.WIDENS or not INT8.is_supported()):
        pytest.skip("without VNNI, the int8 product packs its inputs in another way")
    if not IS_CHILD:
        monkeypatch.setattr(gemm_bfloat16, "add_dot", models.plain_dot)
        monkeypatch.setattr(amx, "emit", models.call_model)
        monkeypatch.setenv("XDG_CACHE_HOME", str(modelled_cache))
    models.faults.clear()
    models.registers.clear()
    yield request.param
    assert not models.faults
    assert not models.registers, "a thread did not release its registers"


def test_the_real_instructions():
    real = [name for name, product in PRODUCTS.items() if product.is_supported()]
    if not real:
        pytest.skip("this processor has neither AVX-512 BF16 nor AMX")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", " or ".join(real), __file__],
        env=os.environ | {"BATCHGEN_TEST_CHILD": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr


def expected_of(product, weight, bias, x):
    """test_int8_kernel.py holds VNNI's product against torch's, and AMX's must equal it bit for bit."""
    if product is AMX_INT8:
        return INT8.pack(weight, bias)(x), {"rtol": 0, "atol": 0}
    exact = functional.linear(x.bfloat16().double(), weight.bfloat16().double())
    return (exact if bias is None else exact + bias).float(), {"rtol": 1e-5, "atol": 1e-5}


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 19), (64, 128), (70, 576), (45, 3301)])
def test_it_is_the_product_of_the_rounded_numbers(product, outputs, inputs):
    weight = (torch.randn(inputs, outputs) / inputs**0.5).T
    for tokens in (1, 5, 12, 21, 85):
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
    step = between.abs().amax(1, keepdim=True) / 127 if product is AMX_INT8 else between.abs() / 128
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
    up, down, x = torch.randn(5, 48, 70) / 8, torch.randn(5, 70, 48) / 7, torch.randn(31, 70)
    shares, chosen = torch.rand(31, 5).topk(2)
    grouped = moe.experts(up, down, "relu", linear=product.pack)
    ups, downs = ([product.pack(each, None) for each in weights] for weights in (up, down))
    loop = SequentialExperts(ups, downs, "relu", False, cpu.activate)
    assert isinstance(grouped, moe.GroupedExperts)
    torch.testing.assert_close(grouped(x, chosen, shares), loop(x, chosen, shares))


def test_products_that_were_never_timed_are_chosen_only_from_the_front(monkeypatch):
    def routes():
        weight = torch.ones(3, 2, dtype=torch.bfloat16)
        return cpu.linear(weight, None).format.name, matmul.int8_linear(weight, None).format.name

    monkeypatch.setattr(processor, "has", lambda feature: True)
    monkeypatch.setattr(matmul.OneDnnLinear, "works", lambda dtype: False)
    monkeypatch.setattr(amx, "_request_permission", lambda: True)
    if not amx.is_supported():
        pytest.skip("AMX needs Linux and OpenMP")
    assert routes() == ("float32", "int8")
    monkeypatch.setattr(matmul, "BFLOAT16_PRODUCTS", (AMX_BFLOAT16, BFLOAT16))
    monkeypatch.setattr(matmul, "INT8_PRODUCTS", (AMX_INT8, INT8))
    assert routes() == ("amx bfloat16", "amx int8")
    monkeypatch.setattr(amx, "_request_permission", lambda: False)
    assert routes() == ("bfloat16", "int8")


@pytest.mark.skipif(not X86_LINUX, reason="it asks Linux")
def test_the_permission_is_what_linux_reports():
    granted, permitted = amx._request_permission(), ctypes.c_uint64()
    ctypes.CDLL(None).syscall(ctypes.c_long(158), ctypes.c_long(0x1022), ctypes.byref(permitted))
    assert granted == bool(permitted.value >> 18 & 1)


ASSEMBLE = """
import sys
from batchgen_kernels.cpu import compiler, gemm_amx
compiler.llvm.initialize_native_target()
compiler.llvm.initialize_native_asmprinter()
compiler.llvm.TargetMachine.emit_object = compiler.llvm.TargetMachine.emit_assembly
kernel = getattr(gemm_amx, sys.argv[1]).multiply
kinds = tuple(kind.replace("pointer", "float32") for kind in kernel._kinds)
print(compiler._compile(kernel._function, kinds))
"""


def assembly(name, format):
    """Return the product's basic blocks. Nothing of it runs."""
    features = "+avx2,+fma,+avx512bw,+avx512vnni,+avx512bf16"
    run = subprocess.run(
        [sys.executable, "-c", ASSEMBLE, format],
        env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return re.split(r"^\.LBB\w+:|^\tj\w+\t.*", run.stdout, flags=re.MULTILINE)


def spills_a_vector(block):
    return any("zmm" in line and "(%rsp" in line for line in block.splitlines())


@pytest.mark.slow
@pytest.mark.skipif(not X86_LINUX, reason="it compiles for those")
@pytest.mark.parametrize("name", ["znver4", "sapphirerapids"])
def test_the_dot_products_keep_their_sums_in_registers(name):
    loops = [block for block in assembly(name, "BFLOAT16") if "vdpbf16ps" in block]
    sums = {len(set(re.findall(r"vdpbf16ps\t.*, (%zmm\d+)", block))) for block in loops}
    assert sums == {8, 16, 24}
    assert not any(map(spills_a_vector, loops))


@pytest.mark.slow
@pytest.mark.skipif(not X86_LINUX, reason="it compiles for those")
@pytest.mark.parametrize(("format", "name"), [("AMX_BFLOAT16", "tdpbf16ps"), ("AMX_INT8", "tdpbssd")])
def test_amx_alternates_between_two_sets_of_registers(format, name):
    blocks = assembly("sapphirerapids", format)
    loops, whole = [block for block in blocks if name in block], "".join(blocks)
    found = re.findall(rf"{name}\t%tmm(\d), %tmm(\d), %tmm(\d)", whole)
    assert {"".join(reversed(each)) for each in found} == {"023", "124", "056", "157"}
    assert set(re.findall(r"tileloadd\t.*%tmm(\d)", whole)) == set("234567")  # never the sums
    assert not any("ldtilecfg" in block or spills_a_vector(block) for block in loops)
    assert all(each in whole for each in ("ldtilecfg", "tilezero", "tilestored", "tilerelease"))
