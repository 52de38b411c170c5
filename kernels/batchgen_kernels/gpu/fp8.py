"""Linear layers in FP8, with a scale for each output and for each token. They need sm_89 or later."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.gpu.activations import activation_of
from batchgen_kernels.gpu.norms import normalized
from batchgen_kernels.interface import ActivationSpec, Linear, Norm, Prologue
from batchgen_kernels.reference import fp8 as reference
from batchgen_kernels.reference.fake_quant import fake_quantized
from batchgen_kernels.reference.matmul import linear

LARGEST, TINY = tl.constexpr(reference.LARGEST), tl.constexpr(reference.TINY)
HAS_PRIVATE_PRODUCT = hasattr(torch, "_scaled_mm")


@triton.jit
def quantize_kernel(
    x_ptr, out_ptr, scale_ptr, weight_ptr, bias_ptr, eps, CENTERED: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    source = x_ptr + row * (2 * WIDTH if GATED else WIDTH) + column
    x = tl.load(source, column < WIDTH, 0).to(tl.float32)
    if weight_ptr is not None:
        x = normalized(x, column, weight_ptr, bias_ptr, eps, WIDTH, CENTERED)
    if ACTIVATION is not None:
        x = activation_of(x, ACTIVATION)
    if GATED:
        x *= tl.load(source + WIDTH, column < WIDTH, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), TINY) / LARGEST
    tl.store(out_ptr + row * WIDTH + column, (x / scale).to(tl.float8e4nv), column < WIDTH)
    tl.store(scale_ptr + row, scale)


def quantize_rows(x: Tensor, prologue: Prologue | None = None) -> tuple[Tensor, Tensor]:
    """Apply `prologue` to `x`, and return the result as FP8 values and a scale for each row.

    A scale needs the whole row, as a norm does, so one program does both and reads the row once.
    """
    norm: tuple[Tensor | None, Tensor | None, float, bool] = None, None, 0.0, False
    if isinstance(prologue, Norm):
        norm = prologue.weight, prologue.bias, prologue.eps, prologue.centered
    activation, gated = prologue if isinstance(prologue, ActivationSpec) else (None, False)
    width = x.shape[1] // (2 if gated else 1)
    values = x.new_empty(len(x), width, dtype=reference.FP8)
    scale = x.new_empty(len(x), 1, dtype=torch.float32)
    quantize_kernel[(len(x),)](
        x, values, scale, *norm, activation, gated, width, num_warps=4 if width <= 4096 else 16
    )
    return values, scale


def scaled_product(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return the product of FP8 matrices [tokens, inputs] and [inputs, outputs], scaled by row and by column.

    torch's private operation is preferred: the public one is newer, and converts its arguments in Python.
    """
    if HAS_PRIVATE_PRODUCT:
        return torch._scaled_mm(x, weight, x_scale, weight_scale, bias, out_dtype=dtype, use_fast_accum=True)
    by_row = functional.ScalingType.RowWise
    return functional.scaled_mm(
        x, weight, x_scale, by_row, weight_scale, by_row, bias=bias, output_dtype=dtype, use_fast_accum=True
    )


@dataclass(frozen=True)
class Fp8Linear:
    weight: Tensor  # [inputs, outputs], in column-major order
    scale: Tensor  # [1, outputs]
    bias: Tensor | None
    prologue: Prologue | None = None

    def fuse(self, prologue: Prologue) -> Linear:
        return replace(self, prologue=prologue)

    def __call__(self, x: Tensor) -> Tensor:
        values, scale = quantize_rows(x, self.prologue)
        return scaled_product(values, self.weight, scale, self.scale, self.bias, x.dtype)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(self(x))


def fp8_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    if weight.shape[0] % 16 or weight.shape[1] % 16:  # the FP8 products take no other sizes
        return fake_quantized(linear, reference.rounded_rows, reference.rounded_rows)(weight, bias)
    values, scale = quantize_rows(weight)
    return Fp8Linear(values.T, scale.view(1, -1), bias)
