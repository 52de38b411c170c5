"""Fake quantization imitates a product in a narrow type, on hardware that lacks the type.

It rounds the weights and the inputs, and then runs the ordinary product. That saves neither time nor memory.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from batchgen_kernels.interface import Linear

Rounding = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class FakeQuantLinear:
    inner: Linear
    rounded: Rounding

    def __call__(self, x: Tensor) -> Tensor:
        return self.inner(self.rounded(x))

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self.inner.add_to(residual, self.rounded(x))


def fake_quantized(
    linear: Callable[[Tensor, Tensor | None], Linear], of_weights: Rounding, of_inputs: Rounding
) -> Callable[[Tensor, Tensor | None], Linear]:
    """Return a replacement for `linear` whose layers round their weights and their inputs."""
    return lambda weight, bias: FakeQuantLinear(linear(of_weights(weight), bias), of_inputs)
