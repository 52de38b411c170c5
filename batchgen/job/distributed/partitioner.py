"""Decides which worker gets which rows."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from batchgen.outputs.shard_index import ShardIndex

FULL_ROWS = 4096  # enough to fill any engine's batch
MAX_ROWS = 49_152  # a full batch, the window that an engine reads ahead, and some to spare


@dataclass(frozen=True, eq=False)
class Partition:
    """Some rows of one range. It has every row between its first and its last that no shard holds."""

    rows: np.ndarray  # [rows] indices, in order
    deaths: int = 0  # how many workers have died while they held these rows


@dataclass(eq=False)
class WorkerQueue:
    """The rows that are assigned to one worker."""

    unanswered: int = 0
    unsent: list[np.ndarray] = field(default_factory=list)
    assigned: list[tuple[range, int]] = field(default_factory=list)  # each partition's span and deaths

    def add(self, partition: Partition) -> None:
        rows = partition.rows
        self.unanswered += len(rows)
        self.unsent.append(rows)
        self.assigned.append((range(rows[0], rows[-1] + 1), partition.deaths))

    def lost(self, shard_index: ShardIndex) -> list[Partition]:
        """Return the rows that the worker had not published when it died."""
        return [
            Partition(rows, deaths + 1)
            for span, deaths in self.assigned
            for rows in shard_index.missing(span)
        ]


class Partitioner:
    """Assigns the missing rows of a span to workers, a few partitions at a time.

    An engine reads far ahead, and would take a small job all by itself. So each worker is limited to an equal
    share of the remaining rows, and while rows are plentiful half of them are held back for whichever workers
    prove faster. Partitions start as whole ranges, so that workers do not compete for shard names, and shrink
    towards the end, so that the workers finish together.
    """

    def __init__(self, shard_index: ShardIndex, span: range) -> None:
        self._returned: deque[Partition] = deque()
        self._fresh = map(Partition, shard_index.missing(span))
        self.unassigned = self._total = shard_index.count_missing(span)

    def assign(self, queues: Sequence[WorkerQueue]) -> None:
        """Top up the queues, the emptiest first."""
        if not queues:
            return
        equal_share = -(-(self.unassigned + sum(queue.unanswered for queue in queues)) // len(queues))
        limit = min(equal_share, max(equal_share // 2, FULL_ROWS), MAX_ROWS)
        min_rows = min(self._total // (16 * len(queues)) + 1, 256)
        while self.unassigned and (queue := min(queues, key=lambda each: each.unanswered)).unanswered < limit:
            queue.add(self._take(max(min_rows, self.unassigned // (4 * len(queues)))))

    def put_back(self, partitions: Iterable[Partition]) -> None:
        """Take back the rows of a dead worker. They are the next to be assigned."""
        for partition in reversed(list(partitions)):
            self._returned.appendleft(partition)
            self.unassigned += len(partition.rows)

    def _take(self, count: int) -> Partition:
        whole = self._returned.popleft() if self._returned else next(self._fresh)
        if len(whole.rows) > count:
            self._returned.appendleft(Partition(whole.rows[count:], whole.deaths))
        self.unassigned -= min(count, len(whole.rows))
        return Partition(whole.rows[:count], whole.deaths)
