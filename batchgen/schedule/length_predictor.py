"""Predicts how long completions will be, from those of the job so far. Admission's forecast uses it."""

import numpy as np

BANDS_PER_DOUBLING = 4
# A sequence's age is the number of tokens that it has generated. Before there is any evidence, half of the
# sequences of age t are assumed to go on for another t + PRIOR_LENGTH tokens.
PRIOR_LENGTH = 256
PRIOR_SEQS = 4  # That assumption has the weight of this many sequences.
MEMORY = 4000  # After this many sequences have ended, older evidence has faded by a factor of e.


class LengthPredictor:
    """Estimates the hazard of ending at each age: the ends at that age, divided by the steps taken at it.

    Sequences count while they still run, so the short ones, which finish first, do not bias the estimate.
    A sequence that reaches `max_tokens` does not count as an end, since it might have gone on.
    """

    def __init__(self, max_length: int) -> None:
        bands = BANDS_PER_DOUBLING * (max_length.bit_length() + 1)
        self._edges = np.unique(np.append(np.geomspace(1, 2 * max_length + 1, bands).round(), 0))
        self._ends, self._steps = np.zeros((2, len(self._edges) - 1))
        self._sizes = np.diff(self._edges)
        self._band = np.searchsorted(self._edges, np.arange(max_length + 1), side="right") - 1

    def observe(self, ages: np.ndarray, ended: np.ndarray) -> None:
        """Record that sequences of these ages took a step in which they could end, and which of them did."""
        bands = self._band[ages]
        fade = np.exp(-np.count_nonzero(ended) / MEMORY)
        self._steps = self._steps * fade + np.bincount(bands, minlength=len(self._steps))
        self._ends = self._ends * fade + np.bincount(bands[ended], minlength=len(self._ends))

    def survival(self, ages: np.ndarray, later: np.ndarray) -> np.ndarray:
        """Return the chance that a sequence of each age is still running at each `later` age."""
        prior_steps = PRIOR_SEQS * self._sizes
        prior_ends = prior_steps / (self._edges[1:] + PRIOR_LENGTH)
        hazard = (self._ends + prior_ends) / (self._steps + prior_steps)
        risk = np.append(0, np.cumsum(hazard * self._sizes))
        return np.exp(np.minimum(np.interp(ages, self._edges, risk) - np.interp(later, self._edges, risk), 0))
