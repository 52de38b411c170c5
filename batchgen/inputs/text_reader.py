"""Text files as people save them: any Unicode encoding, any line end, and lines of bounded length."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, TextIO

from batchgen.core.errors import RowError
from batchgen.inputs.files import InputFile

MAX_LINE = 32 << 20  # characters in a line, a CSV row or an item of a JSON array
BARE_COLUMN = "prompt"  # the column of a file that has only values
NOT_UNICODE = re.compile("[\ud800-\udfff]")  # bytes that are not UTF-8 are decoded to these too

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark begins it
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Record(NamedTuple):
    """One row of a text file. A row with an error keeps what values could be read."""

    values: dict[str, Any]
    error: RowError | None = None
    size: int = 0  # characters in the file, which is how chunks are kept small


def malformed(file: InputFile, line: int, cause: str, values: dict[str, Any] | None = None) -> Record:
    return Record(values or {}, RowError("malformed", f"{file.path}, line {line}: {cause}"))


def too_large(file: InputFile, line: int) -> Record:
    cause = f"longer than the limit of {MAX_LINE:,} characters"
    return Record({}, RowError("too_large", f"{file.path}, line {line}: {cause}"))


def badly_encoded(file: InputFile, line: int, values: dict[str, Any]) -> Record:
    cause = "not valid Unicode; if the file has another encoding, save it as UTF-8"
    return malformed(file, line, cause, _mended(values))


def _mended(value: Any) -> Any:
    if isinstance(value, dict):
        return {_mended(key): _mended(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_mended(each) for each in value]
    return NOT_UNICODE.sub("\ufffd", value) if isinstance(value, str) else value


def is_unicode(text: str) -> bool:
    return text.isascii() or not NOT_UNICODE.search(text)


@contextmanager
def open_text(file: InputFile) -> Iterator[TextIO]:
    with file.open() as stream:
        head = stream.read(1 << 16)
    encoding = _encoding(head)
    # Lines end at LF alone, unless the file has none: a CR or U+2028 inside a prompt is part of it.
    newline = "\r" if b"\r" in head and b"\n" not in head else "\n"
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    with file.open() as stream:
        yield io.TextIOWrapper(io.BufferedReader(stream, 1 << 18), encoding, errors, newline)


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark shows in the zero half of each Latin letter.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def lines(file: InputFile) -> Iterator[tuple[int, str | None]]:
    """Each line with its end and its number. A line past the limit is None, and is never held whole."""
    with open_text(file) as text:
        number = 0
        while line := text.readline(MAX_LINE + 1):
            number += 1
            if len(line) <= MAX_LINE:
                yield number, line
                continue
            yield number, None
            while line and not line.endswith(("\n", "\r")):
                line = text.readline(1 << 20)


def filled_lines(file: InputFile) -> Iterator[tuple[int, str | None]]:
    return ((number, line) for number, line in lines(file) if line is None or not line.isspace())


def text_records(file: InputFile, skip: int) -> Iterator[Record]:
    """A row for each line that is not blank."""
    for number, line in islice(filled_lines(file), skip, None):
        if line is None:
            yield too_large(file, number)
            continue
        values = {BARE_COLUMN: line.rstrip("\r\n")}
        yield Record(values, size=len(line)) if is_unicode(line) else badly_encoded(file, number, values)
