"""The reference's draw, a task for each.

The largest of log(mass) + Gumbel noise is the largest of mass / exponential noise, which is the form used
here: it takes no logarithm for a candidate that could not win anyway.
"""

import math

import numpy as np
import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.launch import Kernel, dense_rows
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.ranking import peak_and_logsumexp
from batchgen_kernels.cpu.simd import any_lane, exp, load, load_up_to, scratch, splat, store, total, where
from batchgen_kernels.cpu.values import Pointer
from batchgen_kernels.interface import COLUMNS, Filters
from batchgen_kernels.reference.sampling import FIRST_MIXER, SECOND_MIXER, STRIDE


def draw(logits: Tensor, filters: Filters) -> tuple[Tensor, Tensor]:
    logits = dense_rows(logits)
    draws = len(filters.rows)
    tokens, totals = torch.empty(draws, dtype=torch.int32), torch.empty(draws, dtype=torch.float32)
    settings = (filters.rows, filters.noise, filters.temperature, filters.floor, filters.top_p, filters.min_p)
    _draw(draws, logits, logits.stride(0), logits.shape[1], tokens, totals, *map(Tensor.contiguous, settings))
    return tokens, totals


@Kernel
def _draw(
    task: int, logits: Pointer, stride: int, vocabulary: int, tokens: Pointer, totals: Pointer,
    rows: Pointer, noise: Pointer, temperature: Pointer, floor: Pointer, top_p: Pointer, min_p: Pointer,
) -> None:  # fmt: skip
    row = logits + rows[task] * stride
    peak, totals[task] = peak_and_logsumexp(row, vocabulary)
    if not math.isfinite(totals[task]):
        tokens[task] = 0
    elif temperature[task] > 0 and floor[task] <= peak:
        tokens[task] = _sample(
            row, vocabulary, peak, noise[task], temperature[task], floor[task], top_p[task], min_p[task]
        )
    else:
        at = 0
        while not any_lane(load_up_to(row + at, vocabulary - at, -math.inf) >= peak):
            at += LANES
        while row[at] < peak:
            at += 1
        tokens[task] = at


@routine
def _sample(
    row: Pointer,
    vocabulary: int,
    peak: float,
    noise: int,
    temperature: float,
    floor: float,
    top_p: float,
    min_p: float,
) -> int:
    columns, masses = scratch(COLUMNS), scratch(vocabulary // COLUMNS + 1)
    cold = min(1 / temperature, 1e38)
    rejected = np.float32(-math.inf)  # this logit, and all below it
    nucleus = top_p * _weigh_columns(columns, row, vocabulary, peak, cold, floor, rejected)
    stage = 0
    while True:
        column = _pick(columns, COLUMNS, noise, stage)
        depth = (vocabulary - column + COLUMNS - 1) // COLUMNS
        for at in range(depth):
            logit = row[at * COLUMNS + column]
            masses[at] = math.exp((logit - peak) * cold) if logit >= floor and logit > rejected else 0.0
        at = _pick(masses, depth, noise, stage + 1)
        token, likely_enough = at * COLUMNS + column, masses[at] >= min_p
        if row[token] == peak or (likely_enough and top_p == 1):
            return token
        rejected = row[token]
        if _weigh_columns(columns, row, vocabulary, peak, cold, floor, rejected) < nucleus and likely_enough:
            return token
        stage += 2


@routine
def _weigh_columns(
    columns: Pointer, row: Pointer, vocabulary: int, peak: float, cold: float, floor: float, rejected: float
) -> float:
    """Write the mass of each column's tokens that are still in the draw, and return that of all."""
    for at in range(0, COLUMNS, LANES):
        store(columns + at, 0)
    for at in range(0, vocabulary, LANES):
        logits = load_up_to(row + at, vocabulary - at, -math.inf)
        kept = (logits >= floor) & (logits > rejected)
        if any_lane(kept):
            place = columns + at % COLUMNS
            store(place, load(place) + where(kept, exp((logits - peak) * cold), 0))
    masses = splat(0)
    for at in range(0, COLUMNS, LANES):
        masses += load(columns + at)
    return total(masses)


@routine
def _pick(masses: Pointer, count: int, noise: int, stage: int) -> int:
    key = _mix(np.uint64(noise))
    winner, best = 0, 0.0
    for at in range(count):
        bits = _mix(key + np.uint64((stage << 32) + at + 1) * np.uint64(STRIDE)) >> np.uint64(1)
        uniform = min((float(np.int64(bits)) + 0.5) * 2.0**-63, 1 - 2.0**-24)
        if masses[at] > best * uniform:  # the exponential is never less than its uniform
            score = masses[at] / -math.log1p(-uniform)
            if score > best:
                winner, best = at, score
    return winner


@inlined
def _mix(x: np.uint64) -> np.uint64:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(FIRST_MIXER)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(SECOND_MIXER)
    return x ^ (x >> np.uint64(31))
