"""Runs a job's rows on one engine, either in the command's own process or inside an `Actor`."""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import date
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
from batchgen.job.reader import RowReader
from batchgen.job.writer import Destination, Writer
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.store import Store, writing

_PROBE_TOKENS = 16


class Worker:
    """Connects a `RowReader`, an engine and a `Writer`. It implements `pipeline.Executor`."""

    # Both exist after `prepare`.
    _engine: Engine
    _model: ModelInfo

    def __init__(self, job: Job, folder: Path, make_engine: EngineFactory) -> None:
        self._job, self._folder, self._make_engine = job, folder, make_engine
        self._resources = ExitStack()
        self._environment: tuple[str, str, str | None, int] | None = None

    def prepare(self, stored: Manifest | None) -> Manifest:
        """Return a new manifest, or the stored one updated with what a resumed job may change.

        This constructs the engine, but reads no weights. A later call keeps the engine if its date, dtype,
        revision and checkpoint rules agree with `stored`.
        """
        options = self._job.options
        if self._environment is None or (stored and self._environment != _environment(stored)):
            self.close()
            with errors_as(Refused):
                if stored is None:
                    engine = self._make_engine(options.engine)
                else:
                    today = date.fromisoformat(stored.today)
                    pinned = identity.pinned_engine_options(options.engine, stored)
                    legacy = {"legacy": True} if stored.checkpoint_rules == 1 else {}
                    engine = self._make_engine(pinned, today=today, **legacy)
            self._engine = self._resources.enter_context(closing(engine))
        self._model = self._engine.resolve(options)
        now = self._job.manifest(self._model)
        self._environment = _environment(stored or now)
        if stored is None:
            return now
        identity.check_settings(now, stored, self._folder, options.job.retry_errors)
        return replace(
            stored,
            rows=now.rows,
            settings=now.settings,
            given=now.given,
            inputs=now.inputs,
            images=now.images,
        )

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
        engine, options, reader = self._engine, self._job.options, RowReader(self._job)
        tokens = engine.counters.tokens_generated
        with ExitStack() as stack:
            stack.enter_context(errors_as(EngineFault))
            stack.enter_context(writing(self._folder))
            # However the loop ends, closing the writer saves the rows that are finished.
            writer = stack.enter_context(closing(Writer(destination, reader, lambda: engine.counters)))
            rows = reader.rows(partitions)
            steps = engine.stream(
                (Row(row.index, error=error) for row in rows) if error else rows, options, stop
            )
            stack.callback(getattr(steps, "close", lambda: None))
            for results in _with_engine_errors(steps):
                writer.put(results)
                for notice in engine.take_notices():
                    self._job.prompt_format.notify(notice)
                before, tokens = tokens, engine.counters.tokens_generated
                failed = [result for result in results if result.error is not None]
                yield Progress(len(results), tokens - before, failed, engine.kv_used)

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


def _environment(manifest: Manifest) -> tuple[str, str, str | None, int]:
    """Return the values that depend on when and where an engine is constructed, and not on its options."""
    return manifest.today, manifest.settings["dtype"], manifest.model.revision, manifest.checkpoint_rules


def _with_engine_errors(steps: Iterator[list[Result]]) -> Iterator[list[Result]]:
    """Raise the engine's exceptions as EngineFault here, before `writing` blames an OSError on the output."""
    with errors_as(EngineFault):
        yield from steps
