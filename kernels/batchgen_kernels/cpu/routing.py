"""Chooses each token's experts, by taking the best remaining one `top_k` times."""

import math

import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import routine
from batchgen_kernels.cpu.launch import Kernel, empty, rows_per_task
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import exp, load_up_to, scratch, store_up_to
from batchgen_kernels.cpu.topk import peak_and_logsumexp
from batchgen_kernels.interface import Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    ids, weights = (empty(tokens, routing.top_k, dtype=dtype) for dtype in (torch.int64, torch.float32))
    each = rows_per_task(experts * routing.top_k)
    _route(
        -(-tokens // each), each, tokens, experts, logits.contiguous(), routing.sigmoid, routing.bias,
        routing.groups, routing.top_groups, routing.top_k, routing.renormalize, routing.scales, ids, weights,
    )  # fmt: skip
    return ids, weights


@Kernel
def _route(
    task: int, each: int, tokens: int, experts: int, logits: Pointer, sigmoid: int, bias: Pointer,
    groups: int, top_groups: int, top_k: int, renormalize: int, scales: Pointer, ids: Pointer,
    weights: Pointer,
) -> None:  # fmt: skip
    scores, ranks, group_ranks = scratch(experts), scratch(experts), scratch(groups)
    for token in range(task * each, min(tokens, (task + 1) * each)):
        row = logits + token * experts
        lse = 0.0 if sigmoid else peak_and_logsumexp(row, experts)[1]
        for at in range(0, experts, LANES):
            left = experts - at
            logit = load_up_to(row + at, left, 0)
            score = 1 / (1 + exp(0 - logit)) if sigmoid else exp(logit - lse)
            store_up_to(scores + at, left, score)
            store_up_to(ranks + at, left, score + load_up_to(bias + at, left, 0) if bias else score)
        if top_groups < groups:
            _drop_groups(ranks, group_ranks, experts // groups, groups, top_groups)

        first, mass = token * top_k, 1e-20
        for at in range(first, first + top_k):
            ids[at] = _take_best(ranks, experts)
            mass += scores[ids[at]]
        for at in range(first, first + top_k):
            weights[at] = scores[ids[at]] / (mass if renormalize else 1.0) * scales[ids[at]]


@routine
def _drop_groups(ranks: Pointer, group_ranks: Pointer, size: int, groups: int, top_groups: int) -> None:
    """Set the ranks outside the best groups to -inf. A group's rank is the sum of its best two."""
    for group in range(groups):
        best = second = -math.inf
        for at in range(group * size, (group + 1) * size):
            best, second = max(best, ranks[at]), max(second, min(best, ranks[at]))
        group_ranks[group] = -(best + second)
    for _ in range(groups - top_groups):
        worst = _take_best(group_ranks, groups)
        for at in range(worst * size, (worst + 1) * size):
            ranks[at] = -math.inf


@routine
def _take_best(values: Pointer, count: int) -> int:
    """Return the index of the largest value, and replace that value by -inf."""
    best = 0
    for at in range(1, count):
        if values[at] > values[best]:
            best = at
    values[best] = -math.inf
    return best
