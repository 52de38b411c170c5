"""`--choice`: from the scores of some labels to the probability that each is the answer."""

from collections.abc import Sequence

import numpy as np

from batchgen.core.errors import Refused
from batchgen.core.records import Choice


class Labels:
    """A label's weight is the probability that the answer begins with it, and not with a longer label.

    So `good` does not get the credit for `good enough`, and no label is marked down because the model
    would rather add a full stop than end there.
    """

    def __init__(self, texts: Sequence[str], tokens: Sequence[np.ndarray]) -> None:
        self.texts, self.tokens = texts, tuple(tokens)
        indices: dict[tuple[int, ...], int] = {}
        for index, each in enumerate(tokens):
            if (other := indices.setdefault(tuple(each.tolist()), index)) != index:
                raise Refused(f"--choice {texts[other]!r} and {texts[index]!r} are the same to this model")
        self._parents: dict[int, int] = {}  # of each label, the longest other one that it begins with
        for ids, index in indices.items():
            for length in range(1, len(ids)):
                if ids[:length] in indices:
                    self._parents[index] = indices[ids[:length]]

    def probabilities(self, logprobs: Sequence[float]) -> tuple[Choice, ...]:
        prefix_probs = np.exp(np.array(logprobs) - max(logprobs))
        weights = prefix_probs.copy()
        for index, parent in self._parents.items():
            weights[parent] -= prefix_probs[index]
        weights = weights.clip(min=0)  # rounding
        return tuple(map(Choice, self.texts, (weights / weights.sum()).tolist()))
