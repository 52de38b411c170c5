"""`batchgen export` writes a job's rows as one file, in input order and in bounded memory."""

import csv
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.cli.export_messages import ChatExport
from batchgen.cli.export_wide import WideExport
from batchgen.cli.openai_results import RESULT_COLUMNS, OpenAIResults
from batchgen.core.errors import Refused, Stopped
from batchgen.core.plurals import counted
from batchgen.inputs import column_names
from batchgen.inputs.batch import RowBatch, explode_lists
from batchgen.inputs.batch_files import PROVIDERS
from batchgen.inputs.column_types import json_default
from batchgen.job.identity import Vocabulary
from batchgen.outputs import disk
from batchgen.outputs.columns import empty_batch, input_names, output_schema
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.parsed import PARSED, completions_of, parsed_array
from batchgen.outputs.reader import Output
from batchgen.outputs.shards import DATA

SUFFIXES = (".parquet", ".jsonl", ".csv", ".arrow")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_ROWS_AS_OBJECTS = 256  # Python's objects take many times the room of Arrow's


def export(
    output: Output,
    target: Path,
    vocabulary: Vocabulary,
    form: str | None = None,
    raw: bool = False,
    overwrite: bool = False,
) -> str:
    """Write `target`, which appears whole or not at all, and return a few words on what it holds.

    `form` is "flat", "wide", "messages" or None. `vocabulary` is for OpenAI's log-probabilities.
    """
    suffix = target.suffix.lower()
    _check(output, target, raw, overwrite)
    schema = output.manifest.schema
    batches: Iterable[pa.RecordBatch] = (batch for table in output.in_order() for batch in table.to_batches())
    report = f"{output.shard_index.rows:,} of {counted(output.manifest.rows, 'row')}"
    if form == "flat":
        schema, batches = _flattened(empty_batch(schema)).schema, map(_flattened, batches)
    elif form == "wide":
        wide = WideExport(output)
        schema, batches = wide.schema, wide.batches()
    elif form == "messages":
        chats = ChatExport(output, embeds_images=suffix in (".parquet", ".arrow"))
        schema, batches, report = chats.schema, chats.batches(), chats.report
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with disk.unfinished(target.parent) as draft:
            if suffix == ".csv":
                _write_csv(draft, schema, batches, raw)
            elif suffix != ".jsonl":
                _write_table(draft, suffix, schema, batches)
            elif output.manifest.shape in PROVIDERS and form is None:
                _write_lines(draft, _openai_results(output.manifest, batches, vocabulary))
            else:
                _write_lines(draft, _objects(batches))
            disk.sync(draft)
            os.replace(draft, target)
    except (OSError, pa.ArrowException) as error:
        raise Stopped(f"cannot write {target}: {disk.describe(error)}") from error
    return report


def _check(output: Output, target: Path, raw: bool, overwrite: bool) -> None:
    if target.suffix.lower() not in SUFFIXES:
        raise Refused(f"the name of the file to write must end in one of {', '.join(SUFFIXES)}")
    if raw and target.suffix.lower() != ".csv":
        raise Refused("--raw is only for a CSV file")
    # Either folder may be a symbolic link. If the target itself is one, it is replaced and not followed.
    folders = [output.folder, output.folder / DATA] if isinstance(output.folder, Path) else []
    if any(target.parent.resolve().is_relative_to(each.resolve()) for each in folders):
        raise Refused(f"{target} would be taken for a shard: write it outside {output.folder}")
    if target.exists() and not overwrite:
        raise Refused(f"{target} exists: pass --overwrite to replace it")


def _flattened(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return a row for each completion, with its text in `completion`. A failed row stays one row."""
    parents, places, items = explode_lists(batch.column("completions"))
    fields = dict(zip([field.name for field in items.type], items.flatten(), strict=True))
    rows = batch.drop_columns(["completion", "completions"]).take(parents)
    first = len(input_names(rows.schema))
    ours = {
        "row_index": rows.column("row_index"),
        "completion_index": pa.array(places.astype(np.int32), mask=places < 0),
        "completion": fields.pop("text"),
        **fields,
        **{name: rows.column(name) for name in rows.schema.names[first + 1 :]},
    }
    own_fields = {name: pa.field(name, array.type) for name, array in ours.items()}
    if PARSED in ours:  # the stored one is that of the row's first completion
        own_fields[PARSED] = rows.schema.field(PARSED)
        answers = [each for row in completions_of(batch.column("completions")) for each in row or (None,)]
        ours[PARSED] = parsed_array(answers, own_fields[PARSED])
    schema = output_schema(list(rows.schema)[:first], pa.schema(own_fields.values()))
    return pa.RecordBatch.from_arrays([*rows.columns[:first], *ours.values()], schema=schema)


def _write_table(path: Path, suffix: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    is_parquet = suffix == ".parquet"
    with (
        pq.ParquetWriter(path, schema, compression="zstd")
        if is_parquet
        else pa.ipc.new_file(str(path), schema) as writer
    ):
        for batch in batches:
            writer.write_batch(batch)


def _objects(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    """Yield rows as dicts. A column that is stored as JSON text gets back the values that the input had."""
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AS_OBJECTS):
            chunk = RowBatch(batch.slice(start, _ROWS_AS_OBJECTS))
            columns = [chunk.values(name) for name in batch.schema.names]
            for offset, error in chunk.errors.items():
                row = chunk.batch.column("row_index")[offset]
                raise Refused(f"row {row} cannot be written as text, so export to Parquet: {error}")
            yield from (
                dict(zip(batch.schema.names, values, strict=True)) for values in zip(*columns, strict=True)
            )


def _openai_results(
    manifest: Manifest, batches: Iterable[pa.RecordBatch], vocabulary: Vocabulary
) -> Iterator[dict[str, Any]]:
    """Yield the results of a batch file. If its lines have no ids, their positions are used."""
    provider, names = PROVIDERS[manifest.shape], input_names(manifest.schema)
    id_column, url, body = (column_names.match(each, names) for each in (provider.id_column, "url", "body"))
    if manifest.shape != "openai":
        url = body = None
    results = OpenAIResults(manifest.model.name, int(manifest.created), vocabulary)
    needed = [*filter(None, (id_column, url, body)), *RESULT_COLUMNS]
    for row in _objects(batch.select(needed) for batch in batches):
        request_id = row[id_column] if id_column else str(row["row_index"])
        yield results.line(row, request_id, url and row[url], body and row[body])


def _write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with open(path, "w", encoding="utf-8", newline="\n") as file:
        for row in rows:
            # Some readers split lines at these three too.
            line = (
                _json(row)
                .replace("\u2028", r"\u2028")
                .replace("\u2029", r"\u2029")
                .replace("\x85", r"\u0085")
            )
            file.write(line + "\n")


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=json_default, allow_nan=False)
    except ValueError:
        return json.dumps(_finite(value), ensure_ascii=False, default=json_default)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_csv(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], raw: bool) -> None:
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_cell(name, raw) for name in schema.names)
        writer.writerows([_cell(value, raw) for value in row.values()] for row in _objects(batches))


def _cell(value: Any, raw: bool) -> str:
    if value is None or isinstance(value, float):
        return "" if value is None else repr(value)
    text = _json(value) if isinstance(value, dict | list | int) else json_default(value)
    # A spreadsheet runs a cell that starts like a formula, unless an apostrophe marks it as text.
    return f"'{text}" if not raw and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
