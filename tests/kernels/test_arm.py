"""What only Arm has. These tests run with `--arm`, as in `make test-arm`."""

import re

import pytest
import torch
from llvmlite import binding as llvm

from batchgen_kernels import cpu, reference
from batchgen_kernels.cpu import compiler, gemm_int8
from emulated_arm.plugin import PROCESSORS

INNERMOST_LOOP = re.compile(r"^(\.?LBB\w+):\n((?:\t.*\n)*?\tb\.\w+\t\1\n)", re.MULTILINE)


@pytest.fixture(autouse=True)
def emulated(request):
    if not request.config.getoption("arm"):
        pytest.skip("it needs --arm")
    return PROCESSORS[request.config.getoption("arm")]


def test_int8_is_native_wherever_there_is_sdot(emulated):
    assert gemm_int8.is_supported() == emulated.has_dot


def test_floats_are_multiplied_by_torch():
    assert type(cpu.linear(torch.ones(3, 2), None)) is reference.matmul.PlainLinear


def test_sdot_takes_its_inputs_by_element_and_keeps_its_sums_in_registers(emulated, monkeypatch):
    if not emulated.has_dot:
        pytest.skip("this processor has no sdot")
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", llvm.TargetMachine.emit_assembly)
    kernel = gemm_int8.INT8.multiply
    code = compiler._compile(
        kernel._function, tuple(each.replace("pointer", "float32") for each in kernel._kinds)
    )
    loops = [body for _, body in INNERMOST_LOOP.findall(code) if "sdot" in body]
    assert sorted(len(re.findall(r"sdot.*\]\n", body)) for body in loops) == [8, 16, 24]
    assert not any(re.search(r"\t(st[rp]|ld1r|dup)", body) for body in loops)
