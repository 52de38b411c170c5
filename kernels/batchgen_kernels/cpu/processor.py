"""Describes the processor that the kernels are compiled for: the host's, unless $NUMBA_CPU_NAME is set."""

import torch
from llvmlite import binding as llvm
from numba import config
from numba.core.codegen import get_host_cpu_features

TRIPLE: str = llvm.get_process_triple()
NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))

# LLVM reports only a few of Arm's features, and none on macOS. It infers the others from the processor's
# name, which may be "generic".
if IS_ARM and config.CPU_FEATURES is None and torch.cpu.get_capabilities().get("dot"):
    FEATURES = f"+dotprod,{FEATURES}".rstrip(",")
_LISTED = frozenset(FEATURES.split(","))


def has(feature: str) -> bool:
    return f"+{feature}" in _LISTED


def converts_float16() -> bool:
    return has("f16c") or not TRIPLE.startswith("x86")


# The floats in a vector, and how many vectors fit in registers. On Arm, a vector takes two of 32 registers.
LANES, REGISTERS = (16, 32) if has("avx512bw") else (8, 16)
