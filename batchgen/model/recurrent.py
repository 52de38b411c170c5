"""The recurrent layers of hybrid models, and how their tensors are loaded.

Like `Attention`, each goes as far as its output projection. It reads and writes the states that the step's
runs name, so prefill, decoding and forking a sequence are all the same call.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen.model.decoder import RecurrentContext
from batchgen.model.recurrent_spec import LinearAttentionSpec, RecurrentSpec, ShortConvSpec
from batchgen.model.weight_loader import WeightLoader
from batchgen_kernels.interface import Convolution, Kernels, Linear, Norm, Recurrence
from batchgen_kernels.packed import Matrix


@dataclass(frozen=True)
class ShortConv:
    kernels: Kernels
    project: Linear
    convolution: Convolution

    def __call__(self, x: Tensor, context: RecurrentContext) -> Tensor:
        kernels, projected = self.kernels, self.project(x).view(len(x), 3, -1)
        gated = kernels.gate(projected[:, 2], projected[:, 0], False)
        mixed = kernels.convolve(gated, self.convolution, context.history, context.batch)
        return kernels.gate(mixed, projected[:, 1], False)


@dataclass(frozen=True)
class LinearAttention:
    """A gated delta net or a Mamba-2 layer."""

    kernels: Kernels
    layer: LinearAttentionSpec
    project: Linear  # gives the queries, the keys, the values, the output's gate, and the controls
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm

    def __call__(self, x: Tensor, context: RecurrentContext) -> Tensor:
        kernels, layer = self.kernels, self.layer
        qkv, gate, controls = split_projection(self.project(x), layer)
        qkv = kernels.convolve(qkv, self.convolution, context.history, context.batch)
        attended = kernels.linear_attention(qkv, controls, self.recurrence, context.matrices, context.batch)
        return kernels.gated_norm(attended, gate, self.norm, layer.norm_group, layer.rule == "delta")


def split_projection(projected: Tensor, layer: LinearAttentionSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of the convolution's input, the output's gate, and the controls."""
    gate, controls = layer.channels, layer.channels + layer.output_width
    return projected[:, :gate], projected[:, gate:controls], projected[:, controls:]


def load_recurrent(load: WeightLoader, layer: RecurrentSpec) -> tuple[ShortConv | LinearAttention, Linear]:
    """Return a recurrent layer and its output projection."""
    load = load.inside(load.spec.names.recurrent)
    out = load.linear(["out_proj"], layer.output_width, [load.spec.hidden], layer.bias)
    if isinstance(layer, ShortConvSpec):
        return _load_short_conv(load, layer), out
    return (_load_delta_net if layer.rule == "delta" else _load_mamba2)(load, layer), out


def _load_short_conv(load: WeightLoader, layer: ShortConvSpec) -> ShortConv:
    project = load.linear(["in_proj"], load.spec.hidden, [layer.projected_width], layer.bias)
    return ShortConv(load.kernels, project, _load_convolution(load, "conv", layer, layer.bias, silu=False))


def _load_delta_net(load: WeightLoader, layer: LinearAttentionSpec) -> LinearAttention:
    def rows(name: str, count: int) -> Matrix:
        return load.matrix(f"in_proj_{name}", count, load.spec.hidden)

    def by_kind(name: str, widths: list[int]) -> list[Matrix]:
        stored, by_head = rows(name, sum(widths)), torch.arange(sum(widths)).view(layer.key_heads, -1)
        return [
            stored[part.flatten()] for part in by_head.split([each // layer.key_heads for each in widths], 1)
        ]

    if layer.stored_by_head:
        qkvz = by_kind("qkvz", [*layer.qkv_widths, layer.output_width])
        b, a = by_kind("ba", [layer.heads] * 2)
    else:
        qkvz = [rows("qkv", layer.channels), rows("z", layer.output_width)]
        b, a = rows("b", layer.heads), rows("a", layer.heads)
    return LinearAttention(
        load.kernels,
        layer,
        load.linear_of([*qkvz, a, b]),
        _load_convolution(load, "conv1d", layer, layer.conv_bias),
        _load_recurrence(load, layer, skip=None),
        # All heads share this weight. Unlike those of the family's other norms, it does not have 1 added.
        Norm(load.float32("norm.weight", layer.value_dim).repeat(layer.heads), load.spec.eps),
    )


def _load_mamba2(load: WeightLoader, layer: LinearAttentionSpec) -> LinearAttention:
    """Mamba-2 stores its projection as (gate, x, B, C, dt). Its C, B and x are queries, keys and values."""

    def qkv_order(stored: Tensor) -> Tensor:
        return torch.cat(stored.split(list(layer.qkv_widths[::-1]))[::-1])

    gate, channels, controls = torch.arange(layer.projected_width).split(
        [layer.output_width, layer.channels, layer.heads]
    )
    rows = torch.cat([qkv_order(channels), gate, controls])
    return LinearAttention(
        load.kernels,
        layer,
        load.linear(["in_proj"], load.spec.hidden, [layer.projected_width], layer.bias, rows),
        _load_convolution(load, "conv1d", layer, layer.conv_bias, reorder=qkv_order),
        _load_recurrence(load, layer, skip=load.float32("D", layer.heads)),
        load.norm("norm", layer.output_width),
    )


def _load_convolution(
    load: WeightLoader,
    name: str,
    layer: RecurrentSpec,
    has_bias: bool,
    silu: bool = True,
    reorder: Callable[[Tensor], Tensor] = lambda by_channel: by_channel,
) -> Convolution:
    weight = reorder(load.float32(f"{name}.weight", layer.channels, 1, layer.taps))
    bias = reorder(load.float32(f"{name}.bias", layer.channels)) if has_bias else None
    return Convolution(weight[:, 0].T.contiguous(), bias, silu)


def _load_recurrence(load: WeightLoader, layer: LinearAttentionSpec, skip: Tensor | None) -> Recurrence:
    decay_rate, step_bias = load.float32("A_log", layer.heads).exp(), load.float32("dt_bias", layer.heads)
    return Recurrence(layer.key_heads, decay_rate, step_bias, skip)
