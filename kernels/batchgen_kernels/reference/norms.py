"""RMSNorm and LayerNorm, computed in float32."""

from torch import Tensor

from batchgen_kernels.interface import Norm


def normalize(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    if norm.centered:
        wide = wide - wide.mean(-1, keepdim=True)
    wide = wide * (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
    return (wide if norm.bias is None else wide + norm.bias).to(x.dtype)
