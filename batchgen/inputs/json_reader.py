"""Reads JSON Lines, a JSON array, or a series of indented JSON objects.

pyarrow's JSON reader is not used, because it changes the types of values, and because it gives up on the
whole file at one bad line or one change of type.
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
    """One parsed JSON value, with its source text and the number of the line where it begins."""

    line: int
    text: str
    value: Any


def json_records(file: InputFile, skip: int) -> Iterator[Record]:
    """Yield a row for each JSON value in the file, leaving out the first `skip` rows."""
    items = _line_items if _is_json_lines(file) else _document_items
    # If the first values include no object, each value is a prompt. Among objects, any other value is bad.
    bare = not any(
        isinstance(each, _Item) and isinstance(each.value, dict) for each in islice(items(file, 0), 20)
    )
    for item in items(file, skip):
        yield item if isinstance(item, Record) else _record(file, item, bare)


def _is_json_lines(file: InputFile) -> bool:
    """Return whether the file is JSON Lines, judging by its first three lines that are not blank."""
    with text_reader.open_text(file) as text:
        head = text.read(_BLOCK)
    first, *rest = [line.strip() for line in re.split("[\r\n]", head) if line.strip()][:3] or [""]
    if not rest:
        return not first.startswith("[") or bool(re.fullmatch(r"\[[\d, ]+\]", first))
    if _is_json(first):
        return True
    if re.match(r"\[\s*(\{|$)", first):
        return False
    # The first line is either a malformed row or the start of an indented object.
    return all(line[0] == "{" and _is_json(line) for line in rest) or (file.kind == "jsonl" and first != "{")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _line_items(file: InputFile, skip: int) -> Iterator[_Item | Record]:
    for number, line in islice(text_reader.nonblank_lines(file), skip, None):
        if line is None:
            yield text_reader.too_large(file, number)
            continue
        try:
            # Files that were joined with `cat` can have a byte order mark at the start of any line.
            yield _Item(number, line, json.loads(line.lstrip("\ufeff").rstrip("\r\n")))
        except (ValueError, RecursionError) as error:
            yield text_reader.malformed(file, number, _cause(error))


def _document_items(file: InputFile, skip: int) -> Iterator[_Item | Record]:
    with text_reader.open_text(file) as text:
        yield from islice(_StreamingParser(file.path, text).items(), skip, None)


class _StreamingParser:
    """Parses a JSON array, or a series of JSON values, one item at a time and in bounded memory.

    A syntax error refuses the whole file, because there is no way to tell where the next item begins.
    """

    def __init__(self, path: str, text: TextIO) -> None:
        self._path, self._text = path, text
        self._buffer, self._position, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def items(self) -> Iterator[_Item]:
        while first := self._peek():
            if first != "[":
                yield self._item()
                continue
            self._position += 1
            while self._peek() != "]":
                yield self._item()
                if self._peek() == ",":
                    self._position += 1
                elif self._peek() != "]":
                    raise self._refusal("a comma or the array's closing bracket is missing")
            self._position += 1

    def _peek(self) -> str:
        """Skip white space, and return the next character without consuming it, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._fill():
                return ""
        self._advance(found.start())
        return found.group()

    def _item(self) -> _Item:
        """Parse the next value, reading more of the file until the value is complete."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # More text can only help if the error is near the buffer's end or in an unclosed string.
                cut_short = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if cut_short and self._fill():
                    continue
                self._advance(error.pos)
                raise self._refusal(f"not valid JSON ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError) as error:
                raise self._refusal(_cause(error)) from None
            item = _Item(self._line, self._buffer[self._position : end], value)
            if end < len(self._buffer) - 2:  # otherwise a number may continue in the next block
                self._advance(end)
                return item
            if not self._fill():
                self._advance(end)
                return item

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._position, to)
        self._position = to

    def _fill(self) -> bool:
        """Append the next block of the file to the buffer, and return whether there was one."""
        held = len(self._buffer) - self._position
        if held > text_reader.MAX_LINE:
            raise self._refusal(f"an item is longer than the limit of {text_reader.MAX_LINE:,} characters")
        more = self._text.read(max(_BLOCK, min(held, text_reader.MAX_LINE + 1 - held)))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _refusal(self, cause: str) -> Refused:
        return Refused(f"{self._path}, line {self._line}: {cause}")


def _cause(error: Exception) -> str:
    """Describe an exception from the JSON parser in words for the user."""
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    return _TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits"


def _record(file: InputFile, item: _Item, bare: bool) -> Record:
    """Check an item's depth and encoding, and return it as a row. With `bare`, it need not be an object."""
    line, text, values = item
    if text.count("{") + text.count("[") > MAX_DEPTH and _is_too_deep(values):
        return text_reader.malformed(file, line, _TOO_DEEP)
    if not isinstance(values, dict):
        if not bare:
            return text_reader.malformed(file, line, "not a JSON object, as the other rows are")
        values = {text_reader.BARE_COLUMN: values}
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
