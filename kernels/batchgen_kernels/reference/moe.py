"""A mixture of experts. The tokens are sorted by expert, and each expert runs once on its own tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen_kernels.interface import Activation, Experts, Linear
from batchgen_kernels.reference.activations import activate
from batchgen_kernels.reference.matmul import linear


@dataclass(frozen=True)
class SequentialExperts:
    ups: list[Linear]
    downs: list[Linear]
    activation: Activation
    gated: bool
    activate: Callable[[Tensor, Activation, bool], Tensor]

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        order = topk_ids.flatten().argsort(stable=True)
        tokens = order // topk_ids.shape[1]
        batches = x[tokens].split(topk_ids.flatten().bincount(minlength=len(self.ups)).tolist())
        outputs = [
            down(self.activate(up(batch), self.activation, self.gated))
            for up, down, batch in zip(self.ups, self.downs, batches, strict=True)
            if len(batch)
        ]
        weighted = torch.cat(outputs) * topk_weights.flatten()[order, None]
        return weighted.new_zeros(x.shape).index_add_(0, tokens, weighted).to(x.dtype)


def experts(up: Tensor, down: Tensor, activation: Activation) -> Experts:
    ups, downs = ([linear(each, None) for each in weights] for weights in (up, down))
    return SequentialExperts(ups, downs, activation, up.shape[1] > down.shape[2], activate)
