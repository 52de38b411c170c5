"""A mirror holds the whole job, and a new machine resumes from it."""

import shutil
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from batchgen.core.errors import Refused, Stopped
from job_helpers import assert_complete, numbered, parquet, rows_of, run, shards_of, wait_for
from stand_in import StandIn

PROMPTS = numbered(150, bad_every=40)


@pytest.fixture(autouse=True)
def source(scratch_folder, small_shards):
    parquet({"prompt": PROMPTS})


@pytest.fixture
def url(tmp_path):
    return f"memory://{tmp_path.name}"


def fetched(url):
    shutil.rmtree("copy", ignore_errors=True)
    fsspec.filesystem("memory").get(url, "copy", recursive=True)
    return "copy"


def test_a_new_machine_resumes_from_the_mirror(url):
    run("in.parquet", mirror=url, limit=100)
    shutil.rmtree("out")
    with pytest.raises(Refused, match="--seed"):
        run("in.parquet", mirror=url, seed=1)
    assert not Path("out").exists()
    assert [row.index for row in run("in.parquet", mirror=url).rows] == list(range(100, 150))
    assert_complete(PROMPTS)
    assert_complete(PROMPTS, fetched(url))


def test_shards_are_copied_while_the_job_runs():
    class WaitsForUploads(StandIn):
        def stream(self, *arguments):
            yield from super().stream(*arguments)
            wait_for(lambda: len(shards_of("mirror")) > 2)

    run("in.parquet", WaitsForUploads, mirror="mirror")
    assert_complete(PROMPTS, "mirror")


@pytest.mark.parametrize("failures", [3, 10**9])
def test_a_failed_upload_is_retried_and_reported_if_it_stays_failed(failures, url):
    left, upload = iter(range(failures)), MemoryFileSystem.pipe_file

    def flaky(*arguments, **keywords):
        if next(left, None) is not None:
            raise ConnectionError("the bucket is away")
        return upload(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MemoryFileSystem, "pipe_file", flaky)
        if failures == 3:
            run("in.parquet", mirror=url)
            assert_complete(PROMPTS, fetched(url))
        else:
            with pytest.raises(Stopped, match=f"{url}: the bucket is away"):
                run("in.parquet", mirror=url)
    assert_complete(PROMPTS)
    assert run("in.parquet", mirror=url).engines == []
    assert_complete(PROMPTS, fetched(url))


def test_a_damaged_shard_is_restored_from_the_other_side():
    run("in.parquet", mirror="mirror")
    shards_of("out")[1].write_bytes(b"torn")
    shards_of("mirror")[2].write_bytes(b"torn")
    assert run("in.parquet", mirror="mirror").engines == []
    assert_complete(PROMPTS, "mirror")
    shutil.rmtree("out")
    shards_of("mirror")[2].write_bytes(b"torn")
    assert run("in.parquet", mirror="mirror").rows
    assert_complete(PROMPTS)
    assert_complete(PROMPTS, "mirror")


@pytest.mark.parametrize("mirror_during_retry", ["mirror", None])
def test_retried_rows_do_not_come_back_from_the_mirror(mirror_during_retry):
    run("in.parquet", mirror="mirror", max_length=7, limit=90)
    run("in.parquet", mirror=mirror_during_retry, retry_errors=True)
    assert run("in.parquet", mirror="mirror").engines == []
    assert_complete(PROMPTS)
    assert_complete(PROMPTS, "mirror")


def test_two_machines_that_took_turns_leave_one_job():
    class Other(StandIn):
        def answer(self, row, *settings):
            return replace(super().answer(row, *settings), prompt_tokens=1)

    run("in.parquet", mirror="mirror", limit=10)
    run("in.parquet", limit=20)
    run("in.parquet", Other, mirror="mirror", output="elsewhere", limit=20)
    assert [path.name for path in shards_of()] == [path.name for path in shards_of("mirror")]
    run("in.parquet", mirror="mirror")
    assert_complete(PROMPTS)
    assert rows_of("mirror") == rows_of()


def test_another_jobs_mirror_is_refused_unless_overwritten():
    run("in.parquet", mirror="mirror", output="other", n=2)
    run("in.parquet", limit=5)
    with pytest.raises(Refused, match="holds another job"):
        run("in.parquet", mirror="mirror")
    with pytest.raises(Refused, match="outside the output"):
        run("in.parquet", mirror="out/copy")
    run("in.parquet", mirror="mirror", overwrite=True, limit=5)
    assert_complete(PROMPTS[:5], "mirror")


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("limits", [(4,), (4, 6), (6,)])
@pytest.mark.parametrize("last", ["f", ""])
def test_a_result_in_the_mirror_replaces_a_local_failure(last, limits, format):
    """The first machine may have gone on alone, so that names and good rows clash too."""
    prompts = ["a", "b", "c", "x" * 3000, "e", last]
    parquet({"prompt": prompts})
    run("in.parquet", mirror="mirror", format=format, limit=2)
    for limit in limits:
        run("in.parquet", format=format, limit=limit)
    run("in.parquet", mirror="mirror", format=format, output="other", retry_errors=True, truncate="left")
    assert {row.index for row in run("in.parquet", mirror="mirror", format=format).rows} <= {5}
    assert_complete(prompts, format=format)
    assert_complete(prompts, "mirror", format)


def test_a_retry_on_another_machine_is_kept():
    prompts = ["a", "x" * 3000, ""]
    run(parquet({"prompt": prompts}), mirror="mirror")
    run("in.parquet", mirror="mirror", output="other", retry_errors=True, truncate="left")
    assert run("in.parquet", mirror="mirror").engines == []
    assert_complete(prompts)
    assert_complete(prompts, "mirror")
