"""Batch-invariant versions of the operations whose result for a token depends on the other tokens.

cuBLAS chooses its tiles, and so its order of summation, by the number of tokens. Here every product goes
through `packed_kernel`, which also takes plain weights and has one tile for any number of tokens.
"""

import sys
from functools import partial

import torch
from torch import Tensor

from batchgen_kernels import gpu
from batchgen_kernels.gpu.packed import UnpackingLinear
from batchgen_kernels.interface import Linear
from batchgen_kernels.packed import Matrix

__all__ = ["attend", "linear", "linear_attention", "packed_linear"]

attend = partial(gpu.attend, invariant=True)
# The chunked form rounds differently from the recurrence that decoding uses.
linear_attention = partial(gpu.linear_attention, chunked=False)


def linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> Linear:
    return packed_linear(weight.to(dtype or weight.dtype).contiguous(), bias)


def packed_linear(weight: Matrix, bias: Tensor | None) -> Linear:
    return UnpackingLinear(weight, bias, many_tokens=sys.maxsize)
