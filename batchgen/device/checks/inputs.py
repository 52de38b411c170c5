"""Makes small random inputs in a model's own shapes, and measures a kernel's error on them."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchgen.device.precision import Precision
from batchgen.model.spec import Spec
from batchgen_kernels.interface import Norm

# The error that is allowed in a result that was rounded once. A wrong kernel is typically off by 0.3 or more.
TOLERANCE = {torch.float32: 2.5e-4, torch.float16: 1.5e-3, torch.bfloat16: 1e-2, torch.float8_e4m3fn: 8e-2}


class Comparison(NamedTuple):
    """A kernel's result beside the reference's. The last dimension of both is a row."""

    what: str
    actual: Tensor
    expected: Tensor
    tolerance: float = 0.0

    def error(self) -> float:
        """Return the largest difference, relative to the expected value plus its row's root mean square.

        A value that is not finite must be matched exactly, or the error is infinite.
        """
        if self.actual.shape != self.expected.shape:
            return float("inf")
        actual, expected = self.actual.cpu().double(), self.expected.cpu().double()
        size = expected.nan_to_num(0, 0, 0).abs()
        error = (actual - expected).abs() / (size + size.square().mean(-1, keepdim=True).sqrt())
        same = (actual == expected) | (actual.isnan() & expected.isnan())
        return float(error.nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max())


@dataclass(frozen=True)
class CheckInputs:
    """The shapes and dtypes that decide which kernels a job compiles, and a source of random tensors.

    Tensors are made on the CPU from a generator of its own, so the user's random state is left alone.
    """

    spec: Spec
    precision: Precision
    eos: tuple[int, ...]
    block_size: int
    table_width: int
    device: torch.device
    parallel_spans: int  # as in `Platform`
    generator: torch.Generator = field(init=False, default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def tolerance(self) -> float:
        return TOLERANCE[self.precision.dtype]

    def randn(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """Return normal noise on the CPU, by default in the model's dtype."""
        noise = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return (noise * scale).to(dtype or self.precision.dtype)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, dtype=torch.int32, device="cpu")

    def weight(self, outputs: int, inputs: int) -> Tensor:
        """Return a weight on the device. Its rows are overlapping slices of one vector, which is quick."""
        noise = self.place(self.randn(outputs + inputs, scale=inputs**-0.5))
        sizes = self.place(self.randn(outputs, 1).sigmoid() + 0.5)  # so that quantized rows differ in scale
        return (noise.as_strided((outputs, inputs), (1, 1)) * sizes).contiguous()

    def norm(self, width: int) -> Norm:
        weight, bias = self.randn(2, width, scale=0.3, dtype=torch.float32)
        is_layer_norm = self.spec.norm == "layer"
        return Norm(weight + 1, self.spec.eps, bias if is_layer_norm else None, centered=is_layer_norm)

    def place(self, value: Any) -> Any:
        """Copy a tensor to the device, or the tensors in a tuple or a dataclass."""
        if isinstance(value, Tensor):
            return value.to(self.device, copy=True)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.place, value))
        if is_dataclass(value) and not isinstance(value, type):
            return type(value)(*(self.place(getattr(value, each.name)) for each in fields(value)))
        return value


def integers(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")


def filled(value: float, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=torch.float32, device="cpu")
