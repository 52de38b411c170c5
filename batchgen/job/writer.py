"""Writes results as shards, on a separate thread so that the engine does not wait for the disk."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from batchgen.core.records import Completion, Counters, PartialCompletion, Result
from batchgen.job.reader import RowReader
from batchgen.outputs import disk, partial_rows
from batchgen.outputs.columns import results_table
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.partial_rows import PartialRow
from batchgen.outputs.reader import by_row_index
from batchgen.outputs.shard_index import ShardIndex

# The time between flushes is a tenth of the run's time so far, within these bounds. That way a crash
# loses little work, and a long job does not leave many tiny files.
FLUSH_SECONDS = (1.0, 30.0)
FLUSH_ROWS = 16_384
FLUSH_BYTES = 64 << 20
# Results are converted to Arrow a few at a time. Converting holds the GIL, which the engine needs each step.
CONVERT_ROWS = 512
CONVERT_BYTES = 1 << 20
SAVE_BYTES = 64 << 20  # about the most in one file of partial rows

Unfinished = dict[int, tuple[PartialCompletion, ...]]  # by row index
_Message = list[Result] | Unfinished


@dataclass(frozen=True)
class Destination:
    """Where a `Writer` publishes its shards, and what it calls after each flush."""

    manifest: Manifest
    shard_index: ShardIndex
    on_flush: Callable[[], None]
    # How many writers run in parallel. Each records its share of the time, so that the sum is wall time.
    writers: int = 1


class Writer:
    """Collects results, joins them to their input columns, and flushes them by time, count or size."""

    def __init__(self, destination: Destination, reader: RowReader, counters: Callable[[], Counters]) -> None:
        self._destination, self._reader, self._counters = destination, reader, counters
        self._queue: queue.Queue[_Message | None] = queue.Queue(64)
        self._failure: BaseException | None = None
        self._unconverted: list[Result] = []
        self._unconverted_bytes = 0
        self._converted: list[pa.Table] = []
        self._reused_tokens: dict[int, int] = {}  # of the rows that have any
        self._saves: list[str] = []  # this writer's latest files of partial rows
        self._rows = self._bytes = 0  # since the last flush
        self._began = self._last_flush = time.monotonic()
        self._recorded = self._totals()  # the totals that published shards already account for
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._thread.start()

    def put(self, results: list[Result]) -> None:
        """Queue results for writing. An exception on the writer's thread is raised here."""
        if results:
            self._send(results)
        if self._failure:
            raise self._failure

    def save(self, unfinished: Unfinished) -> None:
        """Queue the tokens of unfinished rows for saving, in place of those that this writer saved before."""
        self._send(unfinished)

    def close(self) -> None:
        """Publish every queued result, and end the thread."""
        self._send(None)
        self._thread.join()
        if self._failure:
            raise self._failure

    def _send(self, message: _Message | None) -> None:
        """Queue a message, waiting for room unless the writer's thread has failed. None ends the thread."""
        while not self._failure:
            with suppress(queue.Full):
                return self._queue.put(message, timeout=0.1)

    def _run(self) -> None:
        try:
            while (message := self._receive()) is not None:
                if isinstance(message, dict):
                    self._save(message)
                else:
                    for result in message:
                        self._add(result)
                shortest, longest = FLUSH_SECONDS
                now = time.monotonic()
                if now - self._last_flush >= min(max(shortest, (now - self._began) / 10), longest):
                    self._flush()
            self._flush()
        except BaseException as failure:
            self._failure = failure

    def _receive(self) -> _Message | None:
        """Return the next message, or soon an empty list, so that a flush that is due is not held up."""
        try:
            return self._queue.get(timeout=0.1)
        except queue.Empty:
            return []

    def _add(self, result: Result) -> None:
        size = 16 * sum(map(_count_tokens, result.completions))
        self._unconverted.append(result)
        self._unconverted_bytes += size
        if result.reused_tokens:
            self._reused_tokens[result.row_index] = result.reused_tokens
        self._rows += 1
        self._bytes += size + self._reader.mark_answered(result.row_index)
        if self._rows >= FLUSH_ROWS or self._bytes >= FLUSH_BYTES:
            self._flush()
        elif len(self._unconverted) >= CONVERT_ROWS or self._unconverted_bytes >= CONVERT_BYTES:
            self._convert()

    def _save(self, unfinished: Unfinished) -> None:
        self._flush()  # The earlier save may be all that the disk has of a row that has finished since.
        index, job = self._destination.shard_index, self._destination.manifest.created
        replaced, self._saves, rows, size = self._saves, [], [], 0
        for place, (row, completions) in enumerate(sorted(unfinished.items()), 1):
            rows.append(PartialRow(row, self._reader.key_of(row), completions))
            size += sum(
                each.tokens.nbytes + (2 * each.details.top_tokens.nbytes if each.details else 0)
                for each in completions
            )
            if size >= SAVE_BYTES or place == len(unfinished):
                self._saves.append(
                    partial_rows.save(index.folder, index.scratch, job, partial_rows.table_of(rows))
                )
                rows, size = [], 0
        for name in replaced:
            disk.delete(index.folder / name, index.scratch)
        self._destination.on_flush()

    def _convert(self) -> None:
        if self._unconverted:
            self._converted.append(results_table(self._unconverted, self._destination.manifest.schema))
            self._unconverted, self._unconverted_bytes = [], 0

    def _totals(self) -> dict[str, float]:
        """Return the engine's counters, and this writer's share of the time so far."""
        seconds = (time.monotonic() - self._began) / self._destination.writers
        return {**self._counters().as_dict(), "seconds": seconds}

    def _flush(self) -> None:
        """Publish the collected results, as one shard for each range of rows."""
        if not self._rows:
            return
        self._convert()
        manifest = self._destination.manifest
        results, self._converted = by_row_index(self._converted), []
        indices = results["row_index"].to_numpy()
        inputs, provenance = self._reader.take(indices.tolist())
        table = pa.Table.from_arrays([*inputs, *results.columns], schema=manifest.schema)
        reused = np.zeros(len(indices), np.int64)
        reused[indices.searchsorted(list(self._reused_tokens))] = list(self._reused_tokens.values())
        self._reused_tokens = {}
        failed, ranges = results["error"].is_valid().to_numpy(), indices // manifest.range_rows
        # Failed rows get shards of their own, which --retry-errors deletes. The successful rows are published
        # first, so that their shard is the one that records the engine's statistics.
        for selected in (~failed, failed):
            for range_ in np.unique(ranges[selected]):
                totals = self._totals()
                unrecorded = {name: value - self._recorded[name] for name, value in totals.items()}
                unrecorded["kv_peak_bytes"] = totals["kv_peak_bytes"]  # It is a maximum, and not a sum.
                at = np.flatnonzero(selected & (ranges == range_))
                unrecorded["output_tokens_reused"] = int(reused[at].sum())
                if self._destination.shard_index.publish(table.take(at), unrecorded, provenance[at]):
                    self._recorded = totals
        self._destination.on_flush()
        self._rows = self._bytes = 0
        self._last_flush = time.monotonic()


def _count_tokens(completion: Completion) -> int:
    """Return how many tokens a completion lists: its own, and those in its top log-probabilities."""
    top = completion.top_logprobs
    return len(completion.token_ids) * (1 + (len(top[0]) if top else 0))
