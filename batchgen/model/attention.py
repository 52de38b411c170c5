"""Loads a layer's attention, with its projections in the layout that the kernels expect."""

from collections.abc import Sequence

import torch
from torch import Tensor

from batchgen.model.decoder import Attention
from batchgen.model.spec import AttentionSpec
from batchgen.model.weight_loader import WeightLoader
from batchgen_kernels.interface import HeadNorms, Linear, Norm


def load_attention(
    load: WeightLoader, layer: AttentionSpec, angles: Tensor | None, query_scales: Tensor | None
) -> Attention:
    # Scores do not change if the dimensions of the queries and of the keys are reordered alike.
    order = layer.rope.head_order(layer.head_dim) if layer.rope else None
    qkv, gate = (
        _gated_projections(load, layer, order) if layer.gated else (_projection(load, layer, order), None)
    )
    norms = _head_norms(load, layer, order)
    sinks = load.float32(load.spec.names.sinks, layer.heads) if load.spec.names.sinks else None
    return Attention(load.kernels, load.spec, layer, qkv, norms, angles, query_scales, gate, sinks)


def _projection(load: WeightLoader, layer: AttentionSpec, order: Tensor | None) -> Linear:
    """Return one linear layer for the queries, the keys and the values, or for those that the layer has."""
    spec, widths = load.spec, layer.qkv_widths
    stored = 1 if layer.kv_source is not None else 2 if layer.keys_as_values else 3
    rows = None
    if order is not None or stored == 2:
        heads = torch.arange(sum(widths[:stored])).view(-1, layer.head_dim)
        rotated = heads[: layer.heads + layer.kv_heads]
        values = heads[:0] if stored == 1 else heads[-layer.kv_heads :]
        rows = torch.cat([rotated if order is None else rotated[:, order], values]).flatten()
    return load.linear(spec.names.qkv[:stored], spec.hidden, widths[:stored], spec.qkv_bias, rows)


def _gated_projections(
    load: WeightLoader, layer: AttentionSpec, order: Tensor | None
) -> tuple[Linear, Linear]:
    """Return the QKV projection and the gate's. Each head's gate is stored right after its query."""
    spec, widths = load.spec, (2 * layer.qkv_widths[0], *layer.qkv_widths[1:])
    stored = list(zip(spec.names.qkv, widths, strict=True))
    weights = [load.matrix(name, width, spec.hidden) for name, width in stored]
    bias = torch.cat([load.take(f"{name}.bias", width) for name, width in stored]) if spec.qkv_bias else None
    rows = torch.arange(sum(widths))
    queries, gate = (each.flatten() for each in rows[: widths[0]].view(layer.heads, 2, -1).unbind(1))
    keys, values = rows[widths[0] :].split(list(widths[1:]))
    rotated = torch.cat([queries, keys]).view(-1, layer.head_dim)
    qkv = torch.cat([(rotated if order is None else rotated[:, order]).flatten(), values])
    return load.linear_of(weights, bias, qkv), load.linear_of(weights, bias, gate)


def _head_norms(load: WeightLoader, layer: AttentionSpec, order: Tensor | None) -> HeadNorms | None:
    spec = load.spec
    if not spec.names.qk_norms:
        return None
    widths: Sequence[int] = layer.qkv_widths if spec.qk_norm_width == "projection" else [layer.head_dim] * 2

    def norm(index: int, name: str) -> Norm:
        stored = load.norm(name, widths[index])
        return stored if order is None else Norm(stored.weight[order.to(load.device)], stored.eps)

    queries, keys = spec.names.qk_norms
    if layer.kv_source is not None:
        return HeadNorms(norm(0, queries))
    ones = torch.ones(layer.head_dim, dtype=torch.float32, device=load.device)
    return HeadNorms(norm(0, queries), norm(1, keys), Norm(ones, spec.eps) if spec.value_norm else None)
