"""Calls in any form are read back equal, and a damaged answer keeps its text unless it has a call."""

import json
from types import SimpleNamespace

from fuzzing import json_value, mutated, text

from batchgen.text.tool_calls import ToolCallParser

NO_TEMPLATE = SimpleNamespace(response_parser=lambda tools: None)
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<function=f>", "</function>"]
MARKERS += ["<parameter=a>", "</parameter>", "<|python_tag|>"]
MARKERS += ["<|tool_call>call:f{", '<|"|>', "}<tool_call|>", "<function_calls>", "<arg_key>a</arg_key>"]


def check(rng):
    def dumps(value):
        return json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))

    # A tool's schema comes from the user, and may hold anything.
    parameter = {rng.choice(["type", "enum", "anyOf"]): json_value(rng, 2)}
    tools = [{"name": "f", "parameters": {"properties": {"a": parameter}}}, {"name": "g.h"}]
    parser = ToolCallParser(NO_TEMPLATE, json.dumps(tools), parallel=True)
    calls = [
        {
            "name": rng.choice(["f", "g.h"]),
            "arguments": {text(rng, 2): json_value(rng), "m": rng.choice(MARKERS)},
        }
        for _ in range(rng.randint(1, 3))
    ]
    answer = rng.choice(
        [
            "\n".join(f"<tool_call>\n{dumps(each)}\n</tool_call>" for each in calls),
            "; ".join(dumps({"name": each["name"], "parameters": each["arguments"]}) for each in calls),
            "".join(f"<function={each['name']}>{dumps(each['arguments'])}</function>" for each in calls),
            f"[TOOL_CALLS] {dumps(calls)}",
            "".join(f"[TOOL_CALLS]{each['name']}[ARGS]{dumps(each['arguments'])}" for each in calls),
        ]
    )
    if rng.random() < 0.2:
        calls = [each | {"arguments": {"a": each["arguments"]}} for each in calls]
        written = "\n".join(f"{each['name']}(a={dumps(each['arguments']['a'])})" for each in calls)
        answer = f"<function_calls>{written}</function_calls>"
    before = "" if answer.startswith("{") else f"So{text(rng)}."
    rest, found = parser.split(before + answer, False, str)
    assert rest == before
    assert [{"name": each.name, "arguments": json.loads(each.arguments)} for each in found] == calls

    tagged = f"<function=f><parameter=a>{dumps(json_value(rng))}</parameter></function>"
    damaged = mutated(rng, rng.choice([answer, tagged])) + "".join(rng.choices(MARKERS, k=rng.randint(0, 3)))
    rest, found = parser.split(damaged, rng.random() < 0.5, str)
    assert found or rest == damaged
    assert all(isinstance(json.loads(each.arguments.encode()), dict) for each in found)
