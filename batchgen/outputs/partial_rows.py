"""The files in which a job saves the tokens of its unfinished rows.

They lie beside `data/` under hidden names, and are checksummed as shards are. They only spare work: no row
counts as done because of them, and losing one loses no finished row. A file never changes. It is deleted by
the writer that has saved a later one, or once all of its rows are done.
"""

import os
import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchgen.core.records import Logprobs, PartialCompletion
from batchgen.outputs import disk, shards

NAME = re.compile(r"\.partial-(\d+)-(\d+)-[0-9a-f]+\.arrow")  # with the first and the last of its rows
# A file has a line for each completion, in the order of the rows. A row that has only a key has one line.
SCHEMA = pa.schema(
    {
        "row_index": pa.int64(),
        "key": pa.int64(),
        "turn": pa.int32(),
        "sample": pa.int32(),
        "logprob": pa.float64(),
        "has_stopped": pa.bool_(),
        "reused_tokens": pa.int64(),
        "tokens": pa.large_list(pa.int32()),
        # These are null without --logprobs. The last two are [tokens, k], flattened.
        "own": pa.large_list(pa.float32()),
        "top_tokens": pa.large_list(pa.int32()),
        "top_logprobs": pa.large_list(pa.float32()),
    }
)
_DETAILS = ("own", "top_tokens", "top_logprobs")
_NO_TOKENS = PartialCompletion(0, 0, np.zeros(0, np.int32), 0.0, False)


class PartialRow(NamedTuple):
    """An unfinished row: what its noise comes from, and the tokens that it has."""

    row_index: int
    key: int
    completions: tuple[PartialCompletion, ...]

    @property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.completions)


def names(folder: Path) -> list[str]:
    """Return the names of an output folder's files of partial rows."""
    return sorted(filter(NAME.fullmatch, os.listdir(folder)))


def span_of(name: str) -> range:
    """Return the rows from a file's first to its last."""
    match = NAME.fullmatch(name)
    assert match
    return range(int(match[1]), int(match[2]) + 1)


def table_of(rows: Sequence[PartialRow]) -> pa.Table:
    """Return the lines for some rows."""
    lines = [(row, each) for row in rows for each in row.completions or [_NO_TOKENS]]
    columns = {name: [getattr(row, name) for row, _ in lines] for name in SCHEMA.names[:2]}
    columns |= {name: [getattr(each, name) for _, each in lines] for name in SCHEMA.names[2:-3]}
    for name in _DETAILS:
        columns[name] = [each.details and getattr(each.details, name).ravel() for _, each in lines]
    return pa.table(columns, SCHEMA)


def save(folder: Path, scratch: Path, job: float, table: pa.Table) -> str:
    """Write lines that are sorted by row to a new file, and return its name."""
    first, last = (table["row_index"][at].as_py() for at in (0, -1))
    name = f".partial-{first}-{last}-{uuid.uuid4().hex[:16]}.arrow"
    disk.publish(folder / name, shards.encode(name, table, {}, job)[1], scratch)
    return name


def rows_in(folder: Path, name: str, job: float) -> np.ndarray:
    """Return the indices of a file's rows, or none if it is another job's. Raise Damaged if it is corrupt."""
    file, rows = shards.inspect(folder / name, verify=True)
    return np.unique(rows) if file.job == job else rows[:0]


class PartialRows:
    """The partial rows in a job's folder. Files are read as they are needed."""

    def __init__(self, folder: Path, job: float) -> None:
        self._folder, self._job = folder, job
        self._open: dict[str, tuple[pa.Table, np.ndarray]] = {}
        self.refresh()

    def refresh(self) -> None:
        """List the files again. A worker that has died since may have saved some."""
        self._spans = {name: span_of(name) for name in names(self._folder)}

    def find(self, indices: np.ndarray) -> dict[int, PartialRow]:
        """Return those of some ascending rows that are saved. Of two saves of a row, the longer is taken."""
        found: dict[int, PartialRow] = {}
        for table, rows in self._overlapping(indices[0], indices[-1]):
            for row in _rows_of(table.take(np.flatnonzero(np.isin(rows, indices)))):
                if row.tokens >= found.get(row.row_index, row).tokens:
                    found[row.row_index] = row
        return found

    def _overlapping(self, first: int, last: int) -> Iterable[tuple[pa.Table, np.ndarray]]:
        wanted = [name for name, span in self._spans.items() if span.start <= last and first < span.stop]
        self._open = {name: self._open.get(name) or self._read(name) for name in wanted}
        return self._open.values()

    def _read(self, name: str) -> tuple[pa.Table, np.ndarray]:
        table = SCHEMA.empty_table()
        with suppress(FileNotFoundError, shards.Damaged):  # `Store` has reported a damaged one
            if len(rows_in(self._folder, name, self._job)):
                table = shards.load(self._folder / name, None)
        return table, table["row_index"].to_numpy()


def _rows_of(table: pa.Table) -> Iterable[PartialRow]:
    rows: dict[tuple[int, int], list[PartialCompletion]] = {}
    for at, line in enumerate(table.select(SCHEMA.names[:-4]).to_pylist()):
        completions = rows.setdefault((line.pop("row_index"), line.pop("key")), [])
        if len(tokens := table["tokens"][at].values.to_numpy()):
            details = None
            if table["own"][at].is_valid:
                own, *top = (table[name][at].values.to_numpy() for name in _DETAILS)
                details = Logprobs(own, *(each.reshape(len(own), len(each) // len(own)) for each in top))
            completions.append(PartialCompletion(tokens=tokens, details=details, **line))
    return (PartialRow(*key, tuple(completions)) for key, completions in rows.items())
