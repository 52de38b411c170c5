"""Tensor parallelism, applied from outside: a rank's share is a narrower model whose outputs are summed.

The matrices that lead into the heads and the MLP are cut by outputs, and those that lead out by inputs,
so each sublayer needs one sum over the ranks. Every expert is cut like an MLP.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchgen.core.errors import Refused
from batchgen.model.decoder import Attention, Decoder, Sublayer
from batchgen.model.overrides import override
from batchgen.model.spec import Spec
from batchgen.model.weights import Shape, Weights
from batchgen_kernels.interface import Linear, Norm

AllReduceFunction = Callable[[Tensor], Tensor]  # in place


def shard_spec(spec: Spec, ranks: int) -> Spec:
    """With more ranks than KV heads, each KV head is held by several."""
    sizes = {"heads": spec.heads, "KV heads": spec.kv_heads if ranks % spec.kv_heads else ranks}
    for layer in spec.layers:
        sizes["MLP units"] = layer.mixture.intermediate if layer.mixture else spec.intermediate
        for name, size in sizes.items():
            if size % ranks:
                raise Refused(f"--tensor-parallel {ranks} does not divide the model's {size} {name}")
    layers = [
        replace(
            layer,
            mixture=layer.mixture
            and replace(layer.mixture, intermediate=layer.mixture.intermediate // ranks),
        )
        for layer in spec.layers
    ]
    kv_heads = max(spec.kv_heads // ranks, 1)
    return replace(
        spec,
        heads=spec.heads // ranks,
        kv_heads=kv_heads,
        intermediate=spec.intermediate // ranks,
        layers=tuple(layers),
    )


class ShardedWeights:
    """Tensors are mapped from their files, so only this rank's part of each is read."""

    def __init__(self, weights: Weights, spec: Spec, rank: int, ranks: int) -> None:
        self._weights, self._spec, self._rank, self._ranks = weights, spec, rank, ranks
        self._own = shard_spec(spec, ranks)
        self._in_layer = re.compile(
            re.escape(spec.names.layer).replace(r"\{\}", r"\d+") + r"\.(.+)\.(weight|bias)"
        )

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def refuse_unused(self, ignored: str) -> None:
        self._weights.refuse_unused(ignored)

    def take(self, name: str, shape: Shape) -> Tensor:
        match = self._in_layer.fullmatch(name)
        parts, by_inputs = self._parts(match[1], shape) if match else ([], False)
        if not parts:
            return self._weights.take(name, shape)
        if by_inputs and len(shape) == 1:  # a bias must be in the sum once
            return self._weights.take(name, shape) * (self._rank == 0)
        axis = int(len(shape) == 2 and by_inputs != self._spec.names.transposed)
        sizes = [whole for whole, _ in parts]
        tensor = self._weights.take(name, (*shape[:axis], sum(sizes), *shape[axis + 1 :]))
        pieces = [
            part.narrow(axis, self._rank * (whole // own) // self._ranks * own, own)
            for part, (whole, own) in zip(tensor.split(sizes, axis), parts, strict=True)
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)

    def _parts(self, module: str, shape: Shape) -> tuple[list[tuple[int, int]], bool]:
        """The whole and the own size of each thing that the module stacks, and whether those are inputs."""
        spec, names = self._spec, self._spec.names
        qkv = list(zip(spec.qkv_widths, self._own.qkv_widths, strict=True))
        if module in names.qkv:
            return qkv if len(names.qkv) == 1 else [qkv[names.qkv.index(module)]], False
        if names.qk_norms and module in names.qk_norms and spec.qk_norm_width == "projection":
            return [qkv[names.qk_norms.index(module)]], False
        if module == names.attention_out:
            return qkv[:1], True
        if module in (*names.up, names.down):
            stacked = 2 if spec.gated and names.up == (module,) else 1
            return [(spec.intermediate, self._own.intermediate)] * stacked, module == names.down
        if module.startswith(names.expert.format("")):
            is_down = module.endswith(f".{names.expert_parts[2]}")
            own = shape[is_down] or 0
            return [(own * self._ranks, own)], is_down
        return [], False


def with_all_reduce(decoder: Decoder, ranks: int, all_reduce: AllReduceFunction) -> Decoder:
    """Return one rank's decoder with the all-reduces that make it compute what the whole model does."""

    def normalize_over_ranks(x: Tensor, norm: Norm) -> Tensor:
        # This RMS norm spans all heads, and a rank holds only some of them.
        mean_square = all_reduce(x.float().square().mean(1, keepdim=True)) / ranks
        return (x * (mean_square + norm.eps).rsqrt() * norm.weight).to(x.dtype)

    def connect(sublayer: Sublayer) -> Sublayer:
        body = sublayer.body
        if isinstance(body, Attention) and decoder.spec.qk_norm_width == "projection":
            body = replace(body, kernels=override(body.kernels, normalize=normalize_over_ranks))
        return replace(sublayer, body=body, out=RowParallelLinear(sublayer.out, all_reduce))

    layers = tuple((connect(attention), connect(mlp)) for attention, mlp in decoder.layers)
    return replace(decoder, layers=layers)


@dataclass(frozen=True)
class RowParallelLinear:
    """A linear layer that is sharded by its inputs, so its output is the sum of every rank's."""

    shard: Linear
    all_reduce: AllReduceFunction

    def __call__(self, x: Tensor) -> Tensor:
        return self.all_reduce(self.shard(x).contiguous())

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(self(x))
