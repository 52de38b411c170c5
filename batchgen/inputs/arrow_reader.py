"""Reads the inputs that store their own schema: Parquet, Arrow IPC, and the output of an earlier job."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.inputs.files import InputFile
from batchgen.outputs.arrow_compat import bytes_of
from batchgen.outputs.reader import Output, read_manifest

# Every reader ends a batch at this many rows, or at about this many bytes, whichever comes first.
CHUNK_ROWS = 1024
CHUNK_BYTES = 8 << 20
KINDS = ("parquet", "arrow", "job")


def schema_of(file: InputFile) -> pa.Schema:
    """Return the schema that is stored in the file."""
    if file.kind == "job":
        return read_manifest(file.path).schema
    with file.open() as stream:
        return pq.ParquetFile(stream).schema_arrow if file.kind == "parquet" else _open_arrow(stream)[0]


def count_rows(file: InputFile) -> int:
    """Return the number of rows in the file."""
    if file.kind == "job":
        return read_manifest(file.path).rows
    with file.open() as stream:
        if file.kind == "parquet":
            return int(pq.ParquetFile(stream).metadata.num_rows)
        return sum(len(part) for part in _open_arrow(stream)[1])


def batches(file: InputFile, columns: list[str], skip: int) -> Iterator[pa.RecordBatch]:
    """Yield the given columns in small batches, leaving out the first `skip` rows."""
    if file.kind == "job":
        tables = Output.read(file.path).in_order()
        yield from _rebatch((part for table in tables for part in table.to_batches()), columns, skip)
        return
    with file.open() as stream:
        if file.kind == "arrow":
            yield from _rebatch(_open_arrow(stream)[1], columns, skip)
            return
        # Without these two arguments pyarrow reads a whole row group at once, which may be the whole file.
        parquet = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20)
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            if skip < group.num_rows:
                rows = _rows_per_chunk(group.num_rows, group.total_byte_size)
                yield from _rebatch(
                    parquet.iter_batches(rows, [index], columns, use_threads=False), columns, skip
                )
            skip = max(0, skip - group.num_rows)


def _open_arrow(stream: pa.NativeFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the schema and the batches of an Arrow file, in either the file or the stream format."""
    is_file_format = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if not is_file_format:
        reader = pa.ipc.open_stream(stream)
        return reader.schema, iter(reader)
    reader = pa.ipc.open_file(stream)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _rows_per_chunk(rows: int, size: int) -> int:
    """Return how many rows to put in a batch, given that `rows` rows take `size` bytes."""
    return max(1, min(CHUNK_ROWS, CHUNK_BYTES * rows // max(size, 1)))


def _rebatch(parts: Iterator[pa.RecordBatch], columns: list[str], skip: int) -> Iterator[pa.RecordBatch]:
    """Select `columns`, drop the first `skip` rows, and slice the rest into batches of bounded size."""
    for part in parts:
        if skip < len(part):
            chosen = part.select(columns)
            rows = _rows_per_chunk(len(part), bytes_of(chosen))
            for start in range(skip, len(part), rows):
                yield chosen.slice(start, min(rows, len(part) - start))
        skip = max(0, skip - len(part))
