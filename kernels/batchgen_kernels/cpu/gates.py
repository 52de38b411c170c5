import math

from torch import Tensor

from batchgen_kernels.cpu.launch import Kernel, empty, rows_per_task
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import exp, load, load_up_to, scratch, splat, store, store_up_to, total
from batchgen_kernels.interface import Norm


def gate(x: Tensor, gate: Tensor, sigmoid: bool) -> Tensor:
    rows, width = x.shape
    out, each = empty(rows, width, dtype=x.dtype), rows_per_task(width)
    _gate(-(-rows // each), each, rows, width, x, x.stride(0), gate, gate.stride(0), out, sigmoid)
    return out


@Kernel
def _gate(
    task: int, each: int, rows: int, width: int, x: Pointer, stride: int, gates: Pointer, gate_stride: int,
    out: Pointer, sigmoid: int,
) -> None:  # fmt: skip
    for row in range(task * each, min(rows, (task + 1) * each)):
        for at in range(0, width, LANES):
            factor = load_up_to(gates + row * gate_stride + at, width - at, 0)
            if sigmoid:
                factor = 1 / (1 + exp(0 - factor))
            value = load_up_to(x + row * stride + at, width - at, 0)
            store_up_to(out + row * width + at, width - at, value * factor)


def gated_norm(x: Tensor, gate: Tensor, norm: Norm, group: int, norm_first: bool) -> Tensor:
    rows, width = x.shape
    out, each = empty(rows, width, dtype=x.dtype), rows_per_task(width)
    _gated_norm(
        -(-rows // each), each, rows, width, x, x.stride(0), gate, gate.stride(0), out,
        norm.weight, norm.eps, group, norm_first,
    )  # fmt: skip
    return out


@Kernel
def _gated_norm(
    task: int, each: int, rows: int, width: int, x: Pointer, stride: int, gates: Pointer, gate_stride: int,
    out: Pointer, weight: Pointer, eps: float, group: int, norm_first: int,
) -> None:  # fmt: skip
    products = scratch(group + LANES)
    for row in range(task * each, min(rows, (task + 1) * each)):
        for first in range(0, width, group):
            squares = splat(0)
            for at in range(0, group, LANES):
                value = load_up_to(x + row * stride + first + at, group - at, 0)
                factor = load_up_to(gates + row * gate_stride + first + at, group - at, 0)
                product = value * factor / (1 + exp(0 - factor))
                store(products + at, product)
                squares += value * value if norm_first else product * product
            scale = 1 / math.sqrt(total(squares) / group + eps)
            for at in range(0, group, LANES):
                result = load(products + at) * scale * load_up_to(weight + first + at, group - at, 0)
                store_up_to(out + row * width + first + at, group - at, result)
