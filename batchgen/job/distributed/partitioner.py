"""Decides which worker gets which rows. A partition is the indices of some rows of one range, in order."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from batchgen.outputs.shard_index import ShardIndex

FULL_ROWS = 4096  # enough to fill any engine's sequences
MOST_ROWS = 49_152  # those, the window that an engine reads ahead, and some to spare


@dataclass(eq=False)
class WorkerQueue:
    """The rows that one worker has been dealt."""

    unanswered: int = 0
    unsent: list[np.ndarray] = field(default_factory=list)
    dealt: list[range] = field(default_factory=list)


class Partitioner:
    """An engine would read a small job all by itself, so each is held to a share of what is left.

    While rows are plenty, half of them are kept back for whichever workers prove faster. Partitions
    start as whole ranges, where workers never meet, and shrink towards the end, to even out the finish.
    """

    def __init__(self, shard_index: ShardIndex, span: range) -> None:
        self._shard_index = shard_index
        self._returned: deque[np.ndarray] = deque()
        self._fresh = shard_index.missing(span)
        self.undealt = shard_index.count_missing(span)
        self._at_first = self.undealt

    def deal(self, queues: Sequence[WorkerQueue]) -> None:
        if not queues:
            return
        fair = -(-(self.undealt + sum(queue.unanswered for queue in queues)) // len(queues))
        share = min(fair, max(fair // 2, FULL_ROWS), MOST_ROWS)
        least = min(self._at_first // (16 * len(queues)) + 1, 256)
        while self.undealt and (queue := min(queues, key=lambda queue: queue.unanswered)).unanswered < share:
            rows = self._take(max(least, self.undealt // (4 * len(queues))))
            queue.unanswered += len(rows)
            queue.unsent.append(rows)
            queue.dealt.append(range(rows[0], rows[-1] + 1))

    def _take(self, count: int) -> np.ndarray:
        rows = self._returned.popleft() if self._returned else next(self._fresh)
        if len(rows) > count:
            self._returned.appendleft(rows[count:])
        self.undealt -= min(count, len(rows))
        return rows[:count]

    def take_back(self, spans: Iterable[range]) -> int:
        """Deal again whatever the ledger lacks of a dead worker's partitions, and say how many rows."""
        lost = [rows for span in spans for rows in self._shard_index.missing(span)]
        self._returned.extendleft(reversed(lost))
        count = sum(map(len, lost))
        self.undealt += count
        return count
