"""A batch of consecutive input rows, in the same form for every file format."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.core.errors import RowError
from batchgen.inputs import row_sizes
from batchgen.inputs.column_types import holds_json_type, is_json, parse_json_types
from batchgen.inputs.padding import holds_objects, without_padding


@dataclass
class RowBatch:
    """Consecutive input rows as Arrow columns, with an error for each row that could not be read."""

    batch: pa.RecordBatch
    errors: dict[int, RowError] = field(default_factory=dict)  # keyed by the row's offset in the batch
    # A text file's rows before conversion to Arrow. Prompts use these, so that a CSV cell `12` stays text.
    records: list[dict[str, Any]] | None = None
    folder: str | None = None  # see `Row.folder`

    def __len__(self) -> int:
        return len(self.batch)

    def values(self, name: str) -> list[Any]:
        """Return a column as Python values, with JSON text parsed.

        A value that cannot be converted becomes None, and its row is added to `errors`.
        """
        if self.records is not None:
            return [record.get(name) for record in self.records]
        column = self.batch.column(name)
        try:
            values: list[Any] = column.to_pylist()
        except (ValueError, OverflowError):  # for example invalid UTF-8; find the rows that are at fault
            values = [self._value(name, offset) for offset in range(len(column))]
        if is_json(self.batch.schema.field(name)):
            return [None if text is None else json.loads(text) for text in values]
        if holds_json_type(column.type):
            return [parse_json_types(value, column.type) for value in values]
        return values

    def prompt_values(self, name: str) -> list[Any]:
        """Return `values` without the nulls that pad a table's structs."""
        values = self.values(name)
        if self.records is None and holds_objects(kind := self.batch.column(name).type):
            return [without_padding(value, kind) for value in values]
        return values

    def _value(self, name: str, offset: int) -> Any:
        try:
            return self.batch.column(name)[offset].as_py()
        except (ValueError, OverflowError) as error:
            self.errors[offset] = RowError("malformed", f"the value of {name!r} cannot be read: {error}")
            return None

    def explode(self, name: str) -> Iterator["RowBatch"]:
        """Yield batches with one row for each item of the list column `name`.

        A row whose list is empty or null is kept as one failed row, so that no row is lost.
        """
        all_parents, all_positions, items = explode_lists(self.batch.column(name))
        index = self.batch.schema.get_field_index(name)
        others = self.batch.set_column(index, name, pa.nulls(len(self)))
        no_items = RowError("empty", f"{name!r} has no items to explode")
        # The other columns are copied for each item, so the result can be far larger than this batch.
        for start, stop in row_sizes.spans(row_sizes.of_batch(others)[all_parents]):
            batch = others.take(all_parents[start:stop]).set_column(index, name, items[start:stop])
            pairs = list(
                zip(all_parents[start:stop].tolist(), all_positions[start:stop].tolist(), strict=True)
            )
            errors = {
                offset: self.errors.get(parent, no_items)
                for offset, (parent, position) in enumerate(pairs)
                if position < 0 or parent in self.errors
            }
            records = self.records and [
                self.records[parent] | {name: self.records[parent][name][position] if position >= 0 else None}
                for parent, position in pairs
            ]
            yield RowBatch(batch, errors, records)


def explode_lists(lists: pa.Array) -> tuple[np.ndarray, np.ndarray, pa.Array]:
    """Flatten a list array, and return `(parents, positions, items)`, each of shape [items].

    `parents` is the index of the list that an item came from, and `positions` is the item's index within that
    list. An empty or null list gives one null item at position -1.
    """
    lengths = lists.value_lengths().fill_null(0).to_numpy()
    counts = np.maximum(lengths, 1)
    parents = np.repeat(np.arange(len(lists)), counts)
    empty = lengths[parents] == 0
    positions = np.where(empty, -1, np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents])
    return parents, positions, lists.flatten().take(pa.array(np.cumsum(~empty) - 1, mask=empty))
