"""One engine at work on a job: in the command's own process, or inside a Ray actor."""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np

from batchgen.core.errors import Refused, Stopped
from batchgen.core.records import Result
from batchgen.engine.protocol import Engine, EngineFactory, ModelInfo
from batchgen.job import identity
from batchgen.job.definition import Job
from batchgen.job.guards import model_faults
from batchgen.job.progress import Progress
from batchgen.job.reader import RowReader
from batchgen.job.writer import Destination, Writer
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.store import Store, writing


class Worker:
    # Both exist after `prepare`.
    _engine: Engine
    _model: ModelInfo

    def __init__(self, job: Job, folder: Path, make_engine: EngineFactory) -> None:
        self._job, self._folder, self._make_engine = job, folder, make_engine
        self._resources = ExitStack()
        self._resolved: tuple[str, str, str | None] | None = None

    def prepare(self, stored: Manifest | None) -> Manifest:
        """A new manifest, or the stored one with the little that a resumed job may change.

        This reads no weights. Called again, it keeps the engine if that already agrees with `stored`.
        """
        options = self._job.options
        if self._resolved is None or (stored and self._resolved != _resolved(stored)):
            self.close()
            with model_faults(Refused):
                if stored is None:
                    engine = self._make_engine(options.engine)
                else:
                    today = date.fromisoformat(stored.today)
                    engine = self._make_engine(identity.pinned(options.engine, stored), today=today)
            self._engine = self._resources.enter_context(closing(engine))
        self._model = self._engine.resolve(options)
        now = self._job.manifest(self._model)
        self._resolved = _resolved(stored or now)
        if stored is None:
            return now
        identity.check_settings(now, stored, self._folder, options.job.retry_errors)
        return replace(stored, rows=now.rows, settings=now.settings, given=now.given)

    def load(self) -> str:
        """Gives the name of the device."""
        with model_faults(Refused):
            self._engine.load()
        return self._model.device

    def generate(self, store: Store, span: range, stop: threading.Event) -> Generator[Progress, None, None]:
        """Do the rows of the span that are missing."""
        return self.stream(
            store.shard_index.missing(span), Destination(store.manifest, store.shard_index, store.save), stop
        )

    def stream(
        self, partitions: Iterable[np.ndarray], destination: Destination, stop: threading.Event
    ) -> Generator[Progress, None, None]:
        """Run partitions as one stream of rows, so that the engine does not drain between them."""
        engine, options, reader = self._engine, self._job.options, RowReader(self._job)
        tokens = engine.counters.tokens_generated
        with ExitStack() as stack:
            stack.enter_context(model_faults(Stopped))
            stack.enter_context(writing(self._folder))
            # However the loop ends, closing the writer saves the rows that are finished.
            writer = stack.enter_context(closing(Writer(destination, reader, lambda: engine.counters)))
            steps = engine.stream(reader.rows(partitions), options, stop)
            stack.callback(getattr(steps, "close", lambda: None))
            for results in _engine_steps(steps):
                writer.put(results)
                before, tokens = tokens, engine.counters.tokens_generated
                failed = [result for result in results if result.error is not None]
                yield Progress(len(results), tokens - before, failed, engine.kv_used)

    def close(self) -> None:
        self._resources.close()


def _resolved(manifest: Manifest) -> tuple[str, str, str | None]:
    """What two engines with the same options may settle differently."""
    return manifest.today, manifest.settings["dtype"], manifest.model.revision


def _engine_steps(steps: Iterator[list[Result]]) -> Iterator[list[Result]]:
    """Keeps an OSError of the engine's from being blamed on the output folder."""
    with model_faults(Stopped):
        yield from steps
