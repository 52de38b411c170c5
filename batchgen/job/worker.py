"""Runs a job's rows on one engine, either in the command's own process or inside an `Actor`."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import date
from itertools import islice
from pathlib import Path

import numpy as np

from batchgen.core.errors import Refused, RowError
from batchgen.core.records import Result, Row
from batchgen.engine.protocol import Engine, EngineFactory, ModelInfo
from batchgen.job import identity
from batchgen.job.crashes import EngineFault
from batchgen.job.definition import Job
from batchgen.job.guards import errors_as
from batchgen.job.progress import Progress
from batchgen.job.reader import InputCursor, RowReader
from batchgen.job.writer import Destination, Writer
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.partial_rows import PartialRows
from batchgen.outputs.store import Store, writing

SAVE_SECONDS = 120.0  # between two saves of the unfinished rows' tokens
_PROBE_TOKENS = 16
_PREVIEW_ROWS = 64


class Worker:
    """Connects a `RowReader`, an engine and a `Writer`. It implements `pipeline.Executor`."""

    # Both exist after `prepare`.
    _engine: Engine
    _model: ModelInfo

    def __init__(self, job: Job, folder: Path, make_engine: EngineFactory) -> None:
        self._job, self._folder, self._make_engine = job, folder, make_engine
        self._resources = ExitStack()
        self._environment: tuple[str, str, str | None, int] | None = None
        self._all_fail = False  # Every row that is left is known to fail before it needs the weights.

    def prepare(self, stored: Manifest | None) -> Manifest:
        """Return a new manifest, or the stored one updated with what a resumed job may change.

        This constructs the engine, but reads no weights. A later call keeps the engine if its date, dtype,
        revision and checkpoint rules agree with `stored`.
        """
        options = self._job.options
        if self._environment is None or (stored and self._environment != _environment(stored)):
            self.close()
            engine = open_engine(self._job, stored, self._make_engine)
            self._engine = self._resources.enter_context(closing(engine))
        self._model = self._engine.resolve(options)
        now = self._job.manifest(self._model)
        self._environment = _environment(stored or now)
        if stored is None:
            return now
        only_failed_rows = options.job.retry_errors and not options.job.update
        identity.check_settings(now, stored, self._folder, only_failed_rows)
        return replace(
            stored,
            rows=now.rows,
            settings=now.settings,
            given=now.given,
            inputs=now.inputs,
            images=now.images,
        )

    def needs_model(self, partitions: Iterable[np.ndarray]) -> bool:
        """Return whether any of these rows gets past the tokenizer."""
        job, cursor = self._job, InputCursor(self._job, self._job.prompt_columns)
        rows = (row for each in partitions for batch in cursor.batches(each) for row in job.rows_of(*batch))
        with errors_as(Refused):
            self._all_fail = all(result.error for results in self._previewed(rows) for result in results)
        return not self._all_fail

    def _previewed(self, rows: Iterator[Row]) -> Iterator[list[Result]]:
        """Yield each row's error, or an empty result for a row that has none before it is generated."""
        while batch := list(islice(rows, _PREVIEW_ROWS)):
            previews = zip(batch, self._engine.preview(batch, self._job.options), strict=True)
            yield [
                Result.failed(row.index, each) if isinstance(each, RowError) else Result(row.index)
                for row, each in previews
            ]

    def load(self) -> str:
        """Load the weights, and return the name of the device."""
        with errors_as(Refused):
            self._engine.load()
        return self._model.device

    def generate(self, store: Store, span: range, stop: threading.Event) -> Generator[Progress, None, None]:
        """Generate and write the rows of `span` that no shard holds."""
        return self.stream(
            store.shard_index.missing(span), Destination(store.manifest, store.shard_index, store.save), stop
        )

    def stream(
        self,
        partitions: Iterable[np.ndarray],
        destination: Destination,
        stop: threading.Event,
        error: RowError | None = None,
    ) -> Generator[Progress, None, None]:
        """Generate and write the rows of the partitions, yielding progress after each step of the engine.

        The partitions form one stream of rows, so the engine's batch does not drain between them. With
        an `error`, every row fails with it, and the engine sees nothing of their contents.
        """
        engine, options = self._engine, self._job.options
        tokens, last_save = engine.counters.tokens_generated, time.monotonic()
        with ExitStack() as stack:
            stack.enter_context(errors_as(EngineFault))
            stack.enter_context(writing(self._folder))
            reader = RowReader(self._job, PartialRows(self._folder, destination.manifest.created))
            # However the loop ends, closing the writer saves the rows that are finished.
            writer = stack.enter_context(closing(Writer(destination, reader, lambda: engine.counters)))
            rows = reader.rows(partitions)
            rows = (Row(row.index, error=error) for row in rows) if error else rows
            steps = self._rejected(rows, stop) if self._all_fail else engine.stream(rows, options, stop)
            stack.callback(getattr(steps, "close", lambda: None))
            for results in _with_engine_errors(steps):
                writer.put(results)
                if time.monotonic() - last_save >= SAVE_SECONDS:
                    writer.save(engine.partial_rows())
                    last_save = time.monotonic()
                for notice in engine.take_notices():
                    self._job.prompt_format.notify(notice)
                before, tokens = tokens, engine.counters.tokens_generated
                failed = [result for result in results if result.error is not None]
                yield Progress(len(results), tokens - before, failed, engine.kv_used)
            if stop.is_set():
                writer.save(engine.partial_rows())

    def _rejected(self, rows: Iterator[Row], stop: threading.Event) -> Iterator[list[Result]]:
        """Yield the rows' errors without the model. Any row that has none is left for the next run."""
        for results in self._previewed(rows):
            yield [each for each in results if each.error]
            if stop.is_set():
                return

    def probe(self, stop: threading.Event) -> Iterator[Progress]:
        """Generate a few tokens for a harmless prompt and the job's options, to test the engine."""
        engine = self._engine
        enough = engine.counters.tokens_generated + _PROBE_TOKENS
        with errors_as(EngineFault), ExitStack() as stack:
            steps = engine.stream([Row(0, "Hello")], self._job.options, stop)
            stack.callback(getattr(steps, "close", lambda: None))
            for _ in steps:
                yield Progress()
                if engine.counters.tokens_generated >= enough:
                    break

    def close(self) -> None:
        self._resources.close()


def open_engine(job: Job, stored: Manifest | None, make_engine: EngineFactory) -> Engine:
    """Construct a job's engine, with the date, dtype and revision of its first run or of its `origin`."""
    options = job.options
    with errors_as(Refused):
        if earlier := stored or job.origin:
            pinned = identity.pinned_engine_options(options.engine, earlier)
            legacy = {"legacy": True} if stored and stored.checkpoint_rules == 1 else {}
            engine = make_engine(pinned, today=date.fromisoformat(earlier.today), **legacy)
            if stored:
                return engine
            with ExitStack() as unless_kept:
                unless_kept.callback(engine.close)
                if not identity.why_results_differ(job.manifest(engine.resolve(options)), earlier):
                    unless_kept.pop_all()
                    return engine
        return make_engine(options.engine)


def _environment(manifest: Manifest) -> tuple[str, str, str | None, int]:
    """Return the values that depend on when and where an engine is constructed, and not on its options."""
    return manifest.today, manifest.settings["dtype"], manifest.model.revision, manifest.checkpoint_rules


def _with_engine_errors(steps: Iterator[list[Result]]) -> Iterator[list[Result]]:
    """Raise the engine's exceptions as EngineFault here, before `writing` blames an OSError on the output."""
    with errors_as(EngineFault):
        yield from steps
