"""The activation functions of an MLP, with or without a gate."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.interface import Activation, ActivationName, ClampedSwiglu

FUNCTIONS: dict[ActivationName, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if isinstance(activation, ClampedSwiglu):
        gate, up = x.chunk(2, dim=1)
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
    if not gated:
        return FUNCTIONS[activation](x)
    gate, up = x.chunk(2, dim=1)
    return FUNCTIONS[activation](gate) * up
