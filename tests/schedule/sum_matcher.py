"""A matcher for the fake runner's tokens.

It ends a sequence when its tokens add up to a multiple of 11. Depending on their sum, it rules out a token,
forces one, or allows all.
"""

from dataclasses import dataclass

import numpy as np
from fake import VOCAB

from batchgen.core.matcher import Matcher


def sum_mask(total):
    if total % 14 == 6:
        return np.array([1 << 2 + total % (VOCAB - 2)], np.int32)
    return np.array([~(1 << total % VOCAB)], np.int32) if total % 2 else None


def pair_up(token):
    """Tokens that are 11 apart end the same sequences, but lead to different masks."""
    return token % 11


@dataclass(frozen=True)
class SumMatcher(Matcher):
    total: int = 1

    classifier = staticmethod(pair_up)

    def after(self, token):
        return SumMatcher(self.total + token)

    def after_class(self, token_class):
        return self.after(token_class) if token_class + 11 >= VOCAB and self.total % 3 else None

    @property
    def ended(self):
        return self.total % 11 == 0

    def mask(self):
        return sum_mask(self.total)

    def fork(self):
        return Sum(self.total)


@dataclass
class Sum:
    """The same rule for `fake.expected`, which follows one sequence at a time and shares nothing."""

    total: int

    def fork(self):
        return Sum(self.total)

    def push(self, token):
        self.total += token
        return self.total % 11 == 0

    def mask(self):
        return sum_mask(self.total)
