"""`--part`: slices of one job, which share an output and nothing else."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from pathlib import Path

import pytest

from batchgen.core.errors import Refused, Stopped
from batchgen.core.options import ScaleOptions
from batchgen.inputs import row_sizes
from batchgen.job import reader
from batchgen.outputs import shard_index, shards
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.shard_index import ShardIndex
from job_helpers import assert_complete, command, jsonl, manifest_of, numbered, parquet, run, shards_of, spawn
from stand_in import StandIn


def together(*jobs):
    """Runs jobs on threads. All have loaded their engines before any of them begins the output."""
    barrier = threading.Barrier(len(jobs))

    def start(options):
        met = []

        class Meeting(options.pop("engine", StandIn)):
            def load(self):
                super().load()
                met or met.append(barrier.wait(60))

        return run("in.parquet", Meeting, **options)

    with ThreadPoolExecutor(len(jobs)) as threads:
        return [threads.submit(start, options) for options in jobs]


@pytest.mark.parametrize("rows", [0, 2, 100])
def test_parts_cover_a_job_once(rows):
    assert [row for part in range(1, 8) for row in ScaleOptions(part=f"{part}/7").span(rows)] == [
        *range(rows)
    ]


def test_three_processes_at_once():
    prompts = numbered(900, bad_every=50)
    name = parquet({"prompt": prompts})
    parts = [spawn("run", name, "-o", "out", "--part", f"{part}/3", pause=0.02) for part in range(3)]
    said = [part.communicate()[1] for part in parts]
    assert [part.returncode for part in parts] == [0, 0, 0], said
    assert_complete(prompts)


@pytest.mark.parametrize("has_locks", [True, False])
def test_parts_that_begin_together_and_even_overlap(has_locks, small_shards, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "no")

    if not has_locks:
        monkeypatch.setattr("fcntl.flock", unsupported)
    prompts = numbered(400, bad_every=30)
    parquet({"prompt": prompts})
    for part in together(*({"part": part} for part in ("1/3", "2/3", "3/3", "2/3", "1/2"))):
        part.result()
    assert_complete(prompts)
    assert sum(not shards.inspect(path, verify=True)[0].stats["rows"] for path in shards_of()) == 1


def test_parts_that_begin_together_settle_on_one_date_and_dtype():
    def machine(day, dtype):
        class Platform(StandIn):
            def __init__(self, options, *, today=None):
                options = replace(options, dtype=dtype) if options.dtype == "auto" else options
                super().__init__(options, today=today or date(2030, 1, day))

        return Platform

    parquet({"prompt": numbered(20)})
    parts = together(
        {"part": "1/2", "engine": machine(1, "float32")}, {"part": "2/2", "engine": machine(2, "bfloat16")}
    )
    used = [engine for part in parts for engine in part.result().engines if engine.seen]
    stored = manifest_of()
    assert [(each.today.isoformat(), each.dtype) for each in used] == [
        (stored["today"], stored["settings"]["dtype"])
    ] * 2
    assert_complete(numbered(20))


def test_of_parts_that_begin_together_with_other_settings_one_is_refused():
    parquet({"prompt": numbered(20)})
    parts = together({"part": "1/2", "seed": 1}, {"part": "2/2", "seed": 2})
    [refusal] = [part.exception() for part in parts if part.exception()]
    assert isinstance(refusal, Refused)
    assert "--seed was" in str(refusal)
    assert manifest_of()["stats"]["rows"] == 10


def test_show_and_export_name_the_missing_rows_and_any_run_fills_them(small_shards, capsys):
    prompts = numbered(500)
    flags = [parquet({"prompt": prompts}), "-o", "out"]
    for part in ("1/5", "4/5"):
        assert command("run", *flags, "--part", part) == 0
    capsys.readouterr()
    assert command("show", "out") == command("export", "out", "some.csv") == 0
    for printed in capsys.readouterr():
        assert "300 rows are missing: 100-299, 400-499\n" in printed
    again = run("in.parquet", part="4/5")
    assert again.said("part 4/5 is already finished")
    assert not again.engines
    assert [row.index for row in run("in.parquet", part="0/5").rows] == [*range(400, 500)]
    assert [row.index for row in run("in.parquet").rows] == [*range(100, 300)]
    assert_complete(prompts)


def test_a_running_part_is_shown_as_running_and_keeps_a_whole_run_out(capsys):
    class Visited(StandIn):
        def stream(self, *arguments):
            assert command("show", "out") == 0
            assert command("run", "in.parquet", "-o", "out", "--overwrite") == 2
            return super().stream(*arguments)

    run(parquet({"prompt": numbered(10)}), Visited, part="1/2")
    assert "out: running" in capsys.readouterr().out


def test_a_damaged_shard_stops_only_its_own_part(small_shards):
    prompts = numbered(200)
    run(parquet({"prompt": prompts}), part="1/2")
    shards_of()[-1].write_bytes(b"ARROW1")
    with pytest.raises(Refused, match="damaged"):
        run("in.parquet", part="1/2")
    run("in.parquet", part="2/2")
    run("in.parquet")
    assert_complete(prompts)


def test_each_part_has_its_own_alarm():
    parquet({"prompt": [""] * 400})
    for part in ("1/2", "2/2"):
        with pytest.raises(Stopped, match="of the first 200 rows failed"):
            run("in.parquet", part=part)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        *((["--part", part], "--part must be I/N") for part in ("3/2", "0/0", "1", "a/b", "1/2/3")),
        (["--part", "1/2", "--overwrite"], "cannot be used with --part"),
        (["--part", "1/2", "--retry-errors"], "cannot be used with --part"),
        (["--part", "1/2", "--mirror", "copy"], "cannot be used with --part"),
        (["--workers", "0"], "at least 1"),
        (["--workers", "2", "--device", "cuda:1"], "CUDA_VISIBLE_DEVICES"),
        (["--ray-address", "auto"], "needs --workers"),
        (["--workers", "2", "--ray-address", "ray://127.0.0.1:1"], "HOST:PORT"),
    ],
)
def test_refusals(flags, words, capsys):
    assert command("run", jsonl([{"prompt": "a"}]), *flags, engine=None) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
    assert os.listdir() == ["in.jsonl"]


def test_several_writers_are_refused_without_hard_links(monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.EPERM, "no")

    monkeypatch.setattr(os, "link", unsupported)
    with pytest.raises(Refused, match="hard links"):
        run(jsonl([{"prompt": "a"}]), part="1/2")


def test_a_listing_that_misses_a_shard_causes_no_duplicate(small_shards, monkeypatch):
    run(parquet({"prompt": numbered(50)}))
    _, first, _ = shards_of()
    manifest, listed = Manifest.read(Path("out")), shard_index.shard_names
    monkeypatch.setattr(
        shard_index, "shard_names", lambda at: [each for each in listed(at) if each != first.name]
    )
    assert ShardIndex(Path("out"), manifest).publish(shards.load(first, manifest.schema), {}) is None


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_rows_are_found_far_into_the_input(kind, small_shards, monkeypatch):
    monkeypatch.setattr(reader, "_MIN_ROWS_TO_SEEK", 20)
    monkeypatch.setattr(row_sizes, "CHUNK_ROWS", 7)
    prompts = numbered(330)
    if kind == "jsonl":
        name = jsonl([{"prompt": each} for each in prompts])
    else:
        name = parquet({"prompt": prompts}, row_group_size=40)
    for part in ("2/6", "5/6", "7/33", None):
        run(name, part=part)
    assert_complete(prompts)
