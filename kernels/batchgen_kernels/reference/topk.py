"""The top-k tokens of each draw, and the log-probabilities of given tokens."""

import torch
from torch import Tensor

from batchgen_kernels.interface import Logits, TopK


def top_k(logits: Logits, out: TopK) -> None:
    best, tokens = gather_scores(logits).topk(out.tokens.shape[1])
    out.tokens.copy_(tokens)
    out.logprobs.copy_(logprobs_of(logits, tokens))
    out.scores.copy_(best)


def gather_scores(logits: Logits) -> Tensor:
    """Return each draw's scores, [draws, vocab]."""
    return logits.raw[logits.rows] if logits.processed is None else logits.processed


def logsumexp(logits: Logits) -> Tensor:
    """Return the logsumexp of each draw's raw logits. It takes a few rows at a time, to bound the memory."""
    return torch.cat([rows.float().logsumexp(1) for rows in logits.raw.split(64)])[logits.rows]


def logprobs_of(logits: Logits, tokens: Tensor) -> Tensor:
    """Return the log-probabilities of `tokens`, [draws, count], under the raw logits."""
    lse = (logsumexp(logits) if logits.lse is None else logits.lse)[:, None]
    return torch.where(lse.isfinite(), logits.raw[logits.rows[:, None], tokens].float() - lse, torch.nan)
