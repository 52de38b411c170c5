"""The sampler, with a task for each draw. reference/sampling.py explains the method.

The reference picks the largest log(mass) + Gumbel noise. This picks the largest mass / exponential noise,
which is the same token, and needs no logarithm for a candidate that cannot win.
"""

import math

import numpy as np
from torch import Tensor

from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.launch import Kernel
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import any_lane, exp, load, load_up_to, scratch, splat, store, total, where
from batchgen_kernels.cpu.topk import logits_arguments, peak_and_logsumexp
from batchgen_kernels.interface import COLUMNS, Logits, SamplerOutput, SamplingParams
from batchgen_kernels.reference.sampling import FIRST_MIXER, SECOND_MIXER, STRIDE


def sample(logits: Logits, params: SamplingParams, best: Tensor, out: SamplerOutput) -> None:
    _sample(
        len(logits.rows), *logits_arguments(logits), best, best.stride(0),
        params.noise, params.temperature, params.top_k, params.top_p, params.min_p, params.target,
        out.tokens, out.logprobs, out.stuck,
    )  # fmt: skip


@Kernel
def _sample(
    task: int, raw: Pointer, raw_stride: int, rows: Pointer, scores: Pointer, stride: int, raw_lse: Pointer,
    vocabulary: int, best: Pointer, best_stride: int,
    noise: Pointer, temperature: Pointer, top_k: Pointer, top_p: Pointer, min_p: Pointer, target: Pointer,
    tokens: Pointer, logprobs: Pointer, stuck: Pointer,
) -> None:  # fmt: skip
    row = scores + (task if raw_lse else rows[task]) * stride
    peak, lse = peak_and_logsumexp(row, vocabulary)
    floor = best[task * best_stride + top_k[task] - 1] if top_k[task] else np.float32(-math.inf)
    token = 0
    if math.isfinite(lse) and temperature[task] > 0 and floor <= peak:
        token = _sample_token(
            row, vocabulary, peak, noise[task], temperature[task], floor, top_p[task], min_p[task]
        )
    elif math.isfinite(lse):
        while not any_lane(load_up_to(row + token, vocabulary - token, -math.inf) >= peak):
            token += LANES
        while row[token] < peak:
            token += 1
    tokens[task], stuck[task] = token, int(not math.isfinite(lse))
    scored = target[task] if target[task] >= 0 else token
    logprobs[task] = raw[rows[task] * raw_stride + scored] - (raw_lse[task] if raw_lse else np.float32(lse))


@routine
def _sample_token(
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
    scale = min(1 / temperature, 1e38)
    rejected = np.float32(-math.inf)  # this logit and all below it have been rejected
    nucleus = top_p * _weigh_columns(columns, row, vocabulary, peak, scale, floor, rejected)
    stage = 0
    while True:
        column = _pick(columns, COLUMNS, noise, stage)
        depth = (vocabulary - column + COLUMNS - 1) // COLUMNS
        for at in range(depth):
            logit = row[at * COLUMNS + column]
            masses[at] = math.exp((logit - peak) * scale) if logit >= floor and logit > rejected else 0.0
        at = _pick(masses, depth, noise, stage + 1)
        token, likely_enough = at * COLUMNS + column, masses[at] >= min_p
        if row[token] == peak or (likely_enough and top_p == 1):
            return token
        rejected = row[token]
        if _weigh_columns(columns, row, vocabulary, peak, scale, floor, rejected) < nucleus and likely_enough:
            return token
        stage += 2


@routine
def _weigh_columns(
    columns: Pointer, row: Pointer, vocabulary: int, peak: float, scale: float, floor: float, rejected: float
) -> float:
    """Write the mass of each column's remaining tokens, and return the sum over all columns."""
    for at in range(0, COLUMNS, LANES):
        store(columns + at, 0)
    for at in range(0, vocabulary, LANES):
        logits = load_up_to(row + at, vocabulary - at, -math.inf)
        kept = (logits >= floor) & (logits > rejected)
        if any_lane(kept):
            place = columns + at % COLUMNS
            store(place, load(place) + where(kept, exp((logits - peak) * scale), 0))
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
