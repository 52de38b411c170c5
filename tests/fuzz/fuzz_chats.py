"""A chat gives transformers' prompt however it is written, and a damaged one fails only its own row."""

import json
import tempfile
from functools import cache
from pathlib import Path

from fuzzing import json_value, text

import tiny
from batchgen.core.chats import read_messages
from batchgen.core.options import Prompting
from batchgen.core.records import Request, Row
from text_layer import TextLayer

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}"
)
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
KEYS = ["role", "from", "content", "value", "text", "type", "tool_calls", "function_call", "function", "id"]


@cache
def _layer():
    wrapper = tiny.tokenizer()
    wrapper.chat_template = TEMPLATE
    with tempfile.TemporaryDirectory() as folder:
        return TextLayer(wrapper, Path(folder))


def check(rng):
    layer = _layer()
    chat = [*(_message(rng) for _ in range(rng.randint(0, 4))), {"role": "user", "content": "a"}]
    tools = rng.choice([None, [{"name": "f", "parameters": json_value(rng)}]])
    written = [_respelled(rng, each) for each in chat]
    assert read_messages(read_messages(written)) == read_messages(written)
    [request] = layer.processor(Prompting()).process_inputs([Row(0, written, tools=json.dumps(tools))])
    assert request.prompt.tolist() == layer.wrapper.apply_chat_template(chat, tools=tools, return_dict=False)

    row = Row(0, _damaged(rng, written), tools=_damaged(rng, tools), prefill=rng.choice([None, text(rng)]))
    size, side = rng.choice([20, 60, 4000]), rng.choice([None, "left", "right"])
    [outcome] = layer.processor(Prompting(truncate=side), size).process_inputs([row])
    if isinstance(outcome, Request):
        tokens = outcome.prompt.tolist()
        assert len(tokens) < size
        assert not isinstance(row.prompt, list) or tokens.count(tiny.EOS) <= len(row.prompt)
    else:
        assert 0 < len(outcome.error) < 600, outcome.error


def _message(rng):
    if rng.random() < 0.3:
        function = {"name": "f", "arguments": {text(rng): json_value(rng)}}
        return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    return {"role": rng.choice(list(SPEAKERS)), "content": text(rng, 30)}


def _respelled(rng, message):
    """Return the same message as OpenAI, ShareGPT or a padded table would write it."""
    if "tool_calls" in message:
        function = message["tool_calls"][0]["function"]
        as_text = function | {"arguments": json.dumps(function["arguments"])}
        return rng.choice(
            [
                message | {"content": None},
                message | {"tool_calls": [{"id": "call_1", "function": as_text}]},
                message | {"tool_calls": [as_text]},
                {"role": "assistant", "function_call": as_text},
                {"from": "function_call", "value": json.dumps(function)},
            ]
        )
    parts = [{"type": "text", rng.choice(["text", "value"]): message["content"]}]
    return rng.choice(
        [
            message | {"name": None, "tool_calls": []},
            message | {"content": parts},
            {"from": SPEAKERS[message["role"]], "value": message["content"]},
        ]
    )


def _damaged(rng, value):
    if rng.random() < 0.07:
        return rng.choice(
            [json_value(rng), "<|end|>", "\ud800", "\ufdd0<|end|>\ufdd1", "hello " * 500, "[" * 5000]
        )
    if isinstance(value, list):
        return [_damaged(rng, each) for each in value]
    if isinstance(value, dict):
        return {
            rng.choice(KEYS) if rng.random() < 0.05 else key: _damaged(rng, each)
            for key, each in value.items()
        }
    return value
