"""Runs a job on several workers. It deals out row numbers and adds up reports, and never touches a row."""

import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from batchgen.core.errors import BatchgenError, Refused, Stopped
from batchgen.job.distributed.actor import Report
from batchgen.job.distributed.partitioner import Partitioner, WorkerQueue
from batchgen.job.progress import Progress
from batchgen.outputs import disk
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.store import Store

SILENT_SECONDS = 120.0  # without a report, after which a worker counts as dead
STUCK_SECONDS = 600.0  # without a step of its engine, likewise; a first step may compile kernels
MOST_DEATHS = 3  # in one seat, while the job gains no row
_WAITING_SECONDS = 30.0
_READ_SECONDS = 1.0
_PATIENCE = 0.1


class Died(Exception):
    """A worker's process is gone, or cannot be reached."""


class Remote(Protocol):
    """An `Actor` in another process."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """The future raises Died, or the BatchgenError that the method did."""

    def kill(self) -> None: ...


@dataclass(eq=False)
class _Seat:
    """A place for one worker, which a replacement takes over."""

    number: int
    remote: Remote
    call: Future[Any] = field(default_factory=Future)  # each worker has one call open at a time
    silent: float = 0.0  # seconds since that call
    stuck: float = 0.0  # seconds since its engine made a step, or had no rows
    state: Literal["loading", "running"] = "loading"
    scratch: Path | None = None
    queue: WorkerQueue = field(default_factory=WorkerQueue)
    is_idle: bool = True
    kv_used: float = 0.0
    deaths: int = 0
    rows_at_death: int = -1

    def ask(self, method: str, *arguments: Any) -> None:
        self.call, self.silent = self.remote.call(method, *arguments), 0.0


class Coordinator:
    """Has the methods of one `Worker`, so the pipeline does not know how many there are."""

    def __init__(
        self, spawn: Callable[[], Remote], count: int, folder: Path, notify: Callable[[str], None]
    ) -> None:
        self._spawn, self._count, self._folder, self._notify = spawn, count, folder, notify
        self._seats: list[_Seat] = []

    def prepare(self, stored: Manifest | None) -> Manifest:
        """The first worker settles what is left open, such as the dtype: this machine may have no GPU."""
        if not self._seats:
            self._seats.extend(_Seat(number + 1, self._spawn()) for number in range(self._count))
            with disk.unfinished(disk.nearest(self._folder)) as marker:
                marker.touch()
                self._ask_all("check", self._folder.resolve(), marker, may_queue=True)
        self._manifest: Manifest = self._ask_all("prepare", stored)[0]
        return self._manifest

    def load(self) -> str:
        return "/".join(sorted(set(self._ask_all("load", self._manifest))))

    def _ask_all(self, method: str, *arguments: Any, may_queue: bool = False) -> list[Any]:
        began = time.monotonic()
        for seat in self._seats:
            seat.ask(method, *arguments)
        while waiting := wait([seat.call for seat in self._seats], _PATIENCE).not_done:
            self._answers()  # one refusal is enough
            if may_queue and time.monotonic() - began > _WAITING_SECONDS:
                self._notify(f"waiting for Ray to find room for {len(waiting)} of {self._count} workers")
                may_queue = False
        return self._answers()

    def _answers(self) -> list[Any]:
        try:
            return [seat.call.result() for seat in self._seats if seat.call.done()]
        except Died as death:
            raise Refused(f"a worker died before the job began: {death}") from None

    def generate(self, store: Store, span: range, stop: threading.Event) -> Generator[Progress, None, None]:
        run = _Run(self._seats, self._spawn, store, span, self._notify)
        try:
            while not (run.is_over() or stop.is_set()):
                yield run.step()
        except Stopped:
            if not stop.is_set():  # or the signal has reached Ray's processes too
                raise
        finally:
            try:
                run.wind_down()
            finally:  # a second signal ends the wait
                run.shut_out()

    def close(self) -> None:
        """An engine may have processes of its own, so those that are able to end get to do so in order."""
        able = [
            seat for seat in self._seats if seat.call.done() or (seat.state == "running" and seat.is_idle)
        ]
        wait([seat.remote.call("close") for seat in able], 10)
        for seat in self._seats:
            seat.remote.kill()


class _Run:
    """The coordinator's loop: hear from each worker, replace the dead, and deal."""

    def __init__(
        self,
        seats: list[_Seat],
        spawn: Callable[[], Remote],
        store: Store,
        span: range,
        notify: Callable[[str], None],
    ) -> None:
        self._seats, self._spawn, self._store, self._notify = seats, spawn, store, notify
        self._ranges = store.shard_index.ranges_of(span)
        self._partitioner = Partitioner(store.shard_index, span)
        self._unanswered = self._partitioner.undealt
        self._failed: set[int] = set()  # a row that is redone fails again
        self._told: set[str] = set()
        self._has_news, self._next_read = False, 0.0
        self._looked = time.monotonic()
        for seat in seats:
            self._begin(seat)

    def is_over(self) -> bool:
        return not self._partitioner.undealt and all(
            seat.is_idle and not seat.queue.unsent for seat in self._seats
        )

    def step(self) -> Progress:
        wait([seat.call for seat in self._seats], _PATIENCE, FIRST_COMPLETED)
        # While this process is suspended it hears nothing, and that time is not held against the workers.
        now = time.monotonic()
        passed, self._looked = min(now - self._looked, 5 * _PATIENCE), now
        heard, reports = [], []
        for seat in self._seats:
            seat.silent += passed
            seat.stuck = 0.0 if seat.is_idle else seat.stuck + passed
            try:
                if seat.call.done():
                    reports.append(self._hear(seat))
                    if seat.stuck > STUCK_SECONDS:
                        raise Died(f"its engine made no step for {STUCK_SECONDS:.0f} s")
                    heard.append(seat)
                elif seat.state == "running" and seat.silent > SILENT_SECONDS:
                    raise Died(f"no word for {SILENT_SECONDS:.0f} s")
            except Died as death:
                self._replace(seat, death)
        working = [seat for seat in self._seats if seat.state != "loading"]
        self._partitioner.deal([seat.queue for seat in working])
        for seat in heard:
            self._send(seat)
        if self._has_news and time.monotonic() > self._next_read:
            self._read_shards()

        before = self._unanswered
        self._unanswered = self._partitioner.undealt + sum(seat.queue.unanswered for seat in self._seats)
        failed = [
            each
            for report in reports
            for each in report.progress.failed
            if each.row_index not in self._failed
        ]
        self._failed.update(each.row_index for each in failed)
        kv_used = sum(seat.kv_used for seat in working) / max(len(working), 1)
        return Progress(
            before - self._unanswered, sum(report.progress.tokens for report in reports), failed, kv_used
        )

    def _hear(self, seat: _Seat) -> Report:
        try:
            answer = seat.call.result()
        except Refused as refusal:  # of a replacement; by now there is work to resume
            raise Stopped(str(refusal)) from refusal
        if not isinstance(answer, Report):
            return Report()
        seat.queue.unanswered -= answer.progress.rows
        seat.is_idle, seat.kv_used = answer.is_idle, answer.progress.kv_used
        if answer.has_stepped or answer.is_idle:
            seat.stuck = 0.0
        self._has_news |= answer.has_published
        for text in answer.notices:
            if text not in self._told:
                self._told.add(text)
                self._notify(text)
        return answer

    def _send(self, seat: _Seat) -> None:
        if seat.state == "loading":
            return self._begin(seat)
        partitions, seat.queue.unsent = seat.queue.unsent, []
        seat.is_idle &= not partitions
        seat.ask("exchange", partitions, self._partitioner.undealt > 0, False)

    def _begin(self, seat: _Seat) -> None:
        seat.state, seat.scratch = "running", disk.make_scratch(self._store.folder.resolve())
        seat.ask("begin", self._store.manifest, seat.scratch)

    def _retire(self, seat: _Seat) -> None:
        """It may only seem dead. Without its scratch folder it cannot publish, however late it wakes."""
        if seat.scratch:
            disk.revoke(seat.scratch)
            seat.scratch = None

    def _replace(self, seat: _Seat, death: Died) -> None:
        self._retire(seat)
        seat.remote.kill()
        self._read_shards()
        lost, rows = self._partitioner.take_back(seat.queue.dealt), self._store.shard_index.rows
        seat.deaths, seat.rows_at_death = 1 + seat.deaths * (rows == seat.rows_at_death), rows
        seat.state, seat.queue, seat.is_idle = "loading", WorkerQueue(), True
        if seat.deaths == MOST_DEATHS:
            raise Stopped(f"worker {seat.number} died {MOST_DEATHS} times while no row was finished: {death}")
        seat.remote = self._spawn()
        self._notify(f"worker {seat.number} died ({death}), and is replaced; {lost:,} rows are dealt again")
        seat.ask("load", self._store.manifest)

    def _read_shards(self) -> None:
        """For `_job.json` and the mirror. With very many shards, listing them is done less often."""
        began = time.monotonic()
        self._store.shard_index.read(verify=False, only=self._ranges)
        self._store.save()
        now = time.monotonic()
        self._has_news, self._next_read = False, now + max(_READ_SECONDS, 20 * (now - began))

    def wind_down(self) -> None:
        """Have every worker publish the rows that it has finished."""
        busy = [seat for seat in self._seats if seat.state == "running" and not seat.is_idle]
        deadline = time.monotonic() + SILENT_SECONDS
        while busy and time.monotonic() < deadline:
            wait([seat.call for seat in busy], _PATIENCE, FIRST_COMPLETED)
            for seat in [seat for seat in busy if seat.call.done()]:
                with suppress(Died, BatchgenError):
                    if not self._hear(seat).is_idle:
                        seat.ask("exchange", [], False, True)
                        continue
                busy.remove(seat)

    def shut_out(self) -> None:
        for seat in self._seats:
            self._retire(seat)
        self._store.shard_index.read(verify=False, only=self._ranges)
