"""Batch-invariant versions of the operations whose result for a token depends on the other tokens.

The rest of this back end is invariant as it is.
"""

import math
from functools import partial

import torch
from torch import Tensor

from batchgen_kernels import cpu
from batchgen_kernels.cpu import moe
from batchgen_kernels.cpu.gemm_float import FloatLinear
from batchgen_kernels.interface import Activation, Linear

__all__ = ["activate", "attend", "experts", "linear", "packed_experts"]

attend = partial(cpu.attend, invariant=True)


def linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> Linear:
    """Use our own product on every processor. A library chooses its order of summation by the shape."""
    return FloatLinear.pack(weight.to(dtype or weight.dtype), bias)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """Compute the exact GELU through `erf`. torch's own rounds the last few elements differently."""
    if activation != "gelu":
        return cpu.activate(x, activation, gated)
    gate, *up = x.float().chunk(1 + gated, dim=1)
    result = gate * 0.5 * (1 + torch.erf(gate * math.sqrt(0.5)))
    return (result * up[0] if gated else result).to(x.dtype)


experts = partial(moe.experts, linear=linear, activate=activate)
packed_experts = partial(moe.packed_experts, linear=linear, activate=activate)
