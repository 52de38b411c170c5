"""The option `--arm PROCESSOR`, which runs the tests with the CPU kernels as Arm code.

Python, torch and the compiler run natively, which keeps the tests quick. LLVM is told that the host is an Arm
processor, so the kernels are compiled and linked as they would be there. Only their machine code runs under
QEMU, on the threads of Arm's OpenMP library.
"""

import ctypes
import os
import platform
import shutil
import sys
from typing import NamedTuple

import pytest
import torch

from emulated_arm.runner import GCC, QEMU, Runner


class Processor(NamedTuple):
    triple: str
    name: str
    features: str  # the main ones that LLVM reports there
    qemu_cpu: str
    has_dot: bool = True


LINUX, BASIC = "aarch64-unknown-linux-gnu", "neon fp-armv8 crc"
PROCESSORS = {
    "graviton2": Processor(LINUX, "neoverse-n1", f"{BASIC} lse", "neoverse-n1"),
    "graviton3": Processor(LINUX, "neoverse-v1", f"{BASIC} lse sve", "max,sve256=on"),
    "graviton4": Processor(LINUX, "neoverse-v2", f"{BASIC} lse sve sve2", "max,sve128=on"),
    "apple-m1": Processor("arm64-apple-darwin23.0.0", "apple-m1", "", "max,sve=off"),
    "unknown": Processor(LINUX, "generic", f"{BASIC} lse", "neoverse-n1"),  # newer than LLVM, or virtual
    "cortex-a72": Processor(LINUX, "cortex-a72", BASIC, "cortex-a72", has_dot=False),
}
TOO_LONG = {"test_the_far_tail_is_drawn_as_often_as_its_mass_says"}


def pytest_addoption(parser):
    parser.addoption("--arm", choices=PROCESSORS, help="run the CPU kernels on this emulated processor")


def pytest_configure(config):
    if not config.getoption("arm"):
        return
    if not (shutil.which(QEMU) and shutil.which(GCC)):
        raise pytest.UsageError(
            f"--arm needs {QEMU} and {GCC}. On Debian or Ubuntu for x86-64, run "
            "`apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross`."
        )
    processor = PROCESSORS[config.getoption("arm")]
    runner = Runner(processor.qemu_cpu)
    config.add_cleanup(runner.close)
    # torch's products stay native. On AMX, oneDNN reads past the end of a row, where the tests put NaN.
    torch.backends.mkldnn.enabled = False
    compile_for(processor)
    run_with(runner)


def pytest_runtest_setup(item):
    if item.config.getoption("arm") and item.originalname in TOO_LONG:
        pytest.skip("it takes many minutes under emulation")


def compile_for(processor):
    from llvmlite import binding as llvm

    assert "batchgen_kernels.cpu" not in sys.modules
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = llvm.targets.get_default_triple = lambda: processor.triple
    llvm.get_host_cpu_name = lambda: processor.name
    llvm.get_host_cpu_features = lambda: llvm.FeatureMap.fromkeys(processor.features.split(), True)
    if "darwin" in processor.triple:  # Its symbols begin with an underscore.
        add_symbol = llvm.add_symbol
        llvm.add_symbol = lambda name, address: add_symbol(f"_{name}", address)
    platform.machine = lambda: "aarch64"
    torch.cpu.get_capabilities = lambda: {"architecture": "arm64", "neon": True, "dot": processor.has_dot}


def run_with(runner):
    from llvmlite import binding as llvm

    from batchgen_kernels.cpu import compiler, launch

    class ArmFunction(ctypes.c_void_p):
        def __call__(self, *arguments):
            numbers = (each if isinstance(each, int) else ctypes.addressof(each) for each in arguments)
            try:
                runner.call(self.value, *numbers)
            except (EOFError, OSError) as error:
                pytest.exit(f"a kernel crashed in {os.environ.get('PYTEST_CURRENT_TEST')}: {error}", 1)

    def add_code(linker, code):
        for name, address in runner.addresses.items():  # Numba may have set some to functions of its own.
            llvm.add_symbol(name, address)
        native_add_code(linker, code)

    def link(kernel, *arguments):
        native_link(kernel, *arguments)
        kernel.run = ArmFunction(kernel.address)

    native_add_code, llvm.ExecutionEngine.add_object_file = llvm.ExecutionEngine.add_object_file, add_code
    native_link, compiler.CompiledKernel.__init__ = compiler.CompiledKernel.__init__, link
    native, emulated = launch.IN_PARALLEL, ArmFunction(runner.addresses["GOMP_parallel"])
    for name, module in list(sys.modules.items()):
        if name.startswith("batchgen_kernels.cpu") and getattr(module, "IN_PARALLEL", None) is native:
            module.IN_PARALLEL = emulated
