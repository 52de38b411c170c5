"""Tensor parallelism: each rank holds a narrower copy of the model, and the ranks add up their outputs.

The matrices that lead into the heads and the MLP are cut by outputs, and those that lead out of them by
inputs, so each sublayer needs one all-reduce. Every expert is cut like an MLP. The decoder knows nothing of
this: it is built from a narrower spec and sliced weights, and the all-reduces are added afterwards.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from batchgen.core.errors import Refused
from batchgen.model.decoder import Attention, Decoder, Sublayer
from batchgen.model.moe import ParallelMoe
from batchgen.model.overrides import override
from batchgen.model.spec import AttentionSpec, LatentAttentionSpec, LayerSpec, Spec
from batchgen.model.weights import Shape, Weights
from batchgen_kernels.interface import Linear, Norm
from batchgen_kernels.packed import Matrix, PackedWeight, concatenate
from batchgen_kernels.reference.packed import widen

AllReduceFunction = Callable[[Tensor], Tensor]  # It sums over the ranks in place.


def shard_spec(spec: Spec, ranks: int) -> Spec:
    """Return the spec of one rank's shard. With more ranks than KV heads, several hold each KV head."""
    if ranks == 1:
        return spec

    def share(size: int, name: str) -> int:
        if size % ranks:
            fitting = " or ".join(str(each) for each in range(1, ranks + 8) if _divides(each, spec))
            raise Refused(
                f"--tensor-parallel {ranks} does not divide the model's {size} {name}; try {fitting}"
            )
        return size // ranks

    def shard(layer: LayerSpec) -> LayerSpec:
        attention, mixture = layer.attention, layer.mixture
        if not isinstance(attention, AttentionSpec) or attention.gated or (mixture and mixture.latent):
            raise Refused(
                "--tensor-parallel does not support hybrid models; run a worker on each GPU instead"
            )
        heads = share(attention.heads, "heads")
        kv_heads = share(attention.kv_heads, "KV heads") if ranks % attention.kv_heads else 1
        return replace(
            layer,
            attention=replace(attention, heads=heads, kv_heads=kv_heads),
            intermediate=share(layer.intermediate, "MLP units"),
            mixture=mixture and replace(mixture, intermediate=share(mixture.intermediate, "MLP units")),
        )

    return replace(spec, layers=tuple(map(shard, spec.layers)))


def _divides(ranks: int, spec: Spec) -> bool:
    sizes = [
        size for each in spec.attentions for size in (each.heads, ranks % each.kv_heads and each.kv_heads)
    ]
    sizes += [each.intermediate for layer in spec.layers for each in (layer, layer.mixture) if each]
    return all(size % ranks == 0 for size in sizes)


class Cut(NamedTuple):
    """How a module's weight is divided among the ranks."""

    parts: Sequence[tuple[int, int]]  # the whole size and one rank's size of each matrix that it stacks
    by_inputs: bool = False


def _cuts(spec: Spec, whole: LayerSpec, own: LayerSpec) -> dict[str, Cut]:
    """Return the cut of each module in a layer, by name. Every rank holds all of any other module."""
    names, cuts = spec.names, {}
    assert isinstance(whole.attention, AttentionSpec) and isinstance(own.attention, AttentionSpec)

    def cut_outputs(modules: Sequence[str], parts: list[tuple[int, int]]) -> None:
        for index, module in enumerate(modules):
            cuts[module] = Cut(parts if len(modules) == 1 else [parts[index]])

    def cut_mlp(up: Sequence[str], down: str, units: tuple[int, int]) -> None:
        cut_outputs(up, [units] * (1 + spec.gated))
        cuts[down] = Cut([units], by_inputs=True)

    qkv = list(zip(whole.attention.qkv_widths, own.attention.qkv_widths, strict=True))
    cut_outputs(names.qkv, qkv)
    if names.qk_norms and spec.qk_norm_width == "projection":
        cut_outputs(names.qk_norms, qkv)
    if names.sinks:
        cuts[names.sinks] = Cut([(whole.attention.heads, own.attention.heads)])
    if isinstance(whole.attention, LatentAttentionSpec) and isinstance(own.attention, LatentAttentionSpec):
        cuts["self_attn.q_b_proj"] = Cut(qkv[:1])
        cuts["self_attn.kv_b_proj"] = Cut([(whole.attention.expanded_width, own.attention.expanded_width)])
    cuts[names.attention_out] = Cut([(whole.attention.output_width, own.attention.output_width)], True)
    cut_mlp(names.up, names.down, (whole.intermediate, own.intermediate))
    if whole.mixture and own.mixture:
        cut_mlp(names.shared_up, names.shared_down, (whole.intermediate, own.intermediate))
        for number in range(whole.mixture.experts):
            expert, units = (
                f"{names.experts}.{number}",
                (whole.mixture.intermediate, own.mixture.intermediate),
            )
            cut_mlp([f"{expert}.{part}" for part in names.expert_up], f"{expert}.{names.expert_down}", units)
    return cuts


class ShardedWeights:
    """One rank's slice of each tensor. The files are memory-mapped, so only that slice is read."""

    def __init__(self, weights: Weights, spec: Spec, rank: int, ranks: int) -> None:
        self._weights, self._spec, self._rank, self._ranks = weights, spec, rank, ranks
        layers = zip(spec.layers, shard_spec(spec, ranks).layers, strict=True)
        self._cuts = {
            f"{spec.names.layer.format(depth)}.{module}": cut
            for depth, (whole, own) in enumerate(layers)
            for module, cut in _cuts(spec, whole, own).items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def refuse_unused(self, ignored: str) -> None:
        self._weights.refuse_unused(ignored)

    def take(self, name: str, shape: Shape) -> Matrix:
        cut = self._cuts.get(re.sub(r"\.(weight|bias)$", "", name))
        if cut is None:
            return self._weights.take(name, shape)
        if cut.by_inputs and len(shape) == 1:  # A bias must enter the sum only once.
            return widen(self._weights.take(name, shape)) * (self._rank == 0)
        axis = int(len(shape) == 2 and cut.by_inputs != self._spec.names.transposed)
        sizes = [whole for whole, _ in cut.parts]
        tensor = self._weights.take(name, (*shape[:axis], sum(sizes), *shape[axis + 1 :]))
        spans = [
            (sum(sizes[:index]) + self._rank * (whole // own) // self._ranks * own, own)
            for index, (whole, own) in enumerate(cut.parts)
        ]
        if isinstance(tensor, PackedWeight):
            if cut.by_inputs:
                return tensor.columns(*spans[0])
            return concatenate([tensor[start : start + count] for start, count in spans])
        pieces = [tensor.narrow(axis, start, count) for start, count in spans]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def with_all_reduce(decoder: Decoder, ranks: int, all_reduce: AllReduceFunction) -> Decoder:
    """Return one rank's decoder with the all-reduces that make it compute what the whole model does."""
    if decoder.embedding.device.type == "cpu":  # A CPU graph sees only calls into torch, so this must be one.
        all_reduce = wrap_torch_function(lambda x, /: (x,))(all_reduce)

    def normalize_over_ranks(x: Tensor, norm: Norm) -> Tensor:
        # This RMS norm spans all heads, and a rank holds only some of them.
        mean_square = all_reduce(x.float().square().mean(1, keepdim=True)) / ranks
        return (x * (mean_square + norm.eps).rsqrt() * norm.weight).to(x.dtype)

    def connect(sublayer: Sublayer) -> Sublayer:
        body = sublayer.body
        if isinstance(body, ParallelMoe):  # Each branch has a norm at its end, which needs the whole sum.
            return replace(
                sublayer, body=replace(body, dense=connect(body.dense), sparse=connect(body.sparse))
            )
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
