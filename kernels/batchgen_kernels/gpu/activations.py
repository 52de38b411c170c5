"""The activation functions of an MLP. Other kernels call `activation_of` to fuse one into their own pass."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.interface import Activation, ClampedSwiglu

TILE = 1024


@triton.jit
def activation_of(x, KIND: tl.constexpr):
    if KIND == "silu":
        y = x * tl.sigmoid(x)
    elif KIND == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu2":
        y = tl.where(x < 0, 0, x * x)
    else:
        y = tl.where(x < 0, 0, x)
    return y


@triton.jit
def activate_kernel(
    x_ptr, out_ptr, WIDTH: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr, TILE: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    x = x_ptr + row * (2 * WIDTH if GATED else WIDTH) + column
    y = activation_of(tl.load(x, inside, 0).to(tl.float32), KIND)
    if GATED:
        y *= tl.load(x + WIDTH, inside, 0).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + column, y, inside)


@triton.jit
def clamped_swiglu_kernel(x_ptr, out_ptr, alpha, limit, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, x = column < WIDTH, x_ptr + row * 2 * WIDTH + column
    gate, up = tl.load(x, inside, 0).to(tl.float32), tl.load(x + WIDTH, inside, 0).to(tl.float32)
    gate = tl.where(gate > limit, limit, gate)  # Unlike `minimum`, this keeps a NaN.
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    tl.store(out_ptr + row * WIDTH + column, gate * tl.sigmoid(alpha * gate) * (up + 1), inside)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    width = x.shape[1] // 2 if gated else x.shape[1]
    out, grid = x.new_empty(len(x), width), (len(x), triton.cdiv(width, TILE))
    if isinstance(activation, ClampedSwiglu):
        clamped_swiglu_kernel[grid](x, out, float(activation.alpha), float(activation.limit), width, TILE)
    else:
        activate_kernel[grid](x, out, width, activation, gated, TILE)
    return out
