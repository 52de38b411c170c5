"""Reads the rows of a JSON or JSON Lines file whose layout is known."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from batchgen.inputs import json_values, text_reader
from batchgen.inputs.column_types import MAX_COLUMNS
from batchgen.inputs.files import InputFile
from batchgen.inputs.json_layout import JsonLayout
from batchgen.inputs.json_values import MAX_DEPTH, TOO_DEEP, Item
from batchgen.inputs.text_reader import Record

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def json_records(file: InputFile, layout: JsonLayout, skip: int) -> Iterator[Record]:
    """Yield the file's rows, leaving out the first `skip` of them."""
    # If the first values include no object, each value is a prompt. Among objects, any other value is bad.
    first = islice(_items(file, layout, 0), 20)
    bare = not any(isinstance(each, Item) and isinstance(each.value, dict) for each in first)
    for item in _items(file, layout, skip):
        yield item if isinstance(item, Record) else _record(file, item, bare)


def _items(file: InputFile, layout: JsonLayout, skip: int) -> Iterator[Item | Record]:
    if layout.rows != "lines":
        return islice(_streamed_items(file, layout), skip, None)
    lines = islice(text_reader.nonblank_lines(file), skip, None)
    return (json_values.parse_line(file, number, line) for number, line in lines)


def _streamed_items(file: InputFile, layout: JsonLayout) -> Iterator[Item | Record]:
    with json_values.open_stream(file) as stream:
        if layout.rows == "member":
            for key in stream.keys():  # noqa: SIM118
                yield from (item for item in stream.items() if key == layout.key)
        while stream.peek():
            yield from stream.items() if layout.rows == "items" else [stream.value()]


def _record(file: InputFile, item: Item, bare: bool) -> Record:
    """Check an item's depth and encoding, and return it as a row. With `bare`, it need not be an object."""
    line, text, values = item
    if text.count("{") + text.count("[") > MAX_DEPTH and _is_too_deep(values):
        return text_reader.malformed(file, line, TOO_DEEP)
    if not isinstance(values, dict):
        if not bare:
            return text_reader.malformed(file, line, "not a JSON object, as the other rows are")
        values = {text_reader.BARE_COLUMN: values}
    if len(values) > MAX_COLUMNS:
        return text_reader.too_large(file, line, cause=f"more than the limit of {MAX_COLUMNS:,} columns")
    if "\\u0000" in text and any("\0" in name for name in values):  # Arrow would cut the name short there
        kept = {name: value for name, value in values.items() if "\0" not in name}
        return text_reader.malformed(
            file, line, "a key has a NUL character, which a column's name cannot", kept
        )
    if _ESCAPED_SURROGATE.search(text):
        text = json.dumps(values, ensure_ascii=False)  # parsing joined the valid surrogate pairs
    return (
        Record(values, size=len(text))
        if text_reader.is_unicode(text)
        else text_reader.badly_encoded(file, line, values)
    )


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in inner for each in values if isinstance(each, dict | list)]
        if not level:
            return False
    return True
