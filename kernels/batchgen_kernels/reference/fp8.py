"""The rounding of FP8 (e4m3), for hardware that lacks the type. It saves neither time nor memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen_kernels.interface import Linear, PagedKV

FP8 = torch.float8_e4m3fn
LARGEST, TINY = 448.0, 1e-12


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values, and for each row the float32 scale [rows, 1] that gives `x` back."""
    wide = x.float()
    scale = wide.abs().amax(1, keepdim=True).clamp(min=TINY) / LARGEST
    return (wide / scale).to(FP8), scale


def rounded_rows(x: Tensor) -> Tensor:
    values, scale = quantize_rows(x)
    return (values.float() * scale).to(x.dtype)


@dataclass(frozen=True)
class RoundingLinear:
    inner: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.inner(rounded_rows(x))

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self.inner.add_to(residual, rounded_rows(x))


def rounding_linear(
    linear: Callable[[Tensor, Tensor | None], Linear], weight: Tensor, bias: Tensor | None
) -> Linear:
    return RoundingLinear(linear(rounded_rows(weight), bias))


def round_slots(cache: PagedKV, slots: Tensor) -> None:
    """What an FP8 cache would have kept of these. It has no scales."""
    block, offset = slots // cache.keys.shape[2], slots % cache.keys.shape[2]
    for plane in cache:
        plane[block, :, offset] = plane[block, :, offset].clamp(-LARGEST, LARGEST).to(FP8).to(plane.dtype)
