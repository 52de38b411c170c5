"""Parses the options that shape a prompt and may name a file: templates, chat templates and tools.

As in `option_files`, a job's identity depends on a file's contents and not its path. Each function also
accepts its own result.
"""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

from batchgen.core.chats import Message, is_chat, read_messages, read_tools
from batchgen.core.errors import Refused, RowError
from batchgen.core.option_files import read_text
from batchgen.core.option_parsing import parse_text


@dataclass(frozen=True)
class TemplateFile:
    """The contents of `--template-file`, which become the value of `--template`."""

    template: str | list[Message]


def parse_template(value: Any, source: str = "--template") -> str | list[Message]:
    """Return a template: text, or a list of messages whose texts are templates."""
    if not isinstance(value, list | tuple):
        return parse_text(value)
    if not is_chat(value):
        raise Refused(f"{source} must be a list of messages, each with a role and a content")
    try:
        return read_messages(value)
    except RowError as error:
        raise Refused(f"{source}: {error}") from None


def parse_template_file(value: Any) -> TemplateFile:
    """Return the messages in a .json file, or the text of any other without its final line break."""
    if isinstance(value, TemplateFile):
        return value
    path = parse_text(value)
    text, source = read_text(path, "--template-file"), f"--template-file {path}"
    if not path.lower().endswith(".json"):
        return TemplateFile(text.replace("\r\n", "\n").removesuffix("\n"))
    try:
        messages = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refused(f"{source} is not valid JSON: {error}") from None
    return TemplateFile(parse_template(messages if isinstance(messages, list) else [], source))


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def parse_chat_template(value: Any) -> str:
    """Return the source of a Jinja template, or the name of one that the checkpoint has."""
    text = parse_text(value)
    if is_jinja(text) or (is_template_name(value) and not os.path.isfile(text)):
        return text
    source = read_text(text, "--chat-template")
    if text.lower().endswith(".json"):
        source = template_in_json(source, f"--chat-template {text}")
    if not is_jinja(source):
        raise Refused(f"--chat-template {text} is not a Jinja template")
    return source


def is_template_name(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[\w-]+", value))


def template_in_json(text: str, source: str) -> str:
    """Return the template in the text of a chat_template.json."""
    try:
        return parse_text(json.loads(text)["chat_template"])
    except (ValueError, LookupError, TypeError):
        raise Refused(f"{source} is not a JSON object with a template under 'chat_template'") from None


def are_inline_tools(value: Any) -> bool:
    """Return whether a value of `--tools` is the tools themselves, and not the name of a file."""
    return value.lstrip().startswith("[") if isinstance(value, str) else not isinstance(value, os.PathLike)


def parse_tools(value: Any) -> str | None:
    """Return tools as JSON text, given a file name, JSON text, or a list of schemas or functions."""
    source = "--tools"
    if not are_inline_tools(value):
        source, value = f"{source} {value}", read_text(value, source)
    if isinstance(value, list | tuple):
        value = [_definition(each) if callable(each) else each for each in value]
    try:
        return tools_as_text(value)
    except RowError as error:
        raise Refused(f"{source}: {error}") from None


def tools_as_text(value: Any) -> str | None:
    """Return a row's tools as JSON text, or None if it has none. Keys keep their order."""
    tools = read_tools(value)
    return None if tools is None else json.dumps(tools)


def _definition(function: Any) -> Any:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has a class of its own for each fault of a docstring
        raise Refused(f"--tools: {error}") from None
