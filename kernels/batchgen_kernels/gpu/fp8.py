"""Matrix products in FP8, with a scale for each row of the weight and for each token. They need sm_89."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.interface import Linear
from batchgen_kernels.reference import fp8 as reference
from batchgen_kernels.reference.products import linear

LARGEST, TINY = tl.constexpr(reference.LARGEST), tl.constexpr(reference.TINY)


@triton.jit
def quantize_kernel(x_ptr, out_ptr, scale_ptr, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    x = tl.load(x_ptr + row * WIDTH + column, column < WIDTH, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), TINY) / LARGEST
    tl.store(out_ptr + row * WIDTH + column, (x / scale).to(tl.float8e4nv), column < WIDTH)
    tl.store(scale_ptr + row, scale)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scale = torch.empty_like(x, dtype=reference.FP8), torch.empty(len(x), 1, device=x.device)
    quantize_kernel[(len(x),)](x, values, scale, x.shape[1], num_warps=4 if x.shape[1] <= 4096 else 16)
    return values, scale


@dataclass(frozen=True)
class Fp8Linear:
    weight: Tensor  # [inputs, outputs], column by column
    scale: Tensor  # [1, outputs]
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        values, scale = quantize_rows(x)
        return torch._scaled_mm(
            values, self.weight, scale, self.scale, self.bias, out_dtype=x.dtype, use_fast_accum=True
        )

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(self(x))


def fp8_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    if weight.shape[0] % 16 or weight.shape[1] % 16:  # the FP8 products take no other sizes
        return reference.rounding_linear(linear, weight, bias)
    values, scale = quantize_rows(weight)
    return Fp8Linear(values.T, scale.view(1, -1), bias)
