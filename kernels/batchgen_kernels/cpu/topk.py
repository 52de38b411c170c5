"""Top-k with a heap. Most vectors of logits hold nothing above its smallest, and are skipped at once."""

import math

import numpy as np
from torch import Tensor

from batchgen_kernels.cpu.compiler import routine
from batchgen_kernels.cpu.launch import Kernel, dense_rows
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import any_lane, exp, largest, load_up_to, maximum, splat, total
from batchgen_kernels.interface import Logits, TopK


def logits_arguments(logits: Logits) -> tuple[Tensor | int | None, ...]:
    """Return the first arguments of a kernel that reads scores.

    If `lse` is given, the scores have a row for each draw. Otherwise they are the raw logits.
    """
    raw, scores = dense_rows(logits.raw), dense_rows(logits.scores)
    return raw, raw.stride(0), logits.rows, scores, scores.stride(0), logits.lse, raw.shape[1]


def top_k(logits: Logits, out: TopK) -> None:
    draws, k = out.tokens.shape
    assert 0 < k <= logits.raw.shape[1]
    _top_k(draws, *logits_arguments(logits), draws, k, out.tokens, out.logprobs, out.scores)


@Kernel
def _top_k(
    task: int, raw: Pointer, raw_stride: int, rows: Pointer, scores: Pointer, stride: int, raw_lse: Pointer,
    vocabulary: int, draws: int, k: int, tokens: Pointer, logprobs: Pointer, best: Pointer,
) -> None:  # fmt: skip
    """Rank one draw's tokens. If consecutive draws share a row of scores, the first does it for them all."""
    if not raw_lse and task > 0 and rows[task - 1] == rows[task]:
        return
    raw = raw + rows[task] * raw_stride
    tokens, logprobs, best = tokens + task * k, logprobs + task * k, best + task * k
    select(scores + (task if raw_lse else rows[task]) * stride, vocabulary, k, best, tokens)
    lse = raw_lse[task] if raw_lse else np.float32(peak_and_logsumexp(raw, vocabulary)[1])
    sharing = 1
    while not raw_lse and task + sharing < draws and rows[task + sharing] == rows[task]:
        sharing += 1
    for at in range(sharing * k):
        tokens[at], logprobs[at], best[at] = tokens[at % k], raw[tokens[at % k]] - lse, best[at % k]


@routine
def select(row: Pointer, vocabulary: int, k: int, values: Pointer, ids: Pointer) -> None:
    """Write the `k` largest numbers of a row and their places, the largest first."""
    for token in range(k - 1, -1, -1):
        _sift_down(values, ids, k, token, row[token], token)
    for at in range(k, vocabulary, LANES):
        if any_lane(load_up_to(row + at, vocabulary - at, -math.inf) > values[0]):
            for token in range(at, min(at + LANES, vocabulary)):
                if row[token] > values[0]:
                    _sift_down(values, ids, k, 0, row[token], token)

    for size in range(k - 1, 0, -1):  # move the worst behind the heap, until all are in order
        value, token = values[size], ids[size]
        values[size], ids[size] = values[0], ids[0]
        _sift_down(values, ids, size, 0, value, token)


@routine
def _sift_down(values: Pointer, ids: Pointer, size: int, place: int, value: float, token: int) -> None:
    """Insert a token at `place` or below it in a min-heap. Of equal scores, the higher id counts as lower."""
    while 2 * place + 1 < size:
        child = 2 * place + 1
        other = min(child + 1, size - 1)
        if values[other] < values[child] or (values[other] == values[child] and ids[other] > ids[child]):
            child = other
        if value < values[child] or (value == values[child] and token > ids[child]):
            break
        values[place], ids[place] = values[child], ids[child]
        place = child
    values[place], ids[place] = value, token


@routine
def peak_and_logsumexp(row: Pointer, vocabulary: int) -> tuple[float, float]:
    """Return a row's maximum and logsumexp. The latter is NaN if the row has NaN or +inf, or is all -inf."""
    peaks = splat(-math.inf)
    for at in range(0, vocabulary, LANES):
        peaks = maximum(load_up_to(row + at, vocabulary - at, -math.inf), peaks)
    peak = largest(peaks)
    masses = splat(0)
    for at in range(0, vocabulary, LANES):
        masses += exp(load_up_to(row + at, vocabulary - at, -math.inf) - peak)
    return peak, peak + math.log(total(masses))
