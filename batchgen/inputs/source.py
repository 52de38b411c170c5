"""All of a job's input as one table: one schema, rows numbered across the files, read in chunks."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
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
    """The input's files with their fingerprints. This is quick: it reads samples only."""
    found = files.find(inputs, outputs)
    for place, file in enumerate(found):
        if file.kind == "job":
            output = Output.read(Path(file.path), verify=True)
            if output.missing:
                raise Refused(f"the job in {file.path} lacks {output.missing:,} rows: finish it first")
            found[place] = replace(file, fingerprint=output.shard_index.fingerprint())
    return found


@dataclass(frozen=True)
class Source:
    files: list[InputFile]
    scanned: list[ScannedFile]
    stored_schema: pa.Schema  # before exploding
    explode: str | None = None

    @classmethod
    def scan(cls, found: list[InputFile], explode: str | None, notify: Notify) -> Self:
        """Count the rows and settle the types. Text files are read whole: a prefix proves nothing."""
        scan = _Scan(notify)
        scanned = [scan.add(file) for file in found]
        source = cls(found, scanned, scan.schema(found, scanned))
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
        if self.explode is None:
            return self.stored_schema
        place = self.stored_schema.get_field_index(self.explode)
        return self.stored_schema.set(
            place, pa.field(self.explode, self.stored_schema[place].type.value_type)
        )

    def chunks(self, columns: Sequence[str], start: int, stop: int) -> Iterator[tuple[int, RowBatch]]:
        """Chunks that cover the rows from `start` to `stop`, with the index of each one's first row.

        They may reach beyond both ends.
        """
        first = 0
        for file, scanned in zip(self.files, self.scanned, strict=True):
            end = first + scanned.rows
            if max(first, start) < min(end, stop):
                skip = 0 if self.explode else max(0, start - first)
                with reading(file.path, Stopped):
                    at, watch = first + skip, _Watch(file)
                    for chunk in self._read(file, scanned, columns, skip):
                        watch.check(at + len(chunk) <= end)
                        yield at, chunk
                        at += len(chunk)
                        if at >= stop:
                            return
                    watch.check(at == end)
            first = end

    def _read(
        self, file: InputFile, scanned: ScannedFile, columns: Sequence[str], skip: int
    ) -> Iterator[RowBatch]:
        wanted = {*columns, self.explode}
        schema = pa.schema([each for each in self.stored_schema if each.name in wanted])
        read = _table_chunks if file.kind in arrow_reader.KINDS else _text_chunks
        for chunk in read(file, scanned.renamed, schema, skip):
            yield chunk.explode(self.explode) if self.explode else chunk


class _Watch:
    """Notices a file that is written to while the job reads it."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._modified: int | None = None

    def check(self, rows_agree: bool) -> None:
        file = self._file
        if rows_agree and file.kind != "job" and not files.is_url(file.path):
            modified = os.stat(file.path).st_mtime_ns
            if modified != self._modified:
                now = files.inspect(file.path)  # its kind may differ, as that follows its name
                rows_agree = (now.size, now.fingerprint) == (file.size, file.fingerprint)
            self._modified = modified
        if not rows_agree:
            raise Stopped(f"{file.path} changed while the job was reading it")


def _records(file: InputFile, renamed: dict[str, str], skip: int) -> Iterator[Record]:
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
    build = types.array_of_cells if file.kind in _DELIMITED else types.array_of

    def chunk_of(held: list[Record]) -> RowBatch:
        records = [record.values for record in held]
        arrays = [build([record.get(field.name) for record in records], field) for field in schema]
        errors = {offset: record.error for offset, record in enumerate(held) if record.error}
        return RowBatch(pa.RecordBatch.from_arrays(arrays, schema=schema), errors, records)

    held, size = [], 0
    for record in _records(file, renamed, skip):
        held.append(record)
        size += record.size
        if len(held) == arrow_reader.CHUNK_ROWS or size >= arrow_reader.CHUNK_BYTES:
            yield chunk_of(held)
            held, size = [], 0
    if held:
        yield chunk_of(held)


def _table_chunks(
    file: InputFile, renamed: dict[str, str], schema: pa.Schema, skip: int
) -> Iterator[RowBatch]:
    own = {renamed.get(field.name, field.name): field for field in arrow_reader.schema_of(file)}
    for batch in arrow_reader.batches(file, [own[name].name for name in schema.names if name in own], skip):
        arrays = [
            types.conform(batch.column(own[field.name].name), own[field.name], field)
            if field.name in own
            else pa.nulls(len(batch), field.type)
            for field in schema
        ]
        yield RowBatch(pa.RecordBatch.from_arrays(arrays, schema=schema))


class _Scan:
    """Gathers the columns of one file after another."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._fields: dict[str, list[pa.Field]] = {}  # by column: its field in each file that has it
        self._typed: set[str] = set()  # columns that some file holds as other than text

    def add(self, file: InputFile) -> ScannedFile:
        with reading(file.path):
            if file.kind in arrow_reader.KINDS:
                fields, rows = (
                    [types.plain_field(each) for each in arrow_reader.schema_of(file)],
                    arrow_reader.count(file),
                )
            else:
                fields, rows = self._read_through(file)
        own = [field.name for field in fields]
        if len(set(own)) < len(own):
            raise Refused(f"{file.path} has two columns named {max(own, key=own.count)!r}")
        # `Prompt` in one file is `prompt` in another.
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

    def _read_through(self, file: InputFile) -> tuple[list[pa.Field], int]:
        if file.size > _SLOW_SCAN_BYTES:
            self._notify(f"reading {file.path} once through, to count its rows and find their types")
        seen: dict[str, types.Seen] = {BARE_COLUMN: "str"} if file.kind == "text" else {}
        widen: Callable[..., types.Seen] = types.widen
        if file.kind in _DELIMITED:
            layout = csv_reader.find_layout(file)
            seen, widen = dict.fromkeys(csv_reader.header_names(layout)), types.widen_cell
            if layout.title_rows:
                self._notify(
                    f"{file.path}: the header is on line {layout.header_line}; what is above is skipped"
                )
        rows, faults, first_fault = 0, 0, None
        for values, error, _ in _records(file, {}, 0):
            rows += 1
            for name, value in values.items():
                seen[name] = widen(seen.get(name), value)
            if len(seen) > types.MAX_COLUMNS:
                raise Refused(f"{file.path} has more than the limit of {types.MAX_COLUMNS:,} columns")
            if error:
                faults, first_fault = faults + 1, first_fault or error
        if faults and not seen:
            raise Refused(f"no row can be read; {first_fault}")
        if faults:
            self._notify(f"{faults:,} of {rows:,} rows cannot be read and will be errors; {first_fault}")
        return [types.field_of(name, each) for name, each in seen.items()], rows

    def schema(self, found: list[InputFile], scanned: list[ScannedFile]) -> pa.Schema:
        common = []
        for name, fields in self._fields.items():
            field = types.common_field(fields)
            differs = any(each.type not in (field.type, pa.null()) for each in fields)
            if differs and not types.is_json(field) and not _holds(field, found, scanned):
                field = types.json_field(name)
            if types.is_json(field) and name not in self._typed:
                field = pa.field(name, pa.string())
            if types.is_json(field) and not any(map(types.is_json, fields)):
                self._notify(f"{name!r} has different types in different files, so it is kept as JSON text")
            common.append(field)
        return pa.schema(common)


def _is_plain_text(field: pa.Field) -> bool:
    return field.type == pa.null() or (types.is_text(field.type) and not types.is_json(field))


def _holds(field: pa.Field, found: list[InputFile], scanned: list[ScannedFile]) -> bool:
    """Whether every value survives a wider type: an int64 may not fit a float."""
    try:
        for file, each in zip(found, scanned, strict=True):
            read = _table_chunks if file.kind in arrow_reader.KINDS else _text_chunks
            for _ in read(file, each.renamed, pa.schema([field]), 0):
                pass
    except (pa.ArrowException, OSError, OverflowError):
        return False
    return True
