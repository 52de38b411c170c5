"""Presents all of a job's input files as one table, with one schema and rows numbered across the files.

`identify` finds the files. `Source.scan` counts their rows and infers their types, once for each job.
`Source.chunks` then reads any span of rows in small batches.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from batchgen.core.errors import Refused, Stopped
from batchgen.inputs import arrow_reader, column_names, csv_reader, files
from batchgen.inputs import column_types as types
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.files import InputFile, reading
from batchgen.inputs.json_reader import json_records
from batchgen.inputs.text_reader import BARE_COLUMN, Record, text_records
from batchgen.outputs.manifest import ScannedFile
from batchgen.outputs.reader import Output

Notify = Callable[[str], None]
_DELIMITED = ("csv", "tsv")
_SLOW_SCAN_BYTES = 50 << 20


def identify(inputs: Sequence[str], outputs: Sequence[str] = ()) -> list[InputFile]:
    """Return the input files with their fingerprints. Of a large file, only samples are read."""
    found = files.find(inputs, outputs)
    for index, file in enumerate(found):
        if file.kind == "job":
            output = Output.read(file.path, verify=True)
            if output.missing:
                raise Refused(f"the job in {file.path} lacks {output.missing:,} rows: finish it first")
            found[index] = replace(file, fingerprint=output.shard_index.fingerprint())
    return found


@dataclass(frozen=True)
class Source:
    """The input of a job. `files` and `scanned` have one entry for each file, in the same order."""

    files: list[InputFile]
    scanned: list[ScannedFile]
    stored_schema: pa.Schema  # the schema of the files themselves, before --explode
    explode: str | None = None

    @classmethod
    def scan(cls, found: list[InputFile], explode: str | None, notify: Notify) -> Self:
        """Count the rows and infer the schema.

        A text file is read to its end, because its last row can still change a column's type.
        """
        builder = _SchemaBuilder(notify)
        scanned = [builder.add(file) for file in found]
        source = cls(found, scanned, builder.schema(found, scanned))
        if not source.schema.names:
            raise Refused(f"{found[0].path} is empty: it has no columns")
        if explode is None:
            return source
        explode = column_names.require(explode, source.schema.names, "--explode")
        if not types.is_list(source.schema.field(explode).type):
            raise Refused(f"--explode needs a column of lists with one type of item, and {explode!r} is not")
        source = replace(source, explode=explode)
        counted = []
        for file, each in zip(found, scanned, strict=True):
            with reading(file.path):
                counted.append(replace(each, rows=sum(map(len, source._read(file, each, [explode], 0)))))
        return replace(source, scanned=counted)

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.scanned)

    @property
    def schema(self) -> pa.Schema:
        """The schema of the rows that `chunks` yields, which is the one after `--explode`."""
        if self.explode is None:
            return self.stored_schema
        index = self.stored_schema.get_field_index(self.explode)
        return self.stored_schema.set(
            index, pa.field(self.explode, self.stored_schema[index].type.value_type)
        )

    def chunks(self, columns: Sequence[str], start: int, stop: int) -> Iterator[tuple[int, RowBatch]]:
        """Yield batches that cover rows `start` to `stop`, each with the index of its first row.

        The first batch may begin before `start`, and the last may end after `stop`. Raise Stopped if a file
        has changed since it was scanned.
        """
        first = 0
        for file, scanned in zip(self.files, self.scanned, strict=True):
            end = first + scanned.rows
            if max(first, start) < min(end, stop):
                skip = 0 if self.explode else max(0, start - first)
                with reading(file.path, Stopped):
                    at, detector = first + skip, _ChangeDetector(file)
                    for chunk in self._read(file, scanned, columns, skip):
                        detector.check(at + len(chunk) <= end)
                        yield at, chunk
                        at += len(chunk)
                        if at >= stop:
                            return
                    detector.check(at == end)
            first = end

    def _read(
        self, file: InputFile, scanned: ScannedFile, columns: Sequence[str], skip: int
    ) -> Iterator[RowBatch]:
        wanted = {*columns, self.explode}
        schema = pa.schema([each for each in self.stored_schema if each.name in wanted])
        read = _table_chunks if file.kind in arrow_reader.KINDS else _text_chunks
        for chunk in read(file, scanned.renamed, schema, skip):
            yield chunk.explode(self.explode) if self.explode else chunk


class _ChangeDetector:
    """Detects a file that is modified while the job reads it."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._modified: int | None = None

    def check(self, rows_agree: bool) -> None:
        """Raise Stopped if the row count is off, or if the file was touched and its fingerprint changed."""
        file = self._file
        if rows_agree and file.kind != "job" and not files.is_url(file.path):
            modified = os.stat(file.path).st_mtime_ns
            if modified != self._modified:
                now = files.inspect(file.path)  # `kind` is not compared, because it depends on the name
                rows_agree = (now.size, now.fingerprint) == (file.size, file.fingerprint)
            self._modified = modified
        if not rows_agree:
            raise Stopped(f"{file.path} changed while the job was reading it")


def _records(file: InputFile, renamed: dict[str, str], skip: int) -> Iterator[Record]:
    """Yield the rows of a text file, with columns renamed to the spelling of earlier files."""
    read = (
        csv_reader.csv_records
        if file.kind in _DELIMITED
        else text_records
        if file.kind == "text"
        else json_records
    )
    if not renamed:
        return read(file, skip)
    return (
        record._replace(values={renamed.get(name, name): value for name, value in record.values.items()})
        for record in read(file, skip)
    )


def _text_chunks(
    file: InputFile, renamed: dict[str, str], schema: pa.Schema, skip: int
) -> Iterator[RowBatch]:
    """Read a JSON, CSV or text file as batches with the given schema."""
    build = types.array_of_cells if file.kind in _DELIMITED else types.array_of

    def chunk_of(pending: list[Record]) -> RowBatch:
        records = [record.values for record in pending]
        arrays = [build([record.get(field.name) for record in records], field) for field in schema]
        errors = {offset: record.error for offset, record in enumerate(pending) if record.error}
        return RowBatch(pa.RecordBatch.from_arrays(arrays, schema=schema), errors, records)

    pending, size = [], 0
    for record in _records(file, renamed, skip):
        pending.append(record)
        size += record.size
        if len(pending) == arrow_reader.CHUNK_ROWS or size >= arrow_reader.CHUNK_BYTES:
            yield chunk_of(pending)
            pending, size = [], 0
    if pending:
        yield chunk_of(pending)


def _table_chunks(
    file: InputFile, renamed: dict[str, str], schema: pa.Schema, skip: int
) -> Iterator[RowBatch]:
    """Read a Parquet or Arrow file, or a job's output, as batches with the given schema."""
    own = {renamed.get(field.name, field.name): field for field in arrow_reader.schema_of(file)}
    for batch in arrow_reader.batches(file, [own[name].name for name in schema.names if name in own], skip):
        arrays = [
            types.conform(batch.column(own[field.name].name), own[field.name], field)
            if field.name in own
            else pa.nulls(len(batch), field.type)
            for field in schema
        ]
        yield RowBatch(pa.RecordBatch.from_arrays(arrays, schema=schema))


class _SchemaBuilder:
    """Collects the columns of each input file, and merges them into one schema."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._fields: dict[str, list[pa.Field]] = {}  # each column's field in every file that has it
        self._typed: set[str] = set()  # columns that are not plain text in at least one file

    def add(self, file: InputFile) -> ScannedFile:
        """Record one file's columns, and count its rows."""
        with reading(file.path):
            if file.kind in arrow_reader.KINDS:
                fields, rows = (
                    [types.plain_field(each) for each in arrow_reader.schema_of(file)],
                    arrow_reader.count_rows(file),
                )
            else:
                fields, rows = self._scan_text(file)
        own = [field.name for field in fields]
        if len(set(own)) < len(own):
            raise Refused(f"{file.path} has two columns named {max(own, key=own.count)!r}")
        # Names that differ only in case or spacing are one column, which keeps its first spelling.
        earlier = {column_names.folded(name): name for name in self._fields if name not in own}
        renamed = {}
        for field in fields:
            if field.name not in self._fields and (
                name := earlier.pop(column_names.folded(field.name), None)
            ):
                renamed[field.name] = name
                field = field.with_name(name)
            self._fields.setdefault(field.name, []).append(field)
            if file.kind not in _DELIMITED and not _is_plain_text(field):
                self._typed.add(field.name)
        return ScannedFile(file.path, file.kind, file.size, file.fingerprint, rows, renamed)

    def _scan_text(self, file: InputFile) -> tuple[list[pa.Field], int]:
        """Read a whole text file, and return its inferred fields and its number of rows."""
        if file.size > _SLOW_SCAN_BYTES:
            self._notify(f"reading {file.path} once through, to count its rows and find their types")
        seen: dict[str, types.InferredType] = {BARE_COLUMN: "str"} if file.kind == "text" else {}
        widen: Callable[..., types.InferredType] = types.widen
        if file.kind in _DELIMITED:
            layout = csv_reader.find_layout(file)
            seen, widen = dict.fromkeys(csv_reader.header_names(layout)), types.widen_cell
            if layout.title_rows:
                self._notify(
                    f"{file.path}: the header is on line {layout.header_line}; what is above is skipped"
                )
        rows, failures, first_error = 0, 0, None
        for values, error, _ in _records(file, {}, 0):
            rows += 1
            for name, value in values.items():
                seen[name] = widen(seen.get(name), value)
            if len(seen) > types.MAX_COLUMNS:
                raise Refused(f"{file.path} has more than the limit of {types.MAX_COLUMNS:,} columns")
            if error:
                failures, first_error = failures + 1, first_error or error
        if failures and not seen:
            raise Refused(f"no row can be read; {first_error}")
        if failures:
            self._notify(f"{failures:,} of {rows:,} rows cannot be read and will be errors; {first_error}")
        return [types.field_of(name, each) for name, each in seen.items()], rows

    def schema(self, found: list[InputFile], scanned: list[ScannedFile]) -> pa.Schema:
        """Return the schema that holds the columns of all the files that were added."""
        common = []
        for name, fields in self._fields.items():
            field = types.common_field(fields)
            differs = any(each.type not in (field.type, pa.null()) for each in fields)
            if differs and not types.is_json(field) and not _fits_all_values(field, found, scanned):
                field = types.json_field(name)
            if types.is_json(field) and name not in self._typed:
                field = pa.field(name, pa.string())
            if types.is_json(field) and not any(map(types.is_json, fields)):
                self._notify(f"{name!r} has different types in different files, so it is kept as JSON text")
            common.append(field)
        return pa.schema(common)


def _is_plain_text(field: pa.Field) -> bool:
    return field.type == pa.null() or (types.is_text(field.type) and not types.is_json(field))


def _fits_all_values(field: pa.Field, found: list[InputFile], scanned: list[ScannedFile]) -> bool:
    """Return whether every value of a column converts to `field`. A large int64 does not fit a float64."""
    try:
        for file, each in zip(found, scanned, strict=True):
            read = _table_chunks if file.kind in arrow_reader.KINDS else _text_chunks
            for _ in read(file, each.renamed, pa.schema([field]), 0):
                pass
    except (pa.ArrowException, OSError, OverflowError):
        return False
    return True
