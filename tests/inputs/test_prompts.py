"""Tests finding the prompt in a row: common data set formats, templates and OpenAI batch files."""

import json
from pathlib import Path

import pyarrow as pa
import pytest

from batchgen.core.errors import Refused
from job_helpers import command, jsonl, parquet, rows_of, run, write


def chat(*turns):
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]


def share_gpt(*turns):
    return [{"from": each["role"], "value": each["content"]} for each in chat(*turns)]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"id": 1, "text": "a"}, "a"),
        ({" Question ": "a", "answer": "b"}, "a"),
        ({"text": "a", "prompt": "b", "messages": chat("user", "c")}, "b"),
        ({"review": "a"}, "a"),
        ({"prompt": [5, 6]}, [5, 6]),
        ({"messages": chat("system", "s", "user", "a")}, chat("system", "s", "user", "a")),
        ({"messages": [*chat("user", "a"), {"role": "user", "content": "b", "name": "n"}]}, None),
        ({"messages": json.dumps(chat("user", "a"))}, chat("user", "a")),
        (
            {"conversations": share_gpt("human", "a", "gpt", "b", "human", "c", "gpt", "d"), "system": "s"},
            chat("system", "s", "user", "a", "assistant", "b", "user", "c"),
        ),
        ({"conversations": share_gpt("human", "a", "narrator", "b")}, "unsupported"),
        ({"instruction": "a", "input": "", "output": "secret"}, "a"),
        ({"instruction": "a", "input": "b", "output": "secret", "text": "a b secret"}, "a\nb"),
        (
            {"instruction": "c", "system": "s", "history": [["a", "b"]]},
            chat("system", "s", "user", "a", "assistant", "b", "user", "c"),
        ),
        ({"instruction": "c", "history": ["a"]}, "malformed"),
    ],
)
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_common_prompt_formats_need_no_flags(row, prompt, kind):
    name = jsonl([row]) if kind == "jsonl" else parquet(pa.Table.from_pylist([row]))
    assert run(name).prompts == [prompt or row["messages"]]


def test_dropping_a_chats_last_answer_gives_one_notice():
    watch = run(jsonl([{"messages": chat("user", "a", "assistant", "b")}] * 3))
    assert watch.prompts == [chat("user", "a")] * 3
    assert sum("answered anew" in notice for notice in watch.notices) == 1


@pytest.mark.parametrize(
    ("row", "candidates"),
    [
        ({"text": "a", "question": "b", "c": "d"}, "'text', 'question'$"),
        ({"id": 1, "a": "b", "c": "d"}, "'a', 'c'$"),
    ],
)
def test_an_ambiguous_prompt_column_is_refused(row, candidates):
    with pytest.raises(Refused, match=f"--column with one of {candidates}"):
        run(jsonl([row]))


def test_column_turns_and_row_options():
    name = jsonl([{"Talk": ["a", "b"], "own": {"n": 2}, "max_tokens": 1}, {"Talk": ["c"]}])
    assert run(name, column="talk.0", output="first").prompts == ["a", "c"]
    assert [row.options for row in run(name, column="Talk", output="second").rows] == [None, None]
    rows = run(name, turns="talk", row_options="own").rows
    assert [(row.prompt, row.options, row.is_conversation) for row in rows] == [
        (["a", "b"], {"n": 2}, True),
        (["c"], None, True),
    ]
    first = rows_of()[0]
    assert [each["turn"] for each in first["completions"]] == [0, 1, 0, 1]


ROW = {"text": "{n} %s", "n": 3, "Two Words": "w", "a.b": "dotted", "meta": {"tags": ["x", "é"]}, "gap": None}


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{text}!{n}", "{n} %s!3"),
        ('{"label": {"is": {n}}} {} {1,2}', '{"label": {"is": 3}} {} {1,2}'),
        ("{Two Words} {two_words} {a.b}", "w w dotted"),
        ("{meta.tags.1} {meta.tags.-2} {meta}", 'é x {"tags": ["x", "é"]}'),
        (r"\boxed{{answer}} {n}", r"\boxed{answer} 3"),
        ("{gap}", "empty"),
        ("{meta.tags.5}", "empty"),
    ],
)
def test_a_template_is_filled(template, prompt):
    assert run(jsonl([ROW]), template=template).prompts == [prompt]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{txet} {n}", "did you mean 'text'"),
        ("{Two Wrods} {n}", "did you mean 'Two Words'"),
        ("{meta.tag}", "did you mean 'tags'"),
        ("{meta.tags.name}", "is a list"),
        ("{text.__class__}", "has no '__class__'"),
        ("no field", "names no column"),
        ("{{text}}", "names no column"),
    ],
)
def test_a_wrong_template_is_refused(template, words):
    with pytest.raises(Refused, match=words):
        run(jsonl([ROW]), template=template)


def request(name, url="/v1/chat/completions", **body):
    default = {"messages": chat("user", name)} if "chat" in url else {}
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "m", **default, **body}}


REQUESTS = [
    request("plain", user="me", stream=False, response_format={"type": "text"}, stop="x"),
    request("many", n=2, max_completion_tokens=2, stop=["x", "y"], logprobs=True, top_logprobs=1),
    request("text", "/v1/completions", prompt=["go"], logprobs=0, temperature=0.5),
    request("parts", messages=[{"role": "developer", "content": [{"type": "text", "text": "a"}]}]),
]


def test_openai_lines_have_their_own_options():
    assert [(row.prompt, row.options) for row in run(jsonl(REQUESTS)).rows] == [
        (chat("user", "plain"), {"chat": True, "stop": "x"}),
        (chat("user", "many"), {"chat": True, "n": 2, "max_tokens": 2, "stop": ["x", "y"], "logprobs": 1}),
        ("go", {"chat": False, "logprobs": 0, "temperature": 0.5}),
        (chat("system", [{"type": "text", "text": "a"}]), {"chat": True}),
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (request("a", response_format={"type": "grammar"}), "'response_format'"),
        (request("a", best_of=2), "'best_of'"),
        (request("a", stream=True), "'stream'"),
        (request("a", never_heard_of=1), "'never_heard_of'"),
        (request("a", messages=[{"role": "user", "content": [{"type": "input_audio"}]}]), "only text"),
        (request("a", "/v1/embeddings", input="a"), "/v1/embeddings"),
        (request("a", "/v1/completions", prompt=["a", "b"]), "several prompts"),
        (request("a", "/v1/completions"), "needs 'prompt'"),
        ({**request("a"), "method": "GET"}, "POST"),
        ({**request("a"), "body": 5}, "must be an object"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_an_error_row(line, words):
    run(jsonl([line, request("b")]))
    bad, good = rows_of()
    assert words in bad["error"]
    assert good["error"] is None


def test_export_writes_the_openai_results_file():
    name = jsonl([*REQUESTS, request("bad", stream=True)])
    write(name, Path(name).read_text() + "{torn")
    run(name, keep="method")
    assert command("export", "out", "results.jsonl") == 0
    lines = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
    assert [line["custom_id"] for line in lines] == ["plain", "many", "text", "parts", "bad", None]
    plain, many, text = (line["response"]["body"] for line in lines[:3])
    assert (lines[0]["error"], lines[0]["response"]["status_code"], plain["object"]) == (
        None,
        200,
        "chat.completion",
    )
    message = {"role": "assistant", "content": rows_of()[0]["completion"]}
    assert plain["choices"] == [{"index": 0, "message": message, "finish_reason": "stop", "logprobs": None}]
    assert many["usage"] == {"prompt_tokens": 1, "completion_tokens": 4, "total_tokens": 5}
    likeliest = {"token": "A", "logprob": -0.5, "bytes": [65]}
    assert many["choices"][1]["logprobs"]["content"][0] == {**likeliest, "top_logprobs": [likeliest]}
    assert (text["object"], text["choices"][0]["text"]) == ("text_completion", rows_of()[2]["completion"])
    assert text["choices"][0]["logprobs"]["tokens"] == ["A", "Z"]
    assert (lines[4]["response"], lines[4]["error"]["code"]) == (None, "unsupported")


def test_what_an_openai_file_cannot_be_combined_with():
    for options in ({"drop": "custom_id"}, {"row_options": "body"}):
        with pytest.raises(Refused, match="OpenAI"):
            run(jsonl(REQUESTS), **options)


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ({"messages": chat("user", "a"), "system": "s"}, {}, "column 'system' is not part of the prompt"),
        ({"question": "a", "Context": "b"}, {}, "put {Context} in --template"),
        ({"prompt": "a", "images": ["b"]}, {}, "column 'images' is not part"),
        ({"prompt": "a", "tools": [{"name": "f"}]}, {"chat": False}, "column 'tools' is not part"),
        ({"prompt": "a", "tools": ["saw"]}, {}, "not a JSON list of tools"),
        ({"a": "x", "name": "y"}, {"template": "{a} {{ name | upper }}"}, "write {name}"),
        (
            {"a": "x", "share": 0.5},
            {"template": chat("user", "{a} {share:.2}")},
            "{share:.2} in the template",
        ),
        ({"a": "x", "name": "y"}, {"template": "{a} {{ name }}"}, "{{ name }} in the template"),
        ({"a": "x", "name": "y"}, {"template": "{a} {{name}}"}, "{{name}} in the template"),
        ({"prompt": "x", "name": "y"}, {"system": "You are {name}."}, "{name} in --system"),
        ({"prompt": json.dumps(chat("user", "a"))}, {}, "a column named 'messages'"),
        (
            {"completion": "a", "completions": [{"text": "a"}]},
            {"explode": "completions", "template": "{completion}"},
            "{completions.text} is the row's own",
        ),
    ],
)
def test_a_likely_mistake_is_said_once(row, options, words):
    assert sum(words in notice for notice in run(jsonl([row] * 3), **options).notices) == 1


def test_a_job_with_no_such_mistake_gets_no_notice():
    row = {"text": "a", "context": "b", "system": None, "tools": [{"name": "f"}]}
    template = '{context} {text} {{other}} {{ other }} {other:.2} {"text": 1}'
    watch = run(jsonl([row]), template=template, system='As {"text": 1} or {other}')
    assert watch.notices == ["1 row, with prompts from the template"]


@pytest.mark.parametrize("row", [{"text": "a"}, {"prompt": "a"}, {"prompt": "a", "id": 1}])
def test_the_scored_column_is_never_detected_as_the_prompt(row):
    with pytest.raises(Refused, match="prompt"):
        run(jsonl([row]), continuation=next(iter(row)))
    assert run(jsonl([{**row, "question": "b"}]), continuation=next(iter(row))).prompts == ["b"]
