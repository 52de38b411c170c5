"""Decides which worker gets which rows. A partition is the indices of some rows of one range, in order."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from batchgen.outputs.shard_index import Ledger

FULL_ROWS = 4096  # enough to fill any engine's lanes
MOST_ROWS = 49_152  # those, the window that an engine reads ahead, and some to spare


@dataclass(eq=False)
class Hand:
    """The rows that one worker has been dealt."""

    unanswered: int = 0
    unsent: list[np.ndarray] = field(default_factory=list)
    dealt: list[range] = field(default_factory=list)


class Dealer:
    """An engine would read a small job all by itself, so each is held to a share of what is left.

    While rows are plenty, half of them are kept back for whichever workers prove faster. Partitions
    start as whole ranges, where workers never meet, and shrink towards the end, to even out the finish.
    """

    def __init__(self, ledger: Ledger, span: range) -> None:
        self._ledger = ledger
        self._returned: deque[np.ndarray] = deque()
        self._fresh = ledger.missing(span)
        self.undealt = ledger.count_missing(span)
        self._at_first = self.undealt

    def deal(self, hands: Sequence[Hand]) -> None:
        if not hands:
            return
        fair = -(-(self.undealt + sum(hand.unanswered for hand in hands)) // len(hands))
        share = min(fair, max(fair // 2, FULL_ROWS), MOST_ROWS)
        least = min(self._at_first // (16 * len(hands)) + 1, 256)
        while self.undealt and (hand := min(hands, key=lambda hand: hand.unanswered)).unanswered < share:
            rows = self._take(max(least, self.undealt // (4 * len(hands))))
            hand.unanswered += len(rows)
            hand.unsent.append(rows)
            hand.dealt.append(range(rows[0], rows[-1] + 1))

    def _take(self, count: int) -> np.ndarray:
        rows = self._returned.popleft() if self._returned else next(self._fresh)
        if len(rows) > count:
            self._returned.appendleft(rows[count:])
        self.undealt -= min(count, len(rows))
        return rows[:count]

    def take_back(self, spans: Iterable[range]) -> int:
        """Deal again whatever the ledger lacks of a dead worker's partitions, and say how many rows."""
        lost = [rows for span in spans for rows in self._ledger.missing(span)]
        self._returned.extendleft(reversed(lost))
        count = sum(map(len, lost))
        self.undealt += count
        return count
