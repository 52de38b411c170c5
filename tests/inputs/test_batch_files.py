"""Every provider's batch file gives the row that OpenAI's would, and no field is ignored in silence."""

import json
from pathlib import Path

import pytest

from batchgen.core.errors import Refused
from job_helpers import command, jsonl, parquet, rows_of, run
from sample_requests import LINES, MESSAGES, OPTIONS, TOOLS

HELLO = [{"role": "user", "content": "hello"}]
SAID = [{"parts": [{"text": "hello"}]}]


def openai(url="/v1/chat/completions", **body):
    return {"custom_id": "a", "url": url, "body": ({"messages": HELLO} if "chat" in url else {}) | body}


def responses(**body):
    return openai("/v1/responses", **{"input": "hello", **body})


def anthropic(**params):
    return {"custom_id": "a", "params": {"messages": HELLO, **params}}


def bedrock(**model_input):
    return {"recordId": "a", "modelInput": model_input}


def gemini(contents=SAID, **request):
    return {"key": "a", "request": {"contents": contents, **request}}


def exported_ids():
    assert command("export", "out", "results.jsonl") == 0
    return [json.loads(line)["custom_id"] for line in Path("results.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", LINES)
def test_one_conversation_is_read_alike_from_every_provider_and_keeps_its_id(name):
    [row] = run(jsonl([LINES[name] | {"note": 1}]), keep="note").rows
    assert (row.error, row.prompt, row.options) == (None, MESSAGES, {"chat": True, **OPTIONS})
    assert exported_ids() == ["id-7"]


def test_requests_in_parquet_gain_nothing_from_each_other():
    requests = [
        gemini(generationConfig={"topK": 3})["request"],
        gemini(generationConfig={"seed": 1})["request"],
    ]
    rows = run(parquet({"request": requests})).rows
    assert [row.options for row in rows] == [{"chat": True, "top_k": 3}, {"chat": True, "seed": 1}]
    assert exported_ids() == ["0", "1"]  # Vertex AI's lines have no key


NULLABLE = {"type": "INTEGER", "format": "enum", "enum": ["1", "2"], "nullable": True}
ORDERED = {"type": "OBJECT", "properties": {"a": NULLABLE, "b": {}}, "propertyOrdering": ["b", "a"]}
AS_JSON_SCHEMA = {
    "type": "object",
    "properties": {"b": {}, "a": {"anyOf": [{"type": "integer", "enum": [1, 2]}, {"type": "null"}]}},
    "additionalProperties": False,
}
TWO_TOOLS = [*TOOLS, {"type": "function", "function": {"name": "none"}}]


@pytest.mark.parametrize(
    ("line", "options"),
    [
        (openai(top_k=-1, top_logprobs=0, logprobs=False, stop=None), {"top_k": 0}),
        (openai(top_p=0), {"top_p": 1.0, "top_k": 1}),
        (openai(n=2, temperature=0), {"n": 2, "temperature": 1.0, "top_k": 1}),
        (openai(parallel_tool_calls=True), {}),
        (openai(parallel_tool_calls=False), {"parallel_tool_calls": False}),
        (
            openai(reasoning_effort="none"),
            {"chat_option": {"reasoning_effort": "none", "enable_thinking": False}},
        ),
        (openai(guided_choice=["a.b", "c"]), {"regex": r"a\.b|c"}),
        (openai(tools=TOOLS, tool_choice=TOOLS[0]), {"tools": TOOLS, "tool_choice": "weather"}),
        (
            openai(tools=TWO_TOOLS, tool_choice=TWO_TOOLS[1], response_format={"type": "json_object"}),
            {"parallel_tool_calls": False, "tools": TWO_TOOLS[1:], "tool_choice": "required"},
        ),
        (responses(text={"format": {"type": "json_schema", "name": "n", "schema": {}}}), {"json_schema": {}}),
        (responses(include=["message.output_text.logprobs"]), {"logprobs": 0}),
        (anthropic(stop_sequences=["x"], top_k=5), {"stop": ["x"], "top_k": 5}),
        (anthropic(thinking={"type": "disabled"}), {"chat_option": {"enable_thinking": False}}),
        (anthropic(output_config={"format": {"type": "json_schema", "schema": {}}}), {"json_schema": {}}),
        (
            bedrock(
                messages=[{"role": "user", "content": [{"text": "hello"}]}],
                inferenceConfig={"max_new_tokens": 3},
            ),
            {"max_tokens": 3},
        ),
        (
            gemini(generation_config={"candidate_count": 2, "responseLogprobs": True, "logprobs": 3}),
            {"n": 2, "logprobs": 3},
        ),
        (
            gemini(generationConfig={"responseMimeType": "application/json", "responseSchema": ORDERED}),
            {"json_schema": AS_JSON_SCHEMA},
        ),
        (
            gemini(
                generationConfig={"responseMimeType": "text/x.enum", "responseSchema": {"enum": ["a", "b"]}}
            ),
            {"regex": "a|b"},
        ),
    ],
)
def test_a_field_has_the_meaning_that_its_provider_gives_it(line, options):
    [row] = run(jsonl([line])).rows
    assert (row.error, row.prompt) == (None, HELLO)
    assert row.options == {"chat": True, **options}
    assert json.dumps(row.options.get("json_schema")) == json.dumps(options.get("json_schema"))  # in order


def test_bedrock_prompts_are_sent_as_their_makers_would():
    lines = [
        bedrock(prompt="<s>[INST] hello [/INST]", max_gen_len=5),
        bedrock(inputText="hello", textGenerationConfig={"maxTokenCount": 6, "stopSequences": []}),
    ]
    assert [(row.prompt, row.options) for row in run(jsonl(lines)).rows] == [
        ("<s>[INST] hello [/INST]", {"chat": False, "max_tokens": 5}),
        ("hello", {"stop": [], "max_tokens": 6}),
    ]


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        (openai(top_logprobs=2), "malformed", "'top_logprobs' needs 'logprobs'"),
        (openai(tools=TOOLS, tool_choice="weather"), "unsupported", "'tool_choice' 'weather'"),
        (responses(previous_response_id="r"), "unsupported", "'previous_response_id'"),
        (responses(tools=[{"type": "web_search"}]), "unsupported", "'tools.0.type' 'web_search'"),
        (
            responses(input=[{"role": "user", "content": [{"type": "input_file"}]}]),
            "unsupported",
            "input_file",
        ),
        (
            anthropic(messages=[{"role": "user", "content": [{"type": "document"}]}]),
            "unsupported",
            "document",
        ),
        (anthropic(messages=None, max_tokens=1), "malformed", "needs 'messages'"),
        (bedrock(messages=[{"role": "user", "content": [{"video": {}}]}]), "unsupported", "content.0.video"),
        (bedrock(prompt="a", num_generations=2), "unsupported", "'num_generations'"),
        (
            gemini([{"parts": [{"text": "a"}, {"fileData": {"mimeType": "video/mp4"}}]}]),
            "unsupported",
            "'contents.0.parts.1.fileData.mimeType'",
        ),
        (gemini(tools=[{"googleSearch": {}}]), "unsupported", "googleSearch"),
        (gemini(generationConfig={"topP": 0.1, "top_p": 0.2}), "malformed", "given twice"),
    ],
)
def test_a_field_that_cannot_be_honoured_fails_its_row_by_name(line, code, words):
    run(jsonl([line]))
    [row] = rows_of()
    assert row["error_code"] == code and words in row["error"]


def test_a_data_set_with_columns_of_the_same_names_is_not_a_batch_file():
    assert run(jsonl([{"custom_id": "a", "params": {"k": 1}, "prompt": "hello"}])).prompts == ["hello"]
    for row in ({"key": "a", "request": "Pass the salt."}, {"custom_id": "a", "body": "Dear all"}):
        with pytest.raises(Refused, match="cannot tell which column"):
            run(jsonl([row]), output="other")


def test_defaults_that_differ_from_the_providers_are_named_once():
    def notices(lines, **options):
        said = run(jsonl(lines), overwrite=True, **options).notices
        return [sum(words in each for each in said) for words in ("no temperature", "no token limit")]

    assert notices([openai()] * 3) == [1, 1]
    assert notices([anthropic(max_tokens=5)] * 3) == [1, 0]
    assert notices([openai(temperature=0)], max_tokens=5) == [0, 0]
