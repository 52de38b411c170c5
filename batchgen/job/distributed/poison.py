"""Finds poison rows: those that kill any worker that runs them, for example by a crash in native code.

Rows that were lost with two workers are suspects. They are cut into groups, and a worker runs one group at a
time with no other rows. A group that survives is ordinary finished work. One that kills its worker is cut
again. Each death costs a model load, so the cut is into many groups, and not into halves.
"""

from collections import deque
from dataclasses import dataclass

from batchgen.core.errors import RowError, Stopped
from batchgen.job.distributed.partitioner import Partition

SUSPECT_AFTER_DEATHS = 2
FAIL_AFTER_DEATHS_ALONE = 2
GROUPS = 32


@dataclass(frozen=True, eq=False)
class Suspects:
    """A group of rows to run by itself."""

    partition: Partition
    deaths_alone: int = 0  # counted once the group is a single row
    error: RowError | None = None  # If set, the row is not run again, but written with this error.


class PoisonSearch:
    """Holds the groups of suspects that are waiting for a worker. It is false when there are none."""

    def __init__(self) -> None:
        self._waiting: deque[Suspects] = deque()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    @property
    def rows(self) -> int:
        return sum(len(each.partition.rows) for each in self._waiting)

    def take(self) -> Suspects:
        return self._waiting.popleft()

    def add(self, partitions: list[Partition]) -> None:
        """Cut rows into groups. They go first, so that one poison row is found before the next is sought."""
        size = -(-sum(len(each.rows) for each in partitions) // GROUPS)
        groups = [
            Suspects(Partition(each.rows[start : start + size], each.deaths))
            for each in partitions
            for start in range(0, len(each.rows), size)
        ]
        self._waiting.extendleft(reversed(groups))

    def narrow(self, group: Suspects, lost: list[Partition], cause: str) -> None:
        """Record that a worker died while it ran `group`, of which the rows in `lost` are not published."""
        if len(group.partition.rows) > 1 or not lost:
            return self.add(lost)
        deaths = group.deaths_alone + 1
        if deaths == 2 * FAIL_AFTER_DEATHS_ALONE:
            raise Stopped(
                f"row {group.partition.rows[0]:,} kills any worker that reads or writes it: {cause}"
            )
        error = group.error
        if deaths == FAIL_AFTER_DEATHS_ALONE:
            error = RowError(
                "crashed", f"the engine crashed each time that it ran this row, even alone ({cause})"
            )
        self._waiting.appendleft(Suspects(group.partition, deaths, error))
