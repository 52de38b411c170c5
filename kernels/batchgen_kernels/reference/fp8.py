"""The rounding of FP8 (e4m3), for hardware that lacks the type."""

import torch
from torch import Tensor

from batchgen_kernels.interface import PagedKV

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


def round_slots(cache: PagedKV, slots: Tensor) -> None:
    """What an FP8 cache would have kept of these. It has no scales."""
    block, offset = slots // cache.keys.shape[2], slots % cache.keys.shape[2]
    for plane in cache:
        plane[block, :, offset] = plane[block, :, offset].clamp(-LARGEST, LARGEST).to(FP8).to(plane.dtype)
