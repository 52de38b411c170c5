"""Chooses which matrix product a linear layer uses.

The choice depends only on the processor and the dtype. A choice by timing could differ from one run to the
next, and would change the last bits of every result.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from batchgen_kernels import reference
from batchgen_kernels.cpu import processor
from batchgen_kernels.cpu.gemm_float import PackedLinear
from batchgen_kernels.cpu.launch import IN_PARALLEL
from batchgen_kernels.interface import Linear

TYPICAL_TOKENS = 128  # oneDNN packs a weight for an expected number of tokens


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    if weight.dtype == torch.bfloat16 and processor.has("avx512bf16") and OneDnnLinear.works(weight.dtype):
        return OneDnnLinear.pack(weight, bias)
    if processor.has("fma") and IN_PARALLEL is not None:
        return PackedLinear.pack(weight, bias)
    return reference.linear(weight, bias)  # on Arm, torch calls the vendor's library


@dataclass(frozen=True)
class OneDnnLinear:
    """A linear layer through oneDNN, which uses the processor's bfloat16 instructions, including AMX."""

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
