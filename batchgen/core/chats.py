"""Reads chats and tools, whether they come from a column, ShareGPT, a batch request or Python.

The result is in the form that transformers' chat templates take:

    {"role": "user", "content": "text"}
    {"role": "user", "content": [{"type": "text", "text": "text"}, {"type": "image", "image": value}, ...]}
    {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
    {"role": "tool", "content": "text"}

A call's arguments are always an object, and no field of a message is null. Other fields, such as `name`,
`id` and `tool_call_id`, pass through. Reading a chat that was already read changes nothing. An image's value
is left as it was given, and is missing from a part that only marks the place for one.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from batchgen.core.errors import RowError
from batchgen.core.image_sources import is_pil_image

Message = dict[str, Any]
Tool = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    "human": "user",
    "developer": "system",
    "function": "tool",
}
# Some templates have an `observation` role of their own, so this only applies to ShareGPT's `from`.
_SPEAKERS = _ROLES | {"observation": "tool", "function_response": "tool"}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image", "image_pil")
# The fields that may hold the image of a part, and those that have no bearing on what the model sees.
_IMAGE_FIELDS = ("image", "image_url", "image_pil", "url", "path", "base64", "source")
_IMAGE_NOTES = ("type", "detail", "index", "uuid", "cache_control")


def is_chat(value: Any) -> bool:
    """Return whether a prompt is meant as a list of messages, and not as text or token ids."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and (isinstance(value[0], Mapping) or hasattr(value[0], "model_dump"))
    )


def read_messages(value: Any) -> list[Message]:
    """Return a new list of messages in the form above. Raise RowError if the value is not a chat."""
    messages = _plain(value)
    if not isinstance(messages, list):
        raise RowError("malformed", f"a chat must be a list of messages, not {messages!r:.40}")
    return [_message(each, f"message {number}") for number, each in enumerate(messages, 1)]


def read_tools(value: Any) -> list[Tool] | None:
    """Return the tools in a list or in JSON text, each as it was written, or None if there are none."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    tools = _parsed(_plain(value), "the list of tools")
    if not isinstance(tools, list | None):
        raise RowError("malformed", f"the tools must be a list, not {tools!r:.40}")
    tools = [_parsed(each, f"tool {number}") for number, each in enumerate(tools or (), 1)]
    for number, tool in enumerate(tools, 1):
        if not isinstance(tool, dict) or not isinstance(function_of(tool).get("name"), str):
            raise RowError("malformed", f"tool {number} is not a function with a name: {tool!r:.60}")
    return tools or None


def function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the object that has the name of a tool or a call. OpenAI nests it under `function`."""
    return tool["function"] if isinstance(tool.get("function"), Mapping) else tool


def texts_of(message: Message) -> list[str]:
    """Return the texts of a message's content: one for each part. An object as content has none."""
    content = message.get("content")
    if isinstance(content, list):
        return [part["text"] for part in content if "text" in part]
    return [content] if isinstance(content, str) else []


def with_texts(message: Message, change: Callable[[str], str]) -> Message:
    """Return a copy of a message in which `change` was applied to each of its `texts_of`."""
    content = message.get("content")
    if isinstance(content, list):
        parts = [part | {"text": change(part["text"])} if "text" in part else part for part in content]
        return message | {"content": parts}
    return message | {"content": change(content)} if isinstance(content, str) else dict(message)


def image_parts(messages: list[Message]) -> list[dict[str, Any]]:
    """Return the parts of a chat that are images, in order."""
    contents = [each["content"] for each in messages if type(each.get("content")) is list]
    return [part for content in contents for part in content if "text" not in part]


def with_image_parts(messages: list[Message], change: Callable[[dict[str, Any]], Any]) -> list[Message]:
    """Return a copy of a chat in which `change` was applied to each of its `image_parts`."""
    return [
        each | {"content": [part if "text" in part else change(part) for part in each["content"]]}
        if type(each.get("content")) is list
        else each
        for each in messages
    ]


def with_images(messages: list[Message], images: Sequence[Any]) -> list[Message]:
    """Return a copy of a chat, with these images before the text of its last user message.

    If the chat marks places for images, as the data sets for training do, the images go there instead.
    """
    if places := sum("image" not in part for part in image_parts(messages)):
        if places != len(images):
            reason = f"the chat has {places} image parts without an image, and --image gives {len(images)}"
            raise RowError("malformed", reason)
        rest = iter(images)
        return with_image_parts(
            messages, lambda part: part | ({} if "image" in part else {"image": next(rest)})
        )
    messages = with_image_parts(messages, dict)
    if images:
        users = [at for at, each in enumerate(messages) if each["role"] == "user"]
        if not users:
            raise RowError("malformed", "the chat has no user message to put the images in")
        content = messages[users[-1]].get("content", [])
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        parts = [*({"type": "image", "image": each} for each in images), *parts]
        messages[users[-1]] = messages[users[-1]] | {"content": parts}
    return messages


def with_system(system: Any, messages: list[Message]) -> list[Message]:
    """Return the chat with this system message first, unless it is empty or the chat has its own."""
    if not system or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def _message(given: Any, what: str) -> Message:
    if not isinstance(given, dict):
        raise RowError("malformed", f"{what} has no role")
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message)
    if not isinstance(role := message.get("role"), str):
        raise RowError("malformed", f"{what} has no role")
    if not role.isidentifier():
        raise RowError("malformed", f"{what} has the role {role!r:.40}, which is not a word")
    message["role"] = _ROLES.get(role.lower(), role)

    single_call = message.pop("function_call", None)  # OpenAI's older field
    if calls := _parsed(message.pop("tool_calls", None) or single_call, f"a tool call of {what}"):
        message["tool_calls"] = [_call(each, what) for each in (calls if type(calls) is list else [calls])]
    if "content" not in message and calls:
        return message
    return message | _content(message, what)


def _from_sharegpt(turn: dict[str, Any]) -> Message:
    speaker, value = turn["from"].lower(), turn.get("value")
    if speaker == "function_call":
        return {"role": "assistant", "tool_calls": value}
    if speaker not in _SPEAKERS:
        raise RowError("unsupported", f"a turn from {turn['from']!r:.40} is not supported")
    kept: Message = {key: turn[key] for key in ("name", "tool_calls", "tool_call_id") if key in turn}
    return {"role": _SPEAKERS[speaker], **({} if value is None else {"content": value}), **kept}


def _content(message: Message, what: str) -> Message:
    """Return the fields that hold a message's content."""
    content = message.get("content")
    if isinstance(content, str):
        return {}
    if message["role"] == "tool" and content is not None and not _has_parts(content):
        # A tool may return any value. Templates take text, and some of them take an object.
        content = _plain(content)  # It is not made of parts, so it may not hold an image.
        return {} if isinstance(content, dict) else {"content": json.dumps(content, ensure_ascii=False)}
    if not isinstance(content, list):
        raise RowError("malformed", f"{what} has no text as its content")
    parts, thoughts = [], []
    for each in content:
        part = each if isinstance(each, dict) else {"text": each}
        kind, text = part.get("type"), part.get("value") if part.get("text") is None else part["text"]
        if kind == "thinking" and isinstance(part.get("thinking"), str):
            thoughts.append(part["thinking"])
        elif _is_image_part(part):
            parts.append(_image_part(part, what))
        elif kind not in _TEXT_PARTS:
            reason = f"{what} has a part of type {kind!r:.40}; only text and images are supported"
            raise RowError("unsupported", reason)
        elif isinstance(text, str):
            parts.append({"type": "text", "text": text})
        else:
            raise RowError("malformed", f"{what} has a part that is not text")
    return {"content": parts or ""} | ({"reasoning_content": "\n".join(thoughts)} if thoughts else {})


def _is_image_part(part: Mapping[str, Any]) -> bool:
    kind = part.get("type")
    if kind is None:  # Qwen's examples leave out the type.
        return part.get("image") is not None and part.keys() <= {"type", "image", "text"}
    return isinstance(kind, str) and kind in _IMAGE_PARTS


def _image_part(given: dict[str, Any], what: str) -> dict[str, Any]:
    """Read an image part in the form of transformers, OpenAI, Anthropic or vLLM."""
    fields = {
        name: value
        for name, value in given.items()
        if name not in _IMAGE_NOTES and value is not None and not (isinstance(value, str) and not value)
    }
    if unknown := [name for name in fields if name not in _IMAGE_FIELDS]:
        raise RowError("unsupported", f"{what} has an image with {unknown[0]!r:.40}, which is not supported")
    if len(fields) > 1:
        raise RowError("malformed", f"{what} has an image part with both {' and '.join(fields)}")
    if not fields:
        return {"type": "image"}
    [(name, value)] = fields.items()
    if isinstance(value, Mapping) and value.get("url"):
        value = value["url"]
    elif isinstance(value, Mapping) and name == "source":
        if not isinstance(value.get("data"), str):
            raise RowError("unsupported", f"{what} has an image whose source is not base64")
        name, value = "base64", value["data"]
    if name == "base64" and isinstance(value, str) and not value.startswith("data:"):
        value = f"data:;base64,{value}"
    return {"type": "image", "image": value}


def _has_parts(content: Any) -> bool:
    """Return whether a tool's result is a list of content parts, and not a list that the tool returned."""
    kinds = (*_TEXT_PARTS[1:], *_IMAGE_PARTS)
    return is_chat(content) and all(isinstance(each, dict) and each.get("type") in kinds for each in content)


def _call(given: Any, what: str) -> dict[str, Any]:
    if not isinstance(given, dict) or not isinstance(function_of(given).get("name"), str):
        raise RowError("malformed", f"{what} has a tool call with no name: {given!r:.60}")
    call = {key: value for key, value in given.items() if value is not None}
    if not isinstance(call.get("function"), dict):
        arguments = call.pop("arguments", call.pop("parameters", None))
        call["function"] = {"name": call.pop("name"), "arguments": arguments}
    arguments = _parsed(call["function"].get("arguments") or {}, f"the arguments of a call in {what}")
    if not isinstance(arguments, dict):
        raise RowError("malformed", f"the arguments of a call in {what} are {arguments!r:.40}, not an object")
    return call | {
        "type": call.get("type", "function"),
        "function": call["function"] | {"arguments": arguments},
    }


def _parsed(value: Any, what: str) -> Any:
    """Return the value, parsed if it is JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RowError("malformed", f"{what} cannot be read as JSON: {value!r:.60}") from None


def _plain(value: Any, depth: int = 0, in_content: bool = False) -> Any:
    """Return a copy in JSON's types, from those of NumPy, Arrow or Pydantic."""
    if value is None or isinstance(value, str | int | float):
        return value
    if depth > 100:
        raise RowError("malformed", "the chat is nested too deeply")
    if isinstance(value, Mapping):
        if in_content and _is_image_part(value):  # It may hold bytes or a PIL image.
            return dict(value)
        return {str(key): _plain(each, depth + 1, key == "content") for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, depth + 1, in_content) for each in value]
    if is_pil_image(value):
        raise RowError("malformed", "put an image in a content part, as {'type': 'image', 'image': image}")
    for method in ("tolist", "model_dump", "isoformat"):
        if hasattr(value, method):
            return _plain(getattr(value, method)(), depth + 1, in_content)
    if isinstance(value, Decimal):
        return float(value)
    raise RowError("malformed", f"the chat holds {value!r:.40}, which is not text or a JSON value")
