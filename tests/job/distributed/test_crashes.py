"""A job without workers gets past a row that kills its process."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from batchgen.core.errors import Stopped
from batchgen.job.crashes import CrashLog, EngineFault
from batchgen.job.distributed.child import ChildHandle
from batchgen.job.guards import errors_as
from batchgen.outputs.reader import Output
from job_helpers import numbered, parquet, rows_of, run
from stand_in import text_for

COMMAND = (
    "import sys, mortal, job_helpers; sys.exit(job_helpers.command(*sys.argv[1:], engine=mortal.Segfaults))"
)


def test_the_third_run_fails_the_row_alone():
    prompts = [*numbered(13), "poison", *numbered(6)]
    line = [sys.executable, "-c", COMMAND, "run", parquet({"prompt": prompts}), "-o", "out"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    runs = [subprocess.run(line, env=environment, capture_output=True, text=True) for _ in range(3)]
    assert [each.returncode for each in runs] == [-signal.SIGSEGV, -signal.SIGSEGV, 0], runs[-1].stderr
    assert "row 13 fails" in runs[-1].stderr and "Traceback" not in runs[-1].stderr
    rows = rows_of()
    assert [row["prompt"] for row in rows] == prompts
    failed = rows.pop(13)
    assert failed["error_code"] == "crashed" and "Segmentation fault" in failed["error"]
    assert all(row["completion"] == text_for(row["row_index"], row["prompt"]) for row in rows)
    assert sorted(os.listdir("out")) == [".lock", "_job.json", "data"]


def test_a_child_ends_when_its_parent_lets_go():
    handle = ChildHandle(None)
    handle._process.stdin.close()  # as the kernel does when the parent is killed
    psutil.Process(handle._process.pid).wait(60)


@pytest.mark.parametrize(
    ("endings", "is_stuck"),
    [
        ([EngineFault], False),
        ([EngineFault, EngineFault], True),
        ([EngineFault, EngineFault, Stopped], False),  # such as a full disk
        ([EngineFault, KeyboardInterrupt, EngineFault], False),
    ],
)
def test_only_a_series_of_crashes_counts(endings, is_stuck):
    run(parquet({"prompt": numbered(20)}), limit=10)
    log, output = CrashLog(Path("out"), range(20)), Output.read(Path("out"))
    for ending in endings:
        stop = threading.Event()
        with pytest.raises(ending), log.recording(output.shard_index, stop):
            if ending is KeyboardInterrupt:
                stop.set()
            raise ending
    assert log.is_stuck(output.manifest) == is_stuck


def test_a_run_that_wrote_rows_before_it_crashed_is_not_stuck():
    run(parquet({"prompt": numbered(20)}), limit=10)
    log, before = CrashLog(Path("out"), range(20)), Output.read(Path("out"))
    run("in.parquet", limit=15)
    for _ in range(2):
        with pytest.raises(EngineFault), log.recording(before.shard_index, threading.Event()):
            raise EngineFault
    assert not log.is_stuck(before.manifest)


def test_a_panic_in_rust_is_an_engine_fault():
    with pytest.raises(EngineFault, match="PanicException: index"), errors_as(EngineFault):
        raise type("PanicException", (BaseException,), {})("index out of bounds")
