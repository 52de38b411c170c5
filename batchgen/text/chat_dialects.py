"""This module rewrites a chat into the form that a chat template expects.

Templates disagree: one needs content as a list of parts, and another needs a call's arguments as JSON text.
Given the wrong form, they raise an error, leave text out or print a Python dictionary. To find the right one,
`ChatTemplate` renders a probe, which is a chat of the same shape that has a marker in place of each text.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import Any, Literal, NamedTuple

from batchgen.core.chats import Message, Tool, image_parts, texts_of

_MARKER = re.compile("@@[0-9]+@@")
# Marks of a part that was printed whole, and of an object that was printed by Python and not as JSON.
_MISPRINT = re.compile(r"""["']text["']: ?["']@@[0-9]|\{'probe': """)
_KINDS: dict[type, Any] = {type(None): "absent", list: "parts", dict: "object"}


class MessageShape(NamedTuple):
    """What a template's treatment of a message usually depends on."""

    role: str
    content: Literal["absent", "blank", "text", "parts", "object"]
    calls: int
    id_length: int  # of its first call's `id`, or of its `tool_call_id`; 0 if there is none


class ChatShape(NamedTuple):
    messages: tuple[MessageShape, ...]
    tools: Literal["nested", "flat"] | None  # whether the tools are nested under `function`

    @classmethod
    def of(cls, messages: list[Message], tools: list[Tool] | None) -> "ChatShape":
        nesting: Any = tools and ("nested" if all("function" in each for each in tools) else "flat")
        return cls(tuple(map(_shape_of, messages)), nesting)


class Dialect(NamedTuple):
    """One way to write a chat. The defaults leave it as it is."""

    content: Literal["same", "text", "parts", "user_parts"] = "same"
    blank_content: bool = False  # a message that has only tool calls gets the content ""
    arguments_as_text: bool = False
    short_ids: bool = False  # calls and results get ids of nine characters, as Mistral's templates demand
    nested_tools: bool = False
    single_calls: bool = False  # each call gets a message of its own, which its result follows

    def messages(self, messages: list[Message]) -> list[Message]:
        if self == UNCHANGED:
            return messages
        rewritten = [self._message(each) for each in messages]
        rewritten = _with_single_calls(rewritten) if self.single_calls else rewritten
        return _with_short_ids(rewritten) if self.short_ids else rewritten

    def tools(self, tools: list[Tool] | None) -> list[Tool] | None:
        if not (tools and self.nested_tools):
            return tools
        return [each if "function" in each else _nested(each) for each in tools]

    def _message(self, message: Message) -> Message:
        message = {"content": "", **message} if self.blank_content else dict(message)
        if "content" in message and self.content != "same" and not image_parts([message]):
            is_object = isinstance(message["content"], dict)
            texts = [_to_json(message["content"])] if is_object else texts_of(message)
            as_parts = self.content == "parts" or (self.content == "user_parts" and message["role"] == "user")
            parts = [{"type": "text", "text": text} for text in texts]
            message["content"] = parts if as_parts else "\n".join(texts)
        if "tool_calls" in message and self.arguments_as_text:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": _to_json(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        return message


UNCHANGED = Dialect()


def dialects(shape: ChatShape) -> Iterator[Dialect]:
    """Yield the dialects that make a difference to a chat of this shape, starting with the unchanged one."""
    calls = (False, True) if any(each.calls for each in shape.messages) else (False,)
    contents: Any = ("same", "text", "parts", "user_parts")
    nestings = (False, True) if shape.tools == "flat" else (False,)
    singles = (False, True) if any(each.calls > 1 for each in shape.messages) else (False,)
    for single, content, nested, short_ids, as_text, blank in product(
        singles, contents, nestings, calls, calls, calls
    ):
        yield Dialect(content, blank, as_text, short_ids, nested, single)


class Probe:
    """A `Probe` is a chat of a given shape whose texts are markers."""

    def __init__(self, shape: ChatShape) -> None:
        self._required: dict[str, str] = {}  # what each marker stands for
        self._count = 0
        self.messages = [self._message(each, number) for number, each in enumerate(shape.messages, 1)]
        self.tools = None
        if shape.tools:
            schema = {"type": "object", "properties": {"probe": {"type": "string", "description": "a"}}}
            name, description = self._marker("the tools"), self._marker("the tools")
            tool = {"name": name, "description": description, "parameters": schema}
            self.tools = [_nested(tool) if shape.tools == "nested" else tool]

    def is_misprinted(self, rendered: str) -> bool:
        return bool(_MISPRINT.search(rendered))

    def missing(self, rendered: str) -> list[str]:
        """Return what each marker that the template has left out stands for."""
        found = set(_MARKER.findall(rendered))
        return [name for marker, name in self._required.items() if marker not in found]

    def first_omitted(self, missing: list[str]) -> str | None:
        """Return the first thing of which every marker is missing."""
        written = Counter(self._required.values()) - Counter(missing)
        return next((name for name in missing if name not in written), None)

    def _marker(self, name: str | None) -> str:
        self._count += 1
        marker = f"@@{self._count}@@"
        if name:
            self._required[marker] = name
        return marker

    def _message(self, shape: MessageShape, number: int) -> Message:
        message: Message = {"role": shape.role} | ({"name": "f"} if shape.role == "tool" else {})
        if shape.content == "blank":
            message["content"] = ""
        elif shape.content != "absent":
            # Some templates, such as Llama 3's, leave out the text beside a tool call on purpose.
            text = self._marker(None if shape.calls else f"message {number} ({shape.role})")
            forms = {"text": text, "parts": [{"type": "text", "text": text}], "object": {"probe": text}}
            message["content"] = forms[shape.content]
        call_id = "a" * shape.id_length
        if shape.calls:
            what = f"the tool calls of message {number}"
            functions = [
                {"name": self._marker(what), "arguments": {"probe": self._marker(what)}}
                for _ in range(shape.calls)
            ]
            common = {"type": "function", "id": call_id} if call_id else {"type": "function"}
            message["tool_calls"] = [common | {"function": each} for each in functions]
        elif call_id:
            message["tool_call_id"] = call_id
        return message


def _shape_of(message: Message) -> MessageShape:
    content = message.get("content")
    kind: Any = _KINDS.get(type(content)) or ("text" if content and not content.isspace() else "blank")
    calls = message.get("tool_calls", ())
    call_id = calls[0].get("id", "") if calls else message.get("tool_call_id", "")
    return MessageShape(message["role"], kind, len(calls), min(len(str(call_id)), 10))


def _with_single_calls(messages: list[Message]) -> list[Message]:
    """Split up messages with several calls. A result follows its call, as in `_with_short_ids`."""
    groups: list[list[Message]] = []  # each is a message, and its result if it is a call
    unanswered: list[list[Message]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            bare = {"role": message["role"], **({"content": ""} if "content" in message else {})}
            unanswered = [
                [(bare if at else message) | {"tool_calls": [call]}] for at, call in enumerate(calls)
            ]
            groups += unanswered
        elif message["role"] == "tool" and unanswered:
            ids, wanted = (
                [each[0]["tool_calls"][0].get("id") for each in unanswered],
                message.get("tool_call_id"),
            )
            unanswered.pop(ids.index(wanted) if wanted in ids else 0).append(message)
        else:
            unanswered = []
            groups.append([message])
    return [message for group in groups for message in group]


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Number the calls. A result belongs to the call with its id, or else to the first unanswered one."""
    count = 0
    unanswered: dict[Any, str] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            ids = [f"call{count + number:05}" for number in range(len(calls))]
            count += len(calls)
            unanswered = {str(call.get("id", new)): new for call, new in zip(calls, ids, strict=True)}
            message["tool_calls"] = [call | {"id": new} for call, new in zip(calls, ids, strict=True)]
        elif message["role"] == "tool" and unanswered:
            old = str(message.get("tool_call_id"))
            message["tool_call_id"] = unanswered.pop(old if old in unanswered else next(iter(unanswered)))
    return messages


def _nested(function: Tool) -> Tool:
    return {"type": "function", "function": {key: each for key, each in function.items() if key != "type"}}


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
