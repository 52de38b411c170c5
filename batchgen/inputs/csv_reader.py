"""Reads CSV and TSV files, inferring the separator and the header's position from the first rows.

Cells are returned as text. `column_types` decides later which columns hold numbers.
"""

import csv
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from batchgen.core.errors import Refused
from batchgen.inputs import text_reader
from batchgen.inputs.column_names import PROMPT_COLUMNS, folded
from batchgen.inputs.files import InputFile
from batchgen.inputs.text_reader import Record

_NO_SEPARATOR = "\x1f"  # used for a file of one column, whose commas are part of the text
_SAMPLE_ROWS = 100
_MAX_TITLE_ROWS = 20


class _CsvRow(NamedTuple):
    """The cells of one CSV row and the number of its first line. `failure` is set if it cannot be parsed."""

    line: int
    cells: list[str]
    failure: Record | None = None

    @property
    def is_too_large(self) -> bool:
        return bool(self.failure and self.failure.error and self.failure.error.code == "too_large")


@dataclass(frozen=True)
class CsvLayout:
    """How a CSV file is laid out: its separator, its header, and where the header is."""

    separator: str
    padded: bool  # a space follows each separator
    header: list[str]
    header_line: int
    title_rows: int  # the number of rows above the header that are not blank


def csv_records(file: InputFile, skip: int) -> Iterator[Record]:
    """Yield the rows below the header, leaving out the first `skip` of them."""
    layout = find_layout(file)
    names = _unique_names(layout.header)
    # An unnamed column is kept only where it has values, so that a trailing separator adds no column.
    unnamed = [name for name, given in zip(names, layout.header, strict=True) if not given.strip()]
    needed = max((index + 1 for index, given in enumerate(layout.header) if given.strip()), default=0)
    rows = (row for row in _rows(file, layout.separator, layout.padded) if row.line > layout.header_line)
    for line, cells, failure in islice(rows, skip, None):
        values = dict(zip(names, cells, strict=False))
        for name in unnamed:
            if not values.get(name):
                values.pop(name, None)
        text = "".join(cells)
        if failure:
            yield failure
        elif len(cells) < needed or any(cells[len(names) :]):
            yield text_reader.malformed(file, line, f"{len(cells)} fields where the header has {needed}")
        elif not text_reader.is_unicode(text):
            yield text_reader.badly_encoded(file, line, values)
        else:
            yield Record(values, size=len(text))


def header_names(layout: CsvLayout) -> list[str]:
    """Return the names of the columns whose header cell is not empty."""
    return [
        name for name, given in zip(_unique_names(layout.header), layout.header, strict=True) if given.strip()
    ]


def _unique_names(header: list[str]) -> list[str]:
    """Return a unique name for each header cell. An empty cell is named after its position."""
    names: dict[str, None] = {}
    for index, given in enumerate(header, 1):
        name = given.strip() or f"column_{index}"
        while name in names:
            name += f"_{index}"
        names[name] = None
    return list(names)


def find_layout(file: InputFile) -> CsvLayout:
    """Try each separator, and return the layout under which the first rows best match a header."""
    first = next((line or "" for _, line in text_reader.nonblank_lines(file)), "").strip()
    if first.lower().startswith("sep=") and len(first) <= 5:  # Excel can name the separator on the first line
        separators = [first[4:] or "\t"]
    elif folded(first.strip('"')) in PROMPT_COLUMNS:
        separators = []
    else:
        separators = ["\t", ",", ";", "|"] if file.kind == "tsv" else [",", ";", "\t", "|"]
    candidates = [candidate for each in separators if (candidate := _score_separator(file, each))]
    layout = max(candidates, key=lambda candidate: candidate[0])[1] if candidates else _one_column(file)
    if not text_reader.is_unicode("".join(layout.header)):
        raise Refused(f"{file.path}, line {layout.header_line}: not valid Unicode; save the file as UTF-8")
    return layout


def _score_separator(file: InputFile, separator: str) -> tuple[tuple[float, ...], CsvLayout] | None:
    """Return a score and the layout that this separator gives, or None if it gives no plausible header.

    Scores compare by whether the header names a prompt column, then by how early the header comes, then by
    the share of rows that have as many cells as the header.
    """
    rows = _sample(file, separator)
    index = next((at for at in range(min(len(rows), _MAX_TITLE_ROWS)) if not _is_title(rows, at)), None)
    if index is None or len(rows[index].cells) < 2:
        return None
    header, body = rows[index].cells, rows[index + 1 :]
    agreeing = sum(len(row.cells) == len(header) for row in body) / len(body) if body else 1.0
    # Lines are skipped only on good evidence, because the file may be one column of text with commas in it.
    if index and not _names_prompt_column(header) and (agreeing < 0.9 or not body):
        return None
    padded = separator != "\t" and all(cell.startswith(" ") for cell in header[1:] if cell)
    if padded := padded and any(header[1:]):
        header = next(row.cells for row in _rows(file, separator, True) if row.line >= rows[index].line)
    titles = sum(not row.cells[0].lower().startswith("sep=") for row in rows[:index] if row.cells)
    score = (_names_prompt_column(header), -index, agreeing)
    return score, CsvLayout(separator, padded, header, rows[index].line, titles)


def _one_column(file: InputFile) -> CsvLayout:
    """Return the layout of a file that has a single column."""
    rows = _sample(file, _NO_SEPARATOR)[:_MAX_TITLE_ROWS]
    if not rows:
        return CsvLayout(_NO_SEPARATOR, False, [], 0, 0)
    # Lines above the header count as a title only if a blank line follows them or they begin with `#`.
    index = 0
    for at, row in enumerate(rows[1:], 1):
        above = rows[at - 1]
        apart = row.line > above.line + 1 or "".join(above.cells).startswith("#")
        if apart and _names_prompt_column(row.cells) and not _names_prompt_column(rows[0].cells):
            index = at
            break
    return CsvLayout(_NO_SEPARATOR, False, rows[index].cells, rows[index].line, index)


def _sample(file: InputFile, separator: str) -> list[_CsvRow]:
    """Return the first rows of the file, split at `separator`."""
    rows, size = [], 0
    for row in islice(_rows(file, separator, False), _SAMPLE_ROWS):
        rows.append(row)
        size += sum(map(len, row.cells))
        if size > 1 << 20 or (len(rows) > 1 and row.is_too_large):
            break
    return rows


def _is_title(rows: list[_CsvRow], at: int) -> bool:
    """Return whether `rows[at]` looks like a title or a comment above the header."""
    cells = rows[at].cells
    filled = _count_filled(cells)
    if _names_prompt_column(cells):
        return False
    if len(cells) == 2 and not cells[0]:  # pandas leaves its index unnamed
        return False
    if filled <= 1 or cells[0].startswith("# "):
        return True
    # A title that contains a comma, or a row that names groups of columns, has fewer cells than the header.
    below = rows[at + 1 : at + 4]
    return bool(cells[0]) and any(
        _names_prompt_column(row.cells) and _count_filled(row.cells) > filled for row in below
    )


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _names_prompt_column(cells: list[str]) -> bool:
    return any(folded(cell.strip(' "')) in PROMPT_COLUMNS for cell in cells)


class _RewindableLines:
    """Supplies lines to `csv.reader`, and can rewind to the second line of the current row.

    An unclosed quote makes the reader consume the rows after it. Rewinding lets those rows be read again.
    """

    def __init__(self, file: InputFile) -> None:
        self._lines = text_reader.lines(file)
        self._returned: deque[tuple[int, str | None]] = deque()
        self.taken: list[tuple[int, str | None]] = []
        self.size = 0

    def __iter__(self) -> "_RewindableLines":
        return self

    def __next__(self) -> str:
        number, line = self._returned.popleft() if self._returned else next(self._lines)
        self.taken.append((number, line))
        self.size += len(line or "")
        if line is None or self.size > text_reader.MAX_LINE:
            raise csv.Error("too long")
        return line

    def start_row(self) -> None:
        self.taken, self.size = [], 0

    def rewind(self) -> tuple[int, str | None]:
        """Return the first line of the current row, and put its other lines back to be read again."""
        self._returned.extendleft(reversed(self.taken[1:]))
        return self.taken[0]


def _rows(file: InputFile, separator: str, padded: bool) -> Iterator[_CsvRow]:
    """Yield the rows that are not blank. A row that cannot be parsed affects only its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), text_reader.MAX_LINE))  # csv has only a global limit
    lines = _RewindableLines(file)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        lines.start_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            yield _broken_row(file, *lines.rewind(), separator)
            continue
        # A lone pair of quotes is how writers mark an empty value in a file of one column.
        if "".join(cells).strip() or (len(cells) == 1 and '"' in (lines.taken[0][1] or "")):
            yield _CsvRow(lines.taken[0][0], cells)


def _broken_row(file: InputFile, number: int, line: str | None, separator: str) -> _CsvRow:
    """Return the row for a line that `csv.reader` rejected."""
    if line is None:
        return _CsvRow(number, [], text_reader.too_large(file, number))
    if separator == "\t":  # many TSV files have no quoting, so a quote is a character like any other
        return _CsvRow(number, line.rstrip("\r\n").split("\t"))
    cause = "a quote is never closed, or text follows it" if '"' in line else "a line break outside quotes"
    return _CsvRow(number, [], text_reader.malformed(file, number, cause))
