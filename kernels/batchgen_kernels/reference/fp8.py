"""Rounding to FP8 (e4m3). It defines what the GPU's FP8 kernels compute, and imitates them elsewhere."""

import torch
from torch import Tensor

from batchgen_kernels.interface import PagedKV

FP8 = torch.float8_e4m3fn
LARGEST, TINY = 448.0, 1e-12


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` as FP8 values and a float32 scale for each row, [rows, 1]."""
    wide = x.float()
    scale = wide.abs().amax(1, keepdim=True).clamp(min=TINY) / LARGEST
    return (wide / scale).to(FP8), scale


def rounded_rows(x: Tensor) -> Tensor:
    values, scale = quantize_rows(x)
    return (values.float() * scale).to(x.dtype)


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert `x` to a KV cache's type. FP8 has no infinity, so numbers beyond its range are clamped."""
    return (x.clamp(-LARGEST, LARGEST) if dtype == FP8 else x).to(dtype)


def round_slots(cache: PagedKV, slots: Tensor) -> None:
    """Round some slots of a wider cache in place, to the numbers that an FP8 cache would hold."""
    block, offset = slots // cache.keys.shape[2], slots % cache.keys.shape[2]
    for plane in cache:
        plane[block, :, offset] = saturate(plane[block, :, offset], FP8).to(plane.dtype)
