"""Reads a text file line by line, for the `.txt`, JSON and CSV readers.

The file may be in UTF-8, UTF-16 or UTF-32, with any line ends. A line that is too long or is not valid
Unicode becomes a `Record` with an error, and the lines after it are still read.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, TextIO

from batchgen.core.errors import RowError
from batchgen.inputs.files import InputFile

MAX_LINE = 32 << 20  # the most characters in a line, a CSV row or an item of a JSON array
BARE_COLUMN = "prompt"  # the column's name when a file has values without names
NOT_UNICODE = re.compile("[\ud800-\udfff]")  # lone surrogates, which invalid UTF-8 also decodes to


class Record(NamedTuple):
    """One row of a text file. A row with an error keeps the values that could be read."""

    values: dict[str, Any]
    error: RowError | None = None
    size: int = 0  # the row's length in characters, used to limit the size of a batch


def malformed(file: InputFile, line: int, cause: str, values: dict[str, Any] | None = None) -> Record:
    """Return a failed row whose error names the file, the line and the cause.

    The row keeps `values`, with U+FFFD in place of each invalid character.
    """
    return Record(_replace_invalid(values or {}), RowError("malformed", f"{file.path}, line {line}: {cause}"))


def too_large(file: InputFile, line: int, last_line: int = 0, cause: str = "") -> Record:
    """Return a failed row that is past a limit, by default `MAX_LINE`."""
    place = f"lines {line} to {last_line}" if last_line > line else f"line {line}"
    cause = cause or f"longer than the limit of {MAX_LINE:,} characters"
    return Record({}, RowError("too_large", f"{file.path}, {place}: {cause}"))


def badly_encoded(file: InputFile, line: int, values: dict[str, Any]) -> Record:
    """Return a failed row for a line that is not valid Unicode."""
    cause = "not valid Unicode; if the file has another encoding, save it as UTF-8"
    return malformed(file, line, cause, values)


def _replace_invalid(value: Any) -> Any:
    if isinstance(value, dict):
        return {_replace_invalid(key): _replace_invalid(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_replace_invalid(each) for each in value]
    return NOT_UNICODE.sub("\ufffd", value) if isinstance(value, str) else value


def is_unicode(text: str) -> bool:
    """Return whether the text is free of lone surrogates, and so can be stored as UTF-8."""
    return text.isascii() or not NOT_UNICODE.search(text)


@contextmanager
def open_text(file: InputFile) -> Iterator[tuple[TextIO, str]]:
    """Open a file as text, without translating its line ends. Also give the character that ends its lines."""
    with file.open() as stream:
        buffered = io.BufferedReader(stream, 1 << 18)
        head = buffered.peek()[: 1 << 16]
        encoding = json.detect_encoding(head)
        # Only LF ends a line, so that a CR or U+2028 in a prompt is kept. A file with no LF is split at CR.
        newline = "\r" if b"\r" in head and b"\n" not in head else "\n"
        # Invalid characters decode to lone surrogates, so that they fail one row and not the whole file.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        yield io.TextIOWrapper(buffered, encoding, errors, newline), newline


def pieces(file: InputFile, size: int) -> Iterator[tuple[str, bool]]:
    """Yield each line in pieces of at most `size` characters, and whether the piece has the line's end."""
    with open_text(file) as (text, newline):
        while piece := text.readline(size):
            yield piece, piece.endswith(newline)


def lines(file: InputFile) -> Iterator[tuple[int, str | None]]:
    """Yield each line's number, from 1, and its text with the line end.

    The text is None for a line longer than `MAX_LINE`, which is never held in memory whole.
    """
    with open_text(file) as (text, newline):
        number = 0
        while line := text.readline(MAX_LINE + 1):
            number += 1
            if len(line) <= MAX_LINE:
                yield number, line
                continue
            line = line[-1]
            yield number, None
            while line and not line.endswith(newline):
                line = text.readline(1 << 20)


def nonblank_lines(file: InputFile) -> Iterator[tuple[int, str | None]]:
    """Yield the same as `lines`, without the blank lines."""
    return ((number, line) for number, line in lines(file) if line is None or not line.isspace())


def text_records(file: InputFile, skip: int) -> Iterator[Record]:
    """Yield a row for each line of a `.txt` file that is not blank, leaving out the first `skip` rows."""
    for number, line in islice(nonblank_lines(file), skip, None):
        if line is None:
            yield too_large(file, number)
            continue
        values = {BARE_COLUMN: line.rstrip("\r\n")}
        yield Record(values, size=len(line)) if is_unicode(line) else badly_encoded(file, number, values)
