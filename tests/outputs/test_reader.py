"""Reading an output back in input order, from a folder or a URL, in bounded memory."""

import os
import shutil

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.core.errors import Refused, Stopped
from batchgen.outputs import reader
from batchgen.outputs.reader import Output
from job_helpers import command, numbered, parquet, rows_of, run, shards_of, table_of
from stand_in import StandIn

PROMPTS = [f"prompt {at}" for at in range(130)]


@pytest.fixture
def url(tmp_path):
    return f"memory://{tmp_path.name}/job"


@pytest.mark.parametrize("window_bytes", [1, 1000, 1 << 20])
@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_rows_come_back_in_input_order(format, window_bytes, small_shards, monkeypatch):
    monkeypatch.setattr(reader, "_WINDOW_BYTES", window_bytes)
    monkeypatch.setattr(reader, "_MAX_HELD_BYTES", 3000)
    monkeypatch.setattr("batchgen.outputs.shards._DECODED_BYTES", window_bytes)
    parquet({"prompt": numbered(200, bad_every=9)})
    for part in ("1/4", "3/4", "4/4"):
        run("in.parquet", format=format, part=part)
    assert pa.concat_tables(Output.read("out").in_order()).to_pylist() == rows_of(format=format)


@pytest.mark.parametrize("window", [1, 400])
def test_parquet_shards_are_not_all_decoded_at_once(window, monkeypatch):
    """With a window of 400, every shard has rows from all over the input."""
    monkeypatch.setattr("batchgen.job.writer.FLUSH_ROWS", 20)
    monkeypatch.setattr(StandIn, "window", window)
    monkeypatch.setattr(reader, "_WINDOW_BYTES", 200_000)
    monkeypatch.setattr(reader, "_MAX_HELD_BYTES", 500_000)
    run(parquet({"prompt": ["a"] * 400, "image": [os.urandom(20_000) for _ in range(400)]}), format="parquet")
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() for _ in Output.read("out").in_order())
    assert peak - before < 2_000_000  # of 8 MB


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: shutil.copy(shards_of()[2], path)])
def test_a_shard_that_changes_while_it_is_read_is_named(harm, small_shards):
    run(parquet({"prompt": PROMPTS}))
    output = Output.read("out")
    harm(shards_of()[1])
    with pytest.raises(Stopped, match=r"000000-00001\.arrow of out was deleted or changed"):
        list(output.in_order())


def test_a_high_limit_on_tokens_does_not_multiply_the_shards(monkeypatch):
    monkeypatch.setattr("batchgen.job.writer.FLUSH_SECONDS", (60, 60))
    run(parquet({"prompt": numbered(300)}), n=32, max_tokens=100_000, max_length=131_072)
    assert len(shards_of()) == 2


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_url_is_shown_exported_and_read_as_an_input(url, format, small_shards, capsys):
    run(parquet({"prompt": PROMPTS}), format=format, mirror=url)
    assert command("show", url) == command("export", url, "rows.parquet") == 0
    assert f"{url}: finished, 130 of 130 rows" in capsys.readouterr().out
    assert pq.read_table("rows.parquet").to_pylist() == table_of(format=format).to_pylist()
    assert command("export", "out", f"{url}/rows.csv") == 2
    assert run(url, output="next", limit=100).prompts == PROMPTS[:100]
    # It is the same input as the folder, so a job may move from one to the other.
    assert run("out", output="next").prompts == PROMPTS[100:]


def test_an_unfinished_job_at_a_url_is_no_input(url, small_shards, capsys):
    run(parquet({"prompt": PROMPTS}), mirror=url)
    shutil.rmtree("out")
    store = fsspec.filesystem("memory")
    store.rm(f"{url}/data/000000-00001.arrow")
    with pytest.raises(Refused, match=r"lacks \d+ rows: finish it first"):
        run(url)
    store.rm(f"{url}/_job.json")
    assert command("export", url, "rows.parquet") == 0
    assert "_job.json is missing" in capsys.readouterr().err
    assert command("show", f"{url}-mistyped") == 2
    assert "is not the output of a job" in capsys.readouterr().err
