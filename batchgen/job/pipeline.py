"""Runs a job from its input files to its shards. After any interruption, the same call resumes it.

`run` opens the input, compares the job with any that its output folder holds, loads the model, and has an
`Executor` generate the missing rows. Whatever can be refused is refused before the output is changed.
"""

import os
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from batchgen.core.display import as_html
from batchgen.core.errors import Refused
from batchgen.core.option_parsing import flag
from batchgen.core.options import Options
from batchgen.core.plurals import counted
from batchgen.core.status import announce
from batchgen.engine.protocol import EngineFactory, text_engine
from batchgen.inputs import first_release
from batchgen.inputs.files import InputFile
from batchgen.inputs.urls import is_url
from batchgen.job import identity, summary, update
from batchgen.job.crashes import CrashLog
from batchgen.job.definition import Inputs, Job, find_inputs, output_folder, parse_arguments
from batchgen.job.distributed import child
from batchgen.job.distributed.actor import ActorConfig, Notices
from batchgen.job.distributed.coordinator import Coordinator
from batchgen.job.guards import FailureRateGuard, deferred_signals
from batchgen.job.progress import Observer, Progress
from batchgen.job.reuse.copying import Reuse
from batchgen.job.reuse.sources import Location, open_sources, reused_outputs
from batchgen.job.worker import Worker
from batchgen.outputs import disk
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.reader import Output, read_manifest
from batchgen.outputs.store import Store, open_store, writing


class Executor(Protocol):
    """Generates a job's rows. It is a `Worker` in this process, or a `Coordinator` of several workers."""

    def prepare(self, stored: Manifest | None) -> Manifest:
        """Return the job's manifest without loading weights. Raises Refused if `stored` is another job's."""

    def needs_model(self, partitions: Iterable[np.ndarray]) -> bool:
        """Return whether any of these rows may reach the model. If not, `generate` works without `load`."""

    def load(self) -> str:
        """Load the weights, and return the name of the device."""

    def generate(self, store: Store, span: range, stop: threading.Event) -> Generator[Progress, None, None]:
        """Generate and write the rows of `span` that no shard holds, yielding progress on the way."""

    def close(self) -> None:
        """Free the model."""


@dataclass(frozen=True)
class Finished:
    """The output folder of a finished job, and its statistics."""

    output: Path
    stats: dict[str, float]

    def _repr_html_(self) -> str:
        """Return what `batchgen show` prints, which a notebook displays."""
        return as_html(summary.show(Output.read(self.output), 3))


def run(
    inputs: Inputs = (),
    *,
    make_engine: EngineFactory = text_engine,
    observer: Observer | None = None,
    image_folder: str | None = None,
    **options: Any,
) -> Finished:
    """Generate a result for every row of the inputs. The options are the command's, with `_` for `-`.

    `image_folder` is where the relative paths of images begin, if that is not beside each input file.
    Raises Refused if no work was done, and Stopped if the job ended early.
    """
    observer = observer or Observer()
    paths, parsed = parse_arguments(inputs, options)
    _check_scale(parsed)
    found = [replace(file, image_folder=image_folder) for file in find_inputs(paths, parsed)]
    folder = output_folder(paths, parsed)
    notify = cache(observer.notice)  # An update may open the input more than once, and says each thing once.
    run_job = partial(_run_job, paths, found, make_engine, observer, notify)
    with writing(folder):
        if parsed.job.update:
            return Finished(folder, update.run(folder, parsed, run_job, notify))
        return Finished(folder, run_job(folder, parsed, reused_outputs(folder, parsed)))


def _run_job(
    paths: list[str],
    found: list[InputFile],
    make_engine: EngineFactory,
    observer: Observer,
    notify: Callable[[str], None],
    folder: Path,
    parsed: Options,
    sources: list[Location],
) -> dict[str, float]:
    """Begin or resume the job in `folder`, with the results in `sources` that hold, and return its stats."""
    with ExitStack() as stack:
        store = stack.enter_context(closing(open_store(folder, parsed, observer.notice)))
        stored = store.find([file.path for file in found if not is_url(file.path)], parsed.job.overwrite)
        if stored:
            found = first_release.same_files(paths, found, stored.inputs, observer.notice)
            identity.check_input(found, stored, folder)
        notices = Notices(notify)
        origin = read_manifest(sources[0]) if sources and not stored else None
        job = replace(Job.open(found, parsed, stored, notices), origin=origin)
        span = parsed.scale.span(job.rows)
        crashes = CrashLog(folder, span)

        # Preparing reads the model's config, so it is put off: a finished job never gets that far.
        @cache
        def prepare() -> tuple[Executor, Manifest]:
            config = ActorConfig(job, notices, folder, make_engine, parsed.scale.workers or 1, os.getcwd())
            executor = _start_executor(config, crashes.is_stuck(stored), stack, observer.notice)
            stack.callback(executor.close)
            return executor, executor.prepare(stored)

        if stored:
            if not identity.is_same_request(job.options, stored):
                prepare()  # refuses a different job before any shard is fetched or deleted
            store.resume(stored)
            if not _has_work(job, span, store, observer):
                crashes.clear(of_all_parts=not parsed.scale.part)
                store.finish()
                return store.shard_index.stats()
        store.check_writable()
        if (parsed.scale.part or parsed.scale.workers) and not disk.has_links(disk.nearest(folder)):
            raise Refused(f"--workers and --part need hard links, which the file system of {folder} lacks")
        executor, manifest = prepare()
        observer.notice(f"{counted(job.rows, 'row')}, with prompts from {job.prompt_format.description}")
        if parsed.scale.part:
            observer.notice(f"part {parsed.scale.part} is {len(span):,} of them, from row {span.start:,} on")
        own = Output(folder, store.manifest, store.shard_index) if stored else None
        reuse = stack.enter_context(closing(Reuse(job, manifest, disk.nearest(folder))))
        expected_errors = 0
        if sources:
            reuse.find(open_sources(sources, job, manifest, notify), span, own, notify)
            observer.notice(reuse.describe(left := sum(map(len, reuse.left(span, own)))))
            # If most of what is left has failed before, its failing again is no sign of a wrong option.
            expected_errors = reuse.earlier_errors if left <= 2 * reuse.earlier_errors else 0
        needs_model = not (sources or parsed.job.update) or executor.needs_model(reuse.left(span, own))
        device = executor.load() if needs_model else None
        with deferred_signals() as stop:
            on_disk = manifest if stored else store.create(manifest, parsed.job.overwrite)
            if on_disk.created != manifest.created:
                # Another --part created the job while this one was loading, so this one resumes it.
                identity.check_input(found, on_disk, folder)
                manifest, device = executor.prepare(on_disk), device and executor.load()
            earlier_errors = expected_errors + store.shard_index.count_failed(span)
            store.start_run(manifest, parsed.job.retry_errors)
            shown = {"device": device, "workers": parsed.scale.workers} if device else {}
            try:
                reuse.publish(store, stop)
                guard = FailureRateGuard(chain.from_iterable(store.shard_index.missing(span)), earlier_errors)
                if not stop.is_set() and (needs_model or store.shard_index.count_missing(span)):
                    with crashes.recording(store.shard_index, stop):
                        _generate(executor, store, span, guard, stop, observer, manifest.settings | shown)
            finally:
                store.finish()
        store.check_complete(span)
        crashes.clear(of_all_parts=not parsed.scale.part)
        return store.shard_index.stats()


def _check_scale(options: Options) -> None:
    """Raise Refused if `--part` or `--workers` cannot be used with the other options."""
    for name in ("overwrite", "retry_errors", "mirror"):
        if options.scale.part and getattr(options.job, name):
            raise Refused(f"{flag(name)} needs the whole output to itself, and cannot be used with --part")
    if options.scale.workers:
        if options.engine.device not in ("auto", "cpu", "cuda"):
            raise Refused(
                "with --workers, --device must be auto, cpu or cuda; CUDA_VISIBLE_DEVICES picks GPUs"
            )
        if find_spec("ray") is None:
            raise Refused("--workers needs Ray, which is not installed: pip install 'batchgen[ray]'")


def _start_executor(
    config: ActorConfig, is_stuck: bool, stack: ExitStack, notify: Callable[[str], None]
) -> Executor:
    """Return a `Worker`, or a `Coordinator` if the engines are to run in other processes.

    They do with `--workers`, and `stack` then closes the connection to Ray. They also do if the job
    `is_stuck` in a series of crashes, since this process must outlive a crash to find the row that causes it.
    """
    scale, folder = config.job.options.scale, config.folder
    if scale.workers:
        if not scale.ray_address:
            announce("starting Ray")
        from batchgen.job.distributed import ray_cluster

        stack.enter_context(ray_cluster.connected(scale.ray_address))
        announce(
            f"starting {counted(scale.workers, 'worker')}, each of which imports torch and loads the model"
        )
        return Coordinator(ray_cluster.Spawner(config), scale.workers, folder, notify, is_stuck)
    if is_stuck and child.is_importable(config.make_engine):
        notify("the last runs crashed, so the engine runs in a child process, to find any row that kills it")
        return Coordinator(lambda: child.ChildHandle(config), 1, folder, notify, faults_are_deaths=True)
    return Worker(config.job, folder, config.make_engine)


def _has_work(job: Job, span: range, store: Store, observer: Observer) -> bool:
    """Return whether a resumed job has rows left to generate, and tell the observer either way."""
    shard_index = store.shard_index
    if shard_index.extent() > job.rows:
        raise Refused(
            f"--limit cannot shrink to {job.rows:,}: {store.folder} has rows up to {shard_index.extent():,}"
        )
    retried = shard_index.stats()["errors"] if job.options.job.retry_errors else 0
    if not (shard_index.count_missing(span) or retried):
        part = job.options.scale.part
        observer.notice(f"{f'part {part}' if part else 'the job'} is already finished")
        store.manifest = replace(store.manifest, rows=job.rows)  # --limit may have shrunk to what is done
        return False
    retrying = f", of which {retried:,} failed and will be tried again" if retried else ""
    observer.notice(f"resuming: {counted(shard_index.rows, 'row is', 'rows are')} written{retrying}")
    return True


def _generate(
    executor: Executor,
    store: Store,
    span: range,
    guard: FailureRateGuard,
    stop: threading.Event,
    observer: Observer,
    settings: dict[str, Any],
) -> None:
    """Run the executor to its end, passing its progress to the observer and the guard."""
    shard_index = store.shard_index
    finished = len(span) - shard_index.count_missing(span)
    observer.begin(settings, len(span), finished, shard_index.count_failed(span))
    try:
        with closing(executor.generate(store, span, stop)) as steps:
            for progress in steps:
                observer.advance(progress)
                guard.check(progress.failed)
    finally:
        observer.end()
