"""What the scheduler keeps of a step until its result is back."""

from dataclasses import dataclass
from typing import Self

import numpy as np

DROPPED = -1


@dataclass(frozen=True)
class Flight:
    """Whose draws a step's are. All are [draws], in order of `source`."""

    source: np.ndarray  # the step's token whose logits it uses
    lane: np.ndarray
    table: np.ndarray  # another lane, if this one is yet to fork off it
    ahead: np.ndarray  # 0 for a lane's next token, 1 for the one after, and so on; or DROPPED
    after: np.ndarray  # the token that it follows, which may be a guess; first tokens have none

    def first_draws(self, lanes: int) -> np.ndarray:
        """[lanes]: the draw of each one's next token, or -1."""
        first, draws = np.full(lanes, -1), np.flatnonzero(self.ahead == 0)
        first[self.lane[draws]] = draws
        return first

    def with_twins(self, twins: np.ndarray, draws: np.ndarray) -> Self:
        """Each twin draws from the same logits as one of the others, and then forks off that lane."""
        like = np.concatenate([np.arange(len(self.lane)), draws])
        order = np.argsort(like, kind="stable")
        lane, like = np.concatenate([self.lane, twins])[order], like[order]
        return type(self)(self.source[like], lane, self.table[like], self.ahead[like], self.after[like])
