"""The choice of each token's experts from a router's logits."""

import torch
from torch import Tensor

from batchgen_kernels.interface import Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)
    ranks = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        grouped = ranks.view(len(ranks), routing.groups, -1)
        worst = grouped.topk(2).values.sum(2).topk(routing.groups - routing.top_groups, largest=False).indices
        ranks = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    ids = ranks.topk(routing.top_k).indices
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return ids, weights * routing.scales[ids]
