"""What the scheduler keeps of a step until its result is back."""

from dataclasses import dataclass
from typing import Self

import numpy as np

DROPPED = -1


@dataclass(frozen=True)
class InFlightStep:
    """Whose draws a step's are. All are [draws], in order of `source`."""

    source: np.ndarray  # the step's token whose logits it uses
    seq: np.ndarray
    table: np.ndarray  # another sequence, if this one is yet to fork off it
    ahead: np.ndarray  # 0 for a sequence's next token, 1 for the one after, and so on; or DROPPED
    after: np.ndarray  # the token that it follows, which may be a guess; first tokens have none

    def first_draws(self, seqs: int) -> np.ndarray:
        """[sequences]: the draw of each one's next token, or -1."""
        first, draws = np.full(seqs, -1), np.flatnonzero(self.ahead == 0)
        first[self.seq[draws]] = draws
        return first

    def with_duplicates(self, duplicates: np.ndarray, draws: np.ndarray) -> Self:
        """Each twin draws from the same logits as one of the others, and then forks off that sequence."""
        like = np.concatenate([np.arange(len(self.seq)), draws])
        order = np.argsort(like, kind="stable")
        seq, like = np.concatenate([self.seq, duplicates])[order], like[order]
        return type(self)(self.source[like], seq, self.table[like], self.ahead[like], self.after[like])
