"""Removes what Arrow adds to the objects in a column, so that a prompt sees them as they were written.

A struct has every key that any row has, and pads the others with null. A map comes back as a list of pairs.
"""

from typing import Any

import pyarrow as pa

from batchgen.inputs.column_types import is_list


def holds_objects(kind: pa.DataType) -> bool:
    """Return whether a type is a struct or a map, or lists of them."""
    return holds_objects(kind.value_type) if is_list(kind) else isinstance(kind, pa.StructType | pa.MapType)


def without_padding(value: Any, kind: pa.DataType) -> Any:
    """Return a value of this type with no null fields in its structs, and with its maps as dictionaries."""
    if value is None:
        return None
    if is_list(kind):
        return [without_padding(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind):
        present = (each for each in kind if value[each.name] is not None)
        return {each.name: without_padding(value[each.name], each.type) for each in present}
    if pa.types.is_map(kind):
        return {str(key): without_padding(item, kind.item_type) for key, item in value}
    return value


def without_nulls(value: Any) -> Any:
    """Drop the null fields of all objects, for a value from a table whose types are not known."""
    if getattr(value, "dtype", None) == "object":  # pandas holds a list as an array
        value = value.tolist()
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [without_nulls(each) for each in value]
    return value
