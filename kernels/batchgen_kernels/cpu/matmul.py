"""Chooses which matrix product a linear layer uses.

The choice depends only on the processor and the dtype. A choice by timing could differ from one run to the
next, and would change the last bits of every result.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from batchgen_kernels import reference
from batchgen_kernels.cpu import amx, processor
from batchgen_kernels.cpu.gemm_amx import AmxBfloat16Linear, AmxInt8Linear
from batchgen_kernels.cpu.gemm_float import FloatLinear
from batchgen_kernels.cpu.gemm_int8 import Int8Linear
from batchgen_kernels.cpu.gemm_packed import UnpackingLinear
from batchgen_kernels.cpu.launch import IN_PARALLEL
from batchgen_kernels.interface import Linear
from batchgen_kernels.packed import PackedWeight

TYPICAL_TOKENS = 128  # oneDNN packs a weight for an expected number of tokens


def linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> Linear:
    dtype = dtype or weight.dtype
    if dtype == torch.bfloat16 and amx.is_supported():
        return AmxBfloat16Linear.pack(weight, bias)
    if dtype == torch.bfloat16 and has_onednn_bfloat16():
        return OneDnnLinear.pack(weight.to(dtype), bias)
    if processor.has("fma") and IN_PARALLEL is not None:
        is_exact = dtype == torch.float32 and weight.dtype.itemsize == 2  # The panels can keep its 16 bits.
        return FloatLinear.pack(weight if is_exact else weight.to(dtype), bias)
    return reference.linear(weight, bias, dtype)  # On Arm, ours has not been timed against torch's.


def has_onednn_bfloat16() -> bool:
    return processor.has("avx512bf16") and OneDnnLinear.works(torch.bfloat16)


def bfloat16_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> Linear:
    """Take the place of `linear` on AMX. The layer returns the dtype that it is given."""
    return linear(weight, bias, torch.bfloat16)


def int8_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return (AmxInt8Linear if amx.is_supported() else Int8Linear).pack(weight, bias)


def packed_linear(weight: PackedWeight, bias: Tensor | None) -> Linear:
    if weight.scales.dtype == torch.float16 and not processor.converts_float16():
        weight = replace(weight, scales=weight.scales.float())
    return UnpackingLinear.pack(weight, bias)


@dataclass(frozen=True)
class OneDnnLinear:
    """A linear layer through oneDNN, for processors that have AVX-512 BF16 and no AMX.

    On AMX it reads past the end of a row of the input, so a NaN in one token can spoil the token before it.
    """

    packed: Tensor  # the weight, in oneDNN's own layout
    bias: Tensor | None

    @classmethod
    def pack(cls, weight: Tensor, bias: Tensor | None) -> Self:
        return cls(torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_TOKENS), bias)

    @classmethod
    @cache
    def works(cls, dtype: torch.dtype) -> bool:
        """Try the operations. They are private to torch, so any version may lack or change them."""
        weight, x = torch.arange(6, dtype=dtype).view(3, 2), torch.eye(2, dtype=dtype)
        try:
            layer = cls.pack(weight, None)
            return torch.equal(layer.add_to(layer(x), x), 2 * weight.T)
        except (AttributeError, RuntimeError, TypeError):
            return False

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, self.packed, self.bias, "none", [], "")

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(self(x))
