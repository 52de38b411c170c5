"""Checks the kernels that choose tokens from logits."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from batchgen.device.checks.inputs import CheckInputs, Comparison, filled, integers
from batchgen_kernels import reference
from batchgen_kernels.interface import (
    Kernels,
    Logits,
    LogitsProcessors,
    ProcessorTables,
    RuleTables,
    SamplerOutput,
    SamplingParams,
    TopK,
)
from batchgen_kernels.reference.topk import gather_scores, logprobs_of, logsumexp

TOLERANCE = 1e-4  # scores and log-probabilities are computed in float32, whatever the type of the logits
NAN_ROW = 2
HISTORY = 270  # tokens: more than a kernel takes at once
# Temperature, top-k, top-p and min-p. Each is so strict that a kernel which ignored it would differ often.
SAMPLED = [(0.4, 0, 1.0, 0.0), (4.0, 3, 1.0, 0.0), (2.0, 0, 0.1, 0.0), (2.0, 0, 1.0, 0.6)]
GREEDY = (0.0, 0, 1.0, 0.0)
DRAWS_OF_EACH = 4


def _raw(inputs: CheckInputs, dtype: torch.dtype | None = None) -> Tensor:
    """Return three rows of logits: one that peaks at its end, one with -inf and a tie, and one with NaN."""
    logits = inputs.randn(3, inputs.spec.vocab, scale=2, dtype=dtype)
    logits[0, -1] = logits[0].max() + 1
    logits[1, : inputs.spec.vocab // 4] = -torch.inf
    logits[1, -2:] = logits[1].max()
    logits[NAN_ROW, 1] = torch.nan
    return logits


def _plain_and_edited(inputs: CheckInputs, rows: list[int]) -> Iterator[Logits]:
    plain = Logits(_raw(inputs), integers(rows))
    yield plain
    yield Logits(plain.raw, plain.rows, _raw(inputs, torch.float32)[plain.rows], logsumexp(plain))


def _floats(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _rules(inputs: CheckInputs, history: list[int]) -> RuleTables:
    """Return an empty set, a set with biases and bad words for this history, and one with a stop token."""
    vocab = inputs.spec.vocab
    biased = sorted({*history[::2], *range(0, vocab, max(vocab // HISTORY, 2))})
    # The first three words match the history. The fourth differs in one token, and the last is too long.
    words = [[vocab - 1], [*history[-1:], vocab - 2], [*history, vocab - 3]]
    words += [[(history[0] + 1) % vocab, *history[1:], vocab - 4], [0, *history, vocab - 5]]
    return RuleTables(
        starts=integers([[0, 0, 0], [0, 0, 0], [len(biased), 1, len(words)], [len(biased), 2, len(words)]]),
        bias_tokens=integers(biased),
        biases=inputs.randn(len(biased), scale=3, dtype=torch.float32),
        stop_tokens=integers([vocab - 6, vocab - 7]) % vocab,
        word_starts=integers([0, *accumulate(map(len, words))]),
        word_tokens=integers([token for word in words for token in word]) % vocab,
    )


def process_logits(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    """Check four draws: one with penalties and rules, a beam's, one with a mask, one with a forced token."""
    vocab, size = inputs.spec.vocab, inputs.block_size
    length = min(HISTORY, inputs.table_width * size)
    blocks = -(-length // size)
    tables = filled(0, 2, inputs.table_width).int()
    tables[:, :blocks] = inputs.shuffled(2 * blocks).view(2, -1)
    token_ids = (inputs.shuffled(2 * blocks * size) % max(length // 2, 1) * 61 % vocab).view(-1, size)
    bits = inputs.randn(2, max(vocab // 32 - 1, 1), dtype=torch.float32).view(torch.int32)
    edits = LogitsProcessors(
        log_softmax=integers([0, 1, 0, 0]),
        rules=integers([1, 2, 0, 0]),
        table=integers([1, 0, 1, 0]),
        length=integers([length, length - length // 3, length, length]),
        prompt_length=integers([1 + length // 30, 1, length // 2, length]),
        repetition_penalty=_floats([1.3, 2.0, 1.0, 1.0]),
        presence_penalty=_floats([0.7, 0.0, -1.0, 0.0]),
        frequency_penalty=_floats([0.4, 0.0, 0.0, 0.0]),
        no_eos=integers([0, 1, 0, 0]),
        mask=integers([-1, -1, 1, -1]),
        forced=integers([-1, -1, -1, vocab - 1]),
    )
    logits = Logits(_raw(inputs), integers([1, 0, 0, 0]))
    rules = _rules(inputs, token_ids[tables[1, :blocks]].flatten()[:length].tolist())
    given = logits, edits, ProcessorTables(tables, token_ids, integers(inputs.eos), bits, rules)
    actual, expected = kernels.process_logits(*inputs.place(given)), reference.process_logits(*given)
    assert actual.lse is not None and expected.lse is not None
    yield Comparison("an edited score", actual.scores, expected.scores, TOLERANCE)
    yield Comparison("a logsumexp", actual.lse, expected.lse, TOLERANCE)


def _top_k_record(draws: int, k: int) -> TopK:
    return TopK(filled(-1, draws, k).int(), filled(0, draws, k), filled(0, draws, k))


def top_k(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    """Equal scores may come in any order, so tokens are judged by the scores that they have."""
    vocab, rows = inputs.spec.vocab, [1, 0, NAN_ROW]
    for logits in _plain_and_edited(inputs, rows):
        expected = _top_k_record(len(rows), min(5, vocab))
        actual = inputs.place(expected)
        kernels.top_k(inputs.place(logits), actual)
        reference.top_k(logits, expected)
        tokens = actual.tokens.cpu().long()
        valid = tokens.clamp(0, vocab - 1)
        repeats = (tokens.sort().values.diff() == 0)[:-1]
        yield Comparison("the range of the tokens", tokens, valid)
        yield Comparison("the number of repeated tokens", repeats.sum(1), repeats.sum(1) * 0)
        yield Comparison("a top score", actual.scores[:-1], expected.scores[:-1])
        yield Comparison("a top token", gather_scores(logits).gather(1, valid)[:-1], expected.scores[:-1])
        yield Comparison("a log-probability", actual.logprobs, logprobs_of(logits, valid), TOLERANCE)


def sample(kernels: Kernels, inputs: CheckInputs) -> Iterator[Comparison]:
    vocab, settings = inputs.spec.vocab, [GREEDY] * 2 + SAMPLED * DRAWS_OF_EACH + SAMPLED[:1]
    count, k = len(settings), min(4, vocab)
    temperature, ranks, top_p, min_p = (_floats(list(column)) for column in zip(*settings, strict=True))
    rows = [0, 1, *(at // len(SAMPLED) % 2 for at in range(count - 3)), NAN_ROW]
    target = integers([-1, vocab // 2] + [-1] * (count - 2))
    for logits in _plain_and_edited(inputs, rows):
        noise = inputs.randn(count, dtype=torch.float64).view(torch.int64)
        filters = SamplingParams(noise, temperature, ranks.int().clamp(max=k), top_p, min_p, target)
        best = gather_scores(logits).float().topk(k).values
        expected = SamplerOutput(filled(-1, count).int(), filled(0, count), filled(-1, count).int())
        actual = inputs.place(expected)
        kernels.sample(inputs.place(logits), inputs.place(filters), inputs.place(best), actual)
        reference.sample(logits, filters, best, expected)

        tokens, sampled = actual.tokens.cpu(), slice(2, -1)
        valid = tokens.clamp(0, vocab - 1)
        yield Comparison("the range of the tokens", tokens, valid)
        yield Comparison("a greedy token", tokens[:2], expected.tokens[:2])
        # A near-tie may go either way, though seldom. So one draw may differ, but not two.
        forgiven = (tokens != expected.tokens)[sampled].cumsum(0) == 1
        wanted = expected.tokens[sampled]
        yield Comparison("a sampled token", wanted.where(forgiven, tokens[sampled]), wanted)
        yield Comparison("the flag of a stuck draw", actual.stuck, expected.stuck)
        logprobs = logprobs_of(logits, target.where(target >= 0, valid)[:, None])[:, 0]
        yield Comparison("a log-probability", actual.logprobs, logprobs, TOLERANCE)
