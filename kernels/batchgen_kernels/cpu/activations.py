"""The activations that are a sigmoid of a polynomial, and squared ReLU. The others are left to torch."""

import math

from torch import Tensor

from batchgen_kernels import reference
from batchgen_kernels.cpu.compiler import routine
from batchgen_kernels.cpu.launch import Kernel, dense_rows, empty, rows_per_task
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import exp, load_up_to, maximum, store_up_to, where
from batchgen_kernels.interface import Activation, ClampedSwiglu

# Each of these is x * sigmoid(a * x + b * x^3), with the given (a, b).
SIGMOIDS: dict[Activation, tuple[float, float]] = {
    "silu": (1.0, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
}


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if activation in ("gelu", "relu") or (activation == "relu2" and gated):
        return reference.activate(x, activation, gated)
    x = dense_rows(x)
    rows, width = x.shape[0], x.shape[1] // (2 if gated else 1)
    out = empty(rows, width, dtype=x.dtype)
    each = rows_per_task(width)
    if isinstance(activation, ClampedSwiglu):
        _clamped_swiglu(
            -(-rows // each), each, rows, width, x, x.stride(0), out, activation.alpha, activation.limit
        )
    elif activation == "relu2":
        _square_relu(-(-rows // each), each, rows, width, x, x.stride(0), out)
    else:
        _activate(-(-rows // each), each, rows, width, x, x.stride(0), out, *SIGMOIDS[activation], gated)
    return out


@Kernel
def _activate(
    task: int,
    each: int,
    rows: int,
    width: int,
    x: Pointer,
    stride: int,
    out: Pointer,
    a: float,
    b: float,
    gated: int,
) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        activate_row(out + row * width, x + row * stride, width, a, b, gated)


@Kernel
def _square_relu(task: int, each: int, rows: int, width: int, x: Pointer, stride: int, out: Pointer) -> None:
    for row in range(task * each, min(rows, (task + 1) * each)):
        for at in range(0, width, LANES):
            positive = maximum(0, load_up_to(x + row * stride + at, width - at, 0))
            store_up_to(out + row * width + at, width - at, positive * positive)


@Kernel
def _clamped_swiglu(
    task: int, each: int, rows: int, width: int, x: Pointer, stride: int, out: Pointer,
    alpha: float, limit: float,
) -> None:  # fmt: skip
    for row in range(task * each, min(rows, (task + 1) * each)):
        for at in range(0, width, LANES):
            gate = load_up_to(x + row * stride + at, width - at, 0)
            up = maximum(-limit, load_up_to(x + row * stride + width + at, width - at, 0))
            gate, up = where(gate > limit, limit, gate), where(up > limit, limit, up)
            store_up_to(out + row * width + at, width - at, gate / (1 + exp(gate * -alpha)) * (up + 1))


@routine
def activate_row(out: Pointer, x: Pointer, width: int, a: float, b: float, gated: int) -> None:
    for at in range(0, width, LANES):
        gate = load_up_to(x + at, width - at, 0)
        result = gate / (1 + exp(gate * (-a - b * gate * gate)))
        if gated:
            result *= load_up_to(x + width + at, width - at, 0)
        store_up_to(out + at, width - at, result)
