"""Files that are deleted, damaged or taken over behind a job's back never cost a row in silence."""

import errno
import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from batchgen.core.errors import Refused, Stopped
from batchgen.outputs import disk
from batchgen.outputs.store import Store
from job_helpers import (
    HERE,
    assert_complete,
    command,
    manifest_of,
    numbered,
    parquet,
    rows_of,
    run,
    shards_of,
    wait_for,
    write,
)
from stand_in import StandIn

PROMPTS = numbered(120, bad_every=50)


@pytest.fixture(autouse=True)
def source(scratch_folder, small_shards, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    parquet({"prompt": PROMPTS})


def midway(action):
    """Return an engine that calls `action` once its first rows have been written."""

    class Interrupted(StandIn):
        def stream(self, *arguments):
            for step, results in enumerate(super().stream(*arguments)):
                if step == 5:
                    wait_for(lambda: len(shards_of()) > 2)
                    action()
                yield results

    return Interrupted


def snapshot(folder="out"):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("options", [{}, {"part": "1/1"}, {"mirror": "mirror"}])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"ARROW1")])
def test_a_shard_lost_during_the_run_is_noticed_and_redone(harm, options):
    with pytest.raises(Stopped, match="of its 120 rows written; the same command"):
        run("in.parquet", midway(lambda: harm(shards_of()[1])), **options)
    assert manifest_of()["state"] == "stopped"
    run("in.parquet", mirror=options.get("mirror"))
    assert_complete(PROMPTS)


def test_a_shard_copied_during_the_run_is_noticed():
    with pytest.raises(Stopped, match=r"000000-00099\.arrow cannot be used: it repeats rows"):
        run("in.parquet", midway(lambda: shutil.copy(shards_of()[1], "out/data/000000-00099.arrow")))
    assert manifest_of()["state"] == "stopped"


def test_a_shard_deleted_from_the_mirror_during_the_run_is_copied_again():
    def delete():
        wait_for(lambda: len(shards_of("mirror")) > 1)
        shards_of("mirror")[1].unlink()

    run("in.parquet", midway(delete), mirror="mirror")
    assert_complete(PROMPTS, "mirror")


def test_a_flipped_bit_in_a_mirror_on_a_disk_is_mended():
    run("in.parquet", mirror="mirror")
    content = shards_of("mirror")[1].read_bytes()
    shards_of("mirror")[1].write_bytes(bytes([*content[:900], content[900] ^ 1, *content[901:]]))
    assert run("in.parquet", mirror="mirror").said("its checksum is wrong")
    assert shards_of("mirror")[1].read_bytes() == content


@pytest.fixture(params=[errno.ENOLCK, errno.ENOSYS])
def no_locks(request, monkeypatch):
    def unsupported(*arguments):
        raise OSError(request.param, "no")

    monkeypatch.setattr("fcntl.flock", unsupported)


@pytest.mark.parametrize("first", [{}, {"part": "1/1"}, {"mirror": "mirror"}])
def test_without_locks_an_overwrite_stops_the_running_job(first, no_locks):
    others = [f"other {at}" for at in range(30)]
    parquet({"prompt": others}, "other.parquet")
    with pytest.raises(Stopped, match="another command has taken over"):
        run("in.parquet", midway(lambda: run("other.parquet", overwrite=True)), **first)
    assert_complete(others)


def test_without_locks_a_second_run_of_the_job_takes_it_over(no_locks):
    with pytest.raises(Stopped, match="another command has taken over"):
        run("in.parquet", midway(lambda: run("in.parquet")))
    assert_complete(PROMPTS)


def test_without_locks_a_job_that_was_replaced_while_it_started_is_refused(no_locks, monkeypatch):
    run("in.parquet", limit=10)
    resume = Store.resume

    def late(store, manifest):
        run("in.parquet", overwrite=True, n=2)
        resume(store, manifest)

    monkeypatch.setattr(Store, "resume", late)
    with pytest.raises(Refused, match="another process has just begun"):
        run("in.parquet")
    assert {len(row["completions"]) for row in rows_of()} == {0, 2}


def test_a_revoked_run_cannot_delete_shards():
    run("in.parquet")
    scratch = disk.make_scratch(Path("out"))
    run("in.parquet")
    with pytest.raises(disk.Revoked):
        disk.delete(shards_of()[1], scratch)
    assert_complete(PROMPTS)


def test_a_job_whose_folder_was_deleted_does_not_write_into_its_successor():
    def start_again():
        shutil.rmtree("out")  # and with it the lock
        run("in.parquet", limit=7)

    with pytest.raises(Stopped, match="taken over the output folder, or it has been deleted"):
        run("in.parquet", midway(start_again))
    assert_complete(PROMPTS[:7])


@pytest.mark.parametrize("folder", ["out", "mirror"])
def test_a_shard_of_another_job_is_neither_counted_nor_deleted(folder, capsys):
    run("in.parquet", limit=50, mirror="mirror")
    run("in.parquet", output="other", seed=1)
    stranger = Path(shutil.copy(shards_of("other")[-1], f"{folder}/data"))
    with pytest.raises(Refused, match=f"{stranger.name}.* belongs to another job"):
        run("in.parquet", mirror="mirror")
    assert stranger.exists()
    assert command("export", folder, "rows.parquet") == 0
    assert f"{stranger.name} belongs to another job" in capsys.readouterr().err
    assert pq.read_table("rows.parquet")["row_index"].to_pylist() == [*range(50)]


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("content", [None, "", '{"format_version": 1}'])
def test_rows_are_exported_without_a_manifest(content, format, capsys):
    run("in.parquet", format=format)
    expected = rows_of(format=format)
    os.unlink("out/_job.json") if content is None else write("out/_job.json", content)
    assert command("export", "out", "rows.parquet") == command("show", "out") == 0
    assert pq.read_table("rows.parquet").to_pylist() == expected
    for printed in capsys.readouterr():
        assert sum("_job.json is " in line for line in printed.splitlines()) == 1
    before = snapshot()
    with pytest.raises(Refused, match="restore it, or save the rows with `batchgen export`"):
        run("in.parquet", format=format)
    assert snapshot() == before


def test_the_shards_of_the_first_release_are_exported_without_a_manifest():
    shutil.copytree(HERE / "outputs/format_1/output/data", "out/data")
    assert command("export", "out", "rows.parquet") == 0
    assert pq.read_table("rows.parquet").to_pylist() == rows_of()


@pytest.mark.parametrize("folder", ["out", "mirror"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: write(path, "{")])
def test_a_lost_manifest_is_restored_from_the_other_side(folder, harm):
    run("in.parquet", mirror="mirror", limit=60)
    harm(f"{folder}/_job.json")
    assert [row.index for row in run("in.parquet", mirror="mirror").rows] == [*range(60, 120)]
    assert_complete(PROMPTS)
    assert_complete(PROMPTS, "mirror")


def test_the_manifest_of_another_jobs_mirror_does_not_replace_a_lost_one():
    run("in.parquet", output="other", mirror="mirror")
    run("in.parquet")
    os.unlink("out/_job.json")
    with pytest.raises(Refused, match=r"_job\.json is missing"):
        run("in.parquet", mirror="mirror")


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places_in(value[key], (*path, key))


def test_no_wrong_type_in_a_manifest_gives_a_traceback_or_costs_a_row(capsys):
    run("in.parquet", limit=3)
    good, shards = Path("out/_job.json").read_text(), snapshot("out/data")
    for path in filter(None, places_in(json.loads(good))):
        if path[0] == "stats" and path[1:] not in ((), ("rows",)):
            continue
        manifest = holder = json.loads(good)
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = "x" if isinstance(holder[path[-1]], list | int | float) else [1]
        write("out/_job.json", json.dumps(manifest))
        assert command("show", "out") == 0, path
        assert "row 2\n" in capsys.readouterr().out, path
        try:
            run("in.parquet", limit=3, max_tokens=256)  # stating a default has the settings compared
        except Refused as refusal:
            assert "\n" not in str(refusal)
        assert snapshot("out/data") == shards, path


@pytest.fixture(params=["read-only", "full"])
def unwritable(request, monkeypatch):
    """Return a function that makes every write fail. Permissions would not stop a test that runs as root."""

    def fail(*arguments, **keywords):
        raise OSError(errno.EROFS if request.param == "read-only" else errno.ENOSPC, "injected")

    def start():
        mkdir = os.mkdir
        monkeypatch.setattr(os, "mkdir", lambda path, *mode: mkdir(path) if os.path.exists(path) else fail())
        monkeypatch.setattr(Path, "write_bytes", fail)
        monkeypatch.setattr(Path, "touch", fail)
        if request.param == "read-only":
            monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
            monkeypatch.setattr(disk, "locked", fail)

    return start


@pytest.mark.parametrize("flags", [[], ["--part", "1/2"], ["--workers", "2"], ["--max-tokens", "256"]])
def test_a_finished_job_needs_no_writing(flags, unwritable, capsys):
    run("in.parquet")
    before = snapshot()
    unwritable()
    assert command("run", "in.parquet", "-o", "out", *flags) == 0
    assert "already finished" in capsys.readouterr().err
    assert snapshot() == before


@pytest.mark.parametrize("options", [{}, {"limit": 60, "retry_errors": True}])
def test_an_unfinished_job_that_cannot_write_ends_before_loading_the_model(options, unwritable):
    class Unloadable(StandIn):
        load = None

    run("in.parquet", limit=60)
    unwritable()
    with pytest.raises((Refused, Stopped), match=r"cannot write to out: (.* is read-only|No space left)"):
        run("in.parquet", Unloadable, **options)
