"""This module turns the scores of the `--choice` labels into probabilities."""

import math
from collections.abc import Sequence

import numpy as np

from batchgen.core.errors import Refused
from batchgen.core.records import Choice


class Labels:
    """`Labels` holds the candidate answers of `--choice` and their token ids.

    A label's weight is the probability that the answer begins with it, and not with a longer label. So `good`
    gets no credit for `good enough`. No EOS is scored, so a label is not penalized when the model would
    rather follow it with a full stop.
    """

    def __init__(self, texts: Sequence[str], tokens: Sequence[np.ndarray]) -> None:
        self.texts, self.tokens = texts, tuple(tokens)
        indices: dict[tuple[int, ...], int] = {}
        for index, each in enumerate(tokens):
            if (other := indices.setdefault(tuple(each.tolist()), index)) != index:
                raise Refused(f"--choice {texts[other]!r} and {texts[index]!r} are the same to this model")
        # A label's parent is the longest other label that is a prefix of it.
        self._parents: dict[int, int] = {}
        prefixes: list[tuple[int, ...]] = []  # of the previous label; in sorted order, a parent comes first
        for ids in sorted(indices):
            while prefixes and ids[: len(prefixes[-1])] != prefixes[-1]:
                prefixes.pop()
            if prefixes:
                self._parents[indices[ids]] = indices[prefixes[-1]]
            prefixes.append(ids)

    def total_probability(self, logprobs: Sequence[float]) -> float:
        """Return the probability that the answer begins with any of the labels."""
        return sum(math.exp(each) for index, each in enumerate(logprobs) if index not in self._parents)

    def probabilities(self, logprobs: Sequence[float]) -> tuple[Choice, ...]:
        """Return the normalized weights, given the log-probability of each label's tokens."""
        prefix_probs = np.exp(np.array(logprobs) - max(logprobs))
        weights = prefix_probs.copy()
        for index, parent in self._parents.items():
            weights[parent] -= prefix_probs[index]
        weights = weights.clip(min=0)  # rounding can leave a weight just below zero
        return tuple(map(Choice, self.texts, (weights / weights.sum()).tolist()))
