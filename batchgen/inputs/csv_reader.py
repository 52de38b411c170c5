"""Rows from CSV and TSV, with the separator and the header found by looking. Every cell stays text."""

import csv
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from batchgen.core.errors import Refused
from batchgen.inputs import text_reader
from batchgen.inputs.column_names import USUAL, folded
from batchgen.inputs.files import InputFile
from batchgen.inputs.text_reader import Record

_NO_SEPARATOR = "\x1f"  # a file of one column: its commas are part of the text
_SAMPLE_ROWS = 100
_MOST_TITLE_ROWS = 20


class _Row(NamedTuple):
    line: int
    cells: list[str]
    fault: Record | None = None

    @property
    def is_too_large(self) -> bool:
        return bool(self.fault and self.fault.error and self.fault.error.code == "too_large")


@dataclass(frozen=True)
class Layout:
    separator: str
    padded: bool  # a space follows each separator
    header: list[str]
    header_line: int
    title_rows: int  # rows with text above the header


def csv_records(file: InputFile, skip: int) -> Iterator[Record]:
    layout = find_layout(file)
    names = _names(layout.header)
    # An unnamed column exists only if it has values, as a separator at each line's end makes none.
    unnamed = [name for name, given in zip(names, layout.header, strict=True) if not given.strip()]
    needed = max((place + 1 for place, given in enumerate(layout.header) if given.strip()), default=0)
    rows = (row for row in _rows(file, layout.separator, layout.padded) if row.line > layout.header_line)
    for line, cells, fault in islice(rows, skip, None):
        values = dict(zip(names, cells, strict=False))
        for name in unnamed:
            if not values.get(name):
                values.pop(name, None)
        text = "".join(cells)
        if fault:
            yield fault
        elif len(cells) < needed or any(cells[len(names) :]):
            yield text_reader.malformed(file, line, f"{len(cells)} fields where the header has {needed}")
        elif not text_reader.is_unicode(text):
            yield text_reader.badly_encoded(file, line, values)
        else:
            yield Record(values, size=len(text))


def header_names(layout: Layout) -> list[str]:
    return [name for name, given in zip(_names(layout.header), layout.header, strict=True) if given.strip()]


def _names(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for place, given in enumerate(header, 1):
        name = given.strip() or f"column_{place}"
        while name in names:
            name += f"_{place}"
        names[name] = None
    return list(names)


def find_layout(file: InputFile) -> Layout:
    """The reading under which the first rows agree best with a header."""
    first = next((line or "" for _, line in text_reader.filled_lines(file)), "").strip()
    if first.lower().startswith("sep=") and len(first) <= 5:  # Excel's hint
        separators = [first[4:] or "\t"]
    elif folded(first.strip('"')) in USUAL:
        separators = []
    else:
        separators = ["\t", ",", ";", "|"] if file.kind == "tsv" else [",", ";", "\t", "|"]
    readings = [reading for each in separators if (reading := _try(file, each))]
    layout = max(readings, key=lambda reading: reading[0])[1] if readings else _one_column(file)
    if not text_reader.is_unicode("".join(layout.header)):
        raise Refused(f"{file.path}, line {layout.header_line}: not valid Unicode; save the file as UTF-8")
    return layout


def _try(file: InputFile, separator: str) -> tuple[tuple[float, ...], Layout] | None:
    rows = _sample(file, separator)
    place = next((at for at in range(min(len(rows), _MOST_TITLE_ROWS)) if not _is_title(rows, at)), None)
    if place is None or len(rows[place].cells) < 2:
        return None
    header, body = rows[place].cells, rows[place + 1 :]
    agreeing = sum(len(row.cells) == len(header) for row in body) / len(body) if body else 1.0
    # Lines are skipped only on good evidence: they may be one column of text with commas in it.
    if place and not _has_usual_name(header) and (agreeing < 0.9 or not body):
        return None
    padded = separator != "\t" and all(cell.startswith(" ") for cell in header[1:] if cell)
    if padded := padded and any(header[1:]):
        header = next(row.cells for row in _rows(file, separator, True) if row.line >= rows[place].line)
    titles = sum(not row.cells[0].lower().startswith("sep=") for row in rows[:place] if row.cells)
    score = (_has_usual_name(header), -place, agreeing)
    return score, Layout(separator, padded, header, rows[place].line, titles)


def _one_column(file: InputFile) -> Layout:
    rows = _sample(file, _NO_SEPARATOR)[:_MOST_TITLE_ROWS]
    if not rows:
        return Layout(_NO_SEPARATOR, False, [], 0, 0)
    # A title stands apart from the table, or is marked as a comment.
    place = 0
    for at, row in enumerate(rows[1:], 1):
        above = rows[at - 1]
        apart = row.line > above.line + 1 or "".join(above.cells).startswith("#")
        if apart and _has_usual_name(row.cells) and not _has_usual_name(rows[0].cells):
            place = at
            break
    return Layout(_NO_SEPARATOR, False, rows[place].cells, rows[place].line, place)


def _sample(file: InputFile, separator: str) -> list[_Row]:
    rows, size = [], 0
    for row in islice(_rows(file, separator, False), _SAMPLE_ROWS):
        rows.append(row)
        size += sum(map(len, row.cells))
        if size > 1 << 20 or (len(rows) > 1 and row.is_too_large):
            break
    return rows


def _is_title(rows: list[_Row], at: int) -> bool:
    cells = rows[at].cells
    filled = _filled(cells)
    if _has_usual_name(cells):
        return False
    if len(cells) == 2 and not cells[0]:  # pandas leaves its index unnamed
        return False
    if filled <= 1 or cells[0].startswith("# "):
        return True
    # A title with a comma in it, or the names of groups of columns, has fewer cells than the header.
    below = rows[at + 1 : at + 4]
    return bool(cells[0]) and any(_has_usual_name(row.cells) and _filled(row.cells) > filled for row in below)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _has_usual_name(cells: list[str]) -> bool:
    return any(folded(cell.strip(' "')) in USUAL for cell in cells)


class _Feed:
    """Lines for `csv.reader`, which can be taken back: an open quote must not swallow the rows after it."""

    def __init__(self, file: InputFile) -> None:
        self._lines = text_reader.lines(file)
        self._returned: deque[tuple[int, str | None]] = deque()
        self.taken: list[tuple[int, str | None]] = []
        self.size = 0

    def __iter__(self) -> "_Feed":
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

    def keep_first_line(self) -> tuple[int, str | None]:
        self._returned.extendleft(reversed(self.taken[1:]))
        return self.taken[0]


def _rows(file: InputFile, separator: str, padded: bool) -> Iterator[_Row]:
    """The rows that hold anything."""
    csv.field_size_limit(max(csv.field_size_limit(), text_reader.MAX_LINE))  # it is not set per reader
    feed = _Feed(file)
    reader = csv.reader(feed, delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        feed.start_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            yield _broken_row(file, *feed.keep_first_line(), separator)
            continue
        # A lone pair of quotes is how writers mark an empty value in a file of one column.
        if "".join(cells).strip() or (len(cells) == 1 and '"' in (feed.taken[0][1] or "")):
            yield _Row(feed.taken[0][0], cells)


def _broken_row(file: InputFile, number: int, line: str | None, separator: str) -> _Row:
    if line is None:
        return _Row(number, [], text_reader.too_large(file, number))
    if separator == "\t":  # many TSV files have no quoting, so a quote is a character like any other
        return _Row(number, line.rstrip("\r\n").split("\t"))
    cause = "a quote is never closed, or text follows it" if '"' in line else "a line break outside quotes"
    return _Row(number, [], text_reader.malformed(file, number, cause))
