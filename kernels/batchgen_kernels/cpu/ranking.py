"""The best tokens of each row, from a heap that almost every vector of logits passes by."""

import math

import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import routine
from batchgen_kernels.cpu.launch import Kernel, dense_rows
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import any_lane, exp, largest, load_up_to, maximum, splat, total
from batchgen_kernels.cpu.values import Pointer


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    logits = dense_rows(logits)
    rows, vocabulary = logits.shape
    assert 0 < k <= vocabulary
    values, ids = torch.empty(rows, k, dtype=torch.float32), torch.empty(rows, k, dtype=torch.int64)
    totals = torch.empty(rows, dtype=torch.float32)
    _top_k(rows, logits, logits.stride(0), vocabulary, k, values, ids, totals)
    return values, ids, totals


@Kernel
def _top_k(
    task: int,
    logits: Pointer,
    stride: int,
    vocabulary: int,
    k: int,
    values: Pointer,
    ids: Pointer,
    totals: Pointer,
) -> None:
    row, values, ids = logits + task * stride, values + task * k, ids + task * k
    totals[task] = peak_and_logsumexp(row, vocabulary)[1]

    for token in range(k - 1, -1, -1):
        _sink(values, ids, k, token, row[token], token)
    for at in range(k, vocabulary, LANES):
        if any_lane(load_up_to(row + at, vocabulary - at, -math.inf) > values[0]):
            for token in range(at, min(at + LANES, vocabulary)):
                if row[token] > values[0]:
                    _sink(values, ids, k, 0, row[token], token)

    for size in range(k - 1, 0, -1):  # move the worst behind the heap, until all are in order
        value, token = values[size], ids[size]
        values[size], ids[size] = values[0], ids[0]
        _sink(values, ids, size, 0, value, token)


@routine
def _sink(values: Pointer, ids: Pointer, size: int, place: int, value: float, token: int) -> None:
    """Put a token at `place` or below it, in a heap with the worst on top: of equals, the higher id."""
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
    """The second is NaN if the row holds NaN or +inf, or is all -inf."""
    peaks = splat(-math.inf)
    for at in range(0, vocabulary, LANES):
        peaks = maximum(load_up_to(row + at, vocabulary - at, -math.inf), peaks)
    peak = largest(peaks)
    masses = splat(0)
    for at in range(0, vocabulary, LANES):
        masses += exp(load_up_to(row + at, vocabulary - at, -math.inf) - peak)
    return peak, peak + math.log(total(masses))
