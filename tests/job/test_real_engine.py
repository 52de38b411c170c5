"""The job layer on the real engine, with a tiny random model."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

import batchgen
from batchgen.engine.protocol import text_engine
from batchgen.job import pipeline
from job_helpers import ROOT, command, jsonl, manifest_of, rows_of


@pytest.fixture
def engine_flags(tiny_model):
    return ["--model", tiny_model, "--device", "cpu", "--dtype", "float32", "--kv-cache", "8MiB"]


def test_the_main_job_in_a_process_of_its_own(engine_flags):
    script = (
        "import atexit, sys; from batchgen import cli; "
        "heavy = {'torch', 'datasets', 'ray', 'llguidance', 'pydantic'}; "
        "atexit.register(lambda: print(*heavy & set(sys.modules))); "
        "cli.main()"
    )
    arguments = ["run", ROOT / "jobs/sample.parquet", "--n", 4, "--beam", 4, "--max-tokens", 6, *engine_flags]
    for imported in (["torch"], []):  # the second time, the job is finished
        done = subprocess.run(
            [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True
        )
        assert (done.returncode, done.stdout.split()) == (0, imported), done.stderr
        assert "8 of 8 rows, 0 failed" in done.stderr
    for row in rows_of("sample-completions"):
        scores = [each["score"] for each in row["completions"]]
        assert len(scores) == 4
        assert scores == sorted(scores, reverse=True)
    assert 0 < manifest_of("sample-completions")["stats"]["kv_saved_by_sharing"] < 1


def test_a_resumed_job_has_the_tokens_of_an_unbroken_one(tiny_model):
    name = jsonl([{"prompt": f"count to {at % 3}"} for at in range(12)])
    options = {
        "model": tiny_model,
        "device": "cpu",
        "dtype": "float32",
        "kv_cache": "8MiB",
        "n": 2,
        "max_tokens": 6,
    }
    pipeline.run(name, output="whole", **options)
    pipeline.run(name, output="parts", limit=5, **options)
    pipeline.run(name, output="parts", block_size=4, **options)
    whole, parts = (
        [[each["token_ids"] for each in row["completions"]] for row in rows_of(folder)]
        for folder in ("whole", "parts")
    )
    assert whole == parts
    assert whole[0] != whole[3]


def test_bad_rows_fail_alone_and_a_retry_can_truncate(engine_flags):
    name = jsonl([{"prompt": each} for each in ("hello", "", None, 5, "word " * 500, [1, 2, 3])])
    flags = [name, "-o", "out", "--max-tokens", 3, "--max-length", 64, *engine_flags]
    assert command("run", *flags, engine=text_engine) == 0
    assert [row["error"] is None for row in rows_of()] == [True, False, False, False, False, True]
    assert rows_of()[4]["error_code"] == "too_long"
    assert command("run", *flags, "--retry-errors", "--truncate", "left", engine=text_engine) == 0
    assert [row["error"] is None for row in rows_of()] == [True, False, False, False, True, True]


def test_an_openai_batch_file_is_planned_run_and_exported(engine_flags, capsys):
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, "n": 2, "logprobs": True}
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {
            "custom_id": "b",
            "method": "POST",
            "url": "/v1/completions",
            "body": {"prompt": "hi", "max_tokens": 2},
        },
    ]
    flags = [jsonl(lines), "-o", "out", "--ignore-eos", *engine_flags]
    assert command("plan", *flags, engine=text_engine) == 0
    assert "0 of 2 rows would fail" in capsys.readouterr().out
    assert command("run", *flags, engine=text_engine) == 0
    assert command("export", "out", "results.jsonl", engine=text_engine) == 0
    first, second = (
        json.loads(line)["response"]["body"] for line in Path("results.jsonl").read_text().splitlines()
    )
    assert [len(choice["logprobs"]["content"]) for choice in first["choices"]] == [3, 3]
    assert second["usage"]["completion_tokens"] == 2
    assert second["usage"]["prompt_tokens"] < first["usage"]["prompt_tokens"]


def test_shards_have_the_top_logprobs_that_python_returns(tiny_model):
    kinds = [{"logprobs": 3}, None, {"logprobs": 0}, {"logprobs": 1, "beam": 2, "n": 2}, {"max_tokens": -1}]
    name = jsonl([{"prompt": "count", "own": json.dumps(kind)} for kind in kinds])
    engine, decoding = {"device": "cpu", "dtype": "float32"}, {"max_tokens": 40, "ignore_eos": True}
    pipeline.run(name, output="out", model=tiny_model, row_options="own", **engine, **decoding)
    generator = batchgen.Generator(tiny_model, **engine)
    results = generator.generate(["count"] * len(kinds), row_options=kinds, **decoding)
    wanted = [[dataclasses.asdict(each)["top_logprobs"] for each in result.completions] for result in results]
    assert [len(each[0][39]) for each in (wanted[0], wanted[2], wanted[3])] == [3, 0, 1]
    assert [[each["top_logprobs"] for each in row["completions"]] for row in rows_of("out")] == wanted
