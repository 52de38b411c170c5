"""Reads prompts from a table in memory, and returns a table of the same kind with the results added.

pandas, polars and `datasets` are never imported here. A caller who has one of their tables has done that.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.inputs import row_sizes
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.column_types import conform, plain_field
from batchgen.inputs.padding import without_nulls
from batchgen.outputs.columns import output_schema
from batchgen.outputs.json_text import json_field


class Frame(ABC):
    """A `Frame` gives the tables of all libraries one interface."""

    def __init__(self, given: Any, fields: Sequence[pa.Field]) -> None:
        self.given, self.schema = given, pa.schema(map(plain_field, fields))
        if len(set(names := self.schema.names)) < len(names):
            raise Refused(f"the table has two columns named {max(names, key=names.count)!r}")

    def batches(self, columns: Sequence[str]) -> Iterator[RowBatch]:
        """Yield these columns in small batches. The others are not touched, since they may hold anything."""
        columns = list(dict.fromkeys(columns))
        for start in range(0, len(self.given), row_sizes.CHUNK_ROWS):
            yield self._batch(columns, slice(start, start + row_sizes.CHUNK_ROWS))

    def extended(self, results: pa.Table) -> Any:
        """Return a new table with the results. As in a job, a column of the same name gets `input_`."""
        names = output_schema(list(self.schema), results.schema).names
        return self._joined(dict(zip(self.schema.names, names, strict=False)), results)

    @abstractmethod
    def _batch(self, columns: list[str], rows: slice) -> RowBatch: ...

    @abstractmethod
    def _joined(self, new_names: dict[str, str], results: pa.Table) -> Any: ...

    def _plain_batch(self, table: pa.Table | pa.RecordBatch) -> RowBatch:
        """Return some rows without the encodings that `schema` leaves out, such as dictionaries."""
        table, schema = pa.table(table), pa.schema(map(self.schema.field, table.schema.names))
        arrays = map(conform, (each.combine_chunks() for each in table.columns), table.schema, schema)
        return RowBatch(pa.RecordBatch.from_arrays(list(arrays), schema=schema))


def frame_of(given: Any) -> Frame:
    """Wrap a table. A series counts as a table of one column, which is named `prompt` if it has no name."""
    if _is_a(given, "pandas", "Series") or _is_a(given, "polars", "Series"):
        given = given.to_frame("prompt" if given.name in (None, "") else given.name)
    if isinstance(given, pa.Table | pa.RecordBatch):
        return _ArrowFrame(given, given.schema)
    if _is_a(given, "pandas", "DataFrame"):
        return _PandasFrame(given)
    if _is_a(given, "polars", "DataFrame"):
        return _PolarsFrame(given, given.clear().to_arrow().schema)
    if _is_a(given, "datasets", "Dataset"):
        if given.format["type"] == "custom":
            raise Refused("apply reads the stored rows, and would ignore this dataset's transform")
        return _DatasetFrame(given, given.data.schema)
    advice = {
        "LazyFrame": "call its collect first",
        "DatasetDict": "pass one split of it",
        "IterableDataset": "use map with a MapStep",
    }.get(type(given).__name__, "for a list of prompts, use generate")
    raise Refused(
        f"apply takes a pandas or polars frame, an Arrow table or a Dataset, not a {type(given).__name__}: "
        + advice
    )


def _is_a(value: Any, library: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


class _ArrowFrame(Frame):
    def _batch(self, columns: list[str], rows: slice) -> RowBatch:
        return self._plain_batch(self.given.select(columns)[rows])

    def _joined(self, new_names: dict[str, str], results: pa.Table) -> Any:
        given = self.given
        fields = [*(each.with_name(new_names[each.name]) for each in given.schema), *results.schema]
        added = [each.combine_chunks() for each in results.columns]
        return type(given).from_arrays([*given.columns, *added], schema=pa.schema(fields))


class _PolarsFrame(Frame):
    def _batch(self, columns: list[str], rows: slice) -> RowBatch:
        return self._plain_batch(self.given[rows, columns].to_arrow())

    def _joined(self, new_names: dict[str, str], results: pa.Table) -> Any:
        return self.given.rename(new_names).hstack(sys.modules["polars"].from_arrow(results))


class _DatasetFrame(Frame):
    def _batch(self, columns: list[str], rows: slice) -> RowBatch:
        return self._plain_batch(self.given.with_format("arrow", columns=columns)[rows].select(columns))

    def _joined(self, new_names: dict[str, str], results: pa.Table) -> Any:
        joined = self.given.rename_columns({old: new for old, new in new_names.items() if old != new})
        for name, column in zip(results.column_names, results.columns, strict=True):
            joined = joined.add_column(name, column)
        return joined


class _PandasFrame(Frame):
    """A column of objects can mix types, so pandas' values are read as they are, and not through Arrow."""

    def __init__(self, given: Any) -> None:
        super().__init__(given, [_pandas_field(str(name), column) for name, column in given.items()])

    def _batch(self, columns: list[str], rows: slice) -> RowBatch:
        values = [
            _python_values(self.given.iloc[rows, self.schema.get_field_index(name)]) for name in columns
        ]
        records = [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
        return RowBatch(pa.record_batch({"": pa.nulls(len(records))}), records=records)

    def _joined(self, new_names: dict[str, str], results: pa.Table) -> Any:
        pandas = sys.modules["pandas"]
        joined = self.given.rename(columns={old: new for old, new in new_names.items() if old != new})
        for name, column in zip(results.column_names, results.columns, strict=True):
            # `to_pandas` would turn lists into arrays, and whole numbers beside nulls into floats.
            if pa.types.is_nested(column.type):
                values = pandas.Series(column.to_pylist(), dtype=object)
            else:
                values = column.to_pandas()
            joined[name] = values.set_axis(joined.index)
        return joined


def _pandas_field(name: str, column: Any) -> pa.Field:
    """Return a column's type, as far as finding the prompt needs it. JSON stands for any type."""
    if column.dtype.kind in "biufmM":
        return pa.field(name, pa.float64())
    return (
        pa.field(name, pa.string())
        if sys.modules["pandas"].api.types.is_string_dtype(column)
        else json_field(name)
    )


def _python_values(column: Any) -> list[Any]:
    """Return a series' values, with None for NaN and NA. A frame from a table has padded objects."""
    return [
        None if is_missing else without_nulls(value.tolist() if hasattr(value, "tolist") else value)
        for value, is_missing in zip(column.tolist(), column.isna().tolist(), strict=True)
    ]
