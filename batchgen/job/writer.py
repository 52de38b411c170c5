"""Turns results into shards, on a thread of its own so that the engine never waits for the disk."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from batchgen.core.records import Completion, Counters, Result
from batchgen.job.reader import RowReader
from batchgen.outputs.columns import results_table
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.reader import by_row_index
from batchgen.outputs.shard_index import ShardIndex

# Shards are flushed after a tenth of the time that the run has taken so far, within these bounds:
# a crash costs little, and a long job does not leave a heap of tiny files.
FLUSH_SECONDS = (1.0, 30.0)
FLUSH_ROWS = 16_384
FLUSH_BYTES = 64 << 20
# Results become Arrow in small pieces, since that holds the GIL and the engine needs it every step.
_PIECE_ROWS = 512
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Destination:
    manifest: Manifest
    shard_index: ShardIndex
    on_flush: Callable[[], None]
    writers: int = 1  # that run side by side; each records its share of the time, so the sum is wall time


class Writer:
    def __init__(self, destination: Destination, reader: RowReader, counters: Callable[[], Counters]) -> None:
        self._to, self._reader, self._counters = destination, reader, counters
        self._queue: queue.Queue[list[Result] | None] = queue.Queue(64)
        self._failure: BaseException | None = None
        self._piece: list[Result] = []
        self._piece_bytes = 0
        self._converted: list[pa.Table] = []
        self._rows = self._bytes = 0  # since the last flush
        self._began = self._flushed = time.monotonic()
        self._recorded = self._work()  # the part of the engine's work that published shards account for
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._thread.start()

    def put(self, results: list[Result]) -> None:
        """Queue results, and raise here what has gone wrong on the writer's thread."""
        if results:
            self._send(results)
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Publish every result that was put."""
        self._send(None)
        self._thread.join()
        if self._failure:
            raise self._failure

    def _send(self, message: list[Result] | None) -> None:
        while not self._failure:
            with suppress(queue.Full):
                return self._queue.put(message, timeout=0.1)

    def _run(self) -> None:
        try:
            while (results := self._receive()) is not None:
                for result in results:
                    self._add(result)
                soonest, latest = FLUSH_SECONDS
                now = time.monotonic()
                if now - self._flushed >= min(max(soonest, (now - self._began) / 10), latest):
                    self._flush()
            self._flush()
        except BaseException as failure:
            self._failure = failure

    def _receive(self) -> list[Result] | None:
        try:
            return self._queue.get(timeout=0.1)
        except queue.Empty:
            return []

    def _add(self, result: Result) -> None:
        size = 16 * sum(map(_entries, result.completions))
        self._piece.append(result)
        self._piece_bytes += size
        self._rows += 1
        self._bytes += size + self._reader.claim(result.row_index)
        if self._rows >= FLUSH_ROWS or self._bytes >= FLUSH_BYTES:
            self._flush()
        elif len(self._piece) >= _PIECE_ROWS or self._piece_bytes >= _PIECE_BYTES:
            self._convert()

    def _convert(self) -> None:
        if self._piece:
            self._converted.append(results_table(self._piece, self._to.manifest.schema))
            self._piece, self._piece_bytes = [], 0

    def _work(self) -> dict[str, float]:
        seconds = (time.monotonic() - self._began) / self._to.writers
        return {**self._counters().as_dict(), "seconds": seconds}

    def _flush(self) -> None:
        if not self._rows:
            return
        self._convert()
        manifest = self._to.manifest
        results, self._converted = by_row_index(self._converted), []
        indices = results["row_index"].to_numpy()
        columns = [*self._reader.take(indices.tolist()), *results.columns]
        table = pa.Table.from_arrays(columns, schema=manifest.schema)
        failed, ranges = results["error"].is_valid().to_numpy(), indices // manifest.range_rows
        # Good rows go first and take the figures with them, as a retry deletes the shards of failed ones.
        for kind in (~failed, failed):
            for range_ in np.unique(ranges[kind]):
                work = self._work()
                unrecorded = {name: value - self._recorded[name] for name, value in work.items()}
                if self._to.shard_index.publish(
                    table.take(np.flatnonzero(kind & (ranges == range_))), unrecorded
                ):
                    self._recorded = work
        self._to.on_flush()
        self._rows = self._bytes = 0
        self._flushed = time.monotonic()


def _entries(completion: Completion) -> int:
    """Return how many tokens a completion lists: its own, and the likeliest ones in each place."""
    top = completion.top_logprobs
    return len(completion.token_ids) * (1 + (len(top[0]) if top else 0))
