"""Chooses each token's experts in one launch. A program holds one token's scores in its registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.interface import Routing

DROPPED = tl.constexpr(-float("inf"))


@triton.jit
def _best(ranks, expert, EXPERTS: tl.constexpr):
    """Return the lowest expert with the largest rank. It is some valid expert even if the ranks are NaN."""
    return tl.min(tl.where((ranks == tl.max(ranks)) & (expert < EXPERTS), expert, EXPERTS - 1))


@triton.jit
def _within_best_groups(ranks, expert, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    """Drop the ranks outside the best groups. A group's rank is the sum of its best two."""
    group = expert // (EXPERTS // GROUPS)
    group_ranks = tl.full(ranks.shape, DROPPED, tl.float32)  # for each expert, that of its group
    for each in range(GROUPS):
        members = tl.where(group == each, ranks, DROPPED)
        others = tl.where(expert == _best(members, expert, EXPERTS), DROPPED, members)
        group_ranks = tl.where(group == each, tl.max(members) + tl.max(others), group_ranks)
    kept = tl.full(ranks.shape, DROPPED, tl.float32)
    for _ in range(TOP_GROUPS):
        chosen = group == _best(group_ranks, expert, EXPERTS) // (EXPERTS // GROUPS)
        kept, group_ranks = tl.where(chosen, ranks, kept), tl.where(chosen, DROPPED, group_ranks)
    return kept


@triton.jit
def route_kernel(
    logits_ptr, bias_ptr, scales_ptr, ids_ptr, weights_ptr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, RENORMALIZE: tl.constexpr,
):  # fmt: skip
    token, expert = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    logits = tl.load(logits_ptr + token * EXPERTS + expert, expert < EXPERTS, DROPPED).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    ranks = tl.where(expert < EXPERTS, scores, DROPPED)
    if bias_ptr is not None:
        ranks += tl.load(bias_ptr + expert, expert < EXPERTS, 0)
    if TOP_GROUPS < GROUPS:
        ranks = _within_best_groups(ranks, expert, EXPERTS, GROUPS, TOP_GROUPS)

    place = tl.arange(0, triton.next_power_of_2(TOP_K))
    ids, weights = tl.zeros(place.shape, tl.int32), tl.zeros(place.shape, tl.float32)
    for each in range(TOP_K):
        best = _best(ranks, expert, EXPERTS)
        ids = tl.where(place == each, best, ids)
        weights = tl.where(place == each, tl.sum(tl.where(expert == best, scores, 0)), weights)
        ranks = tl.where(expert == best, DROPPED, ranks)
    if RENORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(ids_ptr + token * TOP_K + place, ids, place < TOP_K)
    tl.store(weights_ptr + token * TOP_K + place, weights * tl.load(scales_ptr + ids), place < TOP_K)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    ids, weights = (
        logits.new_empty(tokens, routing.top_k, dtype=each) for each in (torch.int64, torch.float32)
    )
    route_kernel[(tokens,)](
        logits, routing.bias, routing.scales, ids, weights, experts, routing.top_k,
        routing.sigmoid, routing.groups, routing.top_groups, routing.renormalize, num_warps=1,
    )  # fmt: skip
    return ids, weights
