"""Chooses which matrix product a linear layer uses.

The choice depends only on the processor and the dtype. A choice by timing could differ from one run to the
next, and would change the last bits of every result.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from batchgen_kernels import reference
from batchgen_kernels.cpu import amx, gemm_bfloat16, gemm_int8, processor
from batchgen_kernels.cpu.gemm_amx import AmxBfloat16Linear, AmxInt8Linear
from batchgen_kernels.cpu.gemm_float import FloatLinear
from batchgen_kernels.cpu.gemm_packed import UnpackingLinear
from batchgen_kernels.cpu.launch import IN_PARALLEL
from batchgen_kernels.interface import Linear
from batchgen_kernels.packed import PackedWeight

TYPICAL_TOKENS = 128  # oneDNN packs a weight for an expected number of tokens


def linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> Linear:
    dtype = dtype or weight.dtype
    if dtype == torch.bfloat16 and (product := _first_supported(BFLOAT16_PRODUCTS)):
        return product.pack(weight.to(dtype), bias)
    if FLOAT32.is_supported():
        is_exact = dtype == torch.float32 and weight.dtype.itemsize == 2  # The panels can keep its 16 bits.
        return FLOAT32.pack(weight if is_exact else weight.to(dtype), bias)
    return reference.linear(weight, bias, dtype)  # On Arm, ours has not been timed against torch's.


def int8_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return (_first_supported(INT8_PRODUCTS) or INT8).pack(weight, bias)


def packed_linear(weight: PackedWeight, bias: Tensor | None) -> Linear:
    if weight.scales.dtype == torch.float16 and not processor.converts_float16():
        weight = replace(weight, scales=weight.scales.float())
    return UnpackingLinear.pack(weight, bias)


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


class Product(NamedTuple):
    name: str
    pack: Callable[[Tensor, Tensor | None], Linear]
    is_supported: Callable[[], bool]


def _first_supported(products: Iterable[Product]) -> Product | None:
    return next((each for each in products if each.is_supported()), None)


ONEDNN = Product(
    "oneDNN bfloat16",
    OneDnnLinear.pack,
    lambda: processor.has("avx512bf16") and OneDnnLinear.works(torch.bfloat16),
)
FLOAT32 = Product("float32", FloatLinear.pack, lambda: processor.has("fma") and IN_PARALLEL is not None)
BFLOAT16 = Product("bfloat16", gemm_bfloat16.Bfloat16Linear.pack, gemm_bfloat16.is_supported)
AMX_BFLOAT16 = Product("AMX bfloat16", AmxBfloat16Linear.pack, amx.is_supported)
INT8 = Product("int8", gemm_int8.Int8Linear.pack, gemm_int8.is_supported)
AMX_INT8 = Product("AMX int8", AmxInt8Linear.pack, amx.is_supported)

# A layer gets the first product that the processor has. Those after FLOAT32 and INT8 are never reached,
# because their speed has not been measured. Move one to the front if benchmarks/products.py shows a gain.
BFLOAT16_PRODUCTS = (ONEDNN, FLOAT32, AMX_BFLOAT16, BFLOAT16)
INT8_PRODUCTS = (INT8, AMX_INT8)
