"""Parses the JSON values in a file one at a time, in bounded memory, from lines or from a stream.

pyarrow's JSON reader is not used, because it changes the types of values, and because it gives up on the
whole file at one bad line or one change of type.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TextIO

from batchgen.core.errors import Refused
from batchgen.inputs import text_reader
from batchgen.inputs.files import InputFile
from batchgen.inputs.text_reader import Record

MAX_DEPTH = 100
MAX_VALUES = 1 << 21  # in one row; as a Python object, a value of three characters takes 70 bytes
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
BLOCK = 1 << 18
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_STRING_BODY = r'(?:[^"\\]++|\\.)*+'
_STRING = re.compile(rf'"{_STRING_BODY}(?:"|\\?\Z)', re.DOTALL)  # it may be cut off by the text's end
_REST_OF_STRING = re.compile(_STRING_BODY, re.DOTALL)
_UP_TO_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]++|"{_STRING_BODY}")*+', re.DOTALL)
_REST_OF_NUMBER = re.compile(r"[-+.0-9eE]*")


class Item(NamedTuple):
    """One parsed JSON value, with its source text and the number of the line where it begins."""

    line: int
    text: str
    value: Any


def parse_line(file: InputFile, number: int, line: str | None) -> Item | Record:
    """Return the value on one of `text_reader.lines`, or a failed row."""
    if line is None:
        return text_reader.too_large(file, number)
    if _has_too_many_values(line):
        return _too_many_values(file, number)
    try:
        # Files that were joined with `cat` can have a byte order mark at the start of any line.
        return Item(number, line, json.loads(line.lstrip("\ufeff").rstrip("\r\n")))
    except (ValueError, RecursionError) as error:
        return text_reader.malformed(file, number, _cause(error))


def _has_too_many_values(text: str) -> bool:
    """Count the values in JSON text without parsing it: each follows a comma or an opening bracket."""
    if len(text) <= MAX_VALUES or sum(map(text.count, ",[{")) <= MAX_VALUES:
        return False
    return sum(map(_STRING.sub("", text).count, ",[{")) > MAX_VALUES


def _too_many_values(file: InputFile, line: int) -> Record:
    return text_reader.too_large(file, line, cause=f"more than the limit of {MAX_VALUES:,} values")


def _cause(error: Exception) -> str:
    """Describe an exception from the JSON parser in words for the user."""
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    return TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits"


@contextmanager
def open_stream(file: InputFile) -> Iterator["JsonStream"]:
    with text_reader.open_text(file) as (text, _):
        yield JsonStream(file, text)


class JsonStream:
    """A position in a JSON text, from which values are parsed and arrays and objects are walked through.

    A value that is past a limit becomes a failed row. A syntax error refuses the whole file, because there is
    no way to tell where the next value begins.
    """

    def __init__(self, file: InputFile, text: TextIO) -> None:
        self._file, self._text = file, text
        self._buffer, self._position, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def peek(self) -> str:
        """Skip white space, and return the next character without consuming it, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._fill():
                return ""
        self._advance(found.start())
        return found.group()

    def items(self) -> Iterator[Item | Record]:
        """Yield the items of the array that comes next, or the next value itself if it is no array."""
        if self.peek() != "[":
            yield self.value()
            return
        for _ in self._elements("]"):
            yield self.value()

    def keys(self) -> Iterator[str]:
        """Yield the keys of the object that comes next. The caller must consume each key's value."""
        for _ in self._elements("}"):
            key = self.value()
            if not isinstance(key, Item) or not isinstance(key.value, str) or self.peek() != ":":
                raise self._refusal("a key or its colon is missing")
            self._position += 1
            yield key.value

    def _elements(self, closing: str) -> Iterator[None]:
        self.peek()
        self._position += 1
        while self.peek() != closing:
            yield
            if self.peek() == ",":
                self._position += 1
            elif self.peek() != closing:
                raise self._refusal("a comma or the closing bracket is missing")
        self._position += 1

    def value(self) -> Item | Record:
        """Parse the next value, reading more of the file until the value is complete."""
        self.peek()
        line = self._line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # More text can only help if the error is near the buffer's end or in an unclosed string.
                if error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated"):
                    if failure := self._past_a_limit(self._buffer[self._position :]):
                        self.skip()
                        return failure
                    if self._fill():
                        continue
                self._advance(error.pos)
                raise self._refusal(f"not valid JSON ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError) as error:
                self.skip()
                return text_reader.malformed(self._file, line, _cause(error))
            text = self._buffer[self._position : end]
            if failure := self._past_a_limit(text):
                self.skip()
                return failure
            if end < len(self._buffer) - 2 or not self._fill():  # a number may go on in the next block
                self._advance(end)
                return Item(line, text, value)

    def _past_a_limit(self, text: str) -> Record | None:
        if len(text) > text_reader.MAX_LINE:
            return text_reader.too_large(self._file, self._line)
        return _too_many_values(self._file, self._line) if _has_too_many_values(text) else None

    def skip(self) -> None:
        """Move past the next value without parsing it or holding it, by following its quotes and brackets."""
        if self.peek() not in ('"', "[", "{"):
            while not self._skip_over(_REST_OF_NUMBER) and self._fill():
                pass
            return
        depth, in_string, line = 0, False, self._line
        while True:
            pattern = _REST_OF_STRING if in_string else _UP_TO_BRACKET
            character = self._skip_over(pattern) if depth or in_string else self.peek()
            if character in ("", "\\"):  # the buffer ends, perhaps in the middle of an escape
                if not self._fill():
                    raise Refused(f"{self._file.path}, line {line}: a quote or a bracket is never closed")
                continue
            self._position += 1
            in_string ^= character == '"'
            depth += (character in "[{") - (character in "]}")
            if not (depth or in_string):
                return

    def _skip_over(self, pattern: re.Pattern[str]) -> str:
        """Consume what the pattern matches, and return the character after it, or "" at the buffer's end."""
        if found := pattern.match(self._buffer, self._position):
            self._advance(found.end())
        return self._buffer[self._position : self._position + 1]

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._position, to)
        self._position = to

    def _fill(self) -> bool:
        """Append the next block of the file to the buffer, and return whether there was one."""
        held = len(self._buffer) - self._position
        more = self._text.read(max(BLOCK, min(held, text_reader.MAX_LINE + 1 - held)))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _refusal(self, cause: str) -> Refused:
        return Refused(f"{self._file.path}, line {self._line}: {cause}")
