"""A worker in a process of its own, with the methods that its coordinator calls."""

import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from batchgen.core.errors import Refused, RowError
from batchgen.engine.protocol import EngineFactory
from batchgen.inputs import files
from batchgen.job.definition import Job
from batchgen.job.progress import Progress
from batchgen.job.worker import Worker
from batchgen.job.writer import Destination
from batchgen.outputs import disk
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.reader import read_manifest
from batchgen.outputs.shard_index import ShardIndex

REPORT_SECONDS = 0.25


class Notices:
    """Passes notices to the user. A pickled copy collects them instead, for its worker's next report."""

    def __init__(self, notify: Callable[[str], None] | None = None) -> None:
        self.collected: deque[str] = deque()
        self._notify = notify or self.collected.append

    def __call__(self, text: str) -> None:
        self._notify(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Notices, ()


@dataclass(frozen=True)
class ActorConfig:
    """Everything that is sent to a new worker."""

    job: Job
    notices: Notices  # the same object that `job` notifies
    folder: Path  # the output
    make_engine: EngineFactory
    workers: int
    directory: str  # the command's current folder, from which relative paths start


@dataclass(slots=True)
class Report:
    """What a worker has done since its last report."""

    progress: Progress = field(default_factory=Progress)
    notices: list[str] = field(default_factory=list)
    has_stepped: bool = False
    has_published: bool = False
    is_idle: bool = False  # No stream is running, and every row that the worker finished is published.


class Actor:
    """Wraps a `Worker`. The engine runs on a thread of its own, so that calls are answered meanwhile."""

    def __init__(self, config: ActorConfig) -> None:
        with suppress(OSError):  # Absolute paths need no such folder, and `check` reports any others.
            os.chdir(config.directory)
        self._config = config
        self._worker = Worker(config.job, config.folder, config.make_engine)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._stream: Future[None] | None = None
        self._stop = threading.Event()
        self._changed = threading.Condition()  # guards the attributes below
        self._partitions: deque[np.ndarray] = deque()
        self._expects_more = True
        self._report = Report()

    def check(self, folder: Path, marker: Path) -> None:
        """Raise Refused unless this process sees the coordinator's input and output.

        `folder` is the output as the coordinator resolves it. `marker` is a path that the coordinator has
        made in it, or in the folder where it will be created.
        """
        job = self._config.job
        try:
            for file in job.source.files:
                if file.kind == "job":
                    read_manifest(file.location)
                elif not file.members and files.inspect(file.location).fingerprint != file.fingerprint:
                    raise Refused(f"its {file.path} is another file")
            if not marker.exists() or self._config.folder.resolve() != folder:
                raise Refused(f"it does not see {self._config.folder}")
            if job.options.scale.workers and not disk.has_links(marker.parent):
                raise Refused(f"it cannot make hard links in {marker.parent}")
        except (Refused, OSError) as error:
            raise Refused(
                f"the worker on {socket.gethostname()} needs the input and the output on a shared file "
                f"system, at the same paths: {disk.describe(error)}"
            ) from None

    def prepare(self, stored: Manifest | None) -> Manifest:
        return self._thread.submit(self._worker.prepare, stored).result()

    def load(self, manifest: Manifest) -> str:
        self.prepare(manifest)
        return self._thread.submit(self._worker.load).result()

    def begin(self, manifest: Manifest, scratch: Path) -> None:
        """Get ready to write shards. Their drafts go in `scratch`, which the coordinator may take away."""
        self.check(scratch.parents[1], scratch)  # A replacement may be on a machine that was never checked.
        shard_index = ShardIndex(self._config.folder, manifest, scratch)
        self._destination = Destination(manifest, shard_index, self._note_flush, self._config.workers)

    def exchange(self, partitions: list[np.ndarray], expects_more: bool, stop: bool) -> Report:
        """Accept more partitions, and return a report a moment later. Raises whatever ended the stream."""
        with self._changed:
            if stop:
                self._stop.set()
            self._partitions += partitions
            self._expects_more = expects_more
            # A stream ends with the last partition, and the rows of a dead worker may then start another.
            if self._stream is None and self._partitions and not self._stop.is_set():
                self._start(self._worker.stream(self._pull(), self._destination, self._stop))
            self._changed.notify_all()
        with suppress(TimeoutError):
            if self._stream:
                self._stream.result(REPORT_SECONDS)
                self._stream = None
            else:
                self._stop.wait(REPORT_SECONDS)
        notices = self._config.notices.collected
        with self._changed:
            report, self._report = self._report, Report(Progress(kv_used=self._report.progress.kv_used))
            is_idle = self._stream is None and (self._stop.is_set() or not self._partitions)
        return replace(report, notices=[notices.popleft() for _ in range(len(notices))], is_idle=is_idle)

    def probe(self) -> Report:
        """Start `Worker.probe` on an idle worker. It has passed when the worker is idle again."""
        self._start(self._worker.probe(self._stop))
        return self.exchange([], False, False)

    def fail(self, rows: np.ndarray, error: RowError) -> Report:
        """Have an idle worker write some rows as failed, without running them."""
        self._start(self._worker.stream([rows], self._destination, self._stop, error))
        return self.exchange([], False, False)

    def close(self) -> None:
        self._thread.submit(self._worker.close).result()

    def _start(self, steps: Iterator[Progress]) -> None:
        def run() -> None:
            for progress in steps:
                with self._changed:
                    self._report.has_stepped = True
                    self._report.progress.add(progress)

        self._stream = self._thread.submit(run)

    def _pull(self) -> Iterator[np.ndarray]:
        """Yield partitions as they arrive, until the coordinator has no more or asks for a stop."""
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._partitions or not self._expects_more or self._stop.is_set()
                )
                if self._stop.is_set() or not self._partitions:
                    return
                partition = self._partitions.popleft()
            yield partition

    def _note_flush(self) -> None:
        with self._changed:
            self._report.has_published = True
