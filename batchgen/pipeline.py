"""Runs a job: files -> engine -> shards. After any accident, the same call resumes it."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

from batchgen import identity
from batchgen.data import source
from batchgen.data.manifest import Manifest
from batchgen.data.store import Store, writing
from batchgen.errors import Refused, Stopped
from batchgen.feed import Feed
from batchgen.guards import Alarm, deferred_signals, model_faults
from batchgen.job import Inputs, Job, gather, output_folder
from batchgen.options import Options
from batchgen.protocols import Engine, EngineFactory, Observer, Progress, text_engine
from batchgen.records import Result
from batchgen.writer import Writer


@dataclass(frozen=True)
class Finished:
    output: Path
    stats: dict[str, float]


def run(
    inputs: Inputs = (),
    *,
    make_engine: EngineFactory = text_engine,
    observer: Observer | None = None,
    **options: Any,
) -> Finished:
    """Generate for every row of the inputs. The options are the command's, with `_` for `-`.

    Raises Refused if no work was done, and Stopped if the job ended early.
    """
    observer = observer or Observer()
    paths, parsed = gather(inputs, options)
    found = source.identify(paths)
    folder = output_folder(paths, parsed)
    with writing(folder), ExitStack() as stack:
        store = stack.enter_context(closing(Store(folder, parsed.job.mirror, observer.notice)))
        stored = store.find(found, parsed.job.overwrite)
        if stored:
            identity.check_input(found, stored, folder)
        job = Job.open(found, parsed, stored, observer.notice)

        @cache
        def prepare() -> tuple[Engine, Manifest]:
            engine = stack.enter_context(closing(_engine(make_engine, parsed, stored)))
            return engine, _manifest(job, engine, stored, folder)

        if stored:
            if not identity.is_same_request(parsed, stored):
                prepare()  # so that another job is refused before anything is fetched or mended
            store.resume(stored)
            if not _has_work(job, store, observer):
                store.finish()
                return Finished(folder, store.ledger.stats())
        engine, manifest = prepare()
        observer.notice(f"{job.rows:,} rows, with prompts from {job.shape.description}")
        with model_faults(Refused):
            engine.load()
        with deferred_signals() as stop:
            if not stored:
                store.create(manifest, parsed.job.overwrite)
            alarm = Alarm(job.rows - store.ledger.rows, store.ledger.stats()["errors"])
            store.proceed(manifest, parsed.job.retry_errors)
            try:
                _generate(job, engine, store, alarm, stop, observer)
            finally:
                store.finish()
        if store.ledger.rows != job.rows:
            raise Stopped(f"the job ended with {store.ledger.rows:,} of its {job.rows:,} rows written")
        return Finished(folder, store.ledger.stats())


def _engine(make_engine: EngineFactory, options: Options, stored: Manifest | None) -> Engine:
    with model_faults(Refused):
        if stored is None:
            return make_engine(options.engine)
        return make_engine(identity.pinned(options.engine, stored), today=date.fromisoformat(stored.today))


def _manifest(job: Job, engine: Engine, stored: Manifest | None, folder: Path) -> Manifest:
    """A new manifest, or the stored one with the little that a resumed job may change."""
    now = job.manifest(engine)
    if stored is None:
        return now
    identity.check_settings(now, stored, folder, job.options.job.retry_errors)
    return replace(stored, rows=now.rows, settings=now.settings, given=now.given)


def _has_work(job: Job, store: Store, observer: Observer) -> bool:
    ledger = store.ledger
    if ledger.extent() > job.rows:
        raise Refused(
            f"--limit cannot shrink to {job.rows:,}: {store.folder} has rows up to {ledger.extent():,}"
        )
    redone = ledger.stats()["errors"] if job.options.job.retry_errors else 0
    if ledger.rows == job.rows and not redone:
        observer.notice("the job is already finished")
        store.manifest = replace(store.manifest, rows=job.rows)  # --limit may have shrunk to what is done
        return False
    retrying = f", of which {redone:,} failed and are tried again" if redone else ""
    observer.notice(f"resuming: {ledger.rows:,} rows are written{retrying}")
    return True


def _generate(
    job: Job, engine: Engine, store: Store, alarm: Alarm, stop: threading.Event, observer: Observer
) -> None:
    progress = Progress(job.rows, store.ledger.rows, int(store.ledger.stats()["errors"]))
    feed = Feed(job, store.ledger)
    observer.begin({**store.manifest.settings, "device": engine.device}, progress)
    began, tokens_before = time.monotonic(), engine.counters.tokens_generated
    with ExitStack() as stack:
        stack.callback(observer.end)
        stack.enter_context(model_faults(Stopped))
        stack.enter_context(writing(store.folder))
        # However the loop ends, closing the writer saves the rows that are finished.
        writer = stack.enter_context(closing(Writer(store, feed, lambda: engine.counters)))
        steps = engine.stream(alarm.watch(feed.rows()), job.options.prompting, job.options.decoding, stop)
        stack.callback(getattr(steps, "close", stop.set))
        for results in _engine_steps(steps):
            writer.put(results)
            failed = [result for result in results if result.error is not None]
            progress.rows += len(results)
            progress.new_rows += len(results)
            progress.errors += len(failed)
            progress.tokens = engine.counters.tokens_generated - tokens_before
            progress.seconds, progress.kv_used = time.monotonic() - began, engine.kv_used
            observer.advance(progress)
            alarm.count(failed)


def _engine_steps(steps: Iterator[list[Result]]) -> Iterator[list[Result]]:
    """Keeps an OSError of the engine's from being blamed on the output folder."""
    with model_faults(Stopped):
        yield from steps
