"""Reads experts that are stored stacked, in one tensor for all of a layer's, as if each had its own.

Most published checkpoints have a tensor for each expert. transformers stacks them in memory, and newer
checkpoints are saved that way. The builder, LoRA and tensor parallelism see only the first form.
"""

import re

from batchgen.core.errors import Refused
from batchgen.model.quantized.readers import transposed
from batchgen.model.spec import MoeSpec, Spec
from batchgen.model.weights import Shape, Weights
from batchgen_kernels.packed import Matrix


class UnstackedWeights:
    def __init__(self, weights: Weights, spec: Spec) -> None:
        self._weights, self._spec = weights, spec
        self._up = "gate_up_proj" if spec.gated else "up_proj"
        layer = re.escape(spec.names.layer).replace(r"\{\}", r"(\d+)")
        self._expert = re.compile(rf"({layer}\.{re.escape(spec.names.experts)})\.\d+\..+")
        self._slices: dict[str, Matrix] = {}  # of the layer that is being loaded

    def __contains__(self, name: str) -> bool:
        return name in self._slices or name in self._weights

    def refuse_unused(self, ignored: str) -> None:
        self._weights.refuse_unused(ignored)

    def take(self, name: str, shape: Shape) -> Matrix:
        match = self._expert.fullmatch(name)
        if match and name not in self._slices and f"{match[1]}.{self._up}" in self._weights:
            mixture = self._spec.layers[int(match[2])].mixture
            assert mixture is not None
            self._unstack(match[1], mixture)
        return self._slices.pop(name) if name in self._slices else self._weights.take(name, shape)

    def _unstack(self, module: str, mixture: MoeSpec) -> None:
        names, hidden, count = self._spec.names, mixture.latent or self._spec.hidden, mixture.experts
        up, down = (
            self._weights.take(f"{module}.{part}", (count, None, None)) for part in (self._up, "down_proj")
        )
        wanted = (len(names.expert_up) * mixture.intermediate, hidden), (hidden, mixture.intermediate)
        stored = tuple(up.shape[1:]), tuple(down.shape[1:])
        if stored != wanted:  # Qwen3-VL and gpt-oss store both as [experts, inputs, outputs].
            up, down = transposed(up), transposed(down)
        if (up.shape[1:], down.shape[1:]) != wanted:
            raise Refused(
                f"the experts of {module} have the shapes {stored}, but the config implies {wanted}"
            )
        self._slice(module, "weight", up, down)
        if mixture.bias:
            up = self._weights.take(f"{module}.{self._up}_bias", (count, wanted[0][0]))
            self._slice(module, "bias", up, self._weights.take(f"{module}.down_proj_bias", (count, hidden)))

    def _slice(self, module: str, kind: str, up: Matrix, down: Matrix) -> None:
        """Give each expert's part of the stacked weights or biases a name of its own."""
        names = self._spec.names
        parts, inner = len(names.expert_up), up.shape[1] // len(names.expert_up)
        rows = [
            slice(part, None, parts) if names.interleaved_gate else slice(part * inner, (part + 1) * inner)
            for part in range(parts)
        ]
        for number in range(len(up)):
            pieces = *(up[number][each] for each in rows), down[number]
            for part, piece in zip((*names.expert_up, names.expert_down), pieces, strict=True):
                self._slices[f"{module}.{number}.{part}.{kind}"] = piece
