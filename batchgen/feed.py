"""Hands the engine the rows that are not done, and keeps their input columns until they are."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa

from batchgen.data.ledger import Ledger
from batchgen.errors import Stopped
from batchgen.job import Job
from batchgen.records import Row

_MOST_HELD_BYTES = 1 << 30


@dataclass(eq=False, slots=True)
class _Held:
    start: int
    batch: pa.RecordBatch
    row_bytes: int


class Feed:
    """`rows` runs on the engine's reading thread, and the rest on the writer's."""

    def __init__(self, job: Job, ledger: Ledger) -> None:
        self._job, self._ledger = job, ledger
        self._waiting: dict[int, _Held] = {}  # by row; a chunk is freed with its last row
        self._answered: dict[int, _Held] = {}
        self._held_bytes = 0
        self._room = threading.Condition()

    def rows(self) -> Iterator[Row]:
        job = self._job
        for start, chunk in job.source.chunks(
            [*job.kept, *job.shape.columns], self._ledger.first_missing(), job.rows
        ):
            offsets = np.flatnonzero(~self._ledger.done(start, min(start + len(chunk), job.rows))).tolist()
            if not offsets:
                continue
            batch = chunk.batch.select(job.kept)
            held = _Held(start, batch, batch.nbytes // len(chunk))
            with self._room:
                # The engine reads ahead by rows, which may carry images. The wait has an end because
                # the engine may want more rows before it starts on these.
                self._room.wait_for(lambda: self._held_bytes < _MOST_HELD_BYTES, timeout=5)
                self._held_bytes += held.row_bytes * len(offsets)
            self._waiting.update((start + offset, held) for offset in offsets)
            yield from job.shape.rows(start, chunk, offsets)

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
