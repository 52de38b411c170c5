"""RMSNorm and LayerNorm, with a program for each row."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.interface import Norm


@triton.jit
def normalized(x, column, weight_ptr, bias_ptr, eps, WIDTH: tl.constexpr, CENTERED: tl.constexpr):
    """Return a row normalized, in float32. Both it and the result are 0 past WIDTH."""
    inside = column < WIDTH
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight_ptr + column, inside, 0)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + column, inside, 0)
    return x


@triton.jit
def normalize_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    eps,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    x = tl.load(x_ptr + row * STRIDE + column, column < WIDTH, 0).to(tl.float32)
    x = normalized(x, column, weight_ptr, bias_ptr, eps, WIDTH, CENTERED)
    tl.store(out_ptr + row * WIDTH + column, x, column < WIDTH)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    out = x.new_empty(x.shape)
    normalize_kernel[(len(x),)](
        x, norm.weight, norm.bias, out, norm.eps, x.stride(0), x.shape[1], norm.centered
    )
    return out
