"""Checks of the operations that choose tokens from logits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from batchgen.device.checks.inputs import Comparison, Inputs, integers
from batchgen_kernels import reference
from batchgen_kernels.interface import Filters, Kernels

ROWS = 3  # of logits; the last holds a NaN
LOGSUMEXP_TOLERANCE = 1e-4  # it is summed in float32, whatever the type of the logits
# Temperature, top-k, top-p and min-p. Each is so strict that a kernel which ignored it would differ often.
SETTINGS = [
    (1.0, 0, 1.0, 0.0),
    (0.4, 0, 1.0, 0.0),
    (2.0, 3, 1.0, 0.0),
    (1.5, 0, 0.1, 0.0),
    (2.0, 0, 1.0, 0.6),
]
DRAWS_OF_EACH = 4


def _logits(inputs: Inputs) -> Iterator[Tensor]:
    """[ROWS, vocab] as the model yields them, and in float32 as penalties and masks leave them."""
    for dtype in dict.fromkeys([inputs.precision.dtype, torch.float32]):
        logits = inputs.randn(ROWS, inputs.spec.vocab, scale=2, dtype=dtype)
        logits[0, -1] = logits[0].max() + 1  # the last tile is seldom full
        logits[1, : inputs.spec.vocab // 2] = -torch.inf
        logits[1, -2] = logits[1].max()  # a tie
        logits[2, 1] = torch.nan
        yield logits


def _logsumexp(actual: Tensor, expected: Tensor) -> Comparison:
    """Any value that is not finite is as good as another."""
    actual, expected = (each.cpu().nan_to_num(torch.inf, torch.inf, torch.inf) for each in (actual, expected))
    return Comparison("a logsumexp", actual, expected, LOGSUMEXP_TOLERANCE)


def top_k(kernels: Kernels, inputs: Inputs) -> Iterator[Comparison]:
    """Equal logits may come in any order, so ids are judged by the logits that they name."""
    vocab = inputs.spec.vocab
    for logits in _logits(inputs):
        for k in min(5, vocab), max(vocab // 16, 1):  # a large k may take another route
            values, ids, total = (each.cpu() for each in kernels.top_k(inputs.place(logits), k))
            best, _, expected_total = reference.top_k(logits, k)
            named = logits.float().gather(1, ids.clamp(0, vocab - 1))
            is_sound = (ids >= 0) & (ids < vocab) & (ids.sort().values.diff(prepend=ids[:, :1] * 0 - 1) > 0)
            yield Comparison(f"one of the top {k} logits", values[:-1], best[:-1])
            yield Comparison(f"one of the top {k} ids", named.where(is_sound, torch.nan)[:-1], best[:-1])
            yield _logsumexp(total, expected_total)


def draw(kernels: Kernels, inputs: Inputs) -> Iterator[Comparison]:
    settings = [(0.0, 0, 1.0, 0.0)] * 2 + SETTINGS * DRAWS_OF_EACH + SETTINGS[:1]
    rows = integers([at % 2 for at in range(len(settings) - 1)] + [ROWS - 1])
    temperature, k, top_p, min_p = torch.tensor(settings, dtype=torch.float32, device="cpu").T.contiguous()
    for logits in _logits(inputs):
        kth = logits.float().topk(min(3, inputs.spec.vocab)).values[rows, -1]
        noise = inputs.randn(len(rows), dtype=torch.float64).view(torch.int64)
        filters = Filters(rows, noise, temperature, kth.where(k > 0, -torch.inf), top_p, min_p)
        tokens, total = (each.cpu() for each in kernels.draw(*inputs.place((logits, filters))))
        expected, expected_total = reference.draw(logits, filters)
        yield Comparison("a greedy token", tokens[:2], expected[:2])
        yield Comparison("the range of the tokens", tokens, tokens.clamp(0, inputs.spec.vocab - 1))
        # A near-tie may go either way, in about one draw of 10,000. So one draw may differ, but not two.
        forgiven = (tokens != expected)[2:-1].cumsum(0) == 1
        yield Comparison("a sampled token", expected[2:-1].where(forgiven, tokens[2:-1]), expected[2:-1])
        yield _logsumexp(total, expected_total)
