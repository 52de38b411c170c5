"""Reads a checkpoint's tensors by name. Each must be used, and have the shape that the config implies."""

import pickle
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchgen.core.errors import Refused
from batchgen.model.quantized.readers import UNUSED_SCALES, PackedReader, has_shape, transposed
from batchgen.model.quantized.settings import Quantization
from batchgen_kernels.packed import Matrix, PackedWeight

Shape = tuple[int | None, ...]  # None is any size
NAME_PREFIXES = re.compile(r"^((base_model|model|transformer|language_model|text_model)\.)+")
MISMATCH = "check that config.json and the weights come from the same model"
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, shape: Shape) -> Matrix:
        """Return the tensor, which may be on any device, and in any floating-point dtype or packed.

        A packed matrix is always [outputs, inputs], even in a family whose `shape` is the other way round.
        """

    def refuse_unused(self, ignored: str) -> None:
        """Raise if a tensor was never taken, unless its name matches this pattern."""


class StoredWeights:
    """The tensors in some files. They are memory-mapped, so each takes memory only while it is copied."""

    def __init__(
        self,
        files: Sequence[Path],
        quantization: Quantization | None = None,
        aliases: Sequence[tuple[str, str]] = (),
        transposed: bool = False,  # as in `TensorNames`
    ) -> None:
        self._quantization, self._transposed = quantization or Quantization(), transposed
        self._used: set[str] = set()
        self._loaders: dict[str, Callable[[], Tensor]] = {}
        self._as_stored: dict[str, Callable[[], Tensor]] = {}
        for file in files:
            try:
                loaders = _open_safetensors(file) if file.suffix == ".safetensors" else _open_pickled(file)
            except (OSError, SafetensorError, RuntimeError, EOFError) as error:
                raise Refused(
                    f"{file} cannot be read ({str(error).splitlines()[0]}); fetch it again"
                ) from None
            except pickle.UnpicklingError:
                raise Refused(
                    f"{file} holds more than tensors, and batchgen never runs a checkpoint's code"
                ) from None
            self._as_stored |= loaders
            self._loaders |= {our_name(name, aliases): load for name, load in loaders.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._loaders or self._reader.holds(name)

    def names(self) -> list[str]:
        return list(self._loaders)

    def take(self, name: str, shape: Shape) -> Matrix:
        tensor = self._reader.read(name)
        if isinstance(tensor, PackedWeight):
            self._drop_empty_bias(name)
            if self._transposed and re.search(r"\.\d+\.", name):
                # Formats with a tensor of their own treat such a layer as any other.
                tensor = transposed(tensor) if name in self._loaders else tensor
                tensor, shape = (tensor.T, shape) if isinstance(tensor, Tensor) else (tensor, shape[::-1])
        if isinstance(tensor, Tensor) and tensor.dtype not in FLOATS:
            raise Refused(f"the tensor {name} has the type {tensor.dtype}, which is not supported")
        if not has_shape(tensor.shape, shape):
            raise Refused(
                f"the tensor {name} has the shape {tuple(tensor.shape)}, but the config implies {shape}"
            )
        return tensor

    def take_all(self) -> dict[str, Tensor]:
        """Return every tensor as it is stored, and under the name that it has in its file."""
        return {name: load() for name, load in self._as_stored.items()}

    @property
    def _reader(self) -> PackedReader:
        return PackedReader(self._loaders, self._load, self._quantization)

    def _load(self, name: str) -> Tensor:
        if name not in self._loaders:
            raise Refused(f"the checkpoint has no tensor {name}, which its config calls for; {MISMATCH}")
        self._used.add(name)
        return self._loaders[name]()

    def _drop_empty_bias(self, name: str) -> None:
        """AutoGPTQ gave every packed layer a bias, of zeros if it had none."""
        bias = name.removesuffix("weight") + "bias"
        if bias in self._loaders and not self._loaders[bias]().any():
            self._used.add(bias)

    def refuse_unused(self, ignored: str) -> None:
        left = (name for name in self._loaders if name not in self._used)
        unused = [name for name in left if not re.fullmatch(f"{ignored}|{UNUSED_SCALES}", name)]
        if unused:
            raise Refused(
                f"the config does not explain {len(unused)} of the tensors, such as {unused[0]}; {MISMATCH}"
            )


def our_name(stored: str, aliases: Sequence[tuple[str, str]]) -> str:
    """Return the name by which `TensorNames` knows a stored tensor."""
    name = NAME_PREFIXES.sub("", stored)
    for pattern, replacement in aliases:
        name = re.sub(pattern, replacement, name)
    return name


def names_in(file: Path) -> list[str]:
    """Return the names in a safetensors file, or none if it cannot be read. Loading it will say why."""
    try:
        return list(_open_safetensors(file))
    except (OSError, SafetensorError):
        return []


def _open_safetensors(file: Path) -> dict[str, Callable[[], Tensor]]:
    def load(name: str) -> Tensor:
        # Each tensor has its own mapping, so that its pages are released with it.
        with safe_open(file, "pt") as tensors:
            return tensors.get_tensor(name)

    with safe_open(file, "pt") as tensors:
        return {name: partial(load, name) for name in tensors.keys()}  # noqa: SIM118 (not a dict)


def _open_pickled(file: Path) -> dict[str, Callable[[], Tensor]]:
    with file.open("rb") as start:
        can_map = start.read(2) == b"PK"  # the format since torch 1.6
    tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=can_map)
    return {name: partial(tensors.__getitem__, name) for name in tensors}
