"""Decides which values in a JSON file are its rows, whatever the file's suffix says."""

import json
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from batchgen.core.errors import Refused
from batchgen.inputs import json_values, text_reader
from batchgen.inputs.column_names import PROMPT_COLUMNS, folded, listed
from batchgen.inputs.files import InputFile
from batchgen.inputs.hints import Hints
from batchgen.inputs.json_values import Item

_SAMPLE_ITEMS = 20
_SPEAKERS = ("system", "developer", "user", "human", "assistant", "gpt", "model", "tool")
_KEYS_OF_PROMPTS = ("data", *(f"{name}s" for name in PROMPT_COLUMNS))


@dataclass(frozen=True)
class JsonLayout:
    """Where the rows are. A job's manifest stores these fields under these names.

    `rows` is one of:
      lines    each line
      values   each top-level value, over any number of lines
      items    the same, but a top-level array gives a row for each item
      member   each item of the array under `key`, in the object that is the whole file
    """

    rows: Literal["lines", "values", "items", "member"] = "lines"
    key: str | None = None


def find_layout(file: InputFile, hints: Hints, notify: Callable[[str], None]) -> JsonLayout | None:
    """Return a file's layout, or None for ordinary JSON Lines."""
    with text_reader.open_text(file) as (text, _):
        head = text.read(json_values.BLOCK)
    is_lines = _begins_as_lines(head, file.kind)
    if not hints.as_in_first_release:
        opening = head.lstrip()[:1]
        if opening == "[" and not is_lines:
            return _layout_of_arrays(file, hints, notify)
        if opening == "{" and file.kind == "json" and (key := _key_of_rows(file, hints, notify)) is not None:
            notify(f"{file.path}: the rows are the items of {key!r:.60}; any other keys are left out")
            return JsonLayout("member", key)
    return None if is_lines else JsonLayout("items")


def _begins_as_lines(head: str, kind: str) -> bool:
    """Return whether a file is JSON Lines, judging by its first three lines that are not blank."""
    first, *rest = [line.strip() for line in re.split("[\r\n]", head) if line.strip()][:3] or [""]
    if not rest:
        return not first.startswith("[") or bool(re.fullmatch(r"\[[\d, ]+\]", first))
    if _is_json(first):
        return True
    if re.match(r"\[\s*(\{|$)", first):
        return False
    # The first line is either a malformed row or the start of an indented object.
    return all(line[0] == "{" and _is_json(line) for line in rest) or (kind == "jsonl" and first != "{")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _layout_of_arrays(file: InputFile, hints: Hints, notify: Callable[[str], None]) -> JsonLayout:
    """Tell an array of rows from rows that are arrays, as chats and token ids are."""
    lines = islice(text_reader.nonblank_lines(file), 3)
    is_list = [isinstance(_value_of(json_values.parse_line(file, *line)), list) for line in lines]
    items = _first_items(file)
    are_objects = bool(items) and all(isinstance(each, dict) for each in items)
    is_chat = are_objects and _is_message(items[0])
    is_chat = is_chat and not any(hints.expects(key) for each in items for key in each)
    # The first line of JSON Lines may be damaged, or too long for `_begins_as_lines` to see its end.
    if len(is_list) > 1 and (is_list[0] or all(is_list[1:])) and (is_chat or not are_objects):
        return JsonLayout("lines")
    kinds = set(map(type, items))
    if is_chat or kinds == {int} or (kinds == {str} and hints.turns):
        return JsonLayout("values")
    if file.kind == "jsonl" and items and not are_objects:
        notify(f"{file.path} is a JSON array and not JSON Lines, so each of its items is a row")
    return JsonLayout("items")


def _first_items(file: InputFile) -> list[Any]:
    """Return the first items of the array that a file begins with, as far as they can be parsed."""
    items, size = [], 0
    with json_values.open_stream(file) as stream, suppress(Refused):
        for item in islice(stream.items(), _SAMPLE_ITEMS):
            if isinstance(item, Item):
                items.append(item.value)
                if (size := size + len(item.text)) > 1 << 20:
                    break
    return items


def _key_of_rows(file: InputFile, hints: Hints, notify: Callable[[str], None]) -> str | None:
    """Return the key of the list of rows, if the file is one object that wraps such a list.

    An object that has a column that the job expects is a row itself.
    """
    keys = []
    try:
        with json_values.open_stream(file) as stream:
            for key in stream.keys():  # noqa: SIM118
                if hints.expects(key):
                    return None
                is_array, items = stream.peek() == "[", stream.items()
                first = _value_of(next(items, None))
                is_row = isinstance(first, dict) and not _is_message(first)
                if is_array and (
                    is_row or (isinstance(first, str | list) and folded(key) in _KEYS_OF_PROMPTS)
                ):
                    keys.append(key)
                deque(items, maxlen=0)
            if stream.peek():
                return None
    except Refused:  # reading the rows will report the syntax error
        return None
    if len(keys) > 1:
        notify(
            f"{file.path} is one object with the lists {listed(keys)}: to read one, pass --explode with its "
            f"name, and refer to its columns as {keys[0]:.60}.NAME"
        )
    return keys[0] if len(keys) == 1 else None


def _value_of(item: object) -> Any:
    return item.value if isinstance(item, Item) else None


def _is_message(value: dict[str, Any]) -> bool:
    speaker = value.get("role", value.get("from"))
    return isinstance(speaker, str) and speaker.lower() in _SPEAKERS
