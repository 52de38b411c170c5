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
from batchgen.model.quantized import FP8_TYPES, SCALE_SUFFIXES, UNUSED_SCALES, widen

Shape = tuple[int | None, ...]  # None is any size
NAME_PREFIXES = re.compile(r"^((base_model|model|transformer|language_model|text_model)\.)+")
MISMATCH = "check that config.json and the weights come from the same model"
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, shape: Shape) -> Tensor:
        """Return the tensor, which may be on any device and in any floating-point dtype."""

    def refuse_unused(self, ignored: str) -> None:
        """Raise if a tensor was never taken, unless its name matches this pattern."""


class StoredWeights:
    """The tensors in some files. They are memory-mapped, so each takes memory only while it is copied."""

    def __init__(
        self,
        files: Sequence[Path],
        fp8_block: tuple[int, int] | None = None,
        aliases: Sequence[tuple[str, str]] = (),
    ) -> None:
        self._fp8_block = fp8_block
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
            self._loaders |= {_our_name(name, aliases): load for name, load in loaders.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._loaders

    def names(self) -> list[str]:
        return list(self._loaders)

    def take(self, name: str, shape: Shape) -> Tensor:
        if name not in self._loaders:
            raise Refused(f"the checkpoint has no tensor {name}, which its config calls for; {MISMATCH}")
        tensor = self._loaders.pop(name)()
        scales = [name + suffix for suffix in SCALE_SUFFIXES if name + suffix in self._loaders]
        if tensor.dtype in FP8_TYPES and tensor.dim() >= 2 and scales:
            tensor = widen(name, tensor, self._loaders.pop(scales[0])(), self._fp8_block)
        if tensor.dtype not in FLOATS:
            raise Refused(f"the tensor {name} has the type {tensor.dtype}, which is not supported")
        if tensor.dim() != len(shape) or any(
            size not in (None, has) for size, has in zip(shape, tensor.shape, strict=True)
        ):
            raise Refused(
                f"the tensor {name} has the shape {tuple(tensor.shape)}, but the config implies {shape}"
            )
        return tensor

    def take_all(self) -> dict[str, Tensor]:
        """Return every tensor as it is stored, and under the name that it has in its file."""
        return {name: load() for name, load in self._as_stored.items()}

    def refuse_unused(self, ignored: str) -> None:
        unused = [name for name in self._loaders if not re.fullmatch(f"{ignored}|{UNUSED_SCALES}", name)]
        if unused:
            raise Refused(
                f"the config does not explain {len(unused)} of the tensors, such as {unused[0]}; {MISMATCH}"
            )


def _our_name(stored: str, aliases: Sequence[tuple[str, str]]) -> str:
    name = NAME_PREFIXES.sub("", stored)
    for pattern, replacement in aliases:
        name = re.sub(pattern, replacement, name)
    return name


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
    return {name: partial(tensors.pop, name) for name in tensors}
