"""Sorts rows that come in any order by their new index, through a temporary file."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchgen.outputs.arrow_compat import bytes_of

_BUFFER_BYTES = 8 << 20


class Buckets:
    """Holds tables with a `row_index` on disk, in buckets of consecutive rows that lie within one range."""

    def __init__(self, folder: Path, range_rows: int, bucket_rows: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, prefix=".")  # noqa: SIM115
        self._range_rows, self._bucket_rows = range_rows, bucket_rows
        self._pieces: dict[int, list[tuple[int, int]]] = defaultdict(list)  # offsets and sizes in the file
        self._buffer: list[pa.Table] = []
        self._buffered_bytes = 0

    def add(self, table: pa.Table) -> None:
        if len(table):
            self._schema = table.schema
            self._buffer.append(table)
            self._buffered_bytes += bytes_of(table)
        if self._buffered_bytes >= _BUFFER_BYTES:
            self._flush()

    def _flush(self) -> None:
        if not self._buffer:
            return
        table, self._buffer, self._buffered_bytes = _sorted(self._buffer), [], 0
        rows = table["row_index"].to_numpy()
        firsts, starts = np.unique(rows - rows % self._range_rows % self._bucket_rows, return_index=True)
        for first, start, stop in zip(firsts.tolist(), starts, [*starts[1:], len(rows)], strict=True):
            for batch in table[start:stop].to_batches():
                self._pieces[first].append((self._file.tell(), self._file.write(batch.serialize())))

    def __iter__(self) -> Iterator[pa.Table]:
        """Yield each bucket in turn, sorted by row."""
        self._flush()
        for first in sorted(self._pieces):
            batches = []
            for offset, size in self._pieces[first]:
                self._file.seek(offset)
                batches.append(pa.ipc.read_record_batch(pa.py_buffer(self._file.read(size)), self._schema))
            yield _sorted([pa.Table.from_batches(batches)])

    def close(self) -> None:
        self._file.close()


def _sorted(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    return table.take(np.argsort(table["row_index"].to_numpy(), kind="stable"))
