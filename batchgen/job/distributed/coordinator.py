"""Runs a job on workers in other processes. It assigns row indices and adds up reports, but reads no row."""

import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from batchgen.core.errors import BatchgenError, Refused, Stopped
from batchgen.core.plurals import counted
from batchgen.job.crashes import EngineFault
from batchgen.job.distributed.actor import Report
from batchgen.job.distributed.partitioner import Partitioner, WorkerQueue
from batchgen.job.distributed.poison import SUSPECT_AFTER_DEATHS, PoisonSearch, Suspects
from batchgen.job.progress import Progress
from batchgen.outputs import disk
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.store import Store

SILENT_SECONDS = 120.0  # A worker that sends no report for this long counts as dead.
STUCK_SECONDS = 600.0  # So does one whose engine makes no step. A first step may have to compile kernels.
MAX_DEATHS = 3  # of the workers in one slot, while the job gains no row
_QUEUED_NOTICE_SECONDS = 30.0
_READ_SHARDS_SECONDS = 1.0
_POLL_SECONDS = 0.1


class WorkerDied(Exception):
    """A worker's process is gone, or cannot be reached."""


class ActorHandle(Protocol):
    """The coordinator's handle on an `Actor` in another process."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Call one of the actor's methods. The future raises WorkerDied, or the method's BatchgenError."""

    def kill(self) -> None: ...


@dataclass(eq=False)
class _Slot:
    """The coordinator's record of one worker. When the worker dies, its replacement takes over the slot."""

    number: int
    actor: ActorHandle
    call: Future[Any] = field(default_factory=Future)  # A worker has one call open at a time.
    silent: float = 0.0  # seconds since that call was made
    stuck: float = 0.0  # seconds since its engine last made a step, or was idle
    state: Literal["loading", "running"] = "loading"
    scratch: Path | None = None
    queue: WorkerQueue = field(default_factory=WorkerQueue)
    is_idle: bool = True
    kv_used: float = 0.0
    deaths: int = 0
    rows_at_death: int = -1
    # In the search for a poison row, a worker does one of these things and nothing else until it is idle.
    trial: Suspects | Literal["probe"] | None = None
    needs_probe: bool = False

    @property
    def is_free(self) -> bool:
        return self.is_idle and not self.queue.unsent

    def ask(self, method: str, *arguments: Any) -> None:
        self.call, self.silent = self.actor.call(method, *arguments), 0.0


class Coordinator:
    """Implements `pipeline.Executor` for `count` workers, which `spawn` starts.

    An exception in an engine stops the job, unless `faults_are_deaths`. Then its worker is replaced.
    """

    def __init__(
        self,
        spawn: Callable[[], ActorHandle],
        count: int,
        folder: Path,
        notify: Callable[[str], None],
        faults_are_deaths: bool,
    ) -> None:
        self._spawn, self._count, self._folder, self._notify = spawn, count, folder, notify
        self._faults_are_deaths = faults_are_deaths
        self._slots: list[_Slot] = []

    def prepare(self, stored: Manifest | None) -> Manifest:
        """Return the first worker's manifest. This machine may have no GPU, so it cannot choose the dtype."""
        if not self._slots:
            self._slots.extend(_Slot(number + 1, self._spawn()) for number in range(self._count))
            with disk.unfinished(disk.nearest(self._folder)) as marker:
                marker.touch()
                self._ask_all("check", self._folder.resolve(), marker, may_queue=True)
        self._manifest: Manifest = self._ask_all("prepare", stored)[0]
        return self._manifest

    def needs_model(self, partitions: Iterable[np.ndarray]) -> bool:
        return any(map(len, partitions))

    def load(self) -> str:
        return "/".join(sorted(set(self._ask_all("load", self._manifest))))

    def generate(self, store: Store, span: range, stop: threading.Event) -> Generator[Progress, None, None]:
        run = _Run(self._slots, self._spawn, store, span, self._notify, self._faults_are_deaths)
        try:
            while not (run.is_over() or stop.is_set()):
                yield run.step()
        except Stopped:
            if not stop.is_set():  # Otherwise the signal has reached Ray's processes too, and is the cause.
                raise
        finally:
            try:
                run.drain()
            finally:  # A second signal ends the wait.
                run.fence_all()

    def close(self) -> None:
        """Kill the workers. Those that are not busy first close their engines, which may have children."""
        ready = [
            slot for slot in self._slots if slot.call.done() or (slot.state == "running" and slot.is_idle)
        ]
        wait([slot.actor.call("close") for slot in ready], 10)
        for slot in self._slots:
            slot.actor.kill()

    def _ask_all(self, method: str, *arguments: Any, may_queue: bool = False) -> list[Any]:
        """Call a method on every worker, and return their answers. One refusal ends the wait."""
        began = time.monotonic()
        for slot in self._slots:
            slot.ask(method, *arguments)
        while waiting := wait([slot.call for slot in self._slots], _POLL_SECONDS).not_done:
            self._answers()
            if may_queue and time.monotonic() - began > _QUEUED_NOTICE_SECONDS:
                self._notify(f"waiting for Ray to find room for {len(waiting)} of {self._count} workers")
                may_queue = False
        return self._answers()

    def _answers(self) -> list[Any]:
        try:
            return [slot.call.result() for slot in self._slots if slot.call.done()]
        except WorkerDied as death:
            raise Refused(f"a worker died before the job began: {death}") from None


class _Run:
    """The coordinator's loop. Each step collects reports, replaces dead workers and assigns rows."""

    def __init__(
        self,
        slots: list[_Slot],
        spawn: Callable[[], ActorHandle],
        store: Store,
        span: range,
        notify: Callable[[str], None],
        faults_are_deaths: bool,
    ) -> None:
        self._slots, self._spawn, self._store, self._notify = slots, spawn, store, notify
        self._faults_are_deaths = faults_are_deaths
        self._ranges = store.shard_index.ranges_of(span)
        self._partitioner = Partitioner(store.shard_index, span)
        self._search = PoisonSearch()
        self._unanswered = self._partitioner.unassigned
        self._failed: set[int] = set()  # A failed row that is lost with its worker is reported twice.
        self._shown_notices: set[str] = set()
        self._has_new_shards, self._next_read = False, 0.0
        self._last_step = time.monotonic()
        for slot in slots:
            self._begin(slot)

    def is_over(self) -> bool:
        is_assigned = not (self._partitioner.unassigned or self._search)
        return is_assigned and all(slot.is_free for slot in self._slots)

    def step(self) -> Progress:
        wait([slot.call for slot in self._slots], _POLL_SECONDS, FIRST_COMPLETED)
        answered, reports = self._collect()
        # While suspects are waiting, a free worker takes those instead of ordinary rows.
        self._partitioner.assign(
            [
                slot.queue
                for slot in self._slots
                if slot.state == "running" and not (slot.trial or (self._search and slot.is_free))
            ]
        )
        for slot in answered:
            self._send(slot)
        if self._has_new_shards and time.monotonic() > self._next_read:
            self._read_shards()
        return self._progress(reports)

    def drain(self) -> None:
        """Have every worker stop, and publish the rows that it has finished."""
        busy = [slot for slot in self._slots if slot.state == "running" and not slot.is_idle]
        deadline = time.monotonic() + SILENT_SECONDS
        while busy and time.monotonic() < deadline:
            wait([slot.call for slot in busy], _POLL_SECONDS, FIRST_COMPLETED)
            for slot in [slot for slot in busy if slot.call.done()]:
                with suppress(WorkerDied, BatchgenError):
                    if not self._receive(slot).is_idle:
                        slot.ask("exchange", [], False, True)
                        continue
                busy.remove(slot)

    def fence_all(self) -> None:
        """Keep every worker from publishing any more, and read the shards that they have published."""
        for slot in self._slots:
            self._fence(slot)
        self._store.shard_index.read(verify=False, only=self._ranges)

    def _collect(self) -> tuple[list[_Slot], list[Report]]:
        """Replace the dead workers. Return the slots of those that have answered, and their reports."""
        # Time in which this process was suspended is not held against the workers.
        now = time.monotonic()
        elapsed, self._last_step = min(now - self._last_step, 5 * _POLL_SECONDS), now
        answered, reports = [], []
        for slot in self._slots:
            slot.silent += elapsed
            slot.stuck = 0.0 if slot.is_idle else slot.stuck + elapsed
            try:
                if slot.call.done():
                    reports.append(self._receive(slot))
                    if slot.stuck > STUCK_SECONDS:
                        raise WorkerDied(f"its engine made no step for {STUCK_SECONDS:.0f} s")
                    answered.append(slot)
                elif slot.state == "running" and slot.silent > SILENT_SECONDS:
                    raise WorkerDied(f"it sent no report for {SILENT_SECONDS:.0f} s")
            except WorkerDied as death:
                self._replace(slot, str(death))
        return answered, reports

    def _receive(self, slot: _Slot) -> Report:
        """Record the answer to a worker's call."""
        try:
            answer = slot.call.result()
        except Refused as refusal:  # It comes from a replacement, and by now there is work to resume.
            raise Stopped(str(refusal)) from refusal
        except EngineFault as fault:
            if self._faults_are_deaths:
                raise WorkerDied(str(fault)) from fault
            raise
        if not isinstance(answer, Report):
            return Report()
        slot.queue.unanswered -= answer.progress.rows
        slot.is_idle, slot.kv_used = answer.is_idle, answer.progress.kv_used
        if answer.has_stepped or answer.is_idle:
            slot.stuck = 0.0
        if answer.is_idle and slot.trial:
            slot.trial, slot.needs_probe, slot.deaths = None, False, 0
        self._has_new_shards |= answer.has_published
        for text in answer.notices:
            if text not in self._shown_notices:
                self._shown_notices.add(text)
                self._notify(text)
        return answer

    def _send(self, slot: _Slot) -> None:
        """Make the next call to a worker that has answered."""
        if slot.state == "loading":
            self._begin(slot)
        elif self._search and slot.is_free:
            self._start_trial(slot)
        else:
            partitions, slot.queue.unsent = slot.queue.unsent, []
            slot.is_idle &= not partitions
            slot.ask("exchange", partitions, self._partitioner.unassigned > 0 and not slot.trial, False)

    def _begin(self, slot: _Slot) -> None:
        slot.state, slot.scratch = "running", disk.make_scratch(self._store.scratch.resolve())
        slot.ask("begin", self._store.manifest, slot.scratch)

    def _start_trial(self, slot: _Slot) -> None:
        """Give a free worker one group of suspects.

        A replacement is probed first, so that no row is blamed for a machine on which anything would die.
        """
        slot.is_idle = False
        if slot.needs_probe:
            slot.trial = "probe"
            return slot.ask("probe")
        slot.trial = group = self._search.take()
        slot.queue.add(group.partition)
        [rows], slot.queue.unsent = slot.queue.unsent, []
        if group.error:
            self._notify(f"row {rows[0]:,} fails: {group.error}")
            slot.ask("fail", rows, group.error)
        else:
            slot.ask("exchange", [rows], False, False)

    def _fence(self, slot: _Slot) -> None:
        """Take away a worker's scratch folder. If it only seemed dead, it can then publish nothing."""
        if slot.scratch:
            disk.revoke(slot.scratch)
            slot.scratch = None

    def _replace(self, slot: _Slot, cause: str) -> None:
        """Reassign the rows that a dead worker had not published, and start another in its slot."""
        self._fence(slot)
        slot.actor.kill()
        self._read_shards()
        lost, rows = slot.queue.lost(self._store.shard_index), self._store.shard_index.rows
        if isinstance(slot.trial, Suspects):
            self._search.narrow(slot.trial, lost, cause)
        else:
            self._search.add([each for each in lost if each.deaths >= SUSPECT_AFTER_DEATHS])
            self._partitioner.put_back(each for each in lost if each.deaths < SUSPECT_AFTER_DEATHS)
            slot.deaths, slot.rows_at_death = 1 + slot.deaths * (rows == slot.rows_at_death), rows
        slot.state, slot.queue, slot.is_idle = "loading", WorkerQueue(), True
        slot.trial, slot.needs_probe = None, True
        if slot.deaths == MAX_DEATHS:
            raise Stopped(f"worker {slot.number} died {MAX_DEATHS} times while no row was finished: {cause}")
        slot.actor = self._spawn()
        count = sum(len(each.rows) for each in lost)
        again = counted(count, "row runs again", "rows run again")
        if any(each.deaths >= SUSPECT_AFTER_DEATHS for each in lost):
            again += " by itself" if count == 1 else " in groups, to see whether one is the cause"
        self._notify(f"worker {slot.number} died ({cause}), and is replaced; {again}")
        slot.ask("load", self._store.manifest)

    def _read_shards(self) -> None:
        """Bring `_job.json` and the mirror up to date. The longer this takes, the less often it is done."""
        began = time.monotonic()
        self._store.shard_index.read(verify=False, only=self._ranges)
        self._store.save()
        now = time.monotonic()
        self._has_new_shards, self._next_read = False, now + max(_READ_SHARDS_SECONDS, 20 * (now - began))

    def _progress(self, reports: list[Report]) -> Progress:
        """Return the whole job's progress since the previous step."""
        before = self._unanswered
        in_queues = sum(slot.queue.unanswered for slot in self._slots)
        self._unanswered = self._partitioner.unassigned + self._search.rows + in_queues
        reported = (each for report in reports for each in report.progress.failed)
        failed = [each for each in reported if each.row_index not in self._failed]
        self._failed.update(each.row_index for each in failed)
        running = [slot for slot in self._slots if slot.state == "running"]
        kv_used = sum(slot.kv_used for slot in running) / max(len(running), 1)
        tokens = sum(report.progress.tokens for report in reports)
        return Progress(before - self._unanswered, tokens, failed, kv_used)
