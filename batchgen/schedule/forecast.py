"""Learns how long completions run, and from that how full the pool is going to be."""

from dataclasses import dataclass

import numpy as np

HORIZONS = 20
BANDS_PER_DOUBLING = 4
# Before any evidence, half of the lanes at age t are taken to last another t + PRIOR_LENGTH tokens.
PRIOR_LENGTH = 512
PRIOR_LANES = 4  # the weight of that guess
MEMORY = 4000  # ends, after which older evidence has faded by a factor of e


class Lengths:
    """The hazard of ending at each age: ends there, over steps taken there.

    Lanes count while they still run, so the short ones, which finish first, do not bias the estimate.
    A lane that reaches its limit is not an end: it says nothing of how long it would have gone on.
    """

    def __init__(self, max_length: int) -> None:
        bands = BANDS_PER_DOUBLING * (max_length.bit_length() + 1)
        self._edges = np.unique(np.append(np.geomspace(1, 2 * max_length + 1, bands).round(), 0))
        self._ends, self._steps = np.zeros((2, len(self._edges) - 1))
        self._sizes = np.diff(self._edges)
        self._band = np.searchsorted(self._edges, np.arange(max_length + 1), side="right") - 1

    def observe(self, ages: np.ndarray, ended: np.ndarray) -> None:
        """Lanes of these ages took a step in which they were free to end, and those in `ended` did."""
        bands = self._band[ages]
        fade = np.exp(-np.count_nonzero(ended) / MEMORY)
        self._steps = self._steps * fade + np.bincount(bands, minlength=len(self._steps))
        self._ends = self._ends * fade + np.bincount(bands[ended], minlength=len(self._ends))

    def survival(self, ages: np.ndarray, later: np.ndarray) -> np.ndarray:
        """The chance that a lane of each age is still running at each `later` age."""
        prior_steps = PRIOR_LANES * self._sizes
        prior_ends = prior_steps / (self._edges[1:] + PRIOR_LENGTH)
        hazard = (self._ends + prior_ends) / (self._steps + prior_steps)
        risk = np.append(0, np.cumsum(hazard * self._sizes))
        return np.exp(np.minimum(np.interp(ages, self._edges, risk) - np.interp(later, self._edges, risk), 0))


@dataclass(frozen=True)
class Demand:
    """The blocks that some lanes are expected to hold at each horizon, above what they hold now."""

    mean: np.ndarray  # [horizons]
    variance: np.ndarray  # [horizons]

    def __add__(self, other: "Demand") -> "Demand":
        return Demand(self.mean + other.mean, self.variance + other.variance)


class Forecast:
    """Demand at some numbers of steps from now, as of one moment."""

    def __init__(self, lengths: Lengths, longest: int) -> None:
        self._lengths = lengths
        self.horizons = np.unique(np.geomspace(1, max(longest, 1), HORIZONS).round())

    def alive(self, age: np.ndarray, earliest: np.ndarray, limit: np.ndarray) -> np.ndarray:
        """[lanes] each -> [lanes, horizons]: the chance that the lane still runs."""
        later = age[:, None] + self.horizons
        free_from = np.maximum(age, earliest)[:, None]
        return self._lengths.survival(free_from, later) * (later <= limit[:, None])

    def demand(self, alive: np.ndarray, held: np.ndarray, growth: np.ndarray, width: np.ndarray) -> Demand:
        """A lane that ends frees the `held` blocks, and one that runs takes `growth` more a step.

        The `width` lanes of a beam set end together, which makes their sum that much less certain.
        """
        blocks = held[:, None] + growth[:, None] * self.horizons
        expected = alive * blocks
        return Demand(expected.sum(0) - held.sum(), (expected * (1 - alive) * blocks * width[:, None]).sum(0))
