"""A linear layer that calls torch's own matrix product."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from batchgen_kernels.interface import Linear


@dataclass(frozen=True)
class PlainLinear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        if self.bias is not None:
            residual += self.bias
        return residual.addmm_(x, self.weight.T)


def linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return PlainLinear(weight, bias)
