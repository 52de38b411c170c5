"""A job never deletes the user's files, and never reads its own output as input."""

import os
from pathlib import Path

import pytest

from batchgen.core.errors import Refused
from job_helpers import assert_complete, jsonl, numbered, parquet, run, shards_of, write

PROMPTS = numbered(6)
DATED = "20240101-120000.parquet"


@pytest.fixture(autouse=True)
def source(scratch_folder):
    jsonl({"prompt": each} for each in PROMPTS)


def assert_spared(path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    content = Path(parquet({"mine": [1]}, path)).read_bytes()
    with pytest.raises(Refused, match=f"{path} is named like a shard"):
        run("in.jsonl", **options)
    assert Path(path).read_bytes() == content


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("folder", ["out", "mirror"])
@pytest.mark.parametrize("name", [DATED, "000000-00007.arrow", "0000000-00001.parquet"])
def test_a_lookalike_among_a_jobs_shards_is_spared(name, folder, overwrite):
    run("in.jsonl", mirror="mirror", format="parquet")
    assert_spared(f"{folder}/data/{name}", mirror="mirror", format="parquet", overwrite=overwrite)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_lookalike_in_a_new_mirror_is_spared(overwrite):
    run("in.jsonl")
    assert_spared(f"mirror/data/{DATED}", mirror="mirror", overwrite=overwrite)


@pytest.mark.parametrize(("name", "overwrite"), [(DATED, True), ("000000-00000.parquet", False)])
def test_a_lookalike_in_a_new_output_is_spared(name, overwrite):
    assert_spared(f"out/data/{name}", overwrite=overwrite)


def test_shards_without_a_manifest_are_deleted_only_by_overwrite():
    run("in.jsonl", mirror="mirror", output="other", n=2)
    os.unlink("mirror/_job.json")
    before = [path.read_bytes() for path in shards_of("mirror")]
    run("in.jsonl")
    with pytest.raises(Refused, match="holds another job"):
        run("in.jsonl", mirror="mirror")
    assert [path.read_bytes() for path in shards_of("mirror")] == before
    write("out/_job.json", "torn")
    run("in.jsonl", mirror="mirror", overwrite=True)
    assert_complete(PROMPTS, "mirror")


@pytest.mark.parametrize("pattern", ["*", "**/*.json*"])
def test_a_glob_passes_over_the_jobs_output_and_mirror(pattern):
    run(pattern, mirror="mirror", limit=3)
    run(pattern, mirror="mirror")
    assert run(pattern, mirror="mirror").said("already finished")
    assert_complete(PROMPTS)


def test_a_glob_reads_an_earlier_job_only_if_it_is_named():
    run("in.jsonl", output="jobs/old", format="parquet")
    with pytest.raises(Refused, match="name its folder"):
        run("**/*.parquet")
    parquet({"prompt": ["new"]})
    assert run("**/*.parquet").prompts == ["new"]
    assert run("jobs/old/data/*.parquet", output="shards").prompts == PROMPTS
    assert run("jobs/*", output="jobs/new").prompts == PROMPTS
    assert run("jobs/*", output="jobs/new").said("already finished")
