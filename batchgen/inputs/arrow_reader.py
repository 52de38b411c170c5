"""Reads the inputs that store their own schema: Parquet, Arrow IPC, and the output of an earlier job."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.inputs import row_sizes
from batchgen.inputs.files import InputFile
from batchgen.outputs.reader import Output, read_manifest

KINDS = ("parquet", "arrow", "job")
_MAX_DECODED_ROWS = 128  # the most rows that are decoded from Parquet before their size is known


def schema_of(file: InputFile) -> pa.Schema:
    """Return the schema that is stored in the file."""
    if file.kind == "job":
        return read_manifest(file.location).schema
    with file.open() as stream:
        return pq.ParquetFile(stream).schema_arrow if file.kind == "parquet" else _open_arrow(stream)[0]


def count_rows(file: InputFile) -> int:
    """Return the number of rows in the file."""
    if file.kind == "job":
        return read_manifest(file.location).rows
    with file.open() as stream:
        if file.kind == "parquet":
            return int(pq.ParquetFile(stream).metadata.num_rows)
        return sum(len(part) for part in _open_arrow(stream)[1])


def batches(file: InputFile, columns: list[str], skip: int) -> Iterator[pa.RecordBatch]:
    """Yield the given columns in small batches, leaving out the first `skip` rows."""
    if file.kind == "job":
        tables = Output.read(file.location).in_order()
        yield from _rebatch((part for table in tables for part in table.to_batches()), columns, skip)
        return
    with file.open() as stream:
        if file.kind == "arrow":
            yield from _rebatch(_open_arrow(stream)[1], columns, skip)
            return
        parquet = _open_parquet(stream)
        for index in range(parquet.num_row_groups):
            rows = parquet.metadata.row_group(index).num_rows
            if skip < rows:
                yield from _rebatch(_row_group(stream, parquet, index, columns), columns, skip)
            skip = max(0, skip - rows)


def _open_parquet(stream: pa.NativeFile, **options: Any) -> pq.ParquetFile:
    # Without these two arguments pyarrow reads a whole row group at once, which may be the whole file.
    return pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20, **options)


def _row_group(
    stream: pa.NativeFile, parquet: pq.ParquetFile, index: int, columns: list[str]
) -> Iterator[pa.RecordBatch]:
    """Yield a row group in batches whose decoded size is bounded.

    Parquet only records encoded sizes, which can be thousands of times smaller. So a few rows are decoded at
    a time, as many as the rows before them suggest, and these parts are joined.
    """
    most = _most_rows(stream, parquet, index, columns)
    parts: list[pa.RecordBatch] = []
    rows = size = 0
    for part in parquet.iter_batches(1, [index], columns, use_threads=False):
        part_size = part.get_total_buffer_size()
        fitting = row_sizes.CHUNK_BYTES * len(part) // max(part_size, 1)
        parquet.reader.set_batch_size(max(1, min(most, 2 * len(part), fitting)))
        if parts and (rows + len(part) > row_sizes.CHUNK_ROWS or size + part_size > row_sizes.CHUNK_BYTES):
            yield parts[0] if len(parts) == 1 else pa.concat_batches(parts)
            parts, rows, size = [], 0, 0
        parts.append(part)
        rows, size = rows + len(part), size + part_size
    if parts:
        yield parts[0] if len(parts) == 1 else pa.concat_batches(parts)


def _most_rows(stream: pa.NativeFile, parquet: pq.ParquetFile, index: int, columns: list[str]) -> int:
    """Return how many rows fit in a batch even if each has the longest value of each column's dictionary."""
    group = parquet.metadata.row_group(index)
    worst = 0
    for chunk in map(group.column, range(group.num_columns)):
        path = chunk.path_in_schema
        if path in columns or path.partition(".")[0] in columns:
            worst += chunk.total_uncompressed_size // group.num_rows
            is_large = chunk.total_uncompressed_size * _MAX_DECODED_ROWS > row_sizes.CHUNK_BYTES
            if is_large and chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY":
                # Read this way, the first row comes with the whole dictionary.
                encoded = _open_parquet(stream, metadata=parquet.metadata, read_dictionary=[path])
                first = next(encoded.iter_batches(1, [index], [path], use_threads=False))
                worst += max(map(row_sizes.longest_in_dictionary, first.columns), default=0)
    return min(_MAX_DECODED_ROWS, row_sizes.CHUNK_BYTES // max(worst, 1))


def _open_arrow(stream: pa.NativeFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the schema and the batches of an Arrow file, in either the file or the stream format."""
    is_file_format = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if not is_file_format:
        reader = pa.ipc.open_stream(stream)
        return reader.schema, iter(reader)
    reader = pa.ipc.open_file(stream)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _rebatch(parts: Iterator[pa.RecordBatch], columns: list[str], skip: int) -> Iterator[pa.RecordBatch]:
    """Select `columns`, drop the first `skip` rows, and slice the rest into batches of bounded size."""
    for part in parts:
        if skip < len(part):
            chosen = part.select(columns)
            for start, stop in row_sizes.spans(row_sizes.of_batch(chosen), skip):
                yield chosen.slice(start, stop - start)
        skip = max(0, skip - len(part))
