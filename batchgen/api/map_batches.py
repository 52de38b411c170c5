"""Converts the argument and the return value of a function that `datasets` maps.

Each is a row or a batch, as a mapping or as a table, depending on the kind of dataset and its format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.core.options import JobOptions
from batchgen.inputs import column_names
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.column_types import is_text, json_field
from batchgen.inputs.padding import holds_objects, without_nulls
from batchgen.outputs.arrow_compat import cast
from batchgen.outputs.columns import output_schema


class TypedList(list[Any]):
    """A list that remembers its Arrow type. Otherwise `datasets` gives a list of None the type null."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        super().__init__(column.to_pylist())
        self._array = column.combine_chunks()

    def __arrow_array__(self, type: pa.DataType | None = None) -> pa.Array:
        return self._array if type is None else cast(self._array, type)


@dataclass(frozen=True)
class Examples:
    """The row or the batch of rows that `map` passed in one call."""

    given: Mapping[str, Any]
    table: pa.Table | None  # the same rows, where `datasets` lets us see them as Arrow
    is_batch: bool
    wants_table: bool = False

    @classmethod
    def of(cls, given: Any, has_indices: bool, options: JobOptions) -> Self:
        """Wrap the argument of `map`. `has_indices` says that a list of indices came, so it is a batch."""
        from datasets.formatting.formatting import LazyBatch, LazyRow

        if isinstance(given, LazyBatch | LazyRow):
            return cls(given, given.pa_table, isinstance(given, LazyBatch))
        if isinstance(given, pa.Table) or hasattr(given, "__arrow_c_stream__"):  # pandas and polars too
            table = pa.table(given)
            return cls(dict(zip(table.column_names, table.columns, strict=True)), table, True, True)
        if not isinstance(given, Mapping) or not given:
            raise Refused("a MapStep needs whole rows: leave out input_columns, and give the step a column")
        return cls(given, None, has_indices or _is_batch(given, options))

    def __len__(self) -> int:
        if self.table is not None:
            return len(self.table)
        return len(next(iter(self.given.values()))) if self.is_batch else 1

    @property
    def schema(self) -> pa.Schema:
        """The columns' types. A column of unknown type counts as JSON, which can hold any value."""
        known = {} if self.table is None else {each.name: each for each in self.table.schema}
        return pa.schema(
            known[name]
            if name in known and not isinstance(known[name].type, pa.BaseExtensionType)
            else json_field(name)
            for name in self.given
        )

    def chunk(self, columns: Sequence[str]) -> RowBatch:
        """Return the values of these columns. The others are not decoded, since they may hold images."""
        values = [self._values(name) for name in columns]
        records = [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]
        return RowBatch(pa.record_batch({"": pa.nulls(len(self))}), records=records)

    def _values(self, name: str) -> list[Any]:
        """Return a column's values without the nulls that pad a table's structs."""
        table = self.table
        if table is not None and name in table.column_names and holds_objects(table[name].type):
            return RowBatch(pa.record_batch({name: table[name].combine_chunks()})).prompt_values(name)
        values: list[Any] = _plain(self.given[name] if self.is_batch else [self.given[name]])
        return values if table is not None else without_nulls(values)

    def extended(self, results: pa.Table) -> Any:
        """Return the results in the form that `map` expects. Input columns of the same names are renamed."""
        own = output_schema(list(self.schema), results.schema).names[: len(self.given)]
        if self.wants_table:
            assert self.table is not None
            return pa.table([*self.table.columns, *results.columns], names=[*own, *results.column_names])
        moved = {new: old for old, new in zip(self.given, own, strict=True) if new != old}
        ours = dict(zip(results.column_names, results.columns, strict=True))
        if self.table is None:
            added = {
                name: TypedList(each) if self.is_batch else each[0].as_py() for name, each in ours.items()
            }
            return {new: self.given[old] for new, old in moved.items()} | added
        if self.is_batch:
            for name in moved.values():
                _check_replaceable(self.table.schema.field(name), ours[name].type if name in ours else None)
        columns = {new: self.table[old] for new, old in moved.items()} | ours
        # A single row keeps its types as arrays of one value.
        return {name: TypedList(each) for name, each in columns.items()} if self.is_batch else columns


def _check_replaceable(field: pa.Field, ours: pa.DataType | None) -> None:
    """Refuse to replace a column that is not text. `datasets` keeps its type, so "007" would become 7."""
    if ours is not None and is_text(ours) and not (is_text(field.type) or pa.types.is_null(field.type)):
        raise Refused(
            f"the dataset's column {field.name!r} is not text, and the step's own would take its type: "
            "rename it with rename_column"
        )


def _plain(value: Any) -> Any:
    """Convert arrays and tensors, at any depth, to Python's own values."""
    if hasattr(value, "to_pylist"):
        return value.to_pylist()
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_plain(each) for each in value]
    return value


def _is_batch(given: Mapping[str, Any], options: JobOptions) -> bool:
    """Return whether a mapping is a batch. A single row may hold lists too: messages, turns or token ids."""
    if not all(isinstance(each, list) or getattr(each, "ndim", 0) for each in given.values()):
        return False
    sizes = {len(each) for each in given.values()}
    if len(sizes) > 1 or sizes == {0}:
        return False
    if options.template is not None:
        return True
    named = column_names.match(options.column or options.turns or "prompt", list(given))
    firsts = [_plain(given[name][0]) for name in ([named] if named else given)]
    if options.turns is not None:
        return not all(isinstance(each, str) and not each.startswith("[") for each in firsts)
    return not all(
        isinstance(each, int) or (isinstance(each, dict) and {"role", "from"} & each.keys())
        for each in firsts
    )
