"""Packs several arrays into one buffer, so that one asynchronous copy takes them to or from the device."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

# Triton compiles a kernel again for an address that is not a multiple of this many bytes.
ALIGNMENT = 16

Field = tuple[torch.dtype, tuple[int, ...]]  # an array's type and shape
Columns = Mapping[str, tuple[torch.dtype, np.ndarray]]  # arrays by name, with their types on the device
NUMPY_TYPES = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}


class BufferLayout:
    """The offsets of some named arrays in one buffer of bytes."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._places, self._size = [], 0
        for name, (dtype, shape) in fields.items():
            start, length = self._size // dtype.itemsize, math.prod(shape)
            self._places.append((name, dtype, shape, slice(start, start + length)))
            self._size += -(-length * dtype.itemsize // ALIGNMENT) * ALIGNMENT

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self._size, dtype=torch.uint8, device=device)

    def staging(self, device: torch.device) -> Tensor:
        """Return a new host buffer to copy to `device`. torch reuses pinned memory only after its copy."""
        return torch.empty(self._size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")

    def tensors(self, buffer: Tensor) -> dict[str, Tensor]:
        typed = {dtype: buffer.view(dtype) for dtype in NUMPY_TYPES}
        return {
            name: typed[dtype][at] if len(shape) == 1 else typed[dtype][at].view(shape)
            for name, dtype, shape, at in self._places
        }

    def arrays(self, buffer: Tensor) -> dict[str, np.ndarray]:
        """Return NumPy views of the arrays in a host buffer."""
        memory = buffer.numpy()
        typed = {dtype: memory.view(numpy_type) for dtype, numpy_type in NUMPY_TYPES.items()}
        return {name: typed[dtype][at].reshape(shape) for name, dtype, shape, at in self._places}


def upload(columns: Columns, device: torch.device) -> dict[str, Tensor]:
    """Return copies of the arrays on the device. They are sent together."""
    layout = BufferLayout({name: (dtype, values.shape) for name, (dtype, values) in columns.items()})
    staged = layout.staging(device)
    for name, array in layout.arrays(staged).items():
        array[...] = columns[name][1]
    return layout.tensors(staged.to(device, non_blocking=True))


def upload_into(target: Tensor, array: np.ndarray) -> None:
    """Overwrite the first rows of `target`."""
    staged = torch.empty(array.shape, dtype=target.dtype, device="cpu", pin_memory=target.is_cuda)
    staged.numpy()[...] = array
    target[: len(array)].copy_(staged, non_blocking=True)
