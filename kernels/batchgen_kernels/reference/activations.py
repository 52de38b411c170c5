"""The activation functions of an MLP, with or without a gate."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from batchgen_kernels.interface import Activation

FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if not gated:
        return FUNCTIONS[activation](x)
    gate, up = x.chunk(2, dim=1)
    return FUNCTIONS[activation](gate) * up
