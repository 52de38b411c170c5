"""Decides whether the quotes in a TSV file enclose cells or are part of the text.

Python, pandas and spreadsheets quote a TSV cell as they do a CSV cell. Databases and most corpora do not,
and keep tabs and line breaks out of their cells. The whole file is read both ways, and the two are compared.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import NamedTuple

from batchgen.inputs import csv_rows, text_reader
from batchgen.inputs.csv_rows import CsvRow, Dialect
from batchgen.inputs.files import InputFile


class _Sign(Enum):
    """Evidence from one row, as a weight and a side: 1 for quoting, -1 against it.

    Any majority among the signs of one weight outweighs all lighter signs.
    """

    QUOTED_HEADER = 3, 1
    FITS_ONLY_WITH_QUOTING = 2, 1
    FITS_ONLY_WITHOUT = 2, -1
    DOUBLED_QUOTE = 1, 1
    UNESCAPED_QUOTE = 1, -1
    # These two prove nothing, since a writer may quote any cell, even one whose lines look like rows.
    JOINS_WHOLE_ROWS = 0, -1
    READINGS_DIFFER = -1, 1

    def __init__(self, weight: int, side: int) -> None:
        self.weight, self.side = weight, side


class Verdict(NamedTuple):
    quoted: bool
    doubt: int | None  # a line that may be misread, if the file does not settle the question


def judge(file: InputFile, separator: str, header_line: int, width: int) -> Verdict:
    """Return how to read the quotes in a file whose rows have `width` cells."""
    if not any(line and (line[0] == '"' or '\t"' in line) for _, line in text_reader.lines(file)):
        return Verdict(True, None)  # no cell begins with a quote, so both readings are the same
    margins: Counter[int] = Counter()  # by weight
    first_lines: dict[_Sign, int] = {}
    lines = text_reader.lines(file)
    for row in csv_rows.rows(file, Dialect(separator)):
        if row.line >= header_line and not row.is_too_large:
            for sign in _signs(row, _lines_of(row, lines), width, row.line == header_line):
                margins[sign.weight] += sign.side
                first_lines.setdefault(sign, row.line)
    side = next((margin for _, margin in sorted(margins.items(), reverse=True) if margin), 1)
    if proofs := {sign: line for sign, line in first_lines.items() if sign.weight > 0}:
        doubt = min((line for sign, line in proofs.items() if sign.side * side < 0), default=None)
    else:
        doubt = first_lines.get(_Sign.JOINS_WHOLE_ROWS, first_lines.get(_Sign.READINGS_DIFFER))
        doubt = doubt or _first_line_of_only_quotes(file, header_line)
    return Verdict(side > 0, doubt)


def _first_line_of_only_quotes(file: InputFile, header_line: int) -> int | None:
    """Find a line that is a row without quoting, but is blank with it and so shows no sign."""
    below = ((number, line) for number, line in text_reader.lines(file) if line and number > header_line)
    return next((number for number, line in below if set("".join(line.split())) == {'"'}), None)


def _lines_of(row: CsvRow, lines: Iterator[tuple[int, str | None]]) -> Iterator[str]:
    for number, line in lines:
        if number >= row.line:
            yield line or ""
        if number >= row.last_line:
            return


def _signs(row: CsvRow, lines: Iterable[str], width: int, is_header: bool) -> set[_Sign]:
    """Return the signs that one row shows, given its cells under quoting and its lines as they are."""
    if row.badly_quoted:
        return {_Sign.UNESCAPED_QUOTE}
    signs, lines_fit, has_quote, written = set(), True, False, []
    for line in lines:
        written, has_quote = csv_rows.split(line, "\t"), has_quote or '"' in line
        lines_fit = lines_fit and len(written) == width and bool(line.strip())
    if row.failure or not has_quote:
        return set()
    if row.line == row.last_line and len(written) == len(row.cells):
        pairs = (pair for pair in zip(written, row.cells, strict=True) if '"' in pair[1])
        signs = {_Sign.UNESCAPED_QUOTE if raw == cell else _Sign.DOUBLED_QUOTE for raw, cell in pairs}
    if "\t".join(written) == "\t".join(row.cells):
        return signs
    if is_header:
        signs.add(_Sign.QUOTED_HEADER)
    if lines_fit != (len(row.cells) == width):
        signs.add(_Sign.FITS_ONLY_WITHOUT if lines_fit else _Sign.FITS_ONLY_WITH_QUOTING)
    elif lines_fit and width > 1 and row.line < row.last_line:
        signs.add(_Sign.JOINS_WHOLE_ROWS)
    return signs | {_Sign.READINGS_DIFFER}
