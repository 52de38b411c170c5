"""Kills and failing disks: no row is lost or repeated, and no reader ever sees half a shard."""

import errno
import itertools
import multiprocessing
import os
import queue
import random
import shutil
import signal
import threading
from pathlib import Path

import pyarrow as pa
import pytest

from batchgen.core.errors import BatchgenError
from batchgen.inputs import row_sizes
from batchgen.job import definition, reader, writer
from job_helpers import assert_complete, command, numbered, parquet, run, shards_of, wait_for
from stand_in import StandIn


def visible_rows(folder="out"):
    """The good rows that a reader sees now. Reading fails on anything but whole shards."""
    opened = [pa.ipc.open_file(path).read_all() for path in shards_of(folder)]
    rows = [row for table in opened for row in table.select(["row_index", "error"]).to_pylist()]
    assert len({row["row_index"] for row in rows}) == len(rows)
    assert {path.name for path in Path(folder).glob("[!._]*")} <= {"data"}
    return {row["row_index"] for row in rows if row["error"] is None}


def run_until_killed(syncs, delay, options):
    """Dies `delay` seconds after some number of syncs, so that moments are spread on any machine."""
    definition.MAX_RANGE_ROWS, writer.FLUSH_SECONDS, StandIn.pause = 200, (0.005, 0.005), 0.002
    count, sync = itertools.count(), os.fsync

    def counted(descriptor):
        if next(count) == syncs:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        sync(descriptor)

    os.fsync = counted
    run("in.parquet", **options)


def test_fifty_kills():
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        ["batchgen.job.pipeline", "batchgen.cli.commands", "pyarrow.dataset", "fsspec", "pandas", "pytest"]
    )
    prompts = numbered(12_000, bad_every=97)
    parquet({"prompt": prompts})
    chance, saved = random.Random(4), set()
    for moment in range(50):
        options = {"mirror": "mirror", "retry_errors": moment % 7 == 6}
        syncs = chance.randrange(4 if moment < 5 else 24)
        process = processes.Process(target=run_until_killed, args=(syncs, chance.random() * 0.004, options))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert saved <= (saved := visible_rows())
        visible_rows("mirror")
    assert 100 < len(saved) < 11_000
    redone = {row.index for row in run("in.parquet", mirror="mirror").rows}
    assert not redone & saved
    assert_complete(prompts)
    assert_complete(prompts, "mirror")
    assert sorted(os.listdir("out")) == [".lock", "_job.json", "data"]


class FailingDisk:
    """Fails the nth file operation. If `for_good`, every later one too, so nothing can be tidied up."""

    def __init__(self, patch, nth, for_good):
        self.count, self.nth, self.for_good = 0, nth, for_good
        for name in ("fsync", "link", "replace", "unlink", "mkdir", "listdir"):
            patch.setattr(os, name, self.guarded(getattr(os, name)))
        write = Path.write_bytes
        patch.setattr(
            Path, "write_bytes", self.guarded(write, lambda path, data: write(path, data[: len(data) // 2]))
        )

    def guarded(self, operation, before_failing=None):
        def call(*arguments, **keywords):
            self.count += 1
            if self.count == self.nth or (self.for_good and self.count > self.nth):
                if before_failing:
                    before_failing(*arguments)
                raise OSError(errno.ENOSPC, "injected")
            return operation(*arguments, **keywords)

        return call


@pytest.mark.parametrize("for_good", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("action", ["begin", "retry", "overwrite"])
def test_a_failure_at_each_file_operation(action, for_good, small_shards, monkeypatch):
    prompts = numbered(56, bad_every=30)
    prompts[9] = "x" * 3000
    parquet({"prompt": prompts})
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # only its failing matters here
    if action != "begin":
        run("in.parquet", output="earlier")
    options = {"truncate": "left", "retry_errors": action == "retry", "overwrite": action == "overwrite"}
    stops = 0
    for nth in itertools.count(1):
        shutil.rmtree("out", ignore_errors=True)
        if action != "begin":
            shutil.copytree("earlier", "out")
        saved = visible_rows() if action == "retry" else set()
        with pytest.MonkeyPatch.context() as patch:
            disk = FailingDisk(patch, nth, for_good)
            try:
                run("in.parquet", **options)
            except BatchgenError as error:
                assert "No space left on device" in str(error)
                stops += 1
        if disk.count < nth:
            break
        assert saved <= visible_rows()
        run("in.parquet", **options)
        assert_complete(prompts)
    assert stops > 20


def test_a_full_disk_is_one_line_and_status_1(small_shards, capsys):
    prompts = numbered(5000)
    parquet({"prompt": prompts})
    with pytest.MonkeyPatch.context() as patch:
        FailingDisk(patch, 60, for_good=True)
        assert command("run", "in.parquet", "-o", "out") == 1
    assert capsys.readouterr().err.splitlines()[-1] == "error: cannot write to out: No space left on device"
    assert 0 < len(visible_rows()) < 5000


def test_a_shard_is_synced_before_it_appears_and_its_folder_after(monkeypatch):
    events, sync, link = [], os.fsync, os.link
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: (events.append(os.fstat(descriptor).st_ino), sync(descriptor))
    )
    monkeypatch.setattr(os, "link", lambda draft, path: (events.append(Path(path)), link(draft, path)))
    run(parquet({"prompt": ["a"]}))
    assert len(shards_of()) == 2
    for path in shards_of():
        at = events.index(path)
        assert events[at - 1 : at + 2] == [path.stat().st_ino, path, path.parent.stat().st_ino]


def test_a_file_system_without_links_or_locks(monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOTSUP, "no")

    monkeypatch.setattr(os, "link", unsupported)
    monkeypatch.setattr("fcntl.flock", unsupported)
    run(parquet({"prompt": numbered(9)}))
    assert_complete(numbered(9))


def test_rows_are_flushed_by_time_while_the_engine_is_busy(monkeypatch):
    class Slow(StandIn):
        def stream(self, *arguments):
            steps = super().stream(*arguments)
            yield next(steps)
            wait_for(lambda: len(visible_rows()) == 8)
            yield from steps

    monkeypatch.setattr(writer, "FLUSH_SECONDS", (0.05, 0.05))
    run(parquet({"prompt": numbered(20)}), Slow)
    assert_complete(numbered(20))


def test_rows_are_flushed_by_size(monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", (60, 60))
    monkeypatch.setattr(writer, "FLUSH_BYTES", 1 << 20)
    run(parquet({"prompt": ["a"] * 30, "image": [os.urandom(200_000) for _ in range(30)]}))
    assert len(visible_rows()) == 30
    assert max(path.stat().st_size for path in shards_of()) < 3 << 20


def test_reading_waits_while_large_rows_are_in_flight(monkeypatch):
    class ReadingAhead(StandIn):
        """Reads on a thread, as far ahead as it is let."""

        def stream(self, rows, *settings):
            read = queue.Queue()
            threading.Thread(
                target=lambda: list(map(read.put, itertools.chain(rows, [None]))), daemon=True
            ).start()
            while (row := read.get()) is not None:
                self.ahead = max(getattr(self, "ahead", 0), read.qsize())
                yield [self.answer(row, settings[0])]

    monkeypatch.setattr(reader, "MAX_HELD_BYTES", 50_000)
    monkeypatch.setattr(writer, "FLUSH_BYTES", 20_000)
    monkeypatch.setattr(row_sizes, "CHUNK_ROWS", 2)
    [engine] = run(parquet({"prompt": ["a"] * 40, "image": [b"x" * 10_000] * 40}), ReadingAhead).engines
    assert len(visible_rows()) == 40
    assert engine.ahead <= 8
