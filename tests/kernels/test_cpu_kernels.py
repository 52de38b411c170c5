"""What only the CPU's kernels have: routes for products, threads, a compiler and its cache."""

import functools
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from kernel_backends import step_before_product
from torch.nn import functional
from torch.overrides import wrap_torch_function

from batchgen_kernels import cpu, reference
from batchgen_kernels.cpu import compiler, launch, matmul, processor
from batchgen_kernels.cpu.dense_attention import dense_attention
from batchgen_kernels.cpu.gemm_float import FloatLinear
from batchgen_kernels.cpu.graphs import CpuGraphs
from batchgen_kernels.cpu.launch import Kernel
from batchgen_kernels.cpu.matmul import OneDnnLinear
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import exp, load, load_up_to, store, store_up_to
from batchgen_kernels.interface import ActivationSpec


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def copy_vectors(task: int, target: Pointer, source: Pointer, count: int):
    at = task * LANES
    store_up_to(target + at, count - at, load_up_to(source + at, count - at, 0))


def exponentiate(task: int, x: Pointer):
    store(x + task * LANES, exp(load(x + task * LANES)))


def copied(kernel, source, dtype):
    target = torch.full((len(source) + LANES,), 7, dtype=dtype)
    kernel(-(-len(source) // LANES), target, source, len(source))
    assert (target[len(source) :] == 7).all()
    return target[: len(source)]


def copy_works():
    """With a new Kernel, which has to look for its code as a new process would."""
    source = torch.randn(1001)
    return torch.equal(copied(Kernel(copy_vectors), source, torch.float32), source)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stores_round_as_torch_does(dtype):
    bits = torch.randint(-(2**31), 2**31, (50_001,), dtype=torch.int32)
    bits[::2] &= -(2**12)  # many of these lie halfway
    source = torch.cat([bits.view(torch.float32), torch.tensor([torch.inf, -torch.inf, 3.4e38, 65520])])
    actual = copied(Kernel(copy_vectors), source, dtype)
    torch.testing.assert_close(actual, source.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_exp():
    x = torch.linspace(-80, 80, 4096 * LANES)
    x[:3] = torch.tensor([torch.nan, -torch.inf, -81])
    expected = x.double().exp().float()
    expected[2] = 0
    Kernel(exponentiate)(4096, x)
    torch.testing.assert_close(x, expected, rtol=2**-22, atol=0, equal_nan=True)


def test_code_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiled, original = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *given: compiled.append(given) or original(*given))
    assert copy_works() and copy_works()
    assert len(compiled) == 1

    [file] = (tmp_path / "batchgen" / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert copy_works() and copy_works()
    assert len(compiled) == 2


def test_kernels_run_with_nowhere_to_keep_them(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert copy_works()


def test_float16_is_refused_on_an_x86_that_cannot_convert_it(monkeypatch):
    monkeypatch.setattr(processor, "TRIPLE", "x86_64-unknown-linux-gnu")
    monkeypatch.setattr(processor, "has", {"sse2"}.__contains__)
    with pytest.raises(TypeError, match="use float32"):
        copied(Kernel(copy_vectors), torch.ones(3), torch.float16)


def test_kernels_run_without_openmp(monkeypatch):
    monkeypatch.setattr(launch, "IN_PARALLEL", None)
    assert copy_works()


def test_python_threads_may_launch_at_once():
    layer, inputs = FloatLinear.pack(torch.randn(300, 200), None), torch.randn(40, 30, 200)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(layer, inputs), map(layer, inputs)))


@pytest.mark.parametrize(("spoil", "kept_as"), [(0, torch.bfloat16), (2**-20, torch.float32)])
def test_float32_weights_are_halved_only_if_nothing_is_lost(spoil, kept_as):
    weight = torch.randn(70, 900).bfloat16().float()
    weight[69, 899] = 1 + spoil
    layer = FloatLinear.pack(weight, None)
    assert layer.panels.dtype == kept_as
    assert torch.equal(layer(torch.eye(900)), weight.T)


def test_a_product_does_not_depend_on_the_batch_or_the_threads(threads):
    layer, x = (
        FloatLinear.pack(torch.randn(900, 1000).bfloat16().float(), torch.randn(900)),
        torch.randn(200, 1000),
    )
    together = layer(x)
    for count, rows in ((1, 1), (3, 7), (5, 50)):
        threads(count)
        assert torch.equal(layer(x[-rows:]), together[-rows:])


@pytest.mark.parametrize("kind", ["rms", "layer", "gate", "gelu_tanh"])
def test_a_norm_or_activation_is_fused_into_the_packing(kind):
    x = torch.randn(29, 210)[:, 4:] + 1
    first, between = step_before_product(kind, x)
    weight = torch.randn(50, between.shape[1]) / 10
    torch.testing.assert_close(FloatLinear.pack(weight, None).fuse(first)(x), between @ weight.T)


def test_a_strip_too_wide_for_a_small_stack_is_not_fused():
    assert FloatLinear.pack(torch.ones(1, 28672), None).fuse(ActivationSpec("silu", True)) is None


def test_a_graph_replays_on_new_inputs_with_no_python_and_few_buffers():
    layers, x, calls = (
        [FloatLinear.pack(torch.randn(40, 40) / 6, None) for _ in range(20)],
        torch.empty(9, 40),
        [],
    )

    def work(count):
        calls.append(count)
        result = x[:count]
        for layer in layers:
            result = layer(result)
        return result

    cpu_graphs = CpuGraphs()
    for count in (9, 2, 9, 2):
        x.normal_()
        assert torch.equal(
            cpu_graphs.replay(work, count), functools.reduce(lambda y, layer: layer(y), layers, x[:count])
        )
    assert calls == [9, 2]
    assert len(cpu_graphs._memory) < 10


def write_through_a_view(x):
    x[:, :3] = x[:, 5:] * 2
    return x


@wrap_torch_function(lambda x: (x,))
def depend_on_the_numbers(x):
    return cpu.activate(x, "silu", False) + float(x[0, 0])


TORCH_CALLS = {
    "new": torch.neg,
    "index": lambda x: x[list(range(len(x)))[::-1]],
    "copy of several rows": lambda x: x[:, :4].contiguous().repeat(1, 2),
    "strided": lambda x: x.T.contiguous().T,
    "in place": lambda x: x.mul_(3),
    "half type": lambda x: x.bfloat16().to(torch.float32),
    "list": lambda x: torch.cat(x.chunk(2, 1)[::-1], dim=1),
    "out": lambda x: torch.add(x, 1, out=x.new_empty(x.shape)),
    "view": write_through_a_view,
    "marked": depend_on_the_numbers,
    "reads in Python": lambda x: x + x[0, 0].item(),
    "two results": lambda x: x.sort().values,
}


@pytest.mark.parametrize("name", TORCH_CALLS)
def test_a_graph_replays_calls_into_torch_or_else_is_not_used(name):
    layer, x, calls = FloatLinear.pack(torch.randn(8, 8) / 3, None), torch.empty(3, 8), []

    def work(count):
        calls.append(count)
        return functools.reduce(lambda y, _: layer(TORCH_CALLS[name](layer(y))), range(12), x[:count])

    cpu_graphs = CpuGraphs()
    for count in (1, 3, 2) * 5:
        x.normal_()
        wanted = work(count)
        calls.clear()
        assert torch.equal(cpu_graphs.replay(work, count), wanted)
    assert bool(calls) == (name in ("reads in Python", "two results"))
    assert len(cpu_graphs._memory) < 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_onednn_route(dtype):
    if not OneDnnLinear.works(dtype):
        assert dtype != torch.float32 or platform.machine() != "x86_64" or sys.platform != "linux"
        pytest.skip("this torch cannot multiply this type with oneDNN here")
    weight, bias, x, residual = (torch.randn(shape).to(dtype) for shape in ((37, 19), 37, (5, 21), (5, 37)))
    layer, x = OneDnnLinear.pack(weight, bias), x[:, :19]
    expected = functional.linear(x.float(), weight.float(), bias.float()).to(dtype)
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer.add_to(residual.clone(), x), residual + layer(x))


def test_the_route_follows_the_processor(monkeypatch, request):
    def route(features, dtype):
        monkeypatch.setattr(processor, "has", features.__contains__)
        return type(cpu.linear(torch.ones(3, 2, dtype=dtype), None))

    monkeypatch.setattr(matmul, "IN_PARALLEL", object())
    assert route({"neon"}, torch.float32) is reference.matmul.PlainLinear
    assert route({"fma", "avx512bf16"}, torch.float32) is FloatLinear
    assert route({"fma"}, torch.bfloat16) is FloatLinear
    if OneDnnLinear.works(torch.bfloat16):
        assert route({"fma", "avx512bf16"}, torch.bfloat16) is OneDnnLinear
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    request.addfinalizer(OneDnnLinear.works.cache_clear)
    OneDnnLinear.works.cache_clear()
    assert route({"fma", "avx512bf16"}, torch.bfloat16) is FloatLinear


def test_the_cpu_kernels_never_import_triton():
    code = "import sys, batchgen_kernels.cpu; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(cpu.__file__).parents[2]).returncode == 0


@pytest.mark.slow
def test_vectors_of_the_other_length(tmp_path):
    """For the kernels whose tiles follow it. LLVM makes a long vector of whatever short ones there are."""
    program = f"""
import runpy, sys, types, pytest
processor = types.ModuleType("batchgen_kernels.cpu.processor")
vars(processor).update(runpy.run_path({processor.__file__!r}), LANES={24 - LANES}, REGISTERS={48 - 2 * LANES})
sys.modules[processor.__name__] = processor
sys.exit(pytest.main())
"""
    here = Path(__file__).parent
    tests = [here / "test_attention_kernel.py", f"{here / 'test_row_kernels.py'}::test_linear"]
    run = subprocess.run(
        [sys.executable, "-c", program, "-q", "-p", "no:cacheprovider", "-k", "cpu-float32", *tests],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize(("batch", "tokens", "heads", "dim"), [(2, 45, 2, 72), (1, 128, 3, 64), (3, 1, 1, 4)])
def test_dense_attention_equals_torch(batch, tokens, heads, dim):
    qkv = 3 * torch.randn(batch, tokens, 3, heads, dim, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(*qkv.double().permute(2, 0, 3, 1, 4))
    found = dense_attention(qkv, dim**-0.5).view(batch, tokens, heads, dim).transpose(1, 2)
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-4)
