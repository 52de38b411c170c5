"""Rounds an ordinary matrix to 4 bits, for `--quantize int4`. It needs no calibration data."""

import torch
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.packed import BITS, Matrix, PackedFormat, PackedWeight, concatenate, pack_nibbles
from batchgen_kernels.reference.packed import row_chunks, widen

INT4 = PackedFormat("int4", 32, torch.float16, has_zeros=True)
SMALLEST_SCALE = 2**-24  # in float16


def round_to_int4(weight: Matrix, device: torch.device) -> PackedWeight:
    """Return the matrix in 4 bits, on the device. One that has 4 bits already stays as it is."""
    if isinstance(weight, PackedWeight) and BITS[weight.numbers] == 4:
        return weight
    return concatenate([_round_rows(widen(weight[rows].to(device))) for rows in row_chunks(weight)])


def _round_rows(rows: Tensor) -> PackedWeight:
    """Spread the 16 codes evenly from each group's least weight to its greatest, with one of them at zero."""
    inputs = rows.shape[1]
    groups = functional.pad(rows, (0, -inputs % INT4.group)).unflatten(1, (-1, INT4.group))
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    scales = ((high - low) / 15).clamp_(min=SMALLEST_SCALE).half()
    zeros = (-low / scales).round_().clamp_(max=15)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, 15).to(torch.uint8).flatten(1)[:, :inputs]
    return PackedWeight(
        "int4", inputs, pack_nibbles(codes), scales[..., 0], INT4.group, zeros[..., 0].to(torch.uint8)
    )
