"""RMSNorm and LayerNorm. Other kernels call `normalize_row` to fuse a norm into their own pass."""

import math

from torch import Tensor

from batchgen_kernels.cpu.compiler import routine
from batchgen_kernels.cpu.launch import Kernel, dense_rows, empty, rows_per_task
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import load_up_to, splat, store_up_to, total
from batchgen_kernels.interface import Norm


def normalize(x: Tensor, norm: Norm) -> Tensor:
    x = dense_rows(x)
    rows, width = x.shape
    out = empty(rows, width, dtype=x.dtype)
    each = rows_per_task(width)
    _normalize(-(-rows // each), each, rows, width, x, x.stride(0), out, *norm_arguments(norm))
    return out


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float, bool]:
    """Return a kernel's arguments for a norm: its weight, bias, eps and `centered`. No norm has no weight."""
    return (None, None, 0.0, False) if norm is None else (norm.weight, norm.bias, norm.eps, norm.centered)


@Kernel
def _normalize(
    task: int,
    each: int,
    rows: int,
    width: int,
    x: Pointer,
    stride: int,
    out: Pointer,
    weight: Pointer,
    bias: Pointer,
    eps: float,
    centered: int,
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        normalize_row(out + row * width, x + row * stride, width, weight, bias, eps, centered)


@routine
def normalize_row(
    out: Pointer, x: Pointer, width: int, weight: Pointer, bias: Pointer, eps: float, centered: int
) -> None:
    sums = splat(0)
    if centered:
        for at in range(0, width, LANES):
            sums += load_up_to(x + at, width - at, 0)
    mean = splat(total(sums) / width)

    squares = splat(0)
    for at in range(0, width, LANES):
        deviation = load_up_to(x + at, width - at, mean) - mean
        squares += deviation * deviation
    scale = 1 / math.sqrt(total(squares) / width + eps)

    for at in range(0, width, LANES):
        left = width - at
        result = (load_up_to(x + at, left, 0) - mean) * scale * load_up_to(weight + at, left, 0)
        if bias:
            result += load_up_to(bias + at, left, 0)
        store_up_to(out + at, left, result)
