"""Folds norms and activations into the products that follow them, where a product offers that.

Like tensor parallelism it is applied from outside, so the decoder reads as the plain architecture.
"""

from dataclasses import replace

from batchgen.model.decoder import Attention, Decoder, Mlp, Sublayer
from batchgen_kernels.interface import ActivationSpec, FusingLinear, Linear, Norm


def fuse_decoder(decoder: Decoder) -> Decoder:
    return replace(decoder, layers=tuple((_fuse(first), _fuse(second)) for first, second in decoder.layers))


def _fuse(sublayer: Sublayer) -> Sublayer:
    body = sublayer.body
    if isinstance(body, Attention) and (qkv := _after(sublayer.norm_in, body.qkv)):
        return replace(sublayer, norm_in=None, body=replace(body, qkv=qkv))
    if isinstance(body, Mlp):
        if up := _after(sublayer.norm_in, body.up):
            body = replace(body, up=up)
            sublayer = replace(sublayer, norm_in=None, body=body)
        if out := _after(ActivationSpec(body.spec.activation, body.spec.gated), sublayer.out):
            sublayer = replace(sublayer, body=body.up, out=out)
    return sublayer


def _after(first: Norm | ActivationSpec | None, product: Linear) -> Linear | None:
    return product.fuse(first) if first and isinstance(product, FusingLinear) else None
