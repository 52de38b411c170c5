"""What the kernels are compiled for: this processor, or the one that $NUMBA_CPU_NAME asks for."""

from llvmlite import binding as llvm
from numba import config
from numba.core.codegen import get_host_cpu_features

TRIPLE: str = llvm.get_process_triple()
NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


# Floats in a vector, and vectors that the registers hold. On Arm a vector takes two of the 32 registers.
LANES, REGISTERS = (16, 32) if has("avx512bw") else (8, 16)
