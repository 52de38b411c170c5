"""The rounding of the int8 product.

A weight gets one scale for each row. An input gets one for each GROUP numbers of a row, because a few of a
token's inputs are far larger than the rest, and a single scale would round the rest too coarsely.
"""

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 128
LARGEST, TINY = 127.0, 1e-12


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` as whole numbers in float32 and a scale for each row, [rows, 1]."""
    wide = x.float()
    scale = wide.abs().amax(1, keepdim=True).clamp(min=TINY) / LARGEST
    return (wide / scale).round_(), scale


def rounded_rows(x: Tensor) -> Tensor:
    return torch.mul(*quantize_rows(x)).to(x.dtype)


def rounded_groups(x: Tensor) -> Tensor:
    width = x.shape[1]
    whole = functional.pad(x, (0, -width % GROUP))
    return rounded_rows(whole.reshape(-1, GROUP)).view(whole.shape)[:, :width]
