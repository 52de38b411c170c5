"""Infers an Arrow type for each input column, and converts values to it.

A column gets a type that holds all of its values unchanged. If there is none, for example because it mixes
numbers and strings, each value is stored as JSON text and the field is marked in its metadata.
"""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from batchgen.outputs.arrow_compat import cast
from batchgen.outputs.json_text import is_json, json_field

MAX_COLUMNS = 10_000
# Every row takes room for each leaf of each column's type, even if only one row has a value there.
MAX_LEAVES = 256  # a column with more is stored as JSON text
_MAX_TOTAL_LEAVES = 1024  # the same over a file's columns, not counting the first leaf of each
_MAX_NESTING = 12  # well within the nesting that readers of Arrow and Parquet accept

# The type of the values that a column has had so far. It is None if all were null, a name such as "int" for
# scalars, [item type] for lists, {key: value type} for objects, or _MIXED if no Arrow type holds them all.
InferredType = Any
_MIXED = "mixed"
_SCALARS = {"bool": pa.bool_(), "int": pa.int64(), "long": pa.int64(), "float": pa.float64()}
_SCALAR_NAMES = {str: "str", bool: "bool", float: "float"}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def widen(seen: InferredType, value: Any, level: int = 0) -> InferredType:
    """Return the narrowest type that holds both the values of type `seen` and one more JSON value."""
    if value is None or seen is _MIXED:
        return seen
    kind = type(value)
    if kind is list:
        if level >= _MAX_NESTING or not (seen is None or type(seen) is list):
            return _MIXED
        items = seen[0] if seen else None
        for item in value:
            items = widen(items, item, level + 1)
        return _MIXED if items is _MIXED else [items]
    if kind is dict:
        if level >= _MAX_NESTING or not (seen is None or type(seen) is dict):
            return _MIXED
        seen = {} if seen is None else seen
        for key, item in value.items():
            if key not in seen and "\0" in key:  # Arrow would cut the field's name short there
                return _MIXED
            seen[key] = widen(seen.get(key), item, level + 1)
            if seen[key] is _MIXED or len(seen) > MAX_LEAVES:
                return _MIXED
        return seen
    scalar = _SCALAR_NAMES.get(kind) or _integer_type(value)
    return scalar if seen is None or seen == scalar else _common_scalar(seen, scalar)


def limit_leaves(columns: dict[str, InferredType]) -> list[str]:
    """Turn the widest columns into JSON text until the limits on leaves hold, and return their names."""
    leaves = {name: _inferred_leaves(seen) for name, seen in columns.items()}
    excess, changed = sum(leaves.values()) - len(leaves) - _MAX_TOTAL_LEAVES, []
    for name in sorted(leaves, key=leaves.__getitem__, reverse=True):
        if leaves[name] > MAX_LEAVES or excess > 0:
            columns[name], excess = _MIXED, excess - (leaves[name] - 1)
            changed.append(name)
    return changed


def _inferred_leaves(seen: InferredType) -> int:
    inner = seen.values() if type(seen) is dict else seen if type(seen) is list else ()
    return max(1, sum(map(_inferred_leaves, inner)))


def count_leaves(kind: pa.DataType) -> int:
    """Return the number of fields in a type, at any depth, that have no fields of their own."""
    return max(1, sum(count_leaves(kind.field(index).type) for index in range(kind.num_fields)))


def widen_cell(seen: InferredType, text: str | None) -> InferredType:
    """Do the same as `widen` for a CSV cell.

    A cell counts as a number only if printing that number gives the same text, so `007` is a string.
    """
    if not text or seen == "str":
        return seen
    value: Any = text
    if _INTEGER.fullmatch(text):
        value = int(text)
    elif text[-1].isdigit():
        try:
            value = float(text) if repr(float(text)) == text else text
        except ValueError:
            value = text
    wider = widen(seen, value)
    return "str" if wider is _MIXED and not isinstance(seen, list | dict) and seen is not _MIXED else wider


def _integer_type(number: int) -> str:
    """Return "int" if a float64 holds the number exactly, "long" if only an int64 does, else _MIXED."""
    return "int" if abs(number) <= 2**53 else "long" if -(2**63) <= number < 2**63 else _MIXED


def _common_scalar(seen: InferredType, scalar: str) -> str:
    """Return the type that holds both `seen` and a different scalar type."""
    if not isinstance(seen, str):
        return _MIXED
    both = {seen, scalar}
    return "long" if both == {"int", "long"} else "float" if both == {"int", "float"} else _MIXED


def field_of(name: str, seen: InferredType) -> pa.Field:
    """Return the Arrow field for a column whose values have the inferred type."""
    kind = _arrow_type(seen)
    return json_field(name) if kind is None else pa.field(name, kind)


def _arrow_type(seen: InferredType) -> pa.DataType | None:
    """Return the Arrow type for an inferred type, or None if the values must be stored as JSON text."""
    if isinstance(seen, list):
        items = _arrow_type(seen[0])
        return None if items is None else pa.list_(items)
    if isinstance(seen, dict):
        kinds = {key: _arrow_type(each) for key, each in seen.items()}
        # Parquet has no struct without fields.
        return pa.struct(kinds) if kinds and all(kind is not None for kind in kinds.values()) else None
    return None if seen is _MIXED else pa.null() if seen is None else _SCALARS.get(seen, pa.string())


def holds_json_type(kind: pa.DataType) -> bool:
    """Return whether a type contains Arrow's JSON extension type, or a `json_field`, at any depth.

    `datasets` uses that type for messages whose fields differ.
    """
    inner = (kind.field(index) for index in range(kind.num_fields))
    return isinstance(kind, pa.JsonType) or any(is_json(each) or holds_json_type(each.type) for each in inner)


def parse_json_types(value: Any, kind: pa.DataType) -> Any:
    """Parse the parts of a value that have Arrow's JSON type, which Arrow returns as text.

    Arrow does not validate that text, so a part that is not valid JSON is left as it is.
    """
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    elif is_list(kind):
        return [parse_json_types(item, kind.value_type) for item in value]
    elif pa.types.is_struct(kind):
        types = {each.name: pa.json_() if is_json(each) else each.type for each in kind}
        return {name: parse_json_types(value[name], each) for name, each in types.items()}
    elif pa.types.is_map(kind):
        return [(key, parse_json_types(item, kind.item_type)) for key, item in value]
    return value


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(
        kind
    )


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def plain_field(field: pa.Field) -> pa.Field:
    """Return the field without dictionary, run-end or view encodings, and make it nullable.

    Encodings can differ from batch to batch, and a row that cannot be read is stored as nulls.
    """
    return field.with_type(_plain(field.type)).with_nullable(True)


def _plain(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return _plain(kind.value_type)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_plain(each.type)) for each in kind])
    if pa.types.is_map(kind):
        return pa.map_(_plain(kind.key_type), _plain(kind.item_type), kind.keys_sorted)
    if is_list(kind) and (items := _plain(kind.value_type)) != kind.value_type:
        return pa.large_list(items)
    return kind


def common_field(fields: Sequence[pa.Field]) -> pa.Field:
    """Return one field that fits a column in all the files that have it, or a JSON field if none does."""
    if any(is_json(each) for each in fields):
        return json_field(fields[0].name)
    typed = [each for each in fields if each.type != pa.null()] or fields
    if all(each.type == typed[0].type for each in typed):
        return typed[0]
    try:
        field = pa.unify_schemas([pa.schema([each]) for each in typed], promote_options="permissive").field(0)
    except pa.ArrowException:
        return json_field(fields[0].name)
    turns_text_to_bytes = any(is_text(each.type) for each in typed) and not is_text(field.type)
    return json_field(field.name) if turns_text_to_bytes else field


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=json_default)


def json_default(value: Any) -> str:
    """Return text for an Arrow value that JSON has no type for: base64 for bytes, ISO 8601 for times."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def array_of(values: Iterable[Any], field: pa.Field) -> pa.Array:
    """Build a column from JSON values."""
    if is_json(field):
        values = [None if value is None else to_json(value) for value in values]
    return pa.array(values, field.type)


def array_of_cells(cells: list[str | None], field: pa.Field) -> pa.Array:
    """Build a column from CSV cells. In a column of numbers, an empty cell is null."""
    if is_json(field) or is_text(field.type):
        return array_of(cells, field)
    if not any(cells):
        return pa.nulls(len(cells), field.type)
    return pa.array([cell or None for cell in cells], pa.string()).cast(field.type)


def conform(array: pa.Array, source: pa.Field, target: pa.Field) -> pa.Array:
    """Convert one file's column from its own field, `source`, to the field that all files share."""
    if is_json(target) and not is_json(source):
        return array_of(array.to_pylist(), target)
    if pa.types.is_run_end_encoded(array.type):
        import pyarrow.compute as pc

        array = pc.run_end_decode(array)
    return cast(array, target.type)
