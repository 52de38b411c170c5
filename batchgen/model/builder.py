"""Builds a decoder from a spec and a checkpoint's tensors, one at a time and straight on the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from batchgen.core.errors import Refused
from batchgen.model.decoder import Attention, Decoder, Identity, Mlp, MoeMlp, Sublayer
from batchgen.model.spec import MoeSpec, Spec
from batchgen.model.weights import Weights
from batchgen_kernels.interface import Kernels, Linear, Norm


class ModelBuilder:
    def __init__(
        self,
        spec: Spec,
        weights: Weights,
        kernels: Kernels,
        linear: Callable[[Tensor, Tensor | None], Linear],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        # transformers rounds this constant to the model's type, and the weights were trained so.
        self.spec = replace(spec, embedding_scale=torch.tensor(spec.embedding_scale, dtype=dtype).item())
        self.weights, self.kernels, self.device, self.dtype = weights, kernels, device, dtype
        self.linear = linear  # for every product but the head's
        ropes = {layer.rope for layer in spec.layers}
        self.angles = {rope: rope.angles(spec.max_length).to(device) if rope else None for rope in ropes}

    def decoder(self, with_head: bool = True) -> Decoder:
        spec, names = self.spec, self.spec.names
        width = spec.embedding_width or spec.hidden
        embedding = self.weights.take(f"{names.embedding}.weight", (spec.vocab, width))
        head = embedding
        if not spec.tied or f"{names.head}.weight" in self.weights:
            head = self.weights.take(f"{names.head}.weight", (spec.vocab, width))
        tied = head is embedding or (spec.tied and torch.equal(head, embedding))
        head = self._place(head) if with_head else head
        # On a CPU the embedding stays mapped from its file, and only the rows in use take memory.
        if self.device.type != "cpu":
            embedding = head if tied and with_head else self._place(embedding)

        positions = None
        if names.positions:
            table = self.weights.take(f"{names.positions}.weight", (None, spec.hidden))
            if len(table) < spec.position_offset + spec.max_length:
                raise Refused(f"the checkpoint has {len(table)} positions, fewer than its config implies")
            positions = self._place(table[spec.position_offset :])
        decoder = Decoder(
            self.kernels,
            spec,
            self.dtype,
            embedding,
            positions,
            project_in=self._linear([names.project_in], width, [spec.hidden]) if names.project_in else None,
            layers=tuple(self._layer(depth) for depth in range(len(spec.layers))),
            final_norm=self._norm(names.final_norm, spec.hidden) if names.final_norm else None,
            project_out=self._linear([names.project_out], spec.hidden, [width])
            if names.project_out
            else None,
            head=self.kernels.linear(head, None) if with_head else None,
        )
        self.weights.refuse_unused(names.unused)
        return decoder

    def _layer(self, depth: int) -> tuple[Sublayer, Sublayer]:
        spec, names, layer = self.spec, self.spec.names, self.spec.layers[depth]

        def inside(*parts: str) -> list[str]:
            return [f"{names.layer.format(depth)}.{part}" for part in parts]

        def norms(sublayer: int) -> list[Norm | None]:
            kinds = names.norms_in, names.norms_out, names.norms_sum
            return [self._norm(inside(*kind)[sublayer], spec.hidden) if kind else None for kind in kinds]

        qk_norms = None
        if names.qk_norms:
            query, key = inside(*names.qk_norms)
            widths = spec.qkv_widths if spec.qk_norm_width == "projection" else [spec.head_dim] * 2
            qk_norms = self._norm(query, widths[0]), self._norm(key, widths[1])
        qkv = self._linear(inside(*names.qkv), spec.hidden, spec.qkv_widths, spec.qkv_bias)
        attention = Attention(self.kernels, spec, layer, qkv, qk_norms, self.angles[layer.rope])
        out = self._linear(inside(names.attention_out), spec.qkv_widths[0], [spec.hidden], spec.out_bias)

        first = Sublayer(self.kernels, attention, out, *norms(0))
        if layer.mixture:
            mlp = self._mixture(layer.mixture, *inside(names.router, names.expert))
            return first, Sublayer(self.kernels, mlp, Identity(), *norms(1))
        up = self._linear(
            inside(*names.up), spec.hidden, [spec.intermediate] * (1 + spec.gated), spec.mlp_bias
        )
        down = self._linear(inside(names.down), spec.intermediate, [spec.hidden], spec.mlp_bias)
        return first, Sublayer(self.kernels, Mlp(self.kernels, spec, up), down, *norms(1))

    def _mixture(self, mixture: MoeSpec, router: str, expert: str) -> MoeMlp:
        hidden, intermediate, (gate, up, down) = (
            self.spec.hidden,
            mixture.intermediate,
            self.spec.names.expert_parts,
        )

        def stacked(parts: list[str], outputs: int, inputs: int) -> Tensor:
            names = [
                f"{expert.format(number)}.{part}.weight"
                for number in range(mixture.experts)
                for part in parts
            ]
            whole = self._place(*(self.weights.take(name, (outputs, inputs)) for name in names))
            return whole.view(mixture.experts, -1, inputs)

        experts = self.kernels.experts(
            stacked([gate, up], intermediate, hidden),
            stacked([down], hidden, intermediate),
            self.spec.activation,
        )
        return MoeMlp(mixture, self._linear([router], hidden, [mixture.experts]), experts)

    def _linear(
        self, names: Sequence[str], inputs: int, outputs: Sequence[int], bias: bool = False
    ) -> Linear:
        """One product for all of `outputs`, whose weights are stored under a name each, or all under one."""
        parts = list(zip(names, outputs if len(names) > 1 else [sum(outputs)], strict=True))
        if self.spec.names.transposed:
            weights = [self.weights.take(f"{name}.weight", (inputs, size)).T for name, size in parts]
        else:
            weights = [self.weights.take(f"{name}.weight", (size, inputs)) for name, size in parts]
        biases = [self.weights.take(f"{name}.bias", (size,)) for name, size in parts if bias]
        return self.linear(self._place(*weights), self._place(*biases) if bias else None)

    def _norm(self, name: str, width: int) -> Norm:
        def vector(kind: str) -> Tensor:
            return self.weights.take(f"{name}.{kind}", (width,)).to(self.device, torch.float32, copy=True)

        if self.spec.norm == "layer":
            return Norm(vector("weight"), self.spec.eps, vector("bias"), centered=True)
        return Norm(vector("weight") + (self.spec.norm == "rms_plus_one"), self.spec.eps)

    def _place(self, *parts: Tensor) -> Tensor:
        """The parts, one below the other, on the device and in the model's type."""
        sizes = [len(part) for part in parts]
        whole = torch.empty(sum(sizes), *parts[0].shape[1:], dtype=self.dtype, device=self.device)
        for place, part in zip(whole.split(sizes), parts, strict=True):
            place.copy_(part)
        return whole
