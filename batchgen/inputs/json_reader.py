"""Rows from JSON Lines, from a JSON array, or from indented objects one after another.

pyarrow's reader is not used: it retypes values, and one bad line or one changed type ends the file.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, TextIO

from batchgen.core.errors import Refused
from batchgen.inputs import text_reader
from batchgen.inputs.files import InputFile
from batchgen.inputs.text_reader import Record

MAX_DEPTH = 100
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_BLOCK = 1 << 18


class _Item(NamedTuple):
    line: int
    text: str
    value: Any


def json_records(file: InputFile, skip: int) -> Iterator[Record]:
    items = _line_items if _has_a_value_per_line(file) else _document_items
    # A list of strings is a list of prompts, but a stray string among objects is a fault.
    bare = not any(
        isinstance(each, _Item) and isinstance(each.value, dict) for each in islice(items(file, 0), 20)
    )
    for item in items(file, skip):
        yield item if isinstance(item, Record) else _record(file, item, bare)


def _has_a_value_per_line(file: InputFile) -> bool:
    with text_reader.open_text(file) as text:
        head = text.read(_BLOCK)
    first, *rest = [line.strip() for line in re.split("[\r\n]", head) if line.strip()][:3] or [""]
    if not rest:
        return not first.startswith("[") or bool(re.fullmatch(r"\[[\d, ]+\]", first))
    if _is_json(first):
        return True
    if re.match(r"\[\s*(\{|$)", first):
        return False
    # The first line is broken, or opens an indented object.
    return all(line[0] == "{" and _is_json(line) for line in rest) or (file.kind == "jsonl" and first != "{")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _line_items(file: InputFile, skip: int) -> Iterator[_Item | Record]:
    for number, line in islice(text_reader.filled_lines(file), skip, None):
        if line is None:
            yield text_reader.too_large(file, number)
            continue
        try:
            # Files joined with `cat` have a byte order mark at each seam.
            yield _Item(number, line, json.loads(line.lstrip("\ufeff").rstrip("\r\n")))
        except (ValueError, RecursionError) as error:
            yield text_reader.malformed(file, number, _cause(error))


def _document_items(file: InputFile, skip: int) -> Iterator[_Item | Record]:
    with text_reader.open_text(file) as text:
        yield from islice(_Document(file.path, text).items(), skip, None)


class _Document:
    """Walks a JSON text one item at a time. After a fault no next item can be found, so it refuses."""

    def __init__(self, path: str, text: TextIO) -> None:
        self._path, self._text = path, text
        self._buffer, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def items(self) -> Iterator[_Item]:
        while first := self._peek():
            if first != "[":
                yield self._item()
                continue
            self._at += 1
            while self._peek() != "]":
                yield self._item()
                if self._peek() == ",":
                    self._at += 1
                elif self._peek() != "]":
                    raise self._refusal("a comma or the array's closing bracket is missing")
            self._at += 1

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._fill():
                return ""
        self._advance(found.start())
        return found.group()

    def _item(self) -> _Item:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # Only a fault near the buffer's end, or in an open string, may be mended by more text.
                cut_short = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if cut_short and self._fill():
                    continue
                self._advance(error.pos)
                raise self._refusal(f"not valid JSON ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError) as error:
                raise self._refusal(_cause(error)) from None
            item = _Item(self._line, self._buffer[self._at : end], value)
            if end < len(self._buffer) - 2:  # else a number may go on in the next block
                self._advance(end)
                return item
            if not self._fill():
                self._advance(end)
                return item

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        held = len(self._buffer) - self._at
        if held > text_reader.MAX_LINE:
            raise self._refusal(f"an item is longer than the limit of {text_reader.MAX_LINE:,} characters")
        more = self._text.read(max(_BLOCK, min(held, text_reader.MAX_LINE + 1 - held)))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _refusal(self, cause: str) -> Refused:
        return Refused(f"{self._path}, line {self._line}: {cause}")


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    return _TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits"


def _record(file: InputFile, item: _Item, bare: bool) -> Record:
    line, text, values = item
    if text.count("{") + text.count("[") > MAX_DEPTH and _is_too_deep(values):
        return text_reader.malformed(file, line, _TOO_DEEP)
    if not isinstance(values, dict):
        if not bare:
            return text_reader.malformed(file, line, "not a JSON object, as the other rows are")
        values = {text_reader.BARE_COLUMN: values}
    if _ESCAPED_SURROGATE.search(text):
        text = json.dumps(values, ensure_ascii=False)  # pairs are joined by now, so only lone ones show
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
