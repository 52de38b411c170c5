from torch import Tensor
from torch.nn import functional

from batchgen_kernels.interface import Norm


def gate(x: Tensor, gate: Tensor, sigmoid: bool) -> Tensor:
    return (x.float() * (gate.float().sigmoid() if sigmoid else gate.float())).to(x.dtype)


def gated_norm(x: Tensor, gate: Tensor, norm: Norm, group: int, norm_first: bool) -> Tensor:
    gated = x.float() * functional.silu(gate.float())
    groups = (x.float() if norm_first else gated).unflatten(1, (-1, group))
    scale = (groups.square().mean(2) + norm.eps).rsqrt().repeat_interleave(group, 1)
    return (gated * scale * norm.weight).to(x.dtype)
