"""Hands the engine the rows that are not done, and keeps their input columns until they are."""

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

_MOST_HELD_BYTES = 1 << 30
_FAR_ROWS = 16_384


@dataclass(eq=False, slots=True)
class _Held:
    start: int
    batch: pa.RecordBatch
    row_bytes: int


class RowReader:
    """`rows` runs on the engine's reading thread, and the rest on the writer's."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._waiting: dict[int, _Held] = {}  # by row; a chunk is freed with its last row
        self._answered: dict[int, _Held] = {}
        self._held_bytes = 0
        self._room = threading.Condition()

    def rows(self, partitions: Iterable[np.ndarray]) -> Iterator[Row]:
        """A partition is the indices of some rows, in order."""
        job = self._job
        for start, chunk, offsets in self._chunks(partitions):
            batch = chunk.batch.select(job.kept)
            held = _Held(start, batch, bytes_of(batch) // len(chunk))
            with self._room:
                # The engine reads ahead by rows, which may carry images. The wait has an end because
                # the engine may want more rows before it starts on these.
                self._room.wait_for(lambda: self._held_bytes < _MOST_HELD_BYTES, timeout=5)
                self._held_bytes += held.row_bytes * len(offsets)
            self._waiting.update((start + offset, held) for offset in offsets)
            yield from job.shape.rows(start, chunk, offsets)

    def _chunks(self, partitions: Iterable[np.ndarray]) -> Iterator[tuple[int, RowBatch, list[int]]]:
        job = self._job
        chunks: Iterator[tuple[int, RowBatch]] = iter(())
        start = stop = -1  # of the chunk in hand
        for wanted in partitions:
            first = int(wanted[0])
            if stop < 0 or first < start or self._is_far(stop, first):
                chunks, stop = job.source.chunks([*job.kept, *job.shape.columns], first, job.rows), 0
            while len(wanted):
                while wanted[0] >= stop:
                    start, chunk = next(chunks)
                    stop = start + len(chunk)
                count = np.searchsorted(wanted, stop)
                yield start, chunk, (wanted[:count] - start).tolist()
                wanted = wanted[count:]

    def _is_far(self, at: int, row: int) -> bool:
        """Whether opening the input again gets to a row sooner than reading on.

        Parquet is entered at a row group. Other files are skipped through from the top, though quickly.
        """
        source = self._job.source
        can_seek = all(file.kind == "parquet" for file in source.files)
        return not source.explode and row - at > max(_FAR_ROWS, 0 if can_seek else row // 16)

    def claim(self, index: int) -> int:
        """Note that a row has its answer, and give the size of its input columns."""
        if index not in self._waiting:
            raise Stopped(f"the engine answered row {index}, which was not waiting for an answer")
        held = self._answered[index] = self._waiting.pop(index)
        return held.row_bytes

    def take(self, indices: Sequence[int]) -> list[pa.ChunkedArray]:
        """The input columns of some claimed rows, given in order."""
        parts, size = [], 0
        for held, group in groupby(indices, self._answered.pop):
            offsets = np.fromiter(group, np.int64) - held.start
            parts.append(held.batch.take(offsets))
            size += held.row_bytes * len(offsets)
        with self._room:
            self._held_bytes -= size
            self._room.notify()
        return list(pa.Table.from_batches(parts).combine_chunks().columns)
