"""The rounding of int8 products. Weights get a scale for each row, and inputs one for each GROUP of a row:
a few of a token's inputs are far larger than the rest, and would leave those only a few steps."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 128
LARGEST, TINY = 127.0, 1e-12


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers in float32, and for each row the scale [rows, 1] that gives `x` back."""
    wide = x.float()
    scale = wide.abs().amax(1, keepdim=True).clamp(min=TINY) / LARGEST
    return (wide / scale).round_(), scale


def rounded_rows(x: Tensor) -> Tensor:
    return torch.mul(*quantize_rows(x)).to(x.dtype)


def rounded_groups(x: Tensor) -> Tensor:
    width = x.shape[1]
    whole = functional.pad(x, (0, -width % GROUP))
    return rounded_rows(whole.reshape(-1, GROUP)).view(whole.shape)[:, :width]
