"""Reads one input file, in whichever format it has, as batches with a given schema."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from batchgen.inputs import arrow_reader, csv_layout, image_folders, json_layout, row_sizes
from batchgen.inputs import column_types as types
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.csv_reader import csv_records
from batchgen.inputs.files import InputFile
from batchgen.inputs.hints import Hints
from batchgen.inputs.json_reader import json_records
from batchgen.inputs.text_reader import Record, text_records
from batchgen.outputs.manifest import ScannedFile

DELIMITED = ("csv", "tsv")


def find_layout(file: InputFile, hints: Hints, notify: Callable[[str], None]) -> dict[str, Any] | None:
    """Decide how a text file is split into rows, and return that as `ScannedFile.layout` stores it."""
    if file.kind in DELIMITED:
        return asdict(csv_layout.find_layout(file, hints, notify))
    if file.kind in ("json", "jsonl") and (layout := json_layout.find_layout(file, hints, notify)):
        return asdict(layout)
    return None


def records(file: InputFile, scanned: ScannedFile, skip: int) -> Iterator[Record]:
    """Yield the rows of a text file, with columns renamed to the spelling of earlier files."""
    layout, renamed = scanned.layout or {}, scanned.renamed
    if file.kind in DELIMITED:
        rows = csv_records(file, csv_layout.CsvLayout(**layout), skip)
    elif file.kind == "text":
        rows = text_records(file, skip)
    else:
        rows = json_records(file, json_layout.JsonLayout(**layout), skip)
    if not renamed:
        return rows
    return (
        record._replace(values={renamed.get(name, name): value for name, value in record.values.items()})
        for record in rows
    )


def batches(file: InputFile, scanned: ScannedFile, schema: pa.Schema, skip: int) -> Iterator[RowBatch]:
    """Yield the columns of `schema` in batches of bounded size, leaving out the first `skip` rows."""
    if file.members:
        return image_folders.batches(file.members, schema, skip)
    read = _table_chunks if file.kind in arrow_reader.KINDS else _text_chunks
    return read(file, scanned, schema, skip)


def _text_chunks(file: InputFile, scanned: ScannedFile, schema: pa.Schema, skip: int) -> Iterator[RowBatch]:
    """Read a JSON, CSV or text file as batches with the given schema."""
    build = types.array_of_cells if file.kind in DELIMITED else types.array_of

    def chunk_of(pending: list[Record]) -> RowBatch:
        rows = [record.values for record in pending]
        arrays = [build([row.get(field.name) for row in rows], field) for field in schema]
        errors = {offset: record.error for offset, record in enumerate(pending) if record.error}
        return RowBatch(pa.RecordBatch.from_arrays(arrays, schema=schema), errors, rows)

    pending, size = [], 0
    for record in records(file, scanned, skip):
        pending.append(record)
        size += record.size
        if len(pending) == row_sizes.CHUNK_ROWS or size >= row_sizes.CHUNK_BYTES:
            yield chunk_of(pending)
            pending, size = [], 0
    if pending:
        yield chunk_of(pending)


def _table_chunks(file: InputFile, scanned: ScannedFile, schema: pa.Schema, skip: int) -> Iterator[RowBatch]:
    """Read a Parquet or Arrow file, or a job's output, as batches with the given schema."""
    own = {scanned.renamed.get(field.name, field.name): field for field in arrow_reader.schema_of(file)}
    for batch in arrow_reader.batches(file, [own[name].name for name in schema.names if name in own], skip):
        arrays = [
            types.conform(batch.column(own[field.name].name), own[field.name], field)
            if field.name in own
            else pa.nulls(len(batch), field.type)
            for field in schema
        ]
        yield RowBatch(pa.RecordBatch.from_arrays(arrays, schema=schema))
