"""`export --as`, `show --gold`, and what `show`, `plan` and `--help` print."""

import base64
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import datasets
import PIL.Image
import polars
import pytest
from transformers.image_utils import load_image

from batchgen.cli import short_help
from batchgen.core.option_parsing import default_of
from batchgen.core.options import Decoding
from batchgen.core.records import Choice, Completion, Result, ToolCall
from job_helpers import ROOT, command, jsonl, run, write
from stand_in import StandIn, text_for

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def answering(make, thinks=False):
    """Return an engine whose good rows have the fields that `make(row)` gives."""

    class Engine(StandIn):
        def resolve(self, options):
            return replace(super().resolve(options), has_reasoning=thinks)

        def answer(self, row, options):
            result = super().answer(row, options)
            return result if result.error else Result(row.index, 1, **make(row))

    return Engine


def said(text, reason="stop", **fields):
    return Completion(text, [1], -1.0, reason, **fields)


def chats():
    assert command("export", "out", "a.jsonl", "--as", "messages", "--overwrite") == 0
    return [json.loads(line) for line in Path("a.jsonl").read_text().splitlines()]


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def test_messages_have_the_whole_prompt_and_leave_out_failed_and_cut_off_answers(capsys):
    engine = answering(lambda row: {"completions": (said("a", "length"), said(" b"))})
    name = write("in.csv", "x,label\n1,y\n3\n2.5,z\n")
    run(name, engine, template="Is {x} odd?", system="Be brief.", prefill="{x} is", n=2, keep="label")
    system = {"role": "system", "content": "Be brief."}
    assert chats() == [
        {"messages": [system, *turns(f"Is {x} odd?", f"{x} is b")], "row_index": index, "completion_index": 1}
        for index, x in ((0, "1"), (2, "2.5"))
    ]
    assert "2 chats; left out: 1 failed, 2 cut off" in capsys.readouterr().err
    os.remove(name)
    assert command("export", "out", "b.jsonl", "--as", "messages") == 2
    assert "needs the column 'x'" in capsys.readouterr().err


def test_messages_of_a_changed_input_come_from_the_output():
    run(jsonl([{"id": 1, "completion": "old"}]), column="completion")
    jsonl([{"id": 1, "completion": "new"}])
    assert [each["messages"] for each in chats()] == [turns("old", text_for(0, "old"))]


def test_messages_of_an_unfinished_job_keep_their_own_prompts(small_shards):
    run(jsonl([{"prompt": str(at)} for at in range(120)]), part="2/3")
    assert [each["messages"] for each in chats()] == [
        turns(str(at), text_for(at, str(at))) for at in range(40, 80)
    ]


def test_each_sample_of_a_conversation_is_one_chat():
    completions = tuple(said(f"{turn}.{sample}", turn=turn) for turn in range(2) for sample in range(2))
    run(jsonl([{"q": ["a", "b"]}]), answering(lambda row: {"completions": completions}), turns="q", n=2)
    assert [each["messages"] for each in chats()] == [
        turns("a", f"0.{at}", "b", f"1.{at}") for at in range(2)
    ]


def test_an_old_answer_is_replaced_unless_it_was_continued():
    name, engine = (
        jsonl([{"messages": turns("a", "old")}]),
        answering(lambda row: {"completions": (said("er"),)}),
    )
    run(name, engine)
    assert chats()[0]["messages"] == turns("a", "er")
    run(name, engine, chat_option={"continue_final_message": True}, overwrite=True)
    assert chats() == [{"messages": turns("a", "older"), "row_index": 0, "completion_index": 0}]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_reasoning_and_calls_reach_a_trainer_without_padding(suffix):
    def make(row):
        call = ToolCall("f", json.dumps({row.prompt: 1}))
        return {"completions": (said("", reasoning="so", tool_calls=[call]),)}

    name = jsonl([{"prompt": "city"}, {"prompt": "day"}])
    run(name, answering(make, thinks=True), tools=TOOLS, prefill="<think>Hm,", chat_option={"effort": 1})
    assert command("export", "out", f"a.{suffix}", "--as", "messages") == 0
    rows = (datasets.Dataset.from_json if suffix == "jsonl" else datasets.Dataset.from_parquet)(f"a.{suffix}")
    for row, key in zip(rows, ("city", "day"), strict=True):
        call = {"type": "function", "function": {"name": "f", "arguments": {key: 1}}}
        answer = {"role": "assistant", "content": "", "reasoning_content": "Hm, so", "tool_calls": [call]}
        assert row["messages"] == [*turns(key), answer]
        assert (row["tools"], row["chat_template_kwargs"]) == (TOOLS, {"effort": 1})


def test_messages_keep_their_images():
    Path("in").mkdir()
    PIL.Image.new("RGB", (3, 2)).save("in/a.png")
    content = Path("in/a.png").read_bytes()
    pictures = ["a.png", f"data:image/png;base64,{base64.b64encode(content).decode()}"]
    run(jsonl([{"prompt": "What?", "picture": each} for each in pictures], "in/a.jsonl"), image="picture")
    assert command("export", "out", "a.parquet", "--as", "messages") == 0
    for row, as_text in zip(datasets.Dataset.from_parquet("a.parquet"), chats(), strict=True):
        assert row["messages"][0]["content"] == [{"type": "image"}, {"type": "text", "text": "What?"}]
        assert [each.size for each in (*row["images"], *map(load_image, as_text["images"]))] == [(3, 2)] * 2


def test_messages_of_a_batch_file():
    body = {"messages": turns("a"), "tools": TOOLS}
    run(jsonl([{"custom_id": "a", "body": body}, {"custom_id": "b", "body": body | {"tool_choice": "none"}}]))
    assert [(each["messages"][0], each["tools"]) for each in chats()] == [
        (*turns("a"), TOOLS),
        (*turns("a"), []),
    ]


def labelled(rows, **options):
    """Run a job in which a row's prompt is its probability of `Yes`."""

    def make(row):
        yes = float(row.prompt)
        choices = (Choice("Yes", yes), Choice("No", 1 - yes))
        return {"completions": (said("Yes" if yes > 0.5 else "No"),), "choices": choices}

    name = jsonl([{"prompt": prompt, "gold": gold} for prompt, gold in rows])
    run(name, answering(make), choice=["Yes", "No"], **options)


def test_wide_has_a_column_for_each_label():
    labelled([("0.75", None), ("", None), ("0.25", None)])
    assert command("export", "out", "a.csv", "--as", "wide") == 0
    frame = polars.read_csv("a.csv")
    assert frame.select("completion", "probability_Yes", "probability_No").rows() == [
        ("Yes", 0.75, 0.25),
        (None, None, None),
        ("No", 0.25, 0.75),
    ]
    assert "completions" not in frame.columns


@pytest.mark.parametrize("parse", [True, False])
def test_wide_has_a_column_for_each_field_and_flat_parses_each_completion(parse):
    number = {"type": "integer"}
    schema = {"properties": {"id": number, "error": number, "at": {"properties": {"x": number}}}}
    completions = (said('{"id": 1, "error": 2, "at": {"x": 3}}'), said('{"id": 4}'))
    engine = answering(lambda row: {"completions": completions})
    run(jsonl([{"prompt": "a", "id": "own"}, {"prompt": ""}]), engine, json_schema=schema, parse=parse, n=2)
    assert command("export", "out", "a.parquet", "--as", "wide") == 0
    frame = polars.read_parquet("a.parquet").select("input_id", "id", "parsed.error", "at.x", "error_code")
    assert frame.rows() == [("own", 1, 2, 3, None), (None, None, None, None, "empty")]
    if parse:
        assert command("export", "out", "b.parquet", "--flat") == 0
        assert polars.read_parquet("b.parquet")["parsed"].struct["id"].to_list() == [1, 4, None]


def test_gold_gives_accuracy_a_confusion_table_and_the_worst_mistakes(capsys):
    rows = [("0.9", "yes"), ("0.8", " YES"), ("0.6", "No"), ("0.01", "Yes"), ("0.95", "no"), ("0.2", "No")]
    labelled([*rows, ("0.7", "Yes"), ("0.3", None), ("", "No")])
    assert command("show", "out", "--gold", "gold", "--rows", 2) == 0
    assert capsys.readouterr().out.partition("\n\n")[2].splitlines() == [
        "accuracy against 'gold': 57.1%, 4 of 7 rows; left out: 1 without a gold value, 1 failed",
        "",
        "label  precision  recall     F1  rows",
        "Yes        60.0%   75.0%  66.7%     4",
        "No         50.0%   33.3%  40.0%     3",
        "",
        "gold \\ answer  Yes  No",
        "Yes              3   1",
        "No               2   1",
        "",
        "the most confident mistakes:",
        "row 3: 'No' at 99.0%, and gold is 'Yes'",
        "  prompt: 0.01",
        "row 4: 'Yes' at 95.0%, and gold is 'No'",
        "  prompt: 0.95",
    ]


def test_gold_that_cannot_match_is_refused_and_not_scored_as_zero(capsys):
    labelled([("0.9", 1), ("0.1", 0)])
    assert command("show", "out", "--gold", "gold") == command("show", "out", "--gold", "golf") == 2
    printed = capsys.readouterr().err
    assert "has the values '1', '0', and none of them is among the job's labels" in printed
    assert "did you mean 'gold'" in printed


def test_gold_for_free_text(capsys):
    engine = answering(lambda row: {"completions": (said(row.prompt),)})
    run(jsonl([{"prompt": " 12", "error": 12.0}, {"prompt": "no idea", "error": 2.5}]), engine)
    assert command("show", "out", "--gold", "error") == 0
    printed = capsys.readouterr().out
    assert "50.0%, 1 of 2 rows" in printed
    assert re.search(r"^2\.5 +0 +0 +1$", printed, re.MULTILINE)


def test_show_has_probabilities_and_line_breaks(capsys):
    labelled([("0.25\n", None)])
    assert command("show", "out") == 0
    run(jsonl([{"prompt": "a\r\nrow 7\x1b"}]), logprobs=2, overwrite=True)
    assert command("show", "out") == 0
    printed = capsys.readouterr().out
    assert "  1. (logprob -1.000, stop) No\n  probabilities: No 75.0%, Yes 25.0%\n" in printed
    assert "  prompt: a\n     | row 7\\x1b\n" in printed
    assert re.search(r'-0\.50 "A" +or "B" -0\.50\n +-0\.50 \(id 90\) +or "A" -0\.50, "B"', printed)


@pytest.mark.parametrize(
    ("rows", "flags", "bound"),
    [
        ([{"q": ["a", "b", "c"]}, {"q": ["a"]}], ["--turns", "q", "--n", 2], 4 * 2 * 5),
        ([{"prompt": "a", "o": {"n": 3, "max_tokens": 9}}, {"prompt": "a"}], ["--row-options", "o"], 27 + 5),
        ([{"custom_id": "a", "body": {"messages": turns("a"), "max_tokens": 700}}], [], 700),
    ],
)
def test_plans_bound_counts_turns_and_each_rows_own_options(rows, flags, bound, capsys):
    assert command("plan", jsonl(rows), *flags, "--max-tokens", 5, "--no-trial") == 0
    assert f"output tokens: up to {bound}\n" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["run", "score", "plan"])
def test_the_short_help_fits_a_screen_and_is_true(name, capsys):
    assert command(name, "--help") == 0
    short = capsys.readouterr().out
    assert len(short.splitlines()) <= 23
    assert max(map(len, short.splitlines())) <= 80
    assert command(name, "--help-all") == 0
    assert set(re.findall(r"--[a-z-]+", short)) <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    for flag, default in re.findall(r"--([a-z-]+) .*\[(\d+)\]", short):
        assert default_of(Decoding, flag.replace("-", "_")) == int(default)
    polars.DataFrame({"prompt": ["a"]}).write_parquet("prompts.parquet")
    write("reviews.csv", "text\na\n"), write("person.json", '{"type": "string"}')
    jsonl([{"text": "a"}], "people.jsonl"), jsonl([{"question": "a", "answer": "b"}], "pairs.jsonl")
    for example in short_help.EXAMPLES[name]:
        assert command(*shlex.split(example)[1:]) == 0


def test_the_first_line_comes_before_torch_is_imported(tiny_model):
    line = [sys.executable, "-X", "importtime", "-m", "batchgen", "run", jsonl([{"prompt": "a"}])]
    with subprocess.Popen(
        [*line, "--model", tiny_model],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    ) as job:
        first = next(each for each in job.stderr if not each.startswith("import time") or "torch" in each)
        job.kill()
    assert first == f"importing torch, and finding {tiny_model}\n"
