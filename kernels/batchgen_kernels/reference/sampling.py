"""Samples tokens without sorting the vocabulary. All of a draw's randomness follows from its `noise`.

The Gumbel-max trick picks an item in proportion to its probability, but needs a random number for each item.
So the vocabulary is laid out as a grid, and the trick picks first a column and then a token in that column.
That is exact, and takes about a hundredth of the random numbers.

Top-p and min-p are applied by rejection sampling. If the sampled token fails them, so does every less likely
token, and the next attempt samples only from the more likely ones.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.interface import COLUMNS, Logits, SamplerOutput, SamplingParams
from batchgen_kernels.reference.topk import logprobs_of

# The constants of the SplitMix64 generator.
STRIDE, FIRST_MIXER, SECOND_MIXER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def sample(logits: Logits, params: SamplingParams, best: Tensor, out: SamplerOutput) -> None:
    # A GPU may have no room for a copy of the logits, so rows are gathered on the host.
    scores = (
        logits.raw.cpu()[logits.rows.cpu()].float() if logits.processed is None else logits.processed.cpu()
    )
    stuck, tokens = ~scores.logsumexp(1).isfinite(), scores.argmax(1)
    settings = (params.noise, params.temperature, params.top_k, params.top_p, params.min_p)
    for at, (noise, temperature, top_k, top_p, min_p) in enumerate(
        zip(*(each.tolist() for each in settings), strict=True)
    ):
        if temperature > 0 and not stuck[at]:
            floor = float(best[at, top_k - 1]) if top_k else -math.inf
            tokens[at] = _sample_one(scores[at], noise, temperature, floor, top_p, min_p)
    out.tokens.copy_(tokens)
    out.stuck.copy_(stuck)
    scored = torch.where(params.target >= 0, params.target, out.tokens)
    out.logprobs.copy_(logprobs_of(logits, scored[:, None])[:, 0])


def _sample_one(row: Tensor, noise: int, temperature: float, floor: float, top_p: float, min_p: float) -> int:
    grid = functional.pad(row, (0, -len(row) % COLUMNS), value=-math.inf).view(-1, COLUMNS)
    log_mass = ((grid - row.max()) / temperature).masked_fill(grid < floor, -math.inf)
    nucleus = top_p * log_mass.exp().sum()
    attempt = 0
    while True:
        column = _pick(log_mass.logsumexp(0), noise, 2 * attempt)
        depth = _pick(log_mass[:, column], noise, 2 * attempt + 1)
        likely_enough = log_mass[depth, column].exp() >= min_p
        log_mass = log_mass.masked_fill(grid <= grid[depth, column], -math.inf)
        above = log_mass.exp().sum()
        if above == 0 or (likely_enough and (top_p == 1 or above < nucleus)):
            return depth * COLUMNS + column
        attempt += 1


def _pick(log_mass: Tensor, noise: int, stage: int) -> int:
    return int((log_mass + gumbel(noise, stage, len(log_mass))).argmax())


def gumbel(noise: int, stage: int, count: int) -> Tensor:
    """Return standard Gumbel variates. Large ones come from uniforms near 0, where floats are densest."""
    key = _mix(np.array([noise], np.int64).view(np.uint64))
    counters = np.arange(1, count + 1, dtype=np.uint64) + np.uint64(stage << 32)
    bits = _mix(key + counters * np.uint64(STRIDE)) >> np.uint64(1)
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * np.float32(2.0**-63), np.float32(1 - 2.0**-24))
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(FIRST_MIXER)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(SECOND_MIXER)
    return x ^ (x >> np.uint64(31))
