"""Infers how a CSV or TSV file is laid out: its separator, its quoting, and where its header is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

from batchgen.core.errors import Refused
from batchgen.inputs import csv_rows, text_reader, tsv_quoting
from batchgen.inputs.column_names import listed
from batchgen.inputs.column_types import MAX_COLUMNS
from batchgen.inputs.csv_rows import CsvRow, Dialect
from batchgen.inputs.files import InputFile
from batchgen.inputs.hints import Hints

_SAMPLE_ROWS = 100
_MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class CsvLayout:
    """The fields of a file's `Dialect`, and its header. A job's manifest stores them under these names."""

    separator: str
    padded: bool
    quoted: bool
    header: list[str]
    header_line: int  # the rows are on the lines after this one
    title_rows: int = 0  # the number of rows above the header that are not blank

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.separator, self.padded, self.quoted)


def find_layout(file: InputFile, hints: Hints, notify: Callable[[str], None]) -> CsvLayout:
    """Return a file's layout, with a notice for each choice that the file leaves in doubt."""
    layout = _Finder(file, hints).find()
    if not text_reader.is_unicode("".join(layout.header)):
        raise Refused(f"{file.path}, line {layout.header_line}: not valid Unicode; save the file as UTF-8")
    if any(layout.header[MAX_COLUMNS:]):
        raise Refused(f"{file.path} has more than the limit of {MAX_COLUMNS:,} columns")
    layout = replace(layout, header=layout.header[:MAX_COLUMNS])  # spreadsheets pad rows to 16,384 cells
    if layout.title_rows:
        notify(f"{file.path}: the header is on line {layout.header_line}; what is above is skipped")
    if hints.header and layout.header and not any(map(hints.expects, layout.header)):
        notify(
            f"{file.path}: line {layout.header_line} is taken as the header, with the columns "
            f"{listed(layout.header, 5)}; if it is a row, pass --no-header"
        )
    is_tsv = layout.separator == "\t" or (file.kind == "tsv" and not layout.separator)
    if not is_tsv or hints.quoting != "auto" or hints.as_in_first_release:
        return layout
    quoted, doubt = tsv_quoting.judge(
        file, layout.separator, layout.header_line if hints.header else 0, len(layout.header)
    )
    if doubt:
        reading = "enclosing cells; if they are part of the text, pass --quoting none"
        if not quoted:
            reading = "part of the text; if they enclose cells, pass --quoting csv"
        notify(f"{file.path}: quotes, such as those on line {doubt}, are read as {reading}")
    return replace(layout, quoted=quoted)


class _Finder:
    """Tries each separator on the first rows of a file."""

    def __init__(self, file: InputFile, hints: Hints) -> None:
        self._file, self._hints, self._quoted = file, hints, hints.quoting != "none"

    def find(self) -> CsvLayout:
        number, first = next(text_reader.nonblank_lines(self._file), (0, ""))
        first = (first or "").strip()
        separators = ["\t", ",", ";", "|"] if self._file.kind == "tsv" else [",", ";", "\t", "|"]
        if is_named := first[:4].lower() == "sep=" and len(first) <= 5:  # as Excel can write it
            separators = [first[4:].strip('"') or "\t"]
        if not self._hints.header:
            return self._without_header(separators, number if is_named else 0)
        if self._hints.expects(first):
            return self._one_column()
        candidates = [candidate for each in separators if (candidate := self._score(each))]
        return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else self._one_column()

    def _score(self, separator: str) -> tuple[tuple[float, ...], CsvLayout] | None:
        """Return a score and the layout that this separator gives, or None if it gives no plausible header.

        Scores compare by how sound the layout is, then by whether the header names a column that the job
        expects, then by how early it comes, then by the share of rows that have as many cells as it has.
        """
        rows = self._sample(separator)
        places = range(min(len(rows), _MAX_TITLE_ROWS))
        index = next((at for at in places if not self._is_title(rows, at)), None)
        if index is None or len(rows[index].cells) < 2:
            return None
        header, line, body = rows[index].cells, rows[index].line, rows[index + 1 :]
        agreeing = sum(len(row.cells) == len(header) for row in body) / len(body) if body else 1.0
        body_agrees = bool(body) and agreeing >= 0.9
        if index and not self._may_skip_titles(rows, index, body_agrees):
            return None
        padded = separator != "\t" and all(cell.startswith(" ") for cell in header[1:] if cell)
        if padded := padded and any(header[1:]):
            again = csv_rows.rows(self._file, Dialect(separator, True, self._quoted))
            header = next((row.cells for row in again if row.line >= line), header)
        titles = sum(not row.cells[0].lower().startswith("sep=") for row in rows[:index] if row.cells)
        fits = agreeing == 1 or (separator == "\t" and self._fits_without_quoting(len(header)))
        is_expected, is_whole_table = self._is_expected(header), not index and bool(body) and fits
        # A row with a column's usual name in it is no reason to skip the header of a table that fits.
        soundness = 2 if is_whole_table or (is_expected and not index) else int(is_expected and body_agrees)
        score = (0 if self._hints.as_in_first_release else soundness, is_expected, -index, agreeing)
        return score, CsvLayout(separator, padded, self._quoted, header, rows[index].last_line, titles)

    def _fits_without_quoting(self, width: int) -> bool:
        """Return whether the first lines have `width` cells each. A TSV file's quoting is judged later."""
        return all(len(row.cells) == width for row in self._sample("\t", quoted=False))

    def _may_skip_titles(self, rows: list[CsvRow], index: int, body_agrees: bool) -> bool:
        """Return whether `rows[index]` is the header, and not a row of one column with separators in it."""
        header, body = rows[index].cells, rows[index + 1 :]
        is_like_a_header = len(rows[0].cells) == 1 and rows[0].cells[0].strip().isidentifier()
        if not is_like_a_header or self._hints.as_in_first_release:
            return self._is_expected(header) or body_agrees
        if self._is_expected(header):
            return body_agrees or rows[index].line > rows[index - 1].last_line + 1
        # A name above a column of numbers is the only other evidence of a header.
        columns = zip(header, *(row.cells for row in body if len(row.cells) == len(header)), strict=True)
        return body_agrees and any(
            name.strip().isidentifier() and all(cell.strip().isdigit() for cell in cells)
            for name, *cells in columns
        )

    def _one_column(self) -> CsvLayout:
        rows = self._sample("")[:_MAX_TITLE_ROWS]
        if not rows:
            return CsvLayout("", False, self._quoted, [], 0)
        # Lines above the header count as a title only if a blank line follows them or they begin with `#`.
        index = 0
        for at, row in enumerate(rows[1:], 1):
            above = rows[at - 1]
            apart = row.line > above.last_line + 1 or "".join(above.cells).startswith("#")
            if apart and self._is_expected(row.cells) and not self._is_expected(rows[0].cells):
                index = at
                break
        if failure := rows[index].failure:
            raise Refused(f"the header cannot be read; {failure.error}")
        return CsvLayout("", False, self._quoted, rows[index].cells, rows[index].last_line, index)

    def _without_header(self, separators: list[str], skipped_lines: int) -> CsvLayout:
        """Use the first separator that splits nearly all of the first rows into equally many cells."""
        for separator in separators:
            widths = [len(row.cells) for row in self._sample(separator) if row.line > skipped_lines]
            width = max(widths, key=widths.count, default=0)
            if width > 1 and widths.count(width) >= 0.9 * len(widths):
                names = [f"column_{number}" for number in range(1, min(width, MAX_COLUMNS + 1) + 1)]
                return CsvLayout(separator, False, self._quoted, names, skipped_lines)
        return CsvLayout("", False, self._quoted, [text_reader.BARE_COLUMN], skipped_lines)

    def _sample(self, separator: str, quoted: bool = True) -> list[CsvRow]:
        """Return the first rows of the file, split at `separator`."""
        rows, size, dialect = [], 0, Dialect(separator, False, quoted and self._quoted)
        for row in islice(csv_rows.rows(self._file, dialect), _SAMPLE_ROWS):
            rows.append(row)
            size += sum(map(len, row.cells)) + len(row.cells)
            if size > 1 << 20 or (len(rows) > 1 and row.is_too_large):
                break
        return rows

    def _is_title(self, rows: list[CsvRow], at: int) -> bool:
        """Return whether `rows[at]` looks like a title or a comment above the header."""
        cells = rows[at].cells
        filled = _count_filled(cells)
        if self._is_expected(cells):
            return False
        if len(cells) == 2 and not cells[0]:  # pandas leaves its index unnamed
            return False
        if filled <= 1 or cells[0].startswith("# "):
            return True
        # A title with a comma in it, or a row that names groups of columns, has fewer cells than the header.
        below = rows[at + 1 : at + 4]
        return bool(cells[0]) and any(
            self._is_expected(row.cells) and _count_filled(row.cells) > filled for row in below
        )

    def _is_expected(self, cells: list[str]) -> bool:
        return any(map(self._hints.expects, cells[:MAX_COLUMNS]))


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells[:MAX_COLUMNS])
