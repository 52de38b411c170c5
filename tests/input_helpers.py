"""Reads an input as a job would, without running one."""

from typing import NamedTuple

from batchgen.core.options import JobOptions
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.column_types import is_json
from batchgen.inputs.source import Source, identify


class Read(NamedTuple):
    rows: list  # as the output would hold them, with JSON text parsed
    errors: dict  # by row index
    notices: list


def read(name, start=0, **options):
    notices = []
    source = Source.scan(identify([name]), JobOptions(**options), notices.append)
    rows, errors = [], {}
    for first, chunk in source.chunks(source.schema.names, start, source.rows):
        chunk.batch.validate(full=True)
        columns = {
            each.name: RowBatch(chunk.batch).values(each.name) if is_json(each) else column.to_pylist()
            for each, column in zip(source.schema, chunk.batch.columns, strict=True)
        }
        rows += [{name: column[at] for name, column in columns.items()} for at in range(len(chunk))]
        errors |= {first + offset: error for offset, error in chunk.errors.items()}
    assert len(rows) == max(0, source.rows - start)
    return Read(rows, errors, notices)


def canonical(value):
    """Prepare a value for comparison: a null equals an absent key, but True does not equal 1."""
    if isinstance(value, dict):
        return {key: canonical(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [canonical(each) for each in value]
    return ("bool", value) if isinstance(value, bool) else value
