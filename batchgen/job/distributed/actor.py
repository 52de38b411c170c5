"""A worker in a process of its own, as its coordinator sees it: a few calls that take and give plain data."""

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

from batchgen.core.errors import Refused
from batchgen.engine.protocol import EngineFactory
from batchgen.inputs import files
from batchgen.job.definition import Job
from batchgen.job.progress import Progress
from batchgen.job.worker import Worker
from batchgen.job.writer import Destination
from batchgen.outputs import disk
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.shard_index import ShardIndex

REPORT_SECONDS = 0.25


class Notices:
    """Passes notices on. A copy in another process keeps them instead, for its next report."""

    def __init__(self, tell: Callable[[str], None] | None = None) -> None:
        self.kept: deque[str] = deque()
        self._tell = tell or self.kept.append

    def __call__(self, text: str) -> None:
        self._tell(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Notices, ()


@dataclass(frozen=True)
class Assignment:
    job: Job
    notices: Notices  # the job's own
    folder: Path
    make_engine: EngineFactory
    workers: int
    directory: str  # that relative paths start from


@dataclass(slots=True)
class Report:
    """What a worker has done since its last report."""

    progress: Progress = field(default_factory=Progress)
    notices: list[str] = field(default_factory=list)
    has_stepped: bool = False
    has_published: bool = False
    is_idle: bool = False  # no stream is running, and every row that it finished is published


class Actor:
    """The engine lives on one thread, so that calls are answered while it runs."""

    def __init__(self, assignment: Assignment) -> None:
        with suppress(OSError):  # absolute paths need no such folder, and `check` tells of any others
            os.chdir(assignment.directory)
        self._assignment = assignment
        self._worker = Worker(assignment.job, assignment.folder, assignment.make_engine)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._stream: Future[None] | None = None
        self._stop = threading.Event()
        self._changed = threading.Condition()  # guards the rest
        self._partitions: deque[np.ndarray] = deque()
        self._expects_more = True
        self._report = Report()

    def check(self, folder: Path, marker: Path) -> None:
        """Refuse unless this process has the coordinator's input and output.

        `folder` is the output as the coordinator resolves it. The marker is in it, or where it will be made.
        """
        try:
            for file in self._assignment.job.source.files:
                if file.kind == "job":
                    Manifest.read(Path(file.path))
                elif files.inspect(file.path).fingerprint != file.fingerprint:
                    raise Refused(f"its {file.path} is another file")
            if not marker.exists() or self._assignment.folder.resolve() != folder:
                raise Refused(f"it does not see {self._assignment.folder}")
            if not disk.has_links(marker.parent):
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
        self.check(scratch.parent, scratch)  # a replacement may be on another machine
        shard_index = ShardIndex(self._assignment.folder, manifest, scratch)
        self._destination = Destination(manifest, shard_index, self._note_flush, self._assignment.workers)

    def exchange(self, partitions: list[np.ndarray], expects_more: bool, stop: bool) -> Report:
        """Take partitions, and report a moment later. Raises whatever has ended the stream."""
        with self._changed:
            if stop:
                self._stop.set()
            self._partitions += partitions
            self._expects_more = expects_more
            # A stream ends with the last partition. Only the rows of a dead worker begin another.
            if self._stream is None and self._partitions and not self._stop.is_set():
                self._stream = self._thread.submit(self._run)
            self._changed.notify_all()
        with suppress(TimeoutError):
            if self._stream:
                self._stream.result(REPORT_SECONDS)
                self._stream = None
            else:
                self._stop.wait(REPORT_SECONDS)
        kept = self._assignment.notices.kept
        with self._changed:
            report, self._report = self._report, Report(Progress(kv_used=self._report.progress.kv_used))
            is_idle = self._stream is None and (self._stop.is_set() or not self._partitions)
        return replace(report, notices=[kept.popleft() for _ in range(len(kept))], is_idle=is_idle)

    def _run(self) -> None:
        for progress in self._worker.stream(self._pull(), self._destination, self._stop):
            with self._changed:
                self._report.has_stepped = True
                self._report.progress.add(progress)

    def _pull(self) -> Iterator[np.ndarray]:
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

    def close(self) -> None:
        self._thread.submit(self._worker.close).result()
