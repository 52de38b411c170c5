"""Turns a checkpoint's tensors into the linear layers and norms that a decoder is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchgen.model.spec import Spec
from batchgen.model.weights import Weights
from batchgen_kernels.interface import Kernels, Linear, Norm
from batchgen_kernels.packed import Matrix, join, runs_of_alike
from batchgen_kernels.reference.matmul import concatenated
from batchgen_kernels.reference.packed import widen


@dataclass(frozen=True)
class WeightLoader:
    """Takes tensors by name, checks their shapes, and copies them straight to the device."""

    spec: Spec
    weights: Weights
    kernels: Kernels
    make_linear: Callable[[Tensor, Tensor | None], Linear]  # It may quantize, so the head does not use it.
    device: torch.device
    dtype: torch.dtype
    requantize: Callable[[Matrix], Matrix]  # It rounds or widens each matrix of a layer, for `--quantize`.
    prefix: str = ""  # Names are relative to this.

    def in_layer(self, depth: int) -> "WeightLoader":
        return replace(self, prefix=f"{self.spec.names.layer.format(depth)}.")

    def inside(self, module: str) -> "WeightLoader":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def take(self, name: str, *shape: int | None) -> Tensor:
        """Return a tensor as it is stored, or widened if it is packed. A size of None matches any."""
        stored = self.weights.take(self.prefix + name, shape)
        return stored if isinstance(stored, Tensor) else widen(stored, self.dtype)

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        """Return the weight of a layer's linear module, [outputs, inputs]. It may be packed."""
        transposed = self.spec.names.transposed
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        stored = self.weights.take(f"{self.prefix}{module}.weight", shape)
        return self.requantize(stored.T if transposed and isinstance(stored, Tensor) else stored)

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
        weights = [self.matrix(name, size, inputs) for name, size in parts]
        biases = [self.take(f"{name}.bias", size) for name, size in parts if bias]
        return self.linear_of(weights, torch.cat(biases) if bias else None, rows)

    def linear_of(
        self, weights: Sequence[Matrix], bias: Tensor | None = None, rows: Tensor | None = None
    ) -> Linear:
        """Return one linear layer for the rows of all `weights`, or for those that `rows` lists."""
        if rows is not None:
            weights, bias = _select_rows(weights, rows), None if bias is None else bias[rows]
        bias = None if bias is None else self.place(bias)
        if parts := self._to_pack_as_stored(weights):
            whole = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
            return self.kernels.linear(whole, bias, self.dtype)
        return concatenated(self._product, [self.place_matrix(*run) for run in runs_of_alike(weights)], bias)

    def _to_pack_as_stored(self, weights: Sequence[Matrix]) -> list[Tensor]:
        """Return the weights if a copy in float32 would only be packed into 16 bits again, or else none."""
        parts = [each for each in weights if isinstance(each, Tensor) and each.dtype == torch.bfloat16]
        is_plain = self.make_linear == self.kernels.linear and len(parts) == len(weights)
        return parts if is_plain and self.device.type == "cpu" and self.dtype == torch.float32 else []

    def _product(self, weight: Matrix, bias: Tensor | None) -> Linear:
        return (
            self.make_linear(weight, bias)
            if isinstance(weight, Tensor)
            else self.kernels.packed_linear(weight, bias)
        )

    def place_matrix(self, *parts: Matrix) -> Matrix:
        """Like `place`, for matrices that may be packed. They must be alike."""
        if wide := [part for part in parts if isinstance(part, Tensor)]:
            return self.place(*wide)
        return join([part.to(self.device) for part in parts])[0]

    def norm(self, name: str, width: int) -> Norm:
        weight, spec = self.float32(f"{name}.weight", width), self.spec
        if spec.norm == "layer":
            return Norm(weight, spec.eps, self.float32(f"{name}.bias", width), centered=True)
        return Norm(weight + (spec.norm == "rms_plus_one"), spec.eps)

    def float32(self, name: str, *shape: int) -> Tensor:
        """Return a tensor on the device in float32, whatever the model's dtype."""
        return widen(self.weights.take(self.prefix + name, shape)).to(self.device, copy=True)

    def place(self, *parts: Tensor) -> Tensor:
        """Return the parts concatenated by rows, on the device and in the model's dtype."""
        sizes = [len(part) for part in parts]
        whole = torch.empty(sum(sizes), *parts[0].shape[1:], dtype=self.dtype, device=self.device)
        for place, part in zip(whole.split(sizes), parts, strict=True):
            place.copy_(part)
        return whole


def _select_rows(weights: Sequence[Matrix], rows: Tensor) -> list[Matrix]:
    """Return some rows of the concatenated matrices, as a matrix for each run of rows from one of them."""
    starts = torch.tensor([0, *(len(each) for each in weights)]).cumsum(0)
    owners, counts = (torch.searchsorted(starts, rows, right=True) - 1).unique_consecutive(return_counts=True)
    runs = zip(owners.tolist(), rows.split(counts.tolist()), strict=True)
    return [weights[owner][run - starts[owner]] for owner, run in runs]
