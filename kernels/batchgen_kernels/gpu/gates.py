import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.interface import Norm

TILE = 1024


@triton.jit
def gate_kernel(
    x_ptr, gate_ptr, out_ptr,
    STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, SIGMOID: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < WIDTH
    factor = tl.load(gate_ptr + row * GATE_STRIDE + column, inside, 0).to(tl.float32)
    if SIGMOID:
        factor = tl.sigmoid(factor)
    x = tl.load(x_ptr + row * STRIDE + column, inside, 0).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + column, x * factor, inside)


def gate(x: Tensor, gate: Tensor, sigmoid: bool) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[1]
    gate_kernel[len(x), triton.cdiv(width, TILE)](
        x, gate, out, x.stride(0), gate.stride(0), width, sigmoid, TILE
    )
    return out


@triton.jit
def gated_norm_kernel(
    x_ptr, gate_ptr, weight_ptr, out_ptr, eps,
    STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr, NORM_FIRST: tl.constexpr,
):  # fmt: skip
    """A program takes GROUPS groups of one row."""
    row = tl.program_id(0).to(tl.int64)
    within = tl.arange(0, triton.next_power_of_2(GROUP))[None, :]
    column = (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS))[:, None] * GROUP + within
    inside = (within < GROUP) & (column < WIDTH)
    x = tl.load(x_ptr + row * STRIDE + column, inside, 0).to(tl.float32)
    factor = tl.load(gate_ptr + row * GATE_STRIDE + column, inside, 0).to(tl.float32)
    gated = x * factor * tl.sigmoid(factor)
    measured = x if NORM_FIRST else gated
    scale = tl.rsqrt(tl.sum(measured * measured, 1) / GROUP + eps)[:, None]
    tl.store(out_ptr + row * WIDTH + column, gated * scale * tl.load(weight_ptr + column, inside, 0), inside)


def gated_norm(x: Tensor, gate: Tensor, norm: Norm, group: int, norm_first: bool) -> Tensor:
    out, width, padded = x.new_empty(x.shape), x.shape[1], triton.next_power_of_2(group)
    groups = max(TILE // padded, 1)
    gated_norm_kernel[len(x), triton.cdiv(width // group, groups)](
        x, gate, norm.weight, out, norm.eps, x.stride(0), gate.stride(0), width, group, groups, norm_first,
        num_warps=8 if padded > 2 * TILE else 4,
    )  # fmt: skip
    return out
