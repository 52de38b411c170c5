"""Fuses norms and activations into the linear layers that follow them, where a back end can do that.

Fusion rewrites a finished decoder, as tensor parallelism does, so decoder.py shows the plain architecture.
"""

from dataclasses import replace

from batchgen.model.decoder import Attention, Decoder, Mlp, Sublayer
from batchgen.model.recurrent import LinearAttention, ShortConv
from batchgen_kernels.interface import ActivationSpec, FusingLinear, Linear, Norm


def fuse_decoder(decoder: Decoder) -> Decoder:
    return replace(decoder, layers=tuple((_fuse(first), _fuse(second)) for first, second in decoder.layers))


def _fuse(sublayer: Sublayer) -> Sublayer:
    body = sublayer.body
    if isinstance(body, Attention) and (qkv := fused(sublayer.norm_in, body.qkv)):
        gate = body.gate and fused(sublayer.norm_in, body.gate)
        if gate or not body.gate:
            return replace(sublayer, norm_in=None, body=replace(body, qkv=qkv, gate=gate))
    if isinstance(body, LinearAttention | ShortConv) and (project := fused(sublayer.norm_in, body.project)):
        return replace(sublayer, norm_in=None, body=replace(body, project=project))
    if isinstance(body, Mlp):
        if up := fused(sublayer.norm_in, body.up):
            body = replace(body, up=up)
            sublayer = replace(sublayer, norm_in=None, body=body)
        if out := fused(ActivationSpec(body.spec.activation, body.spec.gated), sublayer.out):
            sublayer = replace(sublayer, body=body.up, out=out)
    return sublayer


def fused(first: Norm | ActivationSpec | None, linear: Linear) -> Linear | None:
    """Return a layer that applies `first` to its input, or None if this one cannot fuse that."""
    return linear.fuse(first) if first and isinstance(linear, FusingLinear) else None
