"""The results of a batch file, from a real engine, as OpenAI's own SDK reads them."""

import json
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import batchgen
import tiny
from api_helpers import command, jsonl
from sample_requests import CHAT, LINES, RESPONSES
from text_layer import sentencepiece_style

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}"
    "<think>{{ '' if enable_thinking else '</think>' }}"
)
HELLO = [{"role": "user", "content": "hello"}]
TEXT = " he 한🙂 wrote"


@pytest.fixture(scope="module", params=[tiny.tokenizer, sentencepiece_style])
def model(request, tmp_path_factory):
    folder, wrapper = tmp_path_factory.mktemp("model"), request.param()
    tiny.save(tiny.build("llama", eos_token_id=wrapper.eos_token_id), folder)
    wrapper.add_tokens(["<think>", "</think>"])
    wrapper.chat_template = TEMPLATE
    wrapper.save_pretrained(folder)
    return folder


def bodies(model, *lines):
    batchgen.run(jsonl(lines), model=model, output="out", overwrite=True)
    assert command("export", "out", "results.jsonl", "--overwrite") == 0
    results = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
    assert [each["error"] for each in results] == [None] * len(lines)
    return [each["response"]["body"] for each in results]


def line(url, **body):
    return {"custom_id": "a", "url": f"/v1/{url}", "body": body}


def test_calls_validate_in_the_shape_of_each_endpoint(model):
    cut_off = line("responses", **RESPONSES | {"max_output_tokens": 3})
    lines = [line("chat/completions", **CHAT, n=2), LINES["responses"], cut_off]
    chat, response, cut = bodies(model, *lines)
    choices = ChatCompletion.model_validate(chat).choices
    assert [(each.finish_reason, each.message.content) for each in choices] == [("tool_calls", None)] * 2
    calls = [call for each in choices for call in each.message.tool_calls]
    assert len({call.id for call in calls}) == 2
    assert [(call.function.name, *json.loads(call.function.arguments)) for call in calls] == [
        ("weather", "city")
    ] * 2

    response, cut = Response.model_validate(response), Response.model_validate(cut)
    assert (response.status, response.tool_choice, response.tools[0].name) == (
        "completed",
        "required",
        "weather",
    )
    assert [(each.type, each.name) for each in response.output] == [("function_call", "weather")]
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        3,
    )

    [from_gemini] = bodies(model, LINES["gemini"])
    assert ChatCompletion.model_validate(from_gemini).choices[0].finish_reason == "tool_calls"


def test_the_bytes_of_the_tokens_join_to_the_text(model):
    forced = {"guided_regex": TEXT, "temperature": 1, "n": 3}
    stopped = {"temperature": 1, "n": 20, "stop": list("aehlo"), "top_k": 300}
    *chats, text, thinking = bodies(
        model,
        line("chat/completions", messages=HELLO, logprobs=True, top_logprobs=2, **forced),
        line("chat/completions", messages=HELLO, logprobs=True, max_tokens=30, **stopped),
        line("completions", prompt="</think>hello", logprobs=2, **forced),
        line("responses", input="hello", top_logprobs=1, max_output_tokens=4, reasoning={"effort": "low"}),
    )
    whole, free = (ChatCompletion.model_validate(each).choices for each in chats)
    joined = [b"".join(bytes(token.bytes) for token in each.logprobs.content) for each in (*whole, *free)]
    assert joined[:3] == [TEXT.encode()] * 3
    valid = [(data, each.message.content) for data, each in zip(joined[3:], free, strict=True)]
    valid = [(data, content) for data, content in valid if "\ufffd" not in content]
    assert valid and all(data.decode() == content for data, content in valid)
    top = [each for token in whole[0].logprobs.content for each in token.top_logprobs]
    assert any(each.token.startswith("\\x") for each in top)  # a part of a character
    assert all(bytes(each.bytes).decode(errors="backslashreplace") == each.token for each in top)

    for each in Completion.model_validate(text).choices:
        assert each.text == TEXT
        assert (each.logprobs.text_offset[0], each.logprobs.text_offset[-1]) == (0, len(TEXT))
    thinking = Response.model_validate(thinking)
    assert [each.type for each in thinking.output] == ["reasoning", "message"]
    assert thinking.usage.output_tokens_details.reasoning_tokens == 4
