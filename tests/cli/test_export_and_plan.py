"""The commands that look at a job, before it runs and after."""

import csv
import datetime
import json
import os
from pathlib import Path

import polars
import pytest

from batchgen.cli import plan
from batchgen.outputs import reader
from job_helpers import Watch, command, jsonl, numbered, parquet, rows_of, run, shards_of
from stand_in import text_for

READERS = {
    "parquet": polars.read_parquet,
    "arrow": polars.read_ipc,
    "jsonl": polars.read_ndjson,
    "csv": polars.read_csv,
}


def cells(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("format", ["arrow", "parquet"])
@pytest.mark.parametrize("suffix", READERS)
def test_export_restores_input_order(suffix, format, small_shards, monkeypatch):
    monkeypatch.setattr(reader, "_WINDOW_BYTES", 2000)
    run(parquet({"prompt": numbered(170, bad_every=30)}), n=2, format=format)
    assert command("export", "out", f"all.{suffix}") == 0
    rows = READERS[suffix](f"all.{suffix}").to_dicts()
    if suffix == "csv":
        rows = [
            {**row, "prompt": row["prompt"] or "", "completions": json.loads(row["completions"])}
            for row in rows
        ]
    assert rows == rows_of(format=format)


def test_a_flat_export_has_a_row_for_each_completion():
    run(jsonl([{"prompt": "a", "score": 5}, {"prompt": "", "score": 6}]), n=2, beam=2)
    assert command("export", "out", "flat.parquet", "--flat") == 0
    flat = polars.read_parquet("flat.parquet")
    assert flat.select(
        "row_index", "completion_index", "completion", "score", "input_score", "error_code"
    ).rows() == [
        (0, 0, text_for(0, "a", 0), -0.5, 5, None),
        (0, 1, text_for(0, "a", 1), -0.5, 5, None),
        (1, None, None, None, 6, "empty"),
    ]


def test_json_lines_get_the_inputs_values_back():
    rows = [{"prompt": "a\u2028b", "mixed": 1}, {"prompt": "é", "mixed": {"a": "1"}}]
    odd = {"prompt": ["c"], "day": [datetime.date(2024, 1, 2)], "blob": [b"\xff"], "x": [[float("nan")]]}
    run([jsonl(rows), parquet(odd)])
    command("export", "out", "all.jsonl")
    *back, last = [json.loads(line) for line in Path("all.jsonl").read_text("utf-8").splitlines()]
    assert [{name: row[name] for name in rows[0]} for row in back] == rows
    assert (last["day"], last["blob"], last["x"]) == ("2024-01-02", "/w==", [None])


def test_a_csv_export_runs_no_formula():
    risky, safe = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", " =1"], ["-5", "+1.5e3", "a=b", 'x,"y"\nz']
    run(parquet({"prompt": risky + safe, "=name": [-1.5] * 10}))
    command("export", "out", "guarded.csv")
    assert [row["prompt"] for row in cells("guarded.csv")] == [f"'{text}" for text in risky] + safe
    assert cells("guarded.csv")[0]["'=name"] == "-1.5"
    command("export", "out", "raw.csv", "--raw")
    assert [row["prompt"] for row in cells("raw.csv")] == risky + safe


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a.xlsx"], "must end in"),
        (["a.jsonl", "--raw"], "only for a CSV"),
        (["in.jsonl"], "--overwrite"),
        (["out/data/a.arrow"], "shard"),
        (["out/all.arrow"], "outside out"),
        (["out/exports/all.csv"], "outside out"),
    ],
)
def test_an_export_that_is_refused(arguments, words, capsys):
    run(jsonl([{"prompt": "a"}]))
    assert command("export", "out", *arguments) == 2
    assert words in capsys.readouterr().err
    assert Path("in.jsonl").read_text() == '{"prompt": "a"}\n'


def test_export_says_what_is_missing(small_shards, capsys):
    run(parquet({"prompt": numbered(120)}))
    victim = shards_of()[-1]
    victim.write_bytes(victim.read_bytes().replace(b"prompt 1", b"prompt 9"))
    assert command("export", "out", "some.csv") == 0
    missing = 120 - len(cells("some.csv"))
    printed = capsys.readouterr().err
    assert f"{missing} rows are missing" in printed
    assert f"{victim.name} is damaged" in printed


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_job_of_no_rows_exports_its_columns(suffix):
    run(jsonl([{"prompt": "a"}]), limit=0)
    assert command("export", "out", f"none.{suffix}", "--flat") == 0
    assert READERS[suffix](f"none.{suffix}").columns[:3] == ["prompt", "row_index", "completion_index"]


def test_plan_shows_prompts_counts_and_time_and_writes_nothing(capsys):
    watch = Watch()
    name = jsonl([{"text": "ab"}] * 97 + [{"text": None}, {"text": "x" * 3000}, {"text": "\x1b"}])
    assert command("plan", name, "--template", "Q: {text}\nA:", "--n", 2, engine=watch) == 0
    printed = capsys.readouterr().out
    for words in (
        "row 0 as the model sees it, 8 tokens:\n  | <user>Q: ab\n  | A:\n",
        "2 of 100 rows would fail",
        "1 with empty, such as row 97",
        "1 with too_long, such as row 98",
        "prompt tokens: 783 in all, 8 at the median, 8 at most",
        f"output tokens: up to {98 * 2 * 256:,}",
        "1 MiB of weights",
        "from a trial of 32 rows",
    ):
        assert words in printed
    assert watch.rows[-1].index > 90
    assert os.listdir() == [name]


def test_plan_catches_a_wrong_template_and_can_do_without_weights(capsys):
    watch = Watch()
    assert command("plan", jsonl([{"text": "a"}]), "--template", "{txet}", engine=watch) == 2
    assert watch.engines == []
    assert command("plan", "in.jsonl", "--no-trial", engine=watch) == 0
    assert not watch.engines[0].loaded
    assert "time:" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("limit", "expected"), [(99, "32 rows for 4.0 s on cpu"), (1.5, "as the trial was cut off")]
)
def test_plans_estimates_scale_to_the_whole_input(limit, expected, monkeypatch):
    """On a clock that makes each step of 8 rows take a second."""
    watch = Watch()
    monkeypatch.setattr(plan, "TOKENIZED_ROWS", 100)
    monkeypatch.setattr(plan, "TRIAL_SECONDS", limit)
    monkeypatch.setattr(plan, "monotonic", lambda: watch.engines[0].counters.steps)
    lines = list(plan.plan(parquet({"prompt": ["abc"] * 1000}), make_engine=watch, max_tokens=2))
    assert "counts are estimated from 100 evenly spaced rows" in lines
    assert "prompt tokens: 3,000 in all, 3 at the median, 3 at most" in lines
    assert lines[-1].startswith("time: about 2 min 5 s")
    assert lines[-1].endswith(expected)
