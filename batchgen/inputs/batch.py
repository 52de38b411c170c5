"""A chunk is a few consecutive rows of input, whatever kind of file they came from."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.core.errors import RowError
from batchgen.inputs.column_types import holds_json_type, is_json, parse_json_types


@dataclass
class RowBatch:
    batch: pa.RecordBatch
    errors: dict[int, RowError] = field(default_factory=dict)  # by offset: rows that could not be read
    records: list[dict[str, Any]] | None = None  # a text file's values, as they were written

    def __len__(self) -> int:
        return len(self.batch)

    def values(self, name: str) -> list[Any]:
        if self.records is not None:
            return [record.get(name) for record in self.records]
        column = self.batch.column(name)
        try:
            values: list[Any] = column.to_pylist()
        except (ValueError, OverflowError):  # such as a string that is not UTF-8: find whose
            values = [self._value(name, offset) for offset in range(len(column))]
        if is_json(self.batch.schema.field(name)):
            return [None if text is None else json.loads(text) for text in values]
        if holds_json_type(column.type):
            return [parse_json_types(value, column.type) for value in values]
        return values

    def _value(self, name: str, offset: int) -> Any:
        try:
            return self.batch.column(name)[offset].as_py()
        except (ValueError, OverflowError) as error:
            self.errors[offset] = RowError("malformed", f"the value of {name!r} cannot be read: {error}")
            return None

    def explode(self, name: str) -> "RowBatch":
        """A row for each item of a list column. A row with no items is not lost: it stays, as an error."""
        parents, places, items = explode_lists(self.batch.column(name))
        place = self.batch.schema.get_field_index(name)
        batch = (
            self.batch.set_column(place, name, pa.nulls(len(self)))
            .take(parents)
            .set_column(place, name, items)
        )
        no_items = RowError("empty", f"{name!r} has no items to explode")
        errors = dict.fromkeys(np.flatnonzero(places < 0).tolist(), no_items)
        for offset in np.flatnonzero(np.isin(parents, list(self.errors))).tolist():
            errors[offset] = self.errors[parents[offset]]
        return RowBatch(batch, errors)


def explode_lists(lists: pa.Array) -> tuple[np.ndarray, np.ndarray, pa.Array]:
    """For each item of each list: the list's offset, its place in the list, and itself.

    An empty or null list counts as one null item, at place -1.
    """
    lengths = lists.value_lengths().fill_null(0).to_numpy()
    counts = np.maximum(lengths, 1)
    parents = np.repeat(np.arange(len(lists)), counts)
    empty = lengths[parents] == 0
    places = np.where(empty, -1, np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents])
    return parents, places, lists.flatten().take(pa.array(np.cumsum(~empty) - 1, mask=empty))
