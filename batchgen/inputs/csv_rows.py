"""Splits a CSV or TSV file into rows of cells, in linear time and bounded memory however it is damaged."""

import csv
from collections.abc import Iterator
from typing import NamedTuple

from batchgen.inputs import text_reader
from batchgen.inputs.files import InputFile
from batchgen.inputs.text_reader import Record

_NEVER_IN_TEXT = "\udfff"  # `csv.reader` needs a separator even for a file of one column


class Dialect(NamedTuple):
    """How a line is split into cells."""

    separator: str  # empty for a file of one column, whose commas are part of the text
    padded: bool = False  # a space follows each separator
    quoted: bool = True  # a cell may be enclosed in quotes; otherwise a quote is a character like any other


class CsvRow(NamedTuple):
    """The cells of one row, and the numbers of its first and last lines."""

    line: int
    last_line: int
    cells: list[str]
    failure: Record | None = None  # set if the row cannot be parsed
    badly_quoted: bool = False

    @property
    def is_too_large(self) -> bool:
        return bool(self.failure and self.failure.error and self.failure.error.code == "too_large")


def rows(file: InputFile, dialect: Dialect) -> Iterator[CsvRow]:
    """Yield the rows that are not blank. A row with a misplaced quote affects only its first line."""
    return _quoted_rows(file, dialect) if dialect.quoted else _unquoted_rows(file, dialect)


def split(line: str, separator: str) -> list[str]:
    """Return the cells of a line that has no quoting."""
    return line.rstrip("\r\n").split(separator or _NEVER_IN_TEXT)


def _unquoted_rows(file: InputFile, dialect: Dialect) -> Iterator[CsvRow]:
    for number, line in text_reader.lines(file):
        if line is None:
            yield CsvRow(number, number, [], text_reader.too_large(file, number))
        elif line.replace(dialect.separator, "").strip():
            cells = split(line, dialect.separator)
            yield CsvRow(number, number, [cell.lstrip(" ") for cell in cells] if dialect.padded else cells)


def _quoted_rows(file: InputFile, dialect: Dialect) -> Iterator[CsvRow]:
    csv.field_size_limit(max(csv.field_size_limit(), text_reader.MAX_LINE))  # csv has only a global limit
    lines, odd_lines = _RewindableLines(file), _OddLines(file, dialect.separator)
    delimiter = dialect.separator or _NEVER_IN_TEXT
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=dialect.padded, strict=True)
    while True:
        first = lines.start_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if lines.is_too_large and (last := odd_lines.end_of_row(first)) >= lines.last:
                lines.last = last
                yield CsvRow(first, last, [], text_reader.too_large(file, first, last))
            else:
                lines.rewind(first)
                yield _broken_row(file, first, lines.first_text, dialect.separator)
            continue
        # A lone pair of quotes is how writers mark an empty value in a file of one column.
        if "".join(cells).strip() or (len(cells) == 1 and '"' in (lines.first_text or "")):
            yield CsvRow(first, lines.last, cells)


def _broken_row(file: InputFile, number: int, line: str | None, separator: str) -> CsvRow:
    """Return the row for a line that `csv.reader` rejected."""
    if line is None:
        return CsvRow(number, number, [], text_reader.too_large(file, number))
    if separator == "\t":  # TSV files are often edited or joined with no regard for quoting
        return CsvRow(number, number, split(line, separator), badly_quoted='"' in line)
    cause = "a line break outside quotes"
    if '"' in line:
        cause = "a quote is never closed, or text follows it; if the file has no quoting, pass --quoting none"
    return CsvRow(number, number, [], text_reader.malformed(file, number, cause), '"' in line)


class _RewindableLines:
    """Supplies lines to `csv.reader`, and can go back to the second line of a row that failed.

    An unclosed quote makes the reader consume the rows after it. They are not kept in memory: a second pass
    over the file, which only moves forward, supplies them again.
    """

    def __init__(self, file: InputFile) -> None:
        self._ahead, self._behind = text_reader.lines(file), text_reader.lines(file)
        self._furthest = 0  # the last line that `_ahead` gave
        self._failed_at = 0  # the line at which the last row that was rewound failed
        self._size = 0
        self.last = 0  # the last line that was supplied; raise it to skip lines
        self.first_text: str | None = None

    def __iter__(self) -> "_RewindableLines":
        return self

    def __next__(self) -> str:
        # A row that goes on past a line's end is inside quotes there, as the rewound row was. It would fail
        # at the same place, and reading that far for each such row would take quadratic time.
        if self._size and self.last < self._failed_at:
            raise csv.Error
        source = self._behind if self.last < self._furthest else self._ahead
        number, line = next(source)
        while number <= self.last:
            number, line = next(source)
        self.last, self._furthest = number, max(number, self._furthest)
        if not self._size:
            self.first_text = line
        self._size += text_reader.MAX_LINE + 1 if line is None else len(line)
        if line is None or self.is_too_large:
            raise csv.Error
        return line

    @property
    def is_too_large(self) -> bool:
        return self._size > text_reader.MAX_LINE

    def start_row(self) -> int:
        """Return the number of the line that the next row begins on."""
        self._size = 0
        return self.last + 1

    def rewind(self, first: int) -> None:
        """Go on from the line after `first`."""
        self._failed_at, self.last = max(self._failed_at, self.last), first


class _OddLines:
    """Finds the end of a row that is too large to parse, by counting quotes.

    In a row of several lines, only the first and the last line have an odd number of quotes.
    """

    def __init__(self, file: InputFile, separator: str) -> None:
        self._found = self._find(file, ("", "\r", "\n", separator))
        self._next: tuple[int, bool] | None = (0, False)

    def end_of_row(self, first: int) -> int:
        """Return the last line of the row that begins on line `first`, or `first` if no quote closes it."""
        while self._next and self._next[0] < first:
            self._next = next(self._found, None)
        if self._next and self._next[0] == first:
            self._next = next(self._found, None)
            if self._next and self._next[1]:
                return self._next[0]
        return first

    @staticmethod
    def _find(file: InputFile, cell_ends: tuple[str, ...]) -> Iterator[tuple[int, bool]]:
        """Yield the number of each odd line, and whether its last quote ends a cell."""
        number, quotes, closes = 1, 0, False
        for piece, ends_line in text_reader.pieces(file, 1 << 20):
            if (at := piece.rfind('"')) >= 0:
                quotes, closes = quotes + piece.count('"'), piece[at + 1 : at + 2] in cell_ends
            if ends_line:
                if quotes % 2:
                    yield number, closes
                number, quotes = number + 1, 0
        if quotes % 2:
            yield number, closes
