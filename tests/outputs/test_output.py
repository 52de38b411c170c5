"""Tests the stored format: its columns, its JSON Schemas, and that other libraries can open it."""

import datetime
import decimal
import json
import shutil

import jsonschema
import numpy as np
import polars
import pyarrow as pa
import pytest

from batchgen.cli import schemas
from batchgen.core.errors import Refused
from batchgen.outputs.reader import Output
from job_helpers import (
    HERE,
    ROOT,
    assert_complete,
    jsonl,
    manifest_of,
    numbered,
    parquet,
    rows_of,
    run,
    shards_of,
    table_of,
)
from stand_in import StandIn, text_for

RESULT_COLUMNS = ["row_index", "prompt_tokens", "completion", "completions", "error", "error_code"]
ALWAYS = ["text", "token_ids", "logprob", "finish_reason", "stop"]


def schema(name):
    return json.loads((ROOT / "schemas" / f"{name}.schema.json").read_text())


def test_a_row_has_the_inputs_columns_and_ours():
    run(jsonl([{"id": 7, "prompt": "hi"}, {"id": 8, "prompt": ""}]), n=2)
    good, bad = rows_of()
    assert list(good) == ["id", "prompt", *RESULT_COLUMNS]
    assert (good["id"], good["prompt_tokens"], good["completion"]) == (7, 2, text_for(0, "hi"))
    assert good["completions"][1] == dict(
        zip(ALWAYS, [text_for(0, "hi", 1), [65, 90], -1.0, "stop", None], strict=True)
    )
    assert [bad[name] for name in ["id", *RESULT_COLUMNS]] == [
        8,
        1,
        0,
        None,
        [],
        "the prompt is empty",
        "empty",
    ]


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({}, []),
        ({"beam": 2}, ["score"]),
        ({"logprobs": 0}, ["token_logprobs", "top_logprobs"]),
        ({"turns": "turns"}, ["turn"]),
        ({"row_options": "own"}, ["score", "token_logprobs", "top_logprobs"]),
    ],
)
def test_optional_fields_come_with_their_options(options, more):
    run(jsonl([{"prompt": "a", "turns": ["b", "c"], "own": {"logprobs": 2}}]), **options)
    assert list(rows_of()[0]["completions"][0]) == ALWAYS + more
    jsonschema.validate(rows_of()[0], schema("shard"))
    jsonschema.validate(manifest_of(), schema("manifest"))


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_other_libraries_open_the_output(format, small_shards, tmp_path):
    import datasets

    prompts = numbered(130, bad_every=50)
    run(parquet({"prompt": prompts}), format=format, logprobs=1)
    assert_complete(prompts, format=format)
    expected = rows_of(format=format)
    loaded = datasets.load_dataset("out", split="train", cache_dir=tmp_path / "cache")
    assert sorted(loaded, key=lambda row: row["row_index"]) == expected
    read = polars.read_ipc if format == "arrow" else polars.read_parquet
    assert read(f"out/data/*.{format}").sort("row_index").to_dicts() == expected


def test_readers_find_the_schema_before_the_first_row():
    class ReadsEarly(StandIn):
        def stream(self, *arguments):
            self.early = table_of()
            return super().stream(*arguments)

    early = run(jsonl([{"prompt": "a"}]), ReadsEarly).engines[0].early
    assert len(early) == 0
    assert early.schema == table_of().schema


def test_a_shard_holds_one_range_and_either_good_or_failed_rows(small_shards):
    run(parquet({"prompt": numbered(200, bad_every=9)}))
    tables = [(path, pa.ipc.open_file(path).read_all()) for path in shards_of()[1:]]
    assert len(tables) > 8
    for path, table in tables:
        assert {index // 50 for index in table["row_index"].to_pylist()} == {int(path.name[:6])}
        assert table["error"].null_count in (0, len(table))


def test_a_late_first_error_has_the_same_schema():
    prompts = [*numbered(5000), ""]
    run(parquet({"prompt": prompts}))
    assert_complete(prompts)
    first, *others = [pa.ipc.open_file(path).schema for path in shards_of()]
    assert all(other == first for other in others)


def test_stats_are_the_sums_of_the_rows(small_shards):
    watch = run(parquet({"prompt": numbered(120, bad_every=40)}), n=3)
    stats = watch.finished.stats
    assert stats == manifest_of()["stats"]
    assert (stats["rows"], stats["errors"], stats["output_tokens"]) == (120, 3, 117 * 3 * 2)
    assert stats["prompt_tokens"] == stats["prompt_tokens_computed"] == 117 * 8
    assert stats["seconds"] > 0
    assert {"preemptions", "kv_utilization", "kv_saved_by_sharing"} <= stats.keys()


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_columns_of_any_type_pass_through(format):
    columns = {
        "prompt": pa.array(["a", "b", "c"], pa.string_view()),
        "label": pa.array(["x", "y", None]).dictionary_encode(),
        "labels": pa.array([["x"], [], None], pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        "when": pa.array([0, 1, None], pa.timestamp("ms", "Asia/Tokyo")),
        "day": [datetime.date(2024, 1, 2), None, None],
        "price": [decimal.Decimal("1.10"), None, decimal.Decimal("-3.00")],
        "blob": [b"\xff\x00", b"", None],
        "big": pa.array([2**64 - 1, 0, None], pa.uint64()),
        "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        "vector": pa.array([[1.5, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "nested": [{"a": [{"b": 1}]}, None, {"a": None}],
        "nothing": pa.nulls(3),
    }
    run(parquet(columns), format=format)
    for table in (table_of(format=format), pa.concat_tables(Output.read("out").in_order())):
        assert table.select(list(columns)).to_pylist() == pa.table(columns).to_pylist()


def test_an_input_column_with_a_result_columns_name_is_renamed():
    run(jsonl([{"prompt": "a", "error": 1, "input_error": 2, "completion": 3}]))
    row = rows_of()[0]
    assert (row["input_input_error"], row["input_error"], row["input_completion"]) == (1, 2, 3)
    assert row["error"] is None


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"keep": ["b"]}, ["b"]), ({"drop": "a"}, ["prompt", "b"]), ({"drop": ["a", "b", "prompt"]}, [])],
)
def test_keep_and_drop(options, kept):
    run(parquet({"prompt": ["p", "q"], "a": [1, 2], "b": [3, 4]}), **options)
    assert table_of().column_names == kept + RESULT_COLUMNS
    assert table_of()["completion"].to_pylist() == [text_for(0, "p"), text_for(1, "q")]


def test_keeping_an_unknown_column_is_refused():
    with pytest.raises(Refused, match="did you mean 'label'"):
        run(parquet({"prompt": ["p"], "label": [1]}), keep="lable")


def test_the_schemas_folder_is_current():
    assert {path.name: path.read_text() for path in (ROOT / "schemas").iterdir()} == schemas.generate()


def test_the_schemas_reject_what_is_wrong():
    run(jsonl([{"prompt": "a"}]))
    wrong = {"shard": {**rows_of()[0], "row_index": None}, "manifest": {**manifest_of(), "state": "odd"}}
    for name, value in {**wrong, "job": {"max_tokenz": 1}}.items():
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(value, schema(name))


def test_a_job_stored_in_format_1_resumes():
    """The folder was written by the first release, with --limit 4. Never write it again."""
    shutil.copytree(HERE / "outputs/format_1", "stored")
    watch = run("stored/in.jsonl", output="stored/output", n=2, seed=5)
    assert [row.index for row in watch.rows] == [4, 5]
    assert watch.engines[0].today == datetime.date.fromisoformat(
        manifest_of(HERE / "outputs/format_1/output")["today"]
    )
    assert_complete(numbered(6, bad_every=100), "stored/output")


def test_types_that_only_arrow_has_pass_through_or_are_refused_at_the_start():
    columns = {
        "prompt": ["a", ""],
        "union": pa.UnionArray.from_sparse(
            pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]
        ),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8.0).reshape(2, 2, 2)),
        "runs": pa.RunEndEncodedArray.from_arrays([2], ["a"]),
        "map": pa.array([[("a", "x")], None], pa.map_(pa.string_view(), pa.string_view())),
    }
    table = pa.table(columns)
    with pa.ipc.new_file("in.arrow", table.schema) as writer:
        writer.write_table(table)
    run("in.arrow")
    assert table_of().select(list(columns)).to_pylist() == table.to_pylist()
    with pytest.raises(Refused, match="--drop it"):
        run("in.arrow", output="other", format="parquet")
