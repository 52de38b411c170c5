"""`MapStep` and `generate_dataset`, against the command's output for the same rows."""

import logging
import os
import pickle
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
import torch
from datasets.fingerprint import Hasher

import batchgen
from api_helpers import jsonl, rows_of
from batchgen.api import map_step
from batchgen.core.errors import Refused
from batchgen.core.options import EngineOptions
from batchgen.job.progress import ProgressDisplay
from batchgen.outputs.columns import result_schema

SAMPLING = {"n": 2, "max_tokens": 5}
PROMPTS = ["hello", "hello", "one two", "", "hello", "three", "hello"]


@pytest.fixture(autouse=True)
def no_engines_yet(monkeypatch):
    monkeypatch.setattr(map_step, "_engines", {})


@pytest.fixture
def dataset():
    return datasets.Dataset.from_dict({"id": list(range(len(PROMPTS))), "prompt": PROMPTS})


@pytest.fixture(scope="module")
def wanted(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    source = jsonl([{"id": at, "prompt": each} for at, each in enumerate(PROMPTS)], folder / "in.jsonl")
    return rounded(rows_of(batchgen.run(source, model=tiny_model, output=folder / "out", **SAMPLING).output))


def rounded(rows):
    """A sum depends on the batch in its last digits."""
    rows = list(rows)
    for each in (each for row in rows for each in row["completions"]):
        each["logprob"] = pytest.approx(each["logprob"], abs=1e-3)
    return rows


@pytest.mark.parametrize("how", [{}, {"with_indices": True}, {"with_indices": True, "with_rank": True}])
@pytest.mark.parametrize("batched", [True, False])
def test_map_equals_the_command_on_every_kind_of_dataset(tiny_model, dataset, wanted, batched, how, loads):
    step, how = batchgen.MapStep(tiny_model, **SAMPLING), {"batched": batched, "batch_size": 3, **how}
    splits = datasets.DatasetDict(train=dataset, test=dataset.select(range(2))).map(step, **how)
    assert (splits["train"].to_list(), splits["test"].to_list()) == (wanted, wanted[:2])
    how.pop("with_rank", None)
    assert list(dataset.to_iterable_dataset().map(batchgen.MapStep(tiny_model, **SAMPLING), **how)) == wanted
    assert len({row["completion"] for row in wanted if row["prompt"] == "hello"}) == 4
    assert len(loads) == 1


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("kind", ["arrow", "pandas", "numpy", "torch"])
def test_a_formatted_dataset_is_mapped_too(tiny_model, dataset, wanted, kind, batched):
    mapped = dataset.with_format(kind).map(batchgen.MapStep(tiny_model, **SAMPLING), batched=batched)
    assert mapped.with_format(None).to_list() == wanted


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("prompts", [["a"] * 4 + [""], [""] * 4 + ["a"]])
def test_types_hold_when_the_first_error_or_success_is_late(tiny_model, prompts, batched):
    step = batchgen.MapStep(tiny_model, choice=["yes", "no"], logprobs=1)
    dataset = datasets.Dataset.from_dict({"prompt": prompts})
    mapped = dataset.map(step, batched=batched, batch_size=2, writer_batch_size=2)
    assert list(mapped.data.schema)[1:] == list(result_schema(["choices", "logprobs"]))
    assert [each is None for each in mapped["error"]] == [bool(each) for each in prompts]


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"messages": [[{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]] * 3}, {}),
        ({"ids": [[5, 6]] * 3, "mask": [[1, 1]] * 3}, {"column": "ids"}),
        ({"said": [["a", "b"]] * 3}, {"turns": "said"}),
        ({"number": [1, 2, 3]}, {"template": "Count to {number}"}),
    ],
)
def test_a_row_of_lists_is_not_taken_for_a_batch(tiny_model, columns, options, batched):
    dataset = datasets.Dataset.from_dict(columns).to_iterable_dataset()
    rows = dataset.map(batchgen.MapStep(tiny_model, max_tokens=1, **options), batched=batched)
    assert [(row["row_index"], row["error"]) for row in rows] == [(0, None), (1, None), (2, None)]


@pytest.mark.parametrize("batched", [True, False])
def test_one_step_feeds_the_next(tiny_model, dataset, batched):
    first = dataset.map(batchgen.MapStep(tiny_model, regex="[a-z]{3}"), batched=batched)
    second = first.map(
        batchgen.MapStep(tiny_model, column="prompt", continuation="completion"), batched=batched
    )
    assert second["input_completions"][:] == first["completions"][:]
    assert second["completion"][:] == first["completion"][:]
    assert isinstance(second[0]["completions"][0]["is_greedy"], bool)


def test_an_answer_is_never_cast_to_the_type_of_an_input_column(tiny_model):
    dataset = datasets.Dataset.from_dict({"prompt": ["a"], "completion": [1]})
    step = batchgen.MapStep(tiny_model, regex="007")
    assert dataset.map(step)["completion"][:] == ["007"]
    with pytest.raises(Refused, match="'completion' is not text"):
        dataset.map(step, batched=True)


@pytest.mark.parametrize("options", [{}, {"template": "{messages.0.content} {about.topic}"}])
def test_values_stored_as_json_are_read_as_plain_ones_are(tiny_model, options):
    rows = [{"messages": [{"role": "user", "content": "hello"}], "about": {"topic": "one"}}]
    as_json = datasets.Features(messages=datasets.List(datasets.Json()), about=datasets.Json())
    plain, stored = (
        batchgen.generate_dataset(datasets.Dataset.from_list(rows, each), tiny_model, max_tokens=3, **options)
        for each in (None, as_json)
    )
    assert stored[0]["error"] is None
    assert stored.to_list() == plain.to_list()


def test_a_second_map_hits_the_cache_and_loads_nothing(tiny_model, dataset, loads):
    dataset.save_to_disk("saved")
    step = batchgen.MapStep(tiny_model, **SAMPLING)
    unused = Hasher.hash(step)
    first = datasets.load_from_disk("saved").map(step, batched=True)
    assert Hasher.hash(step) == unused != Hasher.hash(batchgen.MapStep(tiny_model, seed=1, **SAMPLING))
    step.close()
    second = datasets.load_from_disk("saved").map(batchgen.MapStep(tiny_model, **SAMPLING), batched=True)
    assert second.cache_files == first.cache_files
    assert len(loads) == 1 and not map_step._engines


def test_the_fingerprint_is_the_same_in_another_process_and_follows_files(tiny_model):
    Path("entries.txt").write_text("one\ntwo\nthree")
    made = f"batchgen.MapStep({str(tiny_model)!r}, choices_file='entries.txt', beam=2)"
    program = f"import batchgen, pickle, sys; sys.stdout.write(pickle.dumps({made}).hex())"
    there = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    step = batchgen.MapStep(tiny_model, choices_file="entries.txt", beam=2)
    assert Hasher.hash(pickle.loads(bytes.fromhex(there))) == Hasher.hash(step)
    Path("entries.txt").write_text("one\ntwo")
    assert Hasher.hash(batchgen.MapStep(tiny_model, choices_file="entries.txt", beam=2)) != Hasher.hash(step)


def test_processes_forked_from_a_busy_parent_equal_the_command(tiny_model, dataset, wanted):
    step, threads = batchgen.MapStep(tiny_model, device="cpu", **SAMPLING), torch.get_num_threads()
    torch.set_num_threads(2)  # a child hangs if it waits for these
    try:
        dataset.map(step, batched=True)
        assert (
            dataset.map(step, batched=True, with_indices=True, with_rank=True, num_proc=2).to_list() == wanted
        )
    finally:
        torch.set_num_threads(threads)


def test_a_process_that_cannot_place_its_rows_may_not_sample(tiny_model, dataset):
    with pytest.raises(Refused, match="with_indices=True"):
        dataset.map(
            batchgen.MapStep(tiny_model, device="cpu", **SAMPLING), batched=True, with_rank=True, num_proc=2
        )
    with pytest.raises(Refused, match="with_indices=True"):
        dataset.map(batchgen.MapStep(tiny_model, device="cpu", **SAMPLING), with_rank=True, num_proc=2)
    greedy = dataset.map(batchgen.MapStep(tiny_model, device="cpu", max_tokens=2), batched=True, num_proc=2)
    assert "row_index" not in greedy.column_names
    assert [each is None for each in greedy["completion"]] == [not each for each in PROMPTS]


def test_each_rank_gets_its_own_gpu_or_a_reason(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [map_step.prepare_pool_worker(EngineOptions(), rank).device for rank in (0, 1)] == [
        "cuda:0",
        "cuda:1",
    ]
    for rank, words in [(2, "lower num_proc"), (None, "with_rank=True")]:
        with pytest.raises(Refused, match=words):
            map_step.prepare_pool_worker(EngineOptions(), rank)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with pytest.raises(Refused, match="spawn"):
        map_step.prepare_pool_worker(EngineOptions(), 0)


@pytest.mark.parametrize(
    ("options", "words"), [({"limit": 3}, "generate_dataset"), ({"max_tokns": 3}, "max_tokens")]
)
def test_a_step_refuses_options_that_it_would_ignore(tiny_model, options, words):
    with pytest.raises(Refused, match=words):
        batchgen.MapStep(tiny_model, **options)


def test_generate_dataset_equals_the_command_and_is_done_once(tiny_model, dataset, wanted, loads):
    assert batchgen.generate_dataset(dataset, tiny_model, **SAMPLING).to_list() == wanted
    assert batchgen.generate_dataset(dataset, tiny_model, **SAMPLING).to_list() == wanted
    assert len(loads) == 1
    assert batchgen.generate_dataset(dataset, tiny_model, seed=1, **SAMPLING).to_list() != wanted


def test_generate_dataset_keeps_the_order_and_the_features(tiny_model):
    label = datasets.ClassLabel(names=["bad", "good"])
    features = {
        "texts": datasets.List(datasets.Value("large_string")),
        "error": label,
        "left": datasets.Value("int8"),
    }
    columns = {"texts": [["a", "b"], ["c"], ["d"]], "error": [0, 1, 1], "left": [1, 2, 3]}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features)).select([2, 0])
    result = batchgen.generate_dataset(
        dataset, tiny_model, explode="texts", column="texts", drop="left", max_tokens=1
    )
    assert (result["texts"][:], result["input_error"][:]) == (["d", "a", "b"], [1, 0, 0])
    assert result.features["input_error"] == label and "left" not in result.features
    assert result.data.schema.field("texts").type == pa.large_string()
    assert batchgen.generate_dataset(dataset.select([]), tiny_model, template="{left}").num_rows == 0


def test_generate_dataset_resumes_after_a_crash(tiny_model, monkeypatch, capsys):
    own = [{"max_tokens": 200 if at % 2 else 1} for at in range(10)]
    dataset = datasets.Dataset.from_dict({"prompt": ["hello"] * 10, "own": own})
    options = {"row_options": "own", "ignore_eos": True, "progress": True}

    finished = []

    def crash(self, progress):
        finished.append(progress.rows)
        if sum(finished) >= 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProgressDisplay, "advance", crash)
        batchgen.generate_dataset(dataset, tiny_model, **options)
    result = batchgen.generate_dataset(dataset, tiny_model, **options)
    assert [len(each[0]["token_ids"]) for each in result["completions"]] == [1, 200] * 5
    shown = capsys.readouterr().err
    assert "resuming: 5 rows" in shown and "10/10" in shown and "tokens/s" in shown


def test_run_only_logs_when_nobody_watches(tiny_model, capsys, caplog):
    with caplog.at_level(logging.INFO, "batchgen"):
        batchgen.run(jsonl([{"prompt": "a"}]), model=tiny_model, max_tokens=1)
    assert not capsys.readouterr().err
    assert "finished, 1 of 1 row," in caplog.text


def test_generate_dataset_says_what_to_do_with_other_kinds(dataset):
    for other, words in [
        (dataset.to_iterable_dataset(), "MapStep"),
        (datasets.DatasetDict(a=dataset), "split"),
    ]:
        with pytest.raises(Refused, match=words):
            batchgen.generate_dataset(other)


def test_a_field_that_is_always_null_survives(tiny_model):
    chat = [{"role": "system", "content": "s", "name": None}, {"role": "user", "content": "u", "name": None}]
    dataset = datasets.Dataset.from_dict({"messages": [chat] * 5})
    assert list(batchgen.generate_dataset(dataset, model=tiny_model, max_tokens=1)["messages"]) == [chat] * 5


def test_generate_dataset_does_not_ignore_a_transform(tiny_model, dataset):
    with pytest.raises(Refused, match="transform"):
        batchgen.generate_dataset(dataset.with_transform(lambda rows: rows), tiny_model, max_tokens=1)


def test_a_refused_call_leaves_no_copy_of_the_dataset(tiny_model, dataset):
    with pytest.raises(Refused, match="absent"):
        batchgen.generate_dataset(dataset, tiny_model, column="absent")
    assert not list(Path().rglob("*.arrow"))
