"""The column `parsed`: its Arrow type, which follows from the JSON Schema alone, and its values."""

import json
import math
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from batchgen.core.records import Completion
from batchgen.outputs.json_text import is_json, json_field

PARSED = "parsed"
_MAX_NESTING = 12  # well within the nesting that readers of Arrow and Parquet accept
_MAX_VISITS = 10_000  # a few references to references can stand for a huge tree
_MAX_REFERENCES = 50  # of subschemas within each other
_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_CONTAINERS = {"object", "array"}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}

# A shape is what a schema says of a value's type, which may always be null as well. It is "any", "null", a
# key of _SCALARS, [the shape of the items] for an array, or {name: shape} for an object.
Shape = Any


def parsed_field(schema_text: str) -> pa.Field:
    """Return the field for the answers to a schema. A part that has no Arrow type is JSON text."""
    root = json.loads(schema_text)
    return _field(PARSED, _ShapeFinder(root).shape(root, ()), 0)


def parsed_array(completions: Iterable[Completion | None], field: pa.Field) -> pa.Array:
    """Return the column for some answers. It is null for one that was cut off or does not fit the type."""
    return pa.array([_parse(each, field) for each in completions], field.type)


def completions_of(column: pa.ListArray) -> Iterator[list[Completion]]:
    """Yield each row's completions from a shard's column, with only what parsing needs."""
    items = column.flatten()
    has_turns = items.type.get_field_index("turn") >= 0
    texts, reasons = items.field("text").to_pylist(), items.field("finish_reason").to_pylist()
    turns = items.field("turn").to_pylist() if has_turns else [None] * len(items)
    start = 0
    for length in column.value_lengths().to_pylist():
        places, start = range(start, start + length), start + length
        yield [Completion(texts[at], [], 0.0, reasons[at], turn=turns[at]) for at in places]


def _parse(completion: Completion | None, field: pa.Field) -> Any:
    # A number that was cut off is still valid JSON, so the text alone cannot tell.
    if completion is None or completion.finish_reason == "length":
        return None
    try:
        return _converted(json.loads(completion.text), field)
    except (ValueError, OverflowError, RecursionError):
        return None


def _converted(value: Any, field: pa.Field) -> Any:
    """Return a JSON value as pyarrow takes it for a field. Raise ValueError if the field cannot hold it."""
    kind = field.type
    if value is None:
        return None
    if is_json(field):
        value = json.dumps(value, ensure_ascii=False, allow_nan=False)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {each.name: _converted(value.get(each.name), each) for each in kind}
    if isinstance(value, list) and pa.types.is_list(kind):
        return [_converted(item, kind.value_field) for item in value]
    if isinstance(value, str) and kind == pa.string():
        value.encode()  # JSON can spell half of a surrogate pair
        return value
    if isinstance(value, bool) and kind == pa.bool_():
        return value
    if type(value) in (int, float) and math.isfinite(value):
        if kind == pa.float64():
            return float(value)
        if kind == pa.int64() and value == int(value) and -(2**63) <= value < 2**63:
            return int(value)
    raise ValueError(f"{value!r:.40} is not of type {kind}")


def _field(name: str, shape: Shape, level: int) -> pa.Field:
    if isinstance(shape, str):
        return pa.field(name, _SCALARS[shape]) if shape in _SCALARS else json_field(name)
    if level >= _MAX_NESTING or not shape:
        return json_field(name)
    if isinstance(shape, list):
        item = _field("item", shape[0], level + 1)
        return json_field(name) if is_json(item) else pa.field(name, pa.list_(item))
    if not all(key.isprintable() for key in shape):  # Arrow cuts a field's name short at a NUL
        return json_field(name)
    return pa.field(name, pa.struct([_field(key, each, level + 1) for key, each in shape.items()]))


class _ShapeFinder:
    """Finds the shapes of the subschemas of one schema."""

    def __init__(self, root: Any) -> None:
        self._root, self._visits = root, 0

    def shape(self, schema: Any, ancestors: tuple[int, ...]) -> Shape:
        """Return a subschema's shape. `ancestors` has the ids of those around it, to detect recursion."""
        self._visits += 1
        is_too_much = self._visits > _MAX_VISITS or len(ancestors) > _MAX_REFERENCES
        if not isinstance(schema, dict) or id(schema) in ancestors or is_too_much:
            return "null" if schema is False else "any"
        ancestors = (*ancestors, id(schema))

        def shapes(keyword: str) -> list[Shape]:
            branches = schema.get(keyword)
            return [self.shape(each, ancestors) for each in branches] if isinstance(branches, list) else []

        parts = [self._own_shape(schema, ancestors), *shapes("allOf")]
        parts += [_union(each) for each in map(shapes, ("anyOf", "oneOf")) if each]
        if isinstance(reference := schema.get("$ref"), str):
            parts.append(self.shape(self._resolve(reference), ancestors))
        if isinstance(literals := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            parts.append(_union(_TYPE_NAMES.get(type(each), "any") for each in literals))
        return reduce(_both, parts)

    def _own_shape(self, schema: dict[str, Any], ancestors: tuple[int, ...]) -> Shape:
        """Return the shape that `type` gives, or that the keywords of an object or an array imply."""
        implied = "object" if "properties" in schema else "array" if "items" in schema else "any"
        names = schema.get("type", implied)
        names = set(map(str, names if isinstance(names, list) else [names]))
        shapes: list[Shape] = [name if name in (*_SCALARS, "null") else "any" for name in names - _CONTAINERS]
        if "object" in names:
            properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
            shapes.append({name: self.shape(each, ancestors) for name, each in properties.items()})
        if "array" in names:
            first = schema["prefixItems"] if isinstance(schema.get("prefixItems"), list) else []
            rest = [] if first and schema.get("maxItems") == len(first) else [schema.get("items")]
            shapes.append([_union(self.shape(each, ancestors) for each in (*first, *rest))])
        return _union(shapes)

    def _resolve(self, reference: str) -> Any:
        """Return the target of a JSON pointer into the schema, or None for any other reference."""
        start, *steps = unquote(reference).split("/")
        target = self._root if start == "#" else None
        for step in steps:
            if isinstance(target, list):
                target = {str(index): each for index, each in enumerate(target)}
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return target


def _union(shapes: Iterable[Shape]) -> Shape:
    return reduce(_either, shapes, "null")


def _either(one: Shape, other: Shape) -> Shape:
    """Return the shape that holds the values of both. Objects get the properties of both."""
    if one == "null" or other == "null":
        return other if one == "null" else one
    if isinstance(one, dict) and isinstance(other, dict) and one and other:
        return {name: _either(one.get(name, "null"), other.get(name, "null")) for name in one | other}
    if isinstance(one, list) and isinstance(other, list):
        return [_either(one[0], other[0])]
    if one in ("integer", "number") and other in ("integer", "number"):
        return one if one == other else "number"
    return one if one == other else "any"


def _both(one: Shape, other: Shape) -> Shape:
    """Return the shape of a value to which two schemas apply."""
    if isinstance(one, dict) and isinstance(other, dict):
        return {name: _both(one.get(name, "any"), other.get(name, "any")) for name in one | other}
    if isinstance(one, list) and isinstance(other, list):
        return [_both(one[0], other[0])]
    return other if one == "any" else one
