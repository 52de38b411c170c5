"""This module finds the tool calls in an answer. It knows these forms:

    Hermes, Qwen    <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
    Qwen3-Coder     <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
    Llama 3         {"name": "f", "parameters": {"a": 1}}, perhaps after <|python_tag|>
                    <function=f>{"a": 1}</function>
    Mistral         [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]
                    [TOOL_CALLS]f[ARGS]{"a": 1}
    GLM             <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
    Gemma 4         <|tool_call>call:f{a:1}<tool_call|>
    LFM2            <|tool_call_start|>[f(a=1)]<|tool_call_end|>
    OLMo 3          <function_calls>f(a=1)</function_calls>
    DeepSeek V3     f and {"a": 1}, between three tokens of its own
    gpt-oss         a message to functions.f, which harmony.py finds

If the tokenizer has a response template, transformers parses the answer with that first.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from batchgen.core.chats import function_of
from batchgen.core.records import ToolCall
from batchgen.text import call_notations
from batchgen.text.harmony import FUNCTIONS
from batchgen.text.tokenizer import Tokenizer

Found = tuple[list[ToolCall], int]  # some calls, and the position after them

# The markers around calls that are written as in Python, and around Gemma's.
_ENDS = {
    "<|tool_call_start|>": "<|tool_call_end|>",
    "<function_calls>": "</function_calls>",
    "<|tool_call>": "<tool_call|>",
}
_DEEPSEEK = "<\uff5ctool▁{}\uff5c>".format  # the bars are of full width
_MARKERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", *_ENDS, _DEEPSEEK("calls▁begin"))
_OPENING = re.compile("|".join([*map(re.escape, _MARKERS), "(?=<function=)"]))
_CLOSING = re.compile(r"\s*(</tool_call>|\Z)")
_MISTRAL_NAME = re.compile(r"\s*([^\[\]{}\n]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")
_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
_FUNCTION_END = re.compile(r"\s*</function>")
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_GLM_NAME, _GLM_END = re.compile(r"\s*([\w.-]+)"), re.compile(r"\s*</tool_call>")
_GLM_ARGUMENT = re.compile(r"\s*<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_GEMMA_NAME = re.compile(r"\s*call:([^{}\s]+)")
_DEEPSEEK_NAME = re.compile(
    rf"\s*{_DEEPSEEK('call▁begin')}(?:function{_DEEPSEEK('sep')}(\S+)\n```json|([^<\s]+){_DEEPSEEK('sep')})"
)
_DEEPSEEK_END = re.compile(rf"\s*(?:```)?{_DEEPSEEK('call▁end')}(?:\s*{_DEEPSEEK('calls▁end')})?")
_SPACE, _NEXT_CALL = re.compile(r"\s*"), re.compile(r"\s*[;,]?\s*(?=\{)")
# Models write line breaks into strings, which strict JSON forbids. A fraction is carried as marked text, so
# that it comes out as it was written, and not rounded to a float.
_DECODER = json.JSONDecoder(strict=False, parse_float=lambda text: f"\ufdd2{text}")
_WRITTEN_NUMBER = re.compile('"\ufdd2(-?[0-9]+(?:[.][0-9]+)?(?:[eE][-+]?[0-9]+)?)"')


class ToolCallParser:
    """A `ToolCallParser` splits the answers of rows that have the same tools. `tools` is JSON text."""

    def __init__(self, tokenizer: Tokenizer, tools: str, parallel: bool) -> None:
        self._tokenizer, self._tools, self._parallel = tokenizer, json.loads(tools), parallel
        self._functions = {each["name"]: each for each in map(function_of, self._tools)}

    def split(self, answer: str, is_cut_off: bool, clean: Callable[[str], str]) -> tuple[str, list[ToolCall]]:
        """Return the answer without its calls, and the calls. What does not parse stays in the text.

        `answer` includes special tokens, since some of them mark calls. `clean` removes them from a text.
        """
        text, calls = (
            self._by_response_template(answer, is_cut_off)
            or self._unmarked(clean(answer))
            or self._by_markers(answer)
        )
        if not calls:
            return clean(answer), []
        return clean(text).strip(), self.kept(calls)

    def addressed(self, recipient: str, body: str) -> ToolCall | None:
        """Return the call that a message in harmony makes, or None if its body is not a JSON object."""
        with suppress(ValueError, RecursionError):
            return _call(recipient.removeprefix(FUNCTIONS), _DECODER.decode(body))
        return None

    def kept(self, calls: list[ToolCall]) -> list[ToolCall]:
        """Return those of an answer's calls that the row's options allow."""
        return calls if self._parallel else calls[:1]

    def _by_response_template(self, answer: str, is_cut_off: bool) -> tuple[str, list[ToolCall]] | None:
        try:
            if (parser := self._tokenizer.response_parser(self._tools)) is None:
                return None
            events, last_events = parser.feed(answer), parser.finalize()[1]
            if is_cut_off and any(each["field"] == "tool_calls" for each in last_events):
                return None  # the parser would take a part of a call for the whole
            regions = [each for each in (*events, *last_events) if each["type"] == "region_close"]
            calls = [
                call for each in regions if each["field"] == "tool_calls" for call in _calls(each["value"])
            ]
        except Exception:  # a template's parsers and transforms can raise any exception
            return None
        others = (each["value"] for each in regions if each["field"] != "tool_calls")
        return (
            ("\n".join(each for each in others if each and isinstance(each, str)), calls) if calls else None
        )

    def _by_markers(self, answer: str) -> tuple[str, list[ToolCall]]:
        calls: list[ToolCall] = []
        texts, position = [], 0
        for opening in _OPENING.finditer(answer):
            if opening.start() >= position:
                with suppress(ValueError, RecursionError):
                    found, end = self._after_marker(answer, opening)
                    texts.append(answer[position : opening.start()])
                    calls, position = [*calls, *found], end
        return "".join([*texts, answer[position:]]), calls

    def _after_marker(self, answer: str, opening: re.Match[str]) -> Found:
        """Read the calls that follow a marker, or raise ValueError."""
        if opening[0] in _ENDS:
            return _translated_calls(answer, opening)
        if opening[0] == _DEEPSEEK("calls▁begin"):
            return _deepseek_calls(answer, opening.end())
        if opening[0] == "<tool_call>" and (name := _GLM_NAME.match(answer, opening.end())):
            return self._glm_call(answer, name)
        if opening[0] == "[TOOL_CALLS]" and (name := _MISTRAL_NAME.match(answer, opening.end())):
            arguments, end = _json_at(answer, name.end())
            return [_call(name[1], arguments)], end
        if name := _FUNCTION.match(answer, opening.end()):
            calls, end = self._function(answer, name)
        else:
            calls, end = _json_calls(answer, opening.end())
        return calls, _expect(_CLOSING, answer, end) if opening[0] == "<tool_call>" else end

    def _function(self, answer: str, name: re.Match[str]) -> Found:
        """Read the arguments after `<function=NAME>`, which are either JSON or `<parameter>` tags."""
        arguments, end = {}, name.end()
        while parameter := _PARAMETER.match(answer, end):
            arguments[parameter[1]], end = self._typed(name[1], *parameter.groups()), parameter.end()
        if not arguments and not _FUNCTION_END.match(answer, end):
            arguments, end = _json_at(answer, end)
        return [_call(name[1], arguments)], _expect(_FUNCTION_END, answer, end)

    def _glm_call(self, answer: str, name: re.Match[str]) -> Found:
        arguments, end = {}, name.end()
        while argument := _GLM_ARGUMENT.match(answer, end):
            arguments[argument[1]], end = self._typed(name[1], *argument.groups()), argument.end()
        if not arguments and name[1] not in self._functions:
            raise ValueError("a word alone is only a call if it names a tool")
        return [_call(name[1], arguments)], _expect(_GLM_END, answer, end)

    def _typed(self, function: str, parameter: str, text: str) -> Any:
        """Return the value of an argument in a tag. Only the tool's schema can tell "7" from 7."""
        schema: Any = self._functions.get(function)
        for key in ("parameters", "properties", parameter):
            schema = schema.get(key) if isinstance(schema, Mapping) else None
        if not isinstance(schema, Mapping):
            return text
        branches, literals = (
            each if isinstance(each := schema.get(key), list) else [] for key in ("anyOf", "enum")
        )
        kinds = str([each.get("type") for each in (schema, *branches) if isinstance(each, dict)])
        if "string" in kinds or text in literals:
            return None if "null" in kinds and text in ("null", "None") else text
        with suppress(ValueError):  # the templates print booleans and None as Python does
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        return text

    def _unmarked(self, answer: str) -> tuple[str, list[ToolCall]] | None:
        """Return the calls if the answer is nothing else. JSON may be meant as text, so this is strict."""
        with suppress(ValueError, RecursionError):
            calls, end = _json_calls(answer, 0, needs_arguments=True)
            if not answer[end:].strip() and all(each.name in self._functions for each in calls):
                return "", calls
        return None


def _translated_calls(answer: str, opening: re.Match[str]) -> Found:
    """Read the calls between a marker of `_ENDS` and its end."""
    closing = _ENDS[opening[0]]
    end = answer.index(closing, opening.end())
    body = answer[opening.end() : end]
    if name := _GEMMA_NAME.match(body):
        calls = [_call(name[1], _DECODER.decode(call_notations.from_gemma(body[name.end() :])))]
    else:
        calls, after = _json_calls(text := call_notations.from_python(body), 0)
        if text[after:].strip():
            raise ValueError("not only calls")
    return calls, end + len(closing)


def _deepseek_calls(answer: str, position: int) -> Found:
    calls = []
    with suppress(ValueError):
        while name := _DEEPSEEK_NAME.match(answer, position):
            arguments, end = _json_at(answer, name.end())
            call, position = _call(name[1] or name[2], arguments), _expect(_DEEPSEEK_END, answer, end)
            calls.append(call)
    if not calls:
        raise ValueError("not a call")
    return calls, position


def _json_calls(text: str, position: int, needs_arguments: bool = False) -> Found:
    """Read a call, a list of calls, or several calls one after another."""
    value, end = _json_at(text, position)
    calls = _calls(value, needs_arguments)
    with suppress(ValueError):
        while separator := _NEXT_CALL.match(text, end):
            value, after = _json_at(text, separator.end())
            calls, end = [*calls, *_calls(value, needs_arguments)], after
    return calls, end


def _calls(value: Any, needs_arguments: bool = False) -> list[ToolCall]:
    """Return the calls that a JSON value describes, or raise ValueError."""
    calls = []
    for each in value if isinstance(value, list) and value else [value]:
        function = function_of(each) if isinstance(each, dict) else {}
        keys = [key for key in function if key not in ("name", "id", "type")]
        if keys not in (["arguments"], ["parameters"]) and (keys or needs_arguments):
            raise ValueError("not a call")
        calls.append(_call(function.get("name"), function[keys[0]] if keys else {}))
    return calls


def _call(name: Any, arguments: Any) -> ToolCall:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and name.isprintable() and isinstance(arguments, dict)):
        raise ValueError("not a call")
    text = _WRITTEN_NUMBER.sub(r"\1", json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    # Half of a surrogate pair can be stored only as the escape that the model wrote.
    return ToolCall(name, text.encode(errors="backslashreplace").decode())


def _json_at(text: str, position: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, _expect(_SPACE, text, position))


def _expect(pattern: re.Pattern[str], text: str, position: int) -> int:
    if (found := pattern.match(text, position)) is None:
        raise ValueError(f"expected {pattern.pattern}")
    return found.end()
