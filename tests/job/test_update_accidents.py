"""An update leaves the earlier job whole until it is finished, however it is run and wherever it stops."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from test_accidents import FailingDisk

from batchgen.core.errors import BatchgenError, Refused, Stopped
from batchgen.core.options import Options
from batchgen.inputs.source import identify
from batchgen.job.definition import Job
from batchgen.job.reader import RowReader
from batchgen.outputs.partial_rows import PartialRows
from batchgen.outputs.reader import Output
from job_helpers import assert_complete, command, jsonl, manifest_of, parquet, run, write
from stand_in import StandIn

OLD = [f"prompt {at}" for at in range(60)]
NEW = [prompt + "!" * (at % 4 == 0) for at, prompt in enumerate([*OLD, "last"])]
CHANGED = [at for at in range(61) if at % 4 == 0]


@pytest.fixture(autouse=True)
def earlier_job(small_shards, scratch_folder):
    run(parquet({"prompt": OLD}), mirror="mirror")
    parquet({"prompt": NEW})


class Failing(StandIn):
    """Answers eight rows, and then fails."""

    def stream(self, *arguments):
        yield next(super().stream(*arguments))
        raise RuntimeError("lost the card")


def prompts_in(folder):
    return [each for table in Output.read(folder).in_order() for each in table["prompt"].to_pylist()]


def assert_updated(*folders, prompts=NEW):
    for folder in folders:
        assert_complete(prompts, folder)
        assert set(os.listdir(folder)) <= {".lock", "_job.json", "data"}


def test_a_disk_that_fails_for_good(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    os.rename("out", "earlier")
    seen, nth = set(), 1000
    while nth > 0:
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("earlier", "out")
        with pytest.MonkeyPatch.context() as patch:
            disk = FailingDisk(patch, nth, for_good=True)
            patch.setattr(os, "rename", disk.guarded(os.rename))
            try:
                run("in.parquet", update=True)
            except BatchgenError as error:
                assert "No space left on device" in str(error)
        prompts = prompts_in("out")
        assert prompts in (OLD, NEW)
        seen.add((prompts == NEW, os.path.exists("out/.updated")))
        run("in.parquet", update=True)
        assert_updated("out")
        # Going back from the end, try each operation of the replacement, and a few of those before it.
        nth = min(nth, disk.count + 1) - (1 if prompts == NEW else 7)
    assert seen == {(False, False), (True, True), (True, False)}


def test_a_new_machine_finishes_an_update_from_the_mirror(capsys):
    with pytest.raises(Stopped, match="lost the card"):
        run("in.parquet", Failing, update=True, mirror="mirror")
    assert_complete(OLD)
    assert_complete(OLD, "mirror")
    assert command("show", "out") == 0
    assert "an --update of this job is unfinished" in capsys.readouterr().out
    os.rename("out", "lost")
    assert len(run("in.parquet", update=True, mirror="mirror").rows) == len(CHANGED) - 8
    assert_updated("out", "mirror")
    with pytest.raises(Refused, match="holds an update of the job"):
        run("in.parquet", output="lost", update=True, mirror="mirror")


def test_a_mirror_that_missed_two_updates_catches_up():
    run("in.parquet", update=True)
    run(parquet({"prompt": NEW[:55]}), update=True)
    assert run("in.parquet", mirror="mirror").engines == []
    assert_updated("mirror", prompts=NEW[:55])


def test_an_update_that_is_given_up_for_another_is_not_paid_for_twice():
    with pytest.raises(Stopped):
        run("in.parquet", Failing, update=True, mirror="mirror")
    watch = run(parquet({"prompt": [*NEW, "more"]}), update=True, mirror="mirror")
    assert len(watch.rows) == len(CHANGED) - 8 + 1
    assert_updated("out", "mirror", prompts=[*NEW, "more"])


def test_the_last_part_to_end_replaces_the_job():
    watch = run("in.parquet", update=True, part="2/3")
    assert watch.said("keeps its earlier results until the last part")
    assert_complete(OLD)
    with ThreadPoolExecutor(2) as threads:
        others = list(threads.map(lambda part: run("in.parquet", update=True, part=part), ["1/3", "3/3"]))
    assert sorted(row.index for each in (watch, *others) for row in each.rows) == CHANGED
    assert_updated("out")
    assert manifest_of()["stats"]["rows_reused"] == 45


def test_failed_rows_are_tried_again_whether_or_not_the_job_has_changed():
    run(parquet({"prompt": [*OLD, "x" * 3000]}), update=True)
    assert [row.index for row in run("in.parquet", update=True, truncate="left").rows] == [60]
    assert_updated("out", prompts=[*OLD, "x" * 3000])

    class Unlucky(StandIn):
        def answer(self, row, options):
            return super().answer(type(row)(row.index, ""), options)

    run(parquet({"prompt": NEW}), Unlucky, update=True, truncate="left")
    assert [row.index for row in run("in.parquet", update=True, truncate="left").rows] == CHANGED
    assert_updated("out")


def test_rows_that_fail_again_do_not_stop_an_update_but_a_flood_of_new_failures_does():
    prompts = [*OLD * 4, *[""] * 100]
    run(parquet({"prompt": prompts}), overwrite=True)
    run(parquet({"prompt": [*prompts, "new"]}), update=True)
    with pytest.raises(Stopped, match="rows failed, most with empty"):
        run(parquet({"prompt": [""] * 340}), update=True)
    assert_complete([*prompts, "new"])


def test_the_rows_that_are_left_do_not_hold_their_neighbours_in_memory():
    parquet({"prompt": NEW, "large": [bytes([at]) * 100_000 for at in range(len(NEW))]})
    job = Job.open(identify(["in.parquet"]), Options(), None, print)
    reader, before = RowReader(job, PartialRows(Path("out"), 0.0)), pa.total_allocated_bytes()
    assert len(list(reader.rows([np.arange(0, len(NEW), 10)]))) == 7
    assert pa.total_allocated_bytes() - before < 10 * 100_000


def test_the_rows_of_a_damaged_shard_are_generated_again():
    Path("out/data/000001-00000.arrow").write_bytes(b"torn")
    assert run("in.parquet", output="new", reuse="out").said("000001-00000.arrow of out is damaged")
    assert_updated("new")


def test_an_update_keeps_the_date_and_the_dtype_unless_it_keeps_no_row():
    write("out/_job.json", Path("out/_job.json").read_text().replace("float32", "float16"))
    run("in.parquet", update=True)
    assert manifest_of()["settings"]["dtype"] == "float16"
    run("in.parquet", update=True, model="another")
    assert manifest_of()["settings"]["dtype"] == "float32"


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        (None, ["--update", "--limit", 5], "would drop rows"),
        (None, ["--update", "--overwrite"], "cannot be used together"),
        (None, ["--reuse", "./out"], "own output"),
        (None, ["--overwrite", "--mirror", "mirror", "--reuse", "mirror/"], "own output"),
        (None, ["--update", "--reuse", "absent"], "absent is not the output of a job"),
        (None, ["--update", "--key", "id"], "--key"),
        ([7, 8, "7"], ["--update", "--key", "id"], "rows 0 and 2 have the same 'id'"),
        ([7, None], ["--update", "--key", "id"], "row 1 has no value"),
    ],
)
def test_a_refusal_leaves_the_job_as_it_was(rows, flags, words, capsys):
    source = jsonl({"id": each, "prompt": "a"} for each in rows) if rows else "in.parquet"
    assert command("run", source, "-o", "out", *flags) == 2
    assert words in capsys.readouterr().err.splitlines()[-1]
    assert_updated("out", prompts=OLD)
