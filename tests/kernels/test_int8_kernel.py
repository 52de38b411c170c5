"""The int8 product. On a processor without its special instructions, plain ones stand in."""

import os
import platform
import subprocess
import sys

import pytest
import torch
from kernel_backends import step_before_product
from llvmlite import ir
from torch.nn import functional

from batchgen_kernels.cpu import gemm_int8, vnni
from batchgen_kernels.cpu.gemm_int8 import Int8Linear
from batchgen_kernels.cpu.graphs import CpuGraphs
from batchgen_kernels.interface import ActivationSpec
from batchgen_kernels.reference.int8 import GROUP, rounded_groups, rounded_rows


def plain_dot(builder, sums, unsigned, signed):
    def bits(count):
        return ir.Constant(sums.type, [count] * sums.type.count)

    for shift in (0, 8, 16, 24):
        left, right = (builder.shl(word, bits(shift)) for word in (unsigned, signed))
        sums = builder.add(sums, builder.mul(builder.lshr(left, bits(24)), builder.ashr(right, bits(24))))
    return sums


@pytest.fixture(autouse=True)
def any_processor(monkeypatch, tmp_path):
    torch.manual_seed(0)
    if not gemm_int8.is_supported():
        monkeypatch.setattr(vnni, "add_dot", plain_dot)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def near_steps(rows, width, group):
    """Numbers that lie on a grid of their group's own, and the same moved by less than half a step."""
    steps = torch.randint(-126, 127, (rows, width)).float()
    moves = torch.rand(rows, width) * 0.8 - 0.4
    steps[:, ::group], moves[:, ::group] = 127 * (-1) ** torch.arange(rows)[:, None], 0
    scales = (torch.rand(rows, -(-width // group)) ** 4 + 1e-3).repeat_interleave(group, 1)[:, :width] / 127
    return steps * scales, (steps + moves) * scales


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 19), (64, 128), (192, 576), (1001, 1101)])
def test_it_is_the_exact_product_of_the_rounded_numbers(outputs, inputs, biased):
    (kept, weight), bias = near_steps(outputs, inputs, inputs), torch.randn(outputs) if biased else None
    layer = Int8Linear.pack(weight.T.contiguous().T, bias)
    torch.testing.assert_close(rounded_rows(weight), kept)
    for tokens in (1, 3, 5, 12, 21, 301):
        (seen, x), residual = near_steps(tokens, inputs, GROUP), torch.randn(tokens, outputs)
        x = functional.pad(x, (0, 2), value=1e9)[:, :inputs]
        expected = functional.linear(seen.double(), kept.double(), bias.double() if biased else None).float()
        torch.testing.assert_close(rounded_groups(x), seen)
        torch.testing.assert_close(layer(x), expected)
        torch.testing.assert_close(layer.add_to(residual.clone(), x), residual + expected)


def test_the_largest_sums_do_not_saturate():
    signs = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, 5000)
    torch.testing.assert_close(Int8Linear.pack(signs, None)(signs), signs @ signs.T)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_token_and_no_other(value):
    x = torch.randn(7, 300)
    x[3, 299] = x[6, 0] = value
    assert Int8Linear.pack(torch.randn(40, 300), None)(x).isnan().sum(1).tolist() == [0, 0, 0, 40, 0, 0, 40]


def test_half_types_go_in_and_come_out():
    layer, x = Int8Linear.pack(torch.randn(40, 200).bfloat16(), None), torch.randn(5, 200).bfloat16()
    assert torch.equal(layer(x), layer(x.float()).bfloat16())


@pytest.mark.parametrize("kind", ["rms", "layer", "gate", "gelu_tanh"])
def test_a_norm_or_activation_is_fused_into_the_rounding(kind):
    """A last bit may tip a rounding, so the comparison is in steps of the grid."""
    x = torch.randn(29, 310)[:, 4:] + 1
    first, between = step_before_product(kind, x)
    found = Int8Linear.pack(torch.eye(between.shape[1]), None).fuse(first)(x)
    step = between.abs().amax(1, keepdim=True) / 127
    assert ((found - between).abs() <= 0.501 * step).all()


def test_what_cannot_be_fused_is_not():
    assert Int8Linear.pack(torch.ones(1, 8), None).fuse(ActivationSpec("relu", False)) is None
    assert Int8Linear.pack(torch.ones(1, 2**17), None).fuse(ActivationSpec("silu", True)) is None


def test_a_result_depends_on_neither_batch_nor_threads_nor_graph():
    layer, x = Int8Linear.pack(torch.randn(900, 1000), torch.randn(900)), torch.randn(200, 1000)
    together, before, cpu_graphs = layer(x), torch.get_num_threads(), CpuGraphs()
    try:
        for threads, rows in ((1, 1), (3, 7), (5, 150)):
            torch.set_num_threads(threads)
            assert torch.equal(cpu_graphs.replay(lambda count: layer(x[-count:]), rows), together[-rows:])
    finally:
        torch.set_num_threads(before)
    assert cpu_graphs.capturable or sys.platform != "linux"


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="it compiles for those")
@pytest.mark.parametrize(
    ("name", "features", "registers"),
    [("alderlake", "+avx2,+fma,+avxvnni", "ymm"), ("cascadelake", "+avx2,+fma,+avx512bw,+avx512vnni", "zmm")],
)
@pytest.mark.slow
def test_it_compiles_for_both_kinds_of_vnni(name, features, registers):
    program = """
from batchgen_kernels.cpu import compiler, gemm_int8
assert gemm_int8.is_supported()
compiler.llvm.initialize_native_target()
compiler.llvm.initialize_native_asmprinter()
compiler.llvm.TargetMachine.emit_object = compiler.llvm.TargetMachine.emit_assembly
kinds = tuple(kind.replace("pointer", "float32") for kind in gemm_int8.INT8.multiply._kinds)
print(compiler._compile(gemm_int8.INT8.multiply._function, kinds))
"""
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    run = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | target, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert any("vpdpbusd" in line and registers in line for line in run.stdout.splitlines())
