"""Reads a job's input files once, before the job begins, to count their rows and settle on one schema."""

from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.core.plurals import counted
from batchgen.inputs import arrow_reader, column_names, csv_reader, formats, image_folders
from batchgen.inputs import column_types as types
from batchgen.inputs.csv_layout import CsvLayout
from batchgen.inputs.files import InputFile, reading
from batchgen.inputs.formats import DELIMITED
from batchgen.inputs.hints import Hints
from batchgen.inputs.text_reader import BARE_COLUMN
from batchgen.outputs.manifest import ScannedFile

Notify = Callable[[str], None]
_SLOW_SCAN_BYTES = 50 << 20
_PRUNE_CHARACTERS = 1 << 20  # inferred types take memory too, so their leaves are counted this often


def scan_files(found: list[InputFile], hints: Hints, notify: Notify) -> tuple[list[ScannedFile], pa.Schema]:
    """Return a record of each file, and the schema that holds the columns of them all."""
    builder = _SchemaBuilder(hints, notify)
    scanned = [builder.add(file) for file in found]
    return scanned, builder.schema(found, scanned)


class _SchemaBuilder:
    """Collects the columns of each input file, and merges them into one schema."""

    def __init__(self, hints: Hints, notify: Notify) -> None:
        self._hints, self._notify = hints, notify
        self._fields: dict[str, list[pa.Field]] = {}  # each column's field in every file that has it
        self._typed: set[str] = set()  # columns that are not plain text in at least one file

    def add(self, file: InputFile) -> ScannedFile:
        """Record one file's columns, and count its rows."""
        with reading(file.path):
            layout = formats.find_layout(file, self._hints, self._notify)
            scanned = ScannedFile(file.path, file.kind, file.size, file.fingerprint, 0, layout=layout)
            if file.members:
                fields, rows = [pa.field(image_folders.COLUMN, pa.string())], len(file.members)
            elif file.kind in arrow_reader.KINDS:
                fields, rows = (
                    [types.plain_field(each) for each in arrow_reader.schema_of(file)],
                    arrow_reader.count_rows(file),
                )
            else:
                fields, rows = self._scan_text(file, scanned)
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
            if file.kind not in DELIMITED and not _is_plain_text(field):
                self._typed.add(field.name)
        return replace(scanned, rows=rows, renamed=renamed)

    def _scan_text(self, file: InputFile, scanned: ScannedFile) -> tuple[list[pa.Field], int]:
        """Read a whole text file, and return its inferred fields and its number of rows."""
        if file.size > _SLOW_SCAN_BYTES:
            self._notify(f"reading {file.path} once through, to count its rows and find their types")
        seen: dict[str, types.InferredType] = {BARE_COLUMN: "str"} if file.kind == "text" else {}
        widen: Callable[..., types.InferredType] = types.widen
        if scanned.layout and file.kind in DELIMITED:
            names = csv_reader.header_names(CsvLayout(**scanned.layout))
            seen, widen = dict.fromkeys(names), types.widen_cell
        rows, failures, first_error = 0, 0, None
        too_wide: list[str] = []
        unpruned = 0
        for values, error, size in formats.records(file, scanned, 0):
            rows += 1
            for name, value in values.items():
                seen[name] = widen(seen.get(name), value)
            if len(seen) > types.MAX_COLUMNS:
                raise Refused(f"{file.path} has more than the limit of {types.MAX_COLUMNS:,} columns")
            if (unpruned := unpruned + size) > _PRUNE_CHARACTERS:
                unpruned, too_wide = 0, too_wide + types.limit_leaves(seen)
            if error:
                failures, first_error = failures + 1, first_error or error
        if too_wide := too_wide + types.limit_leaves(seen):
            self._notify(
                f"{file.path}: the objects in {column_names.listed(too_wide, 5)} have too many different "
                "keys to be typed columns, so they are kept as JSON text"
            )
        if failures and not seen:
            raise Refused(f"no row can be read; {first_error}")
        if failures:
            self._notify(
                f"{failures:,} of {counted(rows, 'row')} cannot be read and will fail; {first_error}"
            )
        return [types.field_of(name, each) for name, each in seen.items()], rows

    def schema(self, found: list[InputFile], scanned: list[ScannedFile]) -> pa.Schema:
        """Return the schema that holds the columns of all the files that were added."""
        common = []
        for name, fields in self._fields.items():
            field = types.common_field(fields)
            widest = max(types.count_leaves(each.type) for each in fields)
            if types.count_leaves(field.type) > max(types.MAX_LEAVES, widest):
                field = types.json_field(name)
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
            for _ in formats.batches(file, each, pa.schema([field]), 0):
                pass
    except (pa.ArrowException, OSError, OverflowError):
        return False
    return True
