"""This module writes the grammar that makes an answer a tool call, in llguidance's dialect of Lark.

The call has the form that the chat template uses for earlier calls, since that is what the model was trained
on. For a template with a form of its own, the call is bare JSON, as in Llama 3. `tool_calls` reads them all.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from batchgen.core.chats import Tool, function_of
from batchgen.core.errors import Refused
from batchgen.text.schema_graph import COMBINATORS, Schema

CallForm = Literal["hermes", "mistral_list", "mistral_args", "json"]


@dataclass(frozen=True)
class CallRule:
    """A `CallRule` says which answers a row with tools may give."""

    tools: str  # as JSON text
    name: str | None  # the only tool that may be called, or None for any
    parallel: bool  # whether there may be several calls
    form: CallForm
    answer_schema: str | None  # if set, JSON that fits this is allowed in place of calls

    def parameters(self) -> dict[str, Schema]:
        """Return the schema of the arguments of each tool that may be called."""
        tools = {function_of(each)["name"]: each for each in json.loads(self.tools)}
        if self.name is not None and self.name not in tools:
            raise Refused(f"--tool-choice {self.name!r:.60} is not one of the tools: {', '.join(tools):.200}")
        return {name: _parameters(tool) for name, tool in tools.items() if self.name in (None, name)}


def call_form(template: str) -> CallForm:
    """Return the form of calls that suits the source of a chat template."""
    if "[TOOL_CALLS]" in template:
        return "mistral_args" if "[ARGS]" in template else "mistral_list"
    return "hermes" if "<tool_call>" in template else "json"


def write_grammar(
    rule: CallRule,
    parameters: Mapping[str, Schema],
    answer: Schema | None,
    token_id: Callable[[str], int | None],
    json_options: Mapping[str, Any],
) -> str:
    """Return the grammar. `parameters` and `answer` are the rule's schemas, rewritten for llguidance."""

    def marker(text: str) -> str:
        return json.dumps(text) if (token := token_id(text)) is None else f"<[{token}]>"

    def json_rule(name: str, schemas: list[Schema]) -> str:
        return f"{name}: %json {json.dumps({'anyOf': schemas, 'x-guidance': json_options})}"

    def repeated(separator: str) -> str:
        return f"call ({separator} call)*" if rule.parallel else "call"

    key = "parameters" if rule.form == "json" else "arguments"
    arguments = {name: _embedded(schema, at) for at, (name, schema) in enumerate(parameters.items())}
    objects = [_closed_object({"name": {"const": name}, key: schema}) for name, schema in arguments.items()]
    answers = [] if answer is None else [_embedded(answer, len(arguments))]
    if rule.form == "json":  # Llama 3 makes one call at a time
        # Calls and answers both begin with a brace, and llguidance's lexer needs them in one schema.
        return "\n".join(["start: call", json_rule("call", [*objects, *answers])])
    if rule.form == "hermes":
        calls = repeated(r'"\n"')
        rules = [
            rf'call: {marker("<tool_call>")} "\n" body "\n" {marker("</tool_call>")}',
            json_rule("body", objects),
        ]
    elif rule.form == "mistral_list":
        calls = marker("[TOOL_CALLS]") + ' " "? "[" ' + repeated('", "') + ' "]"'
        rules = [json_rule("call", objects)]
    else:
        calls = repeated("")
        named = (f"{json.dumps(name)} {marker('[ARGS]')} body{at}" for at, name in enumerate(arguments))
        rules = [f"call: {marker('[TOOL_CALLS]')} ({' | '.join(named)})"]
        rules += [json_rule(f"body{at}", [schema]) for at, schema in enumerate(arguments.values())]
    if answers:
        return "\n".join([f"start: {calls} | answer", *rules, json_rule("answer", answers)])
    return "\n".join([f"start: {calls}", *rules])


def _parameters(tool: Tool) -> Schema:
    """Return a tool's schema. Unless it says otherwise, a function takes only the arguments that it lists."""
    function = function_of(tool)
    schema = function.get("parameters") or function.get("input_schema") or {}
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise Refused(f"the parameters of the tool {function['name']!r:.60} are not the schema of an object")
    listed, required = schema.get("properties", {}), schema.get("required", [])
    is_open = not schema.keys().isdisjoint(
        ("additionalProperties", "patternProperties", "$ref", *COMBINATORS)
    )
    if not is_open and isinstance(listed, dict) and isinstance(required, list):
        is_open = any(str(name) not in listed for name in required)
    return {**schema, "type": "object", **({} if is_open else {"additionalProperties": False})}


def _embedded(schema: Schema, number: int) -> Schema:
    """Return the schema with an id of its own, so that its `$ref`s still point into it within another."""
    return {key: each for key, each in schema.items() if key != "$schema"} | {"$id": f"urn:batchgen:{number}"}


def _closed_object(properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
