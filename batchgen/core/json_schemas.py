"""Walks JSON Schemas, finds the objects in them that allow any key, and closes those of a Pydantic class."""

import json
from collections.abc import Iterator
from typing import Any

LITERALS = ("const", "enum", "default", "examples")  # keywords whose values are data, not schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependencies", "dependentSchemas")


def subschemas(root: Any) -> Iterator[dict[str, Any]]:
    """Yield every object that may be a schema. The caller may change each before its children are visited."""
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            yield value
            for keyword, child in value.items():
                if keyword not in LITERALS:
                    waiting += child.values() if keyword in _BY_NAME and isinstance(child, dict) else [child]


def is_model_class(value: Any) -> bool:
    """Return whether a value is a subclass of Pydantic's `BaseModel`, without importing Pydantic."""
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def schema_of_class(model: Any) -> dict[str, Any]:
    """Return a Pydantic class's schema, in which an object has only its fields unless it allows extras.

    Pydantic leaves an object open because it ignores other keys, but a model would spend its tokens on them.
    """
    schema: dict[str, Any] = model.model_json_schema()
    for each in filter(_is_open, subschemas(schema)):
        each["additionalProperties"] = False
    return schema


def notices(schema_text: str | None) -> list[str]:
    """Return a notice if a schema lists an object's properties and does not say whether others may follow."""
    if schema_text is None or not any(map(_is_open, subschemas(json.loads(schema_text)))):
        return []
    return [
        "an object in --json-schema allows keys beyond its properties, and a model may invent them until "
        '--max-tokens; add "additionalProperties": false to it, or true if you want such keys'
    ]


def _is_open(schema: dict[str, Any]) -> bool:
    says = "additionalProperties" in schema or "unevaluatedProperties" in schema
    return schema.get("type") == "object" and isinstance(schema.get("properties"), dict) and not says
