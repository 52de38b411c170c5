"""Reads the rows that a job still has to do, and holds their input columns until they are written."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa

from batchgen.core.errors import Stopped
from batchgen.core.records import Row
from batchgen.inputs.batch import RowBatch
from batchgen.job.definition import Job
from batchgen.outputs.arrow_compat import bytes_of

MAX_HELD_BYTES = 1 << 30
_MIN_ROWS_TO_SEEK = 16_384


@dataclass(eq=False, slots=True)
class _HeldBatch:
    """The kept columns of consecutive input rows."""

    start: int  # the index of its first row
    batch: pa.RecordBatch
    row_bytes: int  # on average


class RowReader:
    """Gives the engine its rows, and later gives the writer the input columns of the same rows.

    The input columns do not pass through the engine. `rows` runs on the engine's reading thread, and
    `mark_answered` and `take` run on the writer's thread.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        # Both map a row's index to its batch, so a batch is freed when its last row has been taken.
        self._waiting: dict[int, _HeldBatch] = {}
        self._answered: dict[int, _HeldBatch] = {}
        self._held_bytes = 0
        self._has_room = threading.Condition()

    def rows(self, partitions: Iterable[np.ndarray]) -> Iterator[Row]:
        """Yield the rows of each partition in turn. A partition is an ascending array of row indices."""
        job = self._job
        for start, chunk, offsets in self._batches(partitions):
            batch = chunk.batch.select(job.kept)
            held = _HeldBatch(start, batch, bytes_of(batch) // len(chunk))
            with self._has_room:
                # The engine limits its read-ahead by rows, but a row's other columns may be large, such as
                # images. The wait has a timeout because the engine may want more rows before it starts.
                self._has_room.wait_for(lambda: self._held_bytes < MAX_HELD_BYTES, timeout=5)
                self._held_bytes += held.row_bytes * len(offsets)
            self._waiting.update((start + offset, held) for offset in offsets)
            yield from job.prompt_format.rows(start, chunk, offsets)

    def _batches(self, partitions: Iterable[np.ndarray]) -> Iterator[tuple[int, RowBatch, list[int]]]:
        """Yield (index of its first row, batch, offsets of the wanted rows) for each batch that has any."""
        job = self._job
        chunks: Iterator[tuple[int, RowBatch]] = iter(())
        start = stop = -1  # the range of rows in `chunk`
        for wanted in partitions:
            first = int(wanted[0])
            if stop < 0 or first < start or self._should_seek(stop, first):
                chunks, stop = job.source.chunks([*job.kept, *job.prompt_format.columns], first, job.rows), 0
            while len(wanted):
                while wanted[0] >= stop:
                    start, chunk = next(chunks)
                    stop = start + len(chunk)
                count = np.searchsorted(wanted, stop)
                yield start, chunk, (wanted[:count] - start).tolist()
                wanted = wanted[count:]

    def _should_seek(self, position: int, row: int) -> bool:
        """Return whether reopening the input reaches `row` sooner than reading on from `position`.

        Parquet can be opened at a row group. Other formats skip rows from the start, which is quicker than
        parsing them but not free.
        """
        source = self._job.source
        can_seek = all(file.kind == "parquet" for file in source.files)
        return not source.explode and row - position > max(_MIN_ROWS_TO_SEEK, 0 if can_seek else row // 16)

    def mark_answered(self, index: int) -> int:
        """Record that a row has its result, and return the approximate bytes of its input columns."""
        if index not in self._waiting:
            raise Stopped(f"the engine answered row {index}, which was not waiting for an answer")
        held = self._answered[index] = self._waiting.pop(index)
        return held.row_bytes

    def take(self, indices: Sequence[int]) -> list[pa.ChunkedArray]:
        """Return the input columns of answered rows, and stop holding them. `indices` must be ascending."""
        parts, size = [], 0
        for held, group in groupby(indices, self._answered.pop):
            offsets = np.fromiter(group, np.int64) - held.start
            parts.append(held.batch.take(offsets))
            size += held.row_bytes * len(offsets)
        with self._has_room:
            self._held_bytes -= size
            self._has_room.notify()
        return list(pa.Table.from_batches(parts).combine_chunks().columns)
