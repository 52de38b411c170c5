"""What `csv` writes is read back equal, and so is a TSV without quoting. Damage never loses a line."""

import csv
import io
from pathlib import Path
from unittest import mock

from fuzzing import mutated, text

from batchgen.core.errors import Refused
from batchgen.inputs import csv_rows, files, text_reader
from input_helpers import read

NAMES = ["prompt", "id", "sentence", "note", "label"]


def check(rng):
    header = rng.sample(NAMES, rng.randint(1, 3))
    rows = [[text(rng) for _ in header] for _ in range(rng.randint(0, 6))]
    rows = [row for row in rows if "".join(row).strip()]  # a row of only spaces counts as a blank line
    separator = rng.choice(",;|\t\t")
    rng.choice([_round_trip, _round_trip, _without_quoting, _damaged, _against_rereading])(
        rng, header, rows, separator
    )


def _written(rng, header, rows, separator):
    written = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(written, delimiter=separator, quoting=quoting).writerows([header, *rows])
    return written.getvalue()


def _cells(found):
    assert not found.errors, found.errors
    return [["" if cell is None else cell for cell in row.values()] for row in found.rows]


def _is_equal(found, header, rows):
    """A column of numbers is typed, so its cells are compared as numbers."""
    if found.errors or len(found.rows) != len(rows) or any(list(row) != header for row in found.rows):
        return False
    pairs = (pair for both in zip(_cells(found), rows, strict=True) for pair in zip(*both, strict=True))
    return all(ours == (theirs if isinstance(ours, str) else float(theirs)) for ours, theirs in pairs)


def _assert_equal_or_in_doubt(name, header, rows, quoting):
    """The file is read rightly, or else a notice names the option under which it is."""
    found = read(name)
    if not _is_equal(found, header, rows):
        advice = [notice for notice in found.notices if f"--quoting {quoting}" in notice]
        if advice:
            found = read(name, quoting=quoting)
        elif len(header) == 1 and any("is skipped" in notice for notice in found.notices):
            found = read(name, quoting=quoting, column=header[0])  # a row had a column's usual name
        assert _is_equal(found, header, rows), (Path(name).read_bytes(), found)


def _round_trip(rng, header, rows, separator):
    name = "a.tsv" if separator == "\t" else "a.csv"
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
    Path(name).write_bytes(_written(rng, header, rows, separator).encode(encoding))
    _assert_equal_or_in_doubt(name, header, rows, "csv")


def _without_quoting(rng, header, rows, _):
    rows = [[cell.translate(dict.fromkeys(b"\t\r\n", "x")) for cell in row] for row in rows]
    Path("a.tsv").write_bytes("".join("\t".join(row) + "\n" for row in [header, *rows]).encode())
    if not _is_also_written_by_csv("a.tsv"):  # for those same bytes, `_round_trip` demands the other reading
        _assert_equal_or_in_doubt("a.tsv", header, rows, "none")


def _is_also_written_by_csv(name):
    """Return whether a file has a quoted cell with a doubled quote, and is just what `csv` would write."""
    content, written = Path(name).read_bytes().decode(), io.StringIO()
    parsed = list(csv.reader(io.StringIO(content, newline=""), "excel-tab"))
    csv.writer(written, "excel-tab", lineterminator="\n").writerows(parsed)
    return written.getvalue() == content and any('"' in cell for row in parsed for cell in row)


def _damaged(rng, header, rows, separator):
    name = rng.choice(["a.csv", "a.tsv"])
    Path(name).write_bytes(mutated(rng, _written(rng, header, rows, separator).encode()))
    options = {"header": rng.random() < 0.8, "quoting": rng.choice(["auto", "auto", "csv", "none"])}
    with mock.patch.object(text_reader, "MAX_LINE", rng.choice([25, 1000])):
        try:
            whole = read(name, **options)
        except Refused as refusal:
            assert name in str(refusal)
            if refusal.__cause__ and not isinstance(refusal.__cause__, UnicodeError):
                raise refusal.__cause__ from None  # a bug that was caught
        else:
            start = rng.randint(0, len(whole.rows))
            assert read(name, start, **options).rows == whole.rows[start:]


def _against_rereading(rng, *_):
    """The rows are those of the obvious quadratic reader, which starts again on the line after a failure."""
    lines = ["".join(rng.choices('"",a', k=rng.randint(0, 5))) + "\n" for _ in range(rng.randint(1, 12))]
    Path("a.csv").write_text("".join(lines))
    expected, at = [], 0
    while at < len(lines):
        reader = csv.reader(lines[at:], strict=True)
        try:
            cells, taken = next(reader), reader.line_num
        except csv.Error:
            cells, taken = None, 1
        if cells is None or "".join(cells).strip() or (len(cells) == 1 and '"' in lines[at]):
            expected.append((at + 1, cells))
        at += taken
    found = csv_rows.rows(files.inspect("a.csv"), csv_rows.Dialect(","))
    assert [(row.line, None if row.failure else row.cells) for row in found] == expected, lines
