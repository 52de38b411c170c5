"""Sends arrays to the device without waiting for it."""

import numpy as np
import torch
from torch import Tensor


def _staged(array: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A snapshot in pinned memory, which torch's allocator does not reuse until the copy has passed."""
    staged = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    staged.numpy()[...] = array
    return staged


def upload(array: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _staged(array, dtype, device).to(device, non_blocking=True)


def upload_into(target: Tensor, array: np.ndarray) -> None:
    """Overwrite the first rows of `target`."""
    target[: len(array)].copy_(_staged(array, target.dtype, target.device), non_blocking=True)
