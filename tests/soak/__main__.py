"""Runs jobs under seeded kills and I/O faults until enough have struck, and checks the rows after each run.

The seed fixes each job's faults and the file operation at which each strikes. What the threads have done by
then depends on timing. On the first violation, the job's folder is kept and the status is 1.
"""

import argparse
import gc
import json
import os
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")  # thread pools do not survive a fork
sys.path.insert(0, str(Path(__file__).parents[1]))

import pyarrow as pa
import pyarrow.parquet as pq

import tiny
from batchgen.cli import commands
from batchgen.engine.protocol import text_engine
from batchgen.job import definition, worker, writer
from batchgen.job.distributed import actor
from batchgen.outputs import mirror, updates

from .faults import BUGS, draw_fault
from .processes import LOG, Processes

ROWS = 200
KINDS = {
    "local": [],
    "mirrored": ["--mirror", "mirror"],
    "two workers": ["--workers", "2"],
    "updated": ["--update", "--mirror", "mirror"],
}
_MAX_FAULTS_PER_JOB = 12


def prepare(root):
    """Write the model and the input, and return the command's arguments. Some rows repeat, and some fail."""
    chance = random.Random(0)
    prompts = ["" if at % 29 == 3 else f"Say {chance.randrange(60)}." for at in range(ROWS)]
    options = [json.dumps({"max_tokens": chance.randint(1, 8)}) for _ in prompts]
    pq.write_table(pa.table({"prompt": prompts, "options": options}), root / "in.parquet")
    # The job before an update had other prompts in some rows, and other limits in most.
    prompts = [prompt + "!" * (at % 5 == 0) for at, prompt in enumerate(prompts)]
    options = [json.dumps({"max_tokens": 4}) if at % 3 else each for at, each in enumerate(options)]
    pq.write_table(pa.table({"prompt": prompts, "options": options}), root / "earlier.parquet")
    model = tiny.save("llama", root / "model")
    # With these, a job of 200 rows has dozens of shards in several ranges.
    definition.MAX_RANGE_ROWS, writer.FLUSH_ROWS, writer.FLUSH_SECONDS = 50, 24, (0.01, 0.01)
    mirror.RETRY_SECONDS, actor.REPORT_SECONDS, worker.SAVE_SECONDS = 0.001, 0.02, 0.03
    flags = f"--model {model} --device cpu --no-chat --temperature 1 --n 2 --row-options options"
    return ["run", str(root / "in.parquet"), *flags.split(), "--kv-cache", "1MiB"]


def read_rows(path):
    """Return a shard's rows as pyarrow's own readers see them."""
    content = pa.py_buffer(path.read_bytes())
    is_parquet = content[:4].to_pybytes() == b"PAR1"
    table = (
        pq.ParquetFile(content).read(use_threads=False)
        if is_parquet
        else pa.ipc.open_file(content).read_all()
    )
    return table.to_pylist()


def visible_rows(folder, damaged=()):
    """Return a folder's rows by index. Fail on a repeated row, or on a torn shard not in `damaged`."""
    rows = {}
    for path in sorted(Path(folder, "data").glob("*")):
        if path.read_bytes() not in damaged:
            for row in read_rows(path):
                assert row["row_index"] not in rows, f"{folder} has row {row['row_index']} twice"
                rows[row["row_index"]] = row
    return rows


def check_equal(row, expected):
    """Everything must be equal, except that a log-probability's rounding depends on the row's batch."""
    for ours, theirs in zip(row["completions"], expected["completions"], strict=False):
        if abs(ours["logprob"] - theirs["logprob"]) < 1e-3:
            ours["logprob"] = theirs["logprob"]
    assert row == expected, f"row {row['row_index']} differs from the undisturbed run"


class SoakedJob:
    """One job, in the current folder, from its first run to the one that finishes it."""

    def __init__(self, arguments, kind, expected, chance):
        self._kind, self._expected, self._chance = kind, expected, chance
        self._arguments = [
            *arguments,
            "-o",
            "out",
            "--format",
            chance.choice(["arrow", "parquet"]),
            *KINDS[kind],
        ]
        self._folders = ["out", "mirror"] if kind == "mirrored" else ["out"]
        self._saved = set()  # the good rows that have been seen in the output, which must stay there
        self._damaged = set()  # the contents of the shards that were damaged on purpose
        self.faults = Counter()

    def soak(self, max_faults):
        with closing(Processes(text_engine, has_locks=self._chance.random() < 0.7)) as processes:
            while self.faults.total() < max_faults:
                if self._run(processes, self._draw_fault()) == 0:
                    return
                if self.faults.total() < max_faults and self._chance.random() < 0.15:
                    self._harm_files()
            self._run(processes, None)

    def _draw_fault(self):
        return draw_fault(self._chance, self._kind == "mirrored", self._kind == "two workers")

    def _run(self, processes, fault):
        retry = ["--retry-errors"] if self._chance.random() < 0.15 else []
        with open(LOG, "a") as log:
            print(f"--- {fault} {retry}", file=log)
        status, has_struck = processes.run([*self._arguments, *retry], fault)
        if has_struck:
            self.faults[("worker: " if fault.in_worker else "") + fault.kind] += 1
        allowed = (0, 1, 2, -signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM) if has_struck else (0,)
        assert status in allowed, f"the status is {status}"
        assert "Traceback" not in Path(LOG).read_text(), "a traceback was printed"
        with suppress(FileNotFoundError):
            self._forget(Path("deleted"))
            os.unlink("deleted")
        self._check(is_finished=status == 0)
        return status

    def _check(self, is_finished):
        for folder in self._folders:
            rows = visible_rows(folder, () if is_finished else self._damaged)
            for index, row in rows.items():
                check_equal(row, self._expected[index])
            if folder == "out":
                assert self._saved <= rows.keys(), f"the rows {sorted(self._saved - rows.keys())} are lost"
                self._saved = {index for index, row in rows.items() if row["error"] is None}
            if is_finished:
                assert len(rows) == ROWS, f"the status is 0, but {folder} has {len(rows)} rows"
                manifest = json.loads(Path(folder, "_job.json").read_text())
                assert (manifest["state"], manifest["stats"]["rows"]) == ("finished", ROWS)

    def _forget(self, shard):
        """Allow for the loss of a shard's rows."""
        if shard.read_bytes() not in self._damaged:
            self._saved -= {row["row_index"] for row in read_rows(shard)}

    def _harm_files(self):
        """Between two runs, damage a shard or lose the machine."""
        folder = self._chance.choice(self._folders)
        is_machine_lost = self._kind == "mirrored" and self._chance.random() < 0.5
        which, where = self._chance.random(), self._chance.random()
        if is_machine_lost and os.path.exists("out"):
            os.rename("out", f"lost-{self.faults.total()}")
            self._saved = set()
            self.faults["output folder lost"] += 1
        elif shards := sorted(Path(folder, "data").glob("*")):
            shard = shards[int(which * len(shards))]
            if folder == "out":
                self._forget(shard)
            content = bytearray(shard.read_bytes())
            content[int(where * len(content))] ^= 1
            shard.write_bytes(content)
            self._damaged.add(bytes(content))
            self.faults["bit flipped in a shard"] += 1


class SoakedUpdate(SoakedJob):
    """A mirrored `--update`. It must hold the whole earlier job until it holds the whole new one."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._folders, self._earlier = ["out", "mirror"], visible_rows("../earlier")
        for folder in self._folders:
            shutil.copytree("../earlier", folder)

    def _draw_fault(self):
        """An update makes more operations than a job. A shard that is deleted would be the earlier job's."""
        while (fault := draw_fault(self._chance, True, False)).kind == "shard deleted":
            pass
        return replace(fault, at=fault.at * self._chance.choice([1, 2, 3]))

    def _check(self, is_finished):
        if is_finished:
            assert not [*Path().glob("[om]*/.update*"), *Path().glob("[om]*/.partial*")], "files are left"
            return super()._check(is_finished)
        # Once the update has replaced the job, the same command deletes the failed rows to try them again.
        successful = {index for index, row in self._expected.items() if row["error"] is None}
        # A new machine must find one of the two jobs whole, too.
        for folders in ([updates.job_in(Path("out"))[1]], ["mirror", *Path("mirror").glob(".update-*")]):
            wholes = [
                rows
                for rows in map(visible_rows, folders)
                if rows == self._earlier or rows.keys() >= successful
            ]
            is_being_fetched = folders[0] != "mirror" and self.faults["output folder lost"]
            assert wholes or is_being_fetched, f"{folders[0]} has neither job whole"
            for rows in wholes:
                for index, row in () if rows == self._earlier else rows.items():
                    check_equal(row, self._expected[index])

    def _harm_files(self):
        """Between two runs, lose the machine."""
        if os.path.exists("out"):
            os.rename("out", f"lost-{self.faults.total()}")
            self.faults["output folder lost"] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bug", choices=BUGS, help="put this bug into batchgen, to see the run fail")
    options = parser.parse_args()
    root = Path(tempfile.mkdtemp(prefix="batchgen-soak-"))
    arguments = prepare(root)
    # The undisturbed run is made in this process, so that the forks find every kernel compiled.
    assert commands.execute([*arguments, "-o", str(root / "undisturbed")]) == 0
    earlier = ["run", str(root / "earlier.parquet"), *arguments[2:], "-o", str(root / "earlier")]
    assert commands.execute(earlier) == 0
    expected = visible_rows(root / "undisturbed")
    assert len(expected) == ROWS
    if options.bug:
        BUGS[options.bug]()
    gc.freeze()  # or each fork's collector would touch, and so copy, every page
    faults, by_kind, jobs = Counter(), Counter(), 0
    while faults.total() < options.faults:
        kind, folder = min(KINDS, key=by_kind.__getitem__), root / f"job-{jobs}"
        folder.mkdir()
        os.chdir(folder)
        job = (SoakedUpdate if kind == "updated" else SoakedJob)(
            arguments, kind, expected, random.Random(f"{options.seed} {jobs}")
        )
        try:
            job.soak(min(_MAX_FAULTS_PER_JOB, options.faults - faults.total()))
        except (AssertionError, OSError, pa.ArrowException) as error:
            count = faults.total() + job.faults.total()
            sys.exit(f"FAILED after {count} faults, in a {kind} job: {error}\nSee {folder / LOG}")
        os.chdir(root)
        shutil.rmtree(folder)
        faults += job.faults
        by_kind[kind] += job.faults.total()
        jobs += 1
        if jobs % 10 == 0:
            print(f"{faults.total():,} faults in {jobs} jobs: {dict(by_kind)}")
    shutil.rmtree(root)
    for name, count in [*sorted(faults.items()), *((f"in {kind} jobs", by_kind[kind]) for kind in KINDS)]:
        print(f"{count:6,}  {name}")
    print(f"{faults.total():,} faults in {jobs} jobs, {sum(os.times()[:4]):.0f} CPU seconds")
    print("Every row was written exactly once, and equals that of the undisturbed run.")


if __name__ == "__main__":
    main()
