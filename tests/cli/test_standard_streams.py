"""A closed or full stdout or stderr does not end a job, and gives no traceback."""

import io
import os
import subprocess
import sys

import pytest

from batchgen.job import pipeline
from batchgen.job.progress import ProgressDisplay
from job_helpers import HERE, ROOT, assert_complete, numbered, parquet, run
from stand_in import StandIn

PROMPTS = numbered(20)
PROGRAM = """
import os
from batchgen.cli import commands
from stand_in import StandIn

class Noisy(StandIn):
    def load(self):
        print("a library's warning", flush=True)
        if os.environ.get("NATIVE"):
            os.write(2, b"a native library's warning")
        super().load()

execute = commands.execute
commands.execute = lambda arguments, _: execute(arguments, Noisy)
commands.main()
"""
needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def shell(arguments, **options):
    """Run the command through a shell, so that `arguments` may redirect its streams."""
    line = ["sh", "-c", f'exec "$0" -c "$1" {arguments}', sys.executable, PROGRAM]
    variables = {**os.environ, "PYTHONPATH": f"{ROOT}:{HERE}", **options.pop("env", {})}
    return subprocess.run(line, env=variables, text=True, **{"stderr": subprocess.PIPE, **options})


@pytest.fixture
def broken_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def test_a_job_goes_on_with_a_broken_pipe(broken_pipe):
    parquet({"prompt": PROMPTS})
    assert shell("run in.parquet -o out", stdout=broken_pipe, stderr=broken_pipe).returncode == 0
    assert_complete(PROMPTS)


def test_no_file_of_a_job_takes_the_place_of_a_closed_stream():
    parquet({"prompt": PROMPTS})
    assert shell("run in.parquet -o out <&- >&- 2>&-", env={"NATIVE": "1"}).returncode == 0
    assert_complete(PROMPTS)
    assert os.path.getsize("out/.lock") == 0


@needs_dev_full
def test_only_a_full_disk_is_an_error_for_show(broken_pipe):
    run(parquet({"prompt": PROMPTS}))
    piped, full = shell("show out", stdout=broken_pipe), shell("show out >/dev/full")
    assert (piped.returncode, piped.stderr) == (0, "")
    assert full.returncode == 1
    assert full.stderr == "error: cannot write to standard output: No space left on device\n"


@pytest.mark.parametrize("writes", [0, 3, 5, 6])
def test_a_program_whose_stderr_breaks_keeps_its_job(writes, monkeypatch):
    class Breaking(io.StringIO):
        left = writes

        def write(self, text):
            self.left -= 1
            if self.left < 0:
                raise BrokenPipeError
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", Breaking())
    name = parquet({"prompt": PROMPTS})
    pipeline.run(name, make_engine=StandIn, observer=ProgressDisplay(bar=True), output="out")
    assert sys.stderr.left < 0
    assert_complete(PROMPTS)
