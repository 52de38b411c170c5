"""`--update` and `--reuse` on a real tiny model, held against fresh runs of the changed job."""

import json
import os
import shutil
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest

import batchgen
import job_helpers
from batchgen.cli import commands
from batchgen.core.errors import Refused
from batchgen.engine.protocol import text_engine
from batchgen.engine.text_engine import TextEngine
from batchgen.job import pipeline
from batchgen.job.reuse.sources import EarlierJob
from batchgen.outputs.reader import Output
from job_helpers import ROOT, Watch, jsonl, manifest_of, rows_of, shards_of, write

PROMPTS = [f"Say {at}." for at in range(8)]
SAMPLED = {"temperature": 1.0, "n": 2}
# With these stop strings, many of the answers end within a few tokens.
SOON_ENDING = {"temperature": 1.0, "n": 3, "stop": ["e", "t", "a"], "logprobs": 2}


def rows(prompts=PROMPTS, **columns):
    return [{"id": prompt, "prompt": prompt, **columns} for prompt in prompts]


@cache
def _engine(options):
    engine = text_engine(options)
    engine.close = lambda: None
    return engine


def shared_engine(options, today=None):
    """Loading takes longer than these jobs do, so they share their engines."""
    return _engine(replace(options, dtype="float32"))


@pytest.fixture
def loads(monkeypatch):
    """Gets an item whenever an engine is asked for its weights, even if it has them already."""
    asked, load = [], TextEngine.load
    monkeypatch.setattr(TextEngine, "load", lambda engine: asked.append(engine) or load(engine))
    return asked


@pytest.fixture
def run(tiny_model):
    def run(records, output="out", **options):
        watch = Watch()
        usual = {"model": tiny_model, "device": "cpu", "kv_cache": "1MiB", "max_tokens": 6}
        usual["make_engine"] = shared_engine
        watch.stats = pipeline.run(jsonl(records), observer=watch, output=output, **usual | options).stats
        return watch

    return run


def rounded(value):
    """Return rows in which floats compare equal up to rounding."""
    if isinstance(value, dict):
        return {name: rounded(each) for name, each in value.items()}
    if isinstance(value, list):
        return [rounded(each) for each in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def assert_as_fresh(run, records, folder="out", **options):
    run(records, "fresh", overwrite=True, **options)
    format = options.get("format", "arrow")
    assert rows_of(folder, format) == rounded(rows_of("fresh", format))


def tokens_in(folder="out"):
    return [[each["token_ids"] for each in row["completions"]] for row in rows_of(folder)]


@pytest.mark.parametrize(
    "options",
    [{}, {"beam": 3, "n": 2}, {**SAMPLED, "key": "id"}, {"choice": ["yes", "no"], "format": "parquet"}],
)
def test_only_new_prompts_are_generated(options, run):
    run(rows(), **options)
    changed = rows(["New.", *reversed(PROMPTS[2:]), "Say 1!"], note="x")
    with pytest.raises(Refused, match="--update"):
        run(changed, **options)
    watch = run(changed, update=True, **options)
    assert watch.said("6 rows to keep, and 2 to generate")
    assert watch.stats == manifest_of()["stats"]
    assert_as_fresh(run, changed, **options)
    new = [each for row in rows_of("out", options.get("format", "arrow"))[::7] for each in row["completions"]]
    assert watch.stats["rows_reused"] == 6
    assert watch.stats["output_tokens_computed"] == sum(len(each["token_ids"]) for each in new)


def test_no_weights_load_for_another_column_or_for_rows_that_fail_again(run, loads):
    run(rows([*PROMPTS, ""]), keep=["id"])
    assert loads
    loads.clear()
    for _ in range(2):
        stats = run(rows([*PROMPTS, ""], note=7), update=True).stats
        assert (stats["rows_reused"], stats["errors"], stats["output_tokens_computed"]) == (8, 1, 0)
    assert not loads
    assert_as_fresh(run, rows([*PROMPTS, ""], note=7))


def test_scores_are_kept_and_kept_answers_are_parsed(run):
    schema = {"json_schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 1}, "max_tokens": 9}
    for before, after in [(schema, schema | {"parse": True}), ({"text": "prompt", "max_tokens": None},) * 2]:
        run(rows(), overwrite=True, **before)
        assert run(rows([*PROMPTS, "New."]), update=True, **after).stats["rows_reused"] == 8
        assert_as_fresh(run, rows([*PROMPTS, "New."]), **after)
        assert any(row.get("parsed", row.get("logprob")) is not None for row in rows_of()[:8])


def test_a_template_costs_only_the_rows_whose_prompt_differs(run):
    records = [{"a": "Say", "b": "this" if at % 2 else "Say", "at": at} for at in range(6)]
    run(records, template="{a} {at}")
    assert run(records, template="{b} {at}", update=True).stats["rows_reused"] == 3
    assert_as_fresh(run, records, template="{b} {at}")


@pytest.mark.parametrize(
    "options",
    [
        {},
        SOON_ENDING,
        {"temperature": 1.0, "n": 3, "repetition_penalty": 1.5, "stop_token_id": list(range(10, 60))},
        {"temperature": 1.0, "json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 2}},
    ],
    ids=["greedy", "stop", "stop tokens", "schema"],
)
def test_a_higher_limit_generates_only_the_rest(options, run):
    before = run(rows(), **options).stats
    assert before["ended_by_length"]
    after = run(rows(), update=True, max_tokens=14, **options).stats
    assert_as_fresh(run, rows(), max_tokens=14, **options)
    added = after["output_tokens"] - before["output_tokens"]
    assert after["output_tokens_computed"] == after["tokens_generated"] == added


def test_a_lower_limit_generates_only_the_longer_answers(run):
    run(rows(), max_tokens=14, **SOON_ENDING)
    lengths = [len(each) for row in tokens_in() for each in row]
    assert min(lengths) < 5 < max(lengths)
    stats = run(rows(), update=True, max_tokens=5, **SOON_ENDING).stats
    assert_as_fresh(run, rows(), max_tokens=5, **SOON_ENDING)
    assert stats["tokens_generated"] == 5 * sum(each > 5 for each in lengths)


def test_only_new_samples_are_generated(run, loads):
    options = {"temperature": 1.0, "ignore_eos": True}
    run(rows(), n=2, **options)
    assert run(rows(), update=True, n=5, **options).stats["tokens_generated"] == 8 * 3 * 6
    assert_as_fresh(run, rows(), n=5, **options)
    loads.clear()
    assert run(rows(), update=True, n=3, **options).stats["rows_reused"] == 8
    assert not loads
    assert_as_fresh(run, rows(), n=3, **options)


def test_beams_start_again_unless_fewer_are_wanted(run):
    run(rows(), beam=3, n=2)
    for changes, kept in [({"n": 3}, 0), ({"n": 1}, 8), ({"n": 1, "max_tokens": 8}, 0)]:
        stats = run(rows(), update=True, beam=3, **changes).stats
        assert (stats["rows_reused"], stats["output_tokens_computed"] == stats["output_tokens"]) == (
            kept,
            not kept,
        )
        assert_as_fresh(run, rows(), beam=3, **changes)


def test_a_conversation_goes_on_from_its_first_answer_that_was_cut_off(run):
    records = [{"turns": [prompt, "Go on.", "More."]} for prompt in PROMPTS[:3]]
    run(records, turns="turns", **SOON_ENDING)
    for changes in ({"max_tokens": 9}, {"max_tokens": 9, "n": 4}, {"max_tokens": 4, "n": 2}):
        stats = run(records, update=True, turns="turns", **SOON_ENDING | changes).stats
        assert_as_fresh(run, records, turns="turns", **SOON_ENDING | changes)
        assert 0 < stats["output_tokens_computed"] == stats["tokens_generated"] < stats["output_tokens"]


def test_a_rows_own_options_count(run):
    def records(*options):
        return [
            {"prompt": prompt, "how": json.dumps(own)} for prompt, own in zip(PROMPTS, options, strict=False)
        ]

    run(
        records({"max_tokens": 3}, {"top_k": 2, "temperature": 1}, {"n": 2}, {}, {"beam": 2}),
        row_options="how",
    )
    changed = records({"max_tokens": 5}, {"temperature": 1, "top_k": 2}, {"n": 3}, {"n": 2}, {"beam": 3})
    assert run(changed, row_options="how", update=True).said("1 row to keep, and 4 to generate, 2 of them")
    assert_as_fresh(run, changed, row_options="how")


def test_a_prompt_that_was_truncated_to_fit_the_old_limit_is_not_continued(run):
    records, options = rows(["long " * 100, "Say 1."]), {"truncate": "left", "max_length": 64, "chat": False}
    run(records, **options)
    assert run(records, update=True, max_tokens=12, **options).said("1 of them going on")
    assert_as_fresh(run, records, max_tokens=12, **options)


def test_a_sampled_row_keeps_its_samples_when_it_moves_and_shares_them_with_no_other(run):
    run(rows(["A", "B", "B", "C"]), **SAMPLED)
    a, b1, b2, c = tokens_in()
    run(rows(["C", "A", "B", "B", "B", "A"]), update=True, **SAMPLED)
    assert tokens_in()[:4] == [c, a, b2, b1]
    # Now a row comes back to where its samples were drawn, and a row that has moved is continued.
    records = rows(["A", "A", "B", "B", "B", "A", "C", "B"])
    run(records, update=True, max_tokens=8, **SAMPLED)
    samples = [json.dumps([each[:6] for each in row]) for row in tokens_in()]
    assert len(set(samples)) == 8
    assert samples[6] == json.dumps(c)
    run(records, "fresh", max_tokens=8, **SAMPLED)
    assert [tokens_in()[at] for at in (0, 2, 4, 5)] == [tokens_in("fresh")[at] for at in (0, 2, 4, 5)]


@pytest.mark.parametrize(
    ("changes", "notice"),
    [
        ({"system": "Be brief."}, 'no row of out can be kept: --system was not set and is now "Be brief."'),
        ({"seed": 1}, "no sampled row of out can be kept: --seed was 0 and is now 1"),
        ({"key": "id"}, "no sampled row of out can be kept: --key was not set"),
        ({"model": ROOT / "tests/compat/release/model"}, "no row of out can be kept: --model was"),
    ],
)
def test_an_option_that_decides_tokens_costs_everything(changes, notice, run):
    run(rows(), **SAMPLED)
    watch = run(rows(), update=True, **SAMPLED | changes)
    assert watch.said(notice), watch.notices
    assert watch.stats["rows_reused"] == 0
    assert_as_fresh(run, rows(), **SAMPLED | changes)


def test_several_outputs_are_reused_and_only_read(run):
    run(rows(PROMPTS[:5]), "one", max_tokens=3)
    run(rows(PROMPTS[:3]) + rows(PROMPTS[6:]), "two", format="parquet", mirror="memory://reused/two")
    stored = {path: path.read_bytes() for path in shards_of("one")}
    watch = run(rows(), reuse=["one", "memory://reused/two"])
    assert watch.said("5 rows to keep, and 3 to generate, 2 of them")
    assert {path: path.read_bytes() for path in shards_of("one")} == stored
    assert_as_fresh(run, rows())


def test_a_folder_of_the_first_release_is_a_source():
    shutil.copytree(ROOT / "tests/compat/release", ".", dirs_exist_ok=True)
    command = ["run", "--job", "job.toml", "--max-tokens", "9"]
    assert commands.execute([*command, "-o", "half", "--update"]) == 0
    assert commands.execute([*command, "-o", "fresh"]) == 0
    assert rows_of("half") == rounded(rows_of("fresh"))
    stats = manifest_of("half")["stats"]
    assert 0 < stats["output_tokens_computed"] < stats["output_tokens"]


def test_the_prompts_of_the_first_release_are_rebuilt_from_its_columns():
    shutil.copytree(ROOT / "tests/outputs/format_1", "stored")
    lines = Path("stored/in.jsonl").read_text().splitlines()
    write("stored/in.jsonl", "\n".join(['{"prompt": "new"}', *lines]))
    before = {row["prompt"]: row["completion"] for row in rows_of("stored/output") if not row["error"]}
    job_helpers.run("stored/in.jsonl", output="stored/output", n=2, seed=5, update=True)
    assert before.items() <= {(row["prompt"], row["completion"]) for row in rows_of("stored/output")}
    assert manifest_of("stored/output")["stats"]["rows_reused"] == 3


def test_a_dataset_is_updated(tiny_model):
    datasets = pytest.importorskip("datasets")
    options = {"model": tiny_model, "device": "cpu", "kv_cache": "1MiB", "max_tokens": 3, "update": True}
    first, second = (
        batchgen.generate_dataset(datasets.Dataset.from_list(rows(prompts)), output="out", **options)
        for prompts in (PROMPTS[:3], PROMPTS[3::-1])
    )
    assert second["completion"][:0:-1] == first["completion"][:]
    assert manifest_of()["stats"]["rows_reused"] == 3
    with pytest.raises(Refused, match="update needs output"):
        batchgen.generate_dataset(first, **options)


def test_plan_says_what_would_be_kept_and_writes_nothing(run, tiny_model, capsys):
    run(rows())
    plan = partial(
        commands.execute,
        ["plan", "in.jsonl", "-o", "out", "--update", "--model", str(tiny_model), "--max-tokens", "6"],
    )
    stored = manifest_of()
    jsonl(rows([*PROMPTS[1:], "New."]))
    assert plan() == 0
    printed = capsys.readouterr().out
    assert "7 rows to keep, and 1 to generate" in printed
    assert "a trial of 1 row" in printed
    assert manifest_of() == stored


def test_equal_greedy_prompts_are_generated_once(run):
    stats = run(rows(["A", "B"] * 10), ignore_eos=True).stats
    assert (stats["output_tokens"], stats["output_tokens_computed"], stats["tokens_generated"]) == (
        120,
        12,
        12,
    )
    assert_as_fresh(run, rows(["A", "B"] * 10), ignore_eos=True, prefix_sharing=False)
    assert manifest_of("fresh")["stats"]["tokens_generated"] == 120
    run(rows(["A"] * 10), overwrite=True, temperature=1.0)
    assert len(set(map(str, tokens_in()))) == 10


def test_an_earlier_job_may_have_spelled_its_exploded_column_otherwise():
    job_helpers.run(jsonl([{"items": ["a", "b"]}]), output="out", explode="Items", template="{items}")
    assert not EarlierJob(Output.read(Path("out")), [], True).lacks_prompts


def test_score_reads_a_template_from_a_pipe(tiny_model):
    reading, writing = os.pipe()
    with open(reading) as pipe:
        with open(writing, "w") as source:
            source.write("Q: {question}")
        flags = ["--continuation", "answer", "--template-file", f"/dev/fd/{pipe.fileno()}", "-o", "out"]
        path = jsonl([{"question": "one", "answer": "two"}])
        assert commands.execute(["score", str(path), "--model", str(tiny_model), *flags]) == 0
    assert manifest_of()["settings"]["template"] == "Q: {question}"
