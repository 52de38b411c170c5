"""Finds for each column an Arrow type that holds all its values unchanged. Where none does, JSON text."""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from batchgen.outputs.arrow_compat import cast

MAX_COLUMNS = 10_000
_MOST_FIELDS = 256  # objects with more keys between them are maps, not structs
_MOST_LEVELS = 12  # well within what readers of Arrow and Parquet accept
_JSON_MARK = {b"batchgen": b"json"}

# What has been seen in a column: None (only nulls), a word below, [items] or {key: values}.
Seen = Any
_MIXED = "mixed"
_SCALARS = {"bool": pa.bool_(), "int": pa.int64(), "long": pa.int64(), "float": pa.float64()}
_WORDS = {str: "str", bool: "bool", float: "float"}
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")


def widen(seen: Seen, value: Any, level: int = 0) -> Seen:
    """What has been seen, with one more JSON value."""
    if value is None or seen is _MIXED:
        return seen
    kind = type(value)
    if kind is list:
        if level >= _MOST_LEVELS or not (seen is None or type(seen) is list):
            return _MIXED
        items = seen[0] if seen else None
        for item in value:
            items = widen(items, item, level + 1)
        return _MIXED if items is _MIXED else [items]
    if kind is dict:
        if level >= _MOST_LEVELS or not (seen is None or type(seen) is dict):
            return _MIXED
        seen = {} if seen is None else seen
        for key, item in value.items():
            seen[key] = widen(seen.get(key), item, level + 1)
            if seen[key] is _MIXED or len(seen) > _MOST_FIELDS:
                return _MIXED
        return seen
    word = _WORDS.get(kind) or _size_of(value)
    return word if seen is None or seen == word else _either(seen, word)


def widen_cell(seen: Seen, text: str | None) -> Seen:
    """The same for a CSV cell, which is a number only if it would be written the same again: 007 is not."""
    if not text or seen == "str":
        return seen
    value: Any = text
    if _WHOLE.fullmatch(text):
        value = int(text)
    elif text[-1].isdigit():
        try:
            value = float(text) if repr(float(text)) == text else text
        except ValueError:
            value = text
    wider = widen(seen, value)
    return "str" if wider is _MIXED and not isinstance(seen, list | dict) and seen is not _MIXED else wider


def _size_of(number: int) -> str:
    """A "long" is too large for a float to hold exactly."""
    return "int" if abs(number) <= 2**53 else "long" if -(2**63) <= number < 2**63 else _MIXED


def _either(seen: Seen, word: str) -> str:
    if not isinstance(seen, str):
        return _MIXED
    both = {seen, word}
    return "long" if both == {"int", "long"} else "float" if both == {"int", "float"} else _MIXED


def field_of(name: str, seen: Seen) -> pa.Field:
    kind = _arrow_type(seen)
    return json_field(name) if kind is None else pa.field(name, kind)


def _arrow_type(seen: Seen) -> pa.DataType | None:
    if isinstance(seen, list):
        items = _arrow_type(seen[0])
        return None if items is None else pa.list_(items)
    if isinstance(seen, dict):
        kinds = {key: _arrow_type(each) for key, each in seen.items()}
        # Parquet has no struct without fields.
        return pa.struct(kinds) if kinds and all(kind is not None for kind in kinds.values()) else None
    return None if seen is _MIXED else pa.null() if seen is None else _SCALARS.get(seen, pa.string())


def json_field(name: str) -> pa.Field:
    return pa.field(name, pa.string(), metadata=_JSON_MARK)


def is_json(field: pa.Field) -> bool:
    return bool(field.metadata == _JSON_MARK)


def holds_json_type(kind: pa.DataType) -> bool:
    """Arrow's own JSON type, in which `datasets` stores messages whose fields differ."""
    inner = (kind.field(place).type for place in range(kind.num_fields))
    return isinstance(kind, pa.JsonType) or any(map(holds_json_type, inner))


def parse_json_types(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives those parts of a value as text, which it never checks."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    elif is_list(kind):
        return [parse_json_types(item, kind.value_type) for item in value]
    elif pa.types.is_struct(kind):
        return {each.name: parse_json_types(value[each.name], each.type) for each in kind}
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
    """The field without encodings that differ from batch to batch, and nullable for rows that fail."""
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
    """One field for a column that several files have."""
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
    """Text for the values that Arrow has and JSON lacks."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def array_of(values: Iterable[Any], field: pa.Field) -> pa.Array:
    if is_json(field):
        values = [None if value is None else to_json(value) for value in values]
    return pa.array(values, field.type)


def array_of_cells(cells: list[str | None], field: pa.Field) -> pa.Array:
    if is_json(field) or is_text(field.type):
        return array_of(cells, field)
    if not any(cells):
        return pa.nulls(len(cells), field.type)
    return pa.array([cell or None for cell in cells], pa.string()).cast(field.type)


def conform(array: pa.Array, source: pa.Field, target: pa.Field) -> pa.Array:
    """One file's column in the type that all the files share."""
    if is_json(target) and not is_json(source):
        return array_of(array.to_pylist(), target)
    if pa.types.is_run_end_encoded(array.type):
        import pyarrow.compute as pc

        array = pc.run_end_decode(array)
    return cast(array, target.type)
