"""Turns a checkpoint's tensors into the linear layers and norms that a decoder is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchgen.model.spec import Spec
from batchgen.model.weights import Weights
from batchgen_kernels.interface import Kernels, Linear, Norm


@dataclass(frozen=True)
class WeightLoader:
    """Takes tensors by name, checks their shapes, and copies them straight to the device."""

    spec: Spec
    weights: Weights
    kernels: Kernels
    make_linear: Callable[[Tensor, Tensor | None], Linear]  # It may quantize, so the head does not use it.
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""  # Names are relative to this.

    def in_layer(self, depth: int) -> "WeightLoader":
        return replace(self, prefix=f"{self.spec.names.layer.format(depth)}.")

    def inside(self, module: str) -> "WeightLoader":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def take(self, name: str, *shape: int | None) -> Tensor:
        """Return a tensor as it is stored. A size of None matches any."""
        return self.weights.take(self.prefix + name, shape)

    def linear(
        self,
        names: Sequence[str],
        inputs: int,
        outputs: Sequence[int],
        bias: bool = False,
        rows: Tensor | None = None,
    ) -> Linear:
        """Return one linear layer for all of `outputs`. They are stored under a name each, or under one.

        `rows` reorders or repeats the stored outputs.
        """
        parts = list(zip(names, outputs if len(names) > 1 else [sum(outputs)], strict=True))
        if self.spec.names.transposed:
            weights = [self.take(f"{name}.weight", inputs, size).T for name, size in parts]
        else:
            weights = [self.take(f"{name}.weight", size, inputs) for name, size in parts]
        biases = [self.take(f"{name}.bias", size) for name, size in parts if bias]

        def join(tensors: list[Tensor]) -> Tensor:
            return self.place(*tensors) if rows is None else self.place(*tensors)[rows.to(self.device)]

        return self.make_linear(join(weights), join(biases) if bias else None)

    def norm(self, name: str, width: int) -> Norm:
        weight, spec = self.float32(f"{name}.weight", width), self.spec
        if spec.norm == "layer":
            return Norm(weight, spec.eps, self.float32(f"{name}.bias", width), centered=True)
        return Norm(weight + (spec.norm == "rms_plus_one"), spec.eps)

    def float32(self, name: str, *shape: int) -> Tensor:
        """Return a tensor on the device in float32, whatever the model's dtype."""
        return self.take(name, *shape).to(self.device, torch.float32, copy=True)

    def place(self, *parts: Tensor) -> Tensor:
        """Return the parts concatenated by rows, on the device and in the model's dtype."""
        sizes = [len(part) for part in parts]
        whole = torch.empty(sum(sizes), *parts[0].shape[1:], dtype=self.dtype, device=self.device)
        for place, part in zip(whole.split(sizes), parts, strict=True):
            place.copy_(part)
        return whole
