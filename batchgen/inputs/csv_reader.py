"""Reads the rows of a CSV or TSV file whose layout is known.

Cells are returned as text. `column_types` decides later which columns hold numbers.
"""

from collections.abc import Iterator
from itertools import islice

from batchgen.core.plurals import counted
from batchgen.inputs import csv_rows, text_reader
from batchgen.inputs.csv_layout import CsvLayout
from batchgen.inputs.files import InputFile
from batchgen.inputs.text_reader import Record


def csv_records(file: InputFile, layout: CsvLayout, skip: int) -> Iterator[Record]:
    """Yield the rows below the header, leaving out the first `skip` of them."""
    names = _unique_names(layout.header)
    # An unnamed column is kept only where it has values, so that a trailing separator adds no column.
    unnamed = set(names) - set(header_names(layout))
    needed = max((index + 1 for index, given in enumerate(layout.header) if given.strip()), default=0)
    rows = (row for row in csv_rows.rows(file, layout.dialect) if row.line > layout.header_line)
    for line, _, cells, failure, _ in islice(rows, skip, None):
        values = dict(zip(names, cells, strict=False))
        if unnamed:
            values = {name: cell for name, cell in values.items() if cell or name not in unnamed}
        text = "".join(cells)
        if failure:
            yield failure
        elif len(cells) < needed or any(cells[len(names) :]):
            yield text_reader.malformed(
                file, line, f"{counted(len(cells), 'field')} where the header has {needed}"
            )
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
        name = given.strip().replace("\0", "\ufffd") or f"column_{index}"  # Arrow cuts a name at NUL
        while name in names:
            name += f"_{index}"
        names[name] = None
    return list(names)
