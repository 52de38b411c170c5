"""A linear layer that calls torch's own matrix product, and one that is made of several others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.interface import Linear
from batchgen_kernels.packed import Matrix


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


def linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> Linear:
    return PlainLinear(weight.to(dtype or weight.dtype), bias)


@dataclass(frozen=True)
class ConcatenatedLinear:
    """A linear layer whose rows are stored in different formats, so that each part has its own product."""

    parts: Sequence[Linear]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], 1)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(self(x))


def concatenated(
    make: Callable[[Matrix, Tensor | None], Linear], weights: Sequence[Matrix], bias: Tensor | None
) -> Linear:
    """Return one linear layer for the rows of all `weights`."""
    biases = [None] * len(weights) if bias is None else bias.split([len(each) for each in weights])
    parts = [make(*each) for each in zip(weights, biases, strict=True)]
    return parts[0] if len(parts) == 1 else ConcatenatedLinear(parts)
