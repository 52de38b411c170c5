"""Reads the rows that a job still has to do, and holds their input columns until they are written."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import pyarrow as pa

from batchgen.core.errors import Stopped
from batchgen.core.records import Row
from batchgen.inputs.batch import RowBatch
from batchgen.job import row_identity
from batchgen.job.definition import Job
from batchgen.outputs.arrow_compat import bytes_of
from batchgen.outputs.partial_rows import PartialRows
from batchgen.outputs.provenance import PROVENANCE

MAX_HELD_BYTES = 1 << 30
_MIN_ROWS_TO_SEEK = 16_384


@dataclass(eq=False, slots=True)
class _HeldBatch:
    """The kept columns of some input rows."""

    rows: np.ndarray  # their indices, ascending
    batch: pa.RecordBatch
    row_bytes: int  # on average


class InputCursor:
    """Reads some columns of a job's input, and goes on from where it is if that is quicker than seeking."""

    def __init__(self, job: Job, columns: list[str]) -> None:
        self._job, self._columns = job, columns
        self._chunks: Iterator[tuple[int, RowBatch]] = iter(())
        self._start = self._stop = -1  # the range of rows in `_chunk`

    def batches(self, wanted: np.ndarray) -> Iterator[tuple[int, RowBatch, list[int]]]:
        """Yield (index of its first row, batch, offsets of the wanted rows) for each batch that has any."""
        first = int(wanted[0])
        if self._stop < 0 or first < self._start or self._should_seek(self._stop, first):
            self._chunks, self._stop = self._job.source.chunks(self._columns, first, self._job.rows), 0
        while len(wanted):
            while wanted[0] >= self._stop:
                self._start, self._chunk = next(self._chunks)
                self._stop = self._start + len(self._chunk)
            count = np.searchsorted(wanted, self._stop)
            yield self._start, self._chunk, (wanted[:count] - self._start).tolist()
            wanted = wanted[count:]

    def _should_seek(self, position: int, row: int) -> bool:
        """Return whether reopening the input reaches `row` sooner than reading on from `position`.

        Parquet can be opened at a row group. Other formats skip rows from the start, which is quicker than
        parsing them but not free.
        """
        source = self._job.source
        can_seek = all(file.kind == "parquet" for file in source.files)
        return not source.explode and row - position > max(_MIN_ROWS_TO_SEEK, 0 if can_seek else row // 16)


class RowReader:
    """Gives the engine its rows, and later gives the writer the input columns of the same rows.

    The input columns do not pass through the engine. `rows` runs on the engine's reading thread, and
    `mark_answered` and `take` run on the writer's thread.
    """

    def __init__(self, job: Job, saved: PartialRows) -> None:
        self._job, self._saved = job, saved
        # Both map a row's index to its batch, so a batch is freed when its last row has been taken.
        self._waiting: dict[int, _HeldBatch] = {}
        self._answered: dict[int, _HeldBatch] = {}
        self._identities: dict[int, row_identity.RowIdentity] = {}
        self._held_bytes = 0
        self._has_room = threading.Condition()

    def rows(self, partitions: Iterable[np.ndarray]) -> Iterator[Row]:
        """Yield the rows of each partition in turn. A partition is an ascending array of row indices."""
        cursor = InputCursor(self._job, [*self._job.kept, *self._job.prompt_columns])
        for partition in partitions:
            self._saved.refresh()
            yield from self._rows_of(cursor.batches(partition))

    def _rows_of(self, batches: Iterable[tuple[int, RowBatch, list[int]]]) -> Iterator[Row]:
        job = self._job
        for start, chunk, offsets in batches:
            batch, indices = chunk.batch.select(job.kept), start + np.array(offsets)
            if len(offsets) < len(chunk):  # or the scattered rows of an update would hold the whole input
                batch = batch.take(offsets)
            held = _HeldBatch(indices, batch, bytes_of(batch) // len(indices))
            with self._has_room:
                # The engine limits its read-ahead by rows, but a row's other columns may be large, such as
                # images. The wait has a timeout because the engine may want more rows before it starts.
                self._has_room.wait_for(lambda: self._held_bytes < MAX_HELD_BYTES, timeout=5)
                self._held_bytes += held.row_bytes * len(offsets)
            self._waiting.update((start + offset, held) for offset in offsets)
            saved = self._saved.find(indices)
            for row in job.rows_of(start, chunk, offsets):
                if partial := saved.get(row.index):
                    row = replace(row, key=partial.key, partial=partial.completions)
                self._identities[row.index] = row_identity.identify(row, job.options)
                yield row

    def key_of(self, index: int) -> int:
        """Return what the noise of a row that has no result yet comes from."""
        return self._identities[index].key

    def mark_answered(self, index: int) -> int:
        """Record that a row has its result, and return the approximate bytes of its input columns."""
        if index not in self._waiting:
            raise Stopped(f"the engine answered row {index}, which was not waiting for an answer")
        held = self._answered[index] = self._waiting.pop(index)
        return held.row_bytes

    def take(self, indices: Sequence[int]) -> tuple[list[pa.ChunkedArray], np.ndarray]:
        """Return the input columns and the provenance of ascending answered rows, and stop holding them."""
        parts, size = [], 0
        for held, group in groupby(indices, self._answered.pop):
            offsets = held.rows.searchsorted(np.fromiter(group, np.int64))
            parts.append(held.batch.take(offsets))
            size += held.row_bytes * len(offsets)
        with self._has_room:
            self._held_bytes -= size
            self._has_room.notify()
        provenance = np.fromiter(map(self._identities.pop, indices), PROVENANCE, len(indices))
        return list(pa.Table.from_batches(parts).combine_chunks().columns), provenance
