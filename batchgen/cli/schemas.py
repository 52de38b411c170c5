"""Writes schemas/ from the code: `python -m batchgen.cli.schemas FOLDER`."""

import json
import sys
import types
import typing
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pyarrow as pa

from batchgen.core.option_parsing import declared, default_of
from batchgen.core.options import GROUPS
from batchgen.outputs.columns import COMPLETION_FIELDS, result_schema
from batchgen.outputs.manifest import FORMAT_VERSION, Manifest

Schema = dict[str, Any]
_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_SCALARS = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    pa.Schema: "string",
}
_NULLABLE = (
    "completion",
    "error",
    "error_code",
    "stop",
    "score",
    "token_logprobs",
    "top_logprobs",
    "reasoning",
    "choices",
    "tool_calls",
)


def generate() -> dict[str, str]:
    """Return the text of each schema file, by its name."""
    schemas = {
        "job": {"title": "A batchgen job file", **_job_file()},
        "manifest": {"title": f"batchgen's _job.json, format version {FORMAT_VERSION}", **_of_type(Manifest)},
        "shard": {"title": "A row of a batchgen shard, which also has the input's columns", **_shard_row()},
    }
    return {
        f"{name}.schema.json": json.dumps({"$schema": _DIALECT, **schema}, indent=2) + "\n"
        for name, schema in schemas.items()
    }


def _of_type(kind: Any) -> Schema:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return {"description": arguments[1], **_of_type(arguments[0])}
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin in (types.UnionType, typing.Union):
        return {"anyOf": [_of_type(each) for each in arguments]}
    if origin in (list, tuple):
        return {"type": "array", "items": _of_type(arguments[0])}
    if origin in (dict, Mapping):
        return {"type": "object", "additionalProperties": _of_type(arguments[1])}
    if is_dataclass(kind):
        return {
            "type": "object",
            "properties": {each.name: _of_type(each.type) for each in fields(kind)},
            "required": [
                each.name for each in fields(kind) if each.default is MISSING is each.default_factory
            ],
        }
    return {} if kind is Any else {"type": _SCALARS[kind]}


def _job_file() -> Schema:
    inputs = {"description": "Files, folders, globs or URLs, relative to this file.", **_one_or_many()}
    properties = {"inputs": inputs}
    for group in GROUPS:
        for name, (kind, about) in declared(group).items():
            schema: Schema = {"description": about.help}
            if about.in_job_file:
                schema["type"] = list(about.in_job_file)
            else:
                schema |= _one_or_many() if typing.get_origin(kind) is tuple else _of_type(kind)
                if about.parse and kind is not str:
                    schema["type"] = [schema["type"], "string"]
            if "true" in schema.get("enum", ()):
                schema["enum"] += [True, False]
            bounds = {
                "minimum": about.minimum,
                "exclusiveMinimum": about.exclusive_minimum,
                "maximum": about.maximum,
            }
            schema |= {word: bound for word, bound in bounds.items() if bound is not None}
            default = default_of(group, name)
            if default not in (None, (), {}) and not about.from_model:
                schema["default"] = default
            properties[name] = schema
            if "_" in name:
                properties[name.replace("_", "-")] = {"$ref": f"#/properties/{name}"}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _one_or_many() -> Schema:
    return {"type": ["string", "array"], "items": {"type": "string"}}


def _shard_row() -> Schema:
    features = {needs for _, needs in COMPLETION_FIELDS.values() if needs}
    row = _of_arrow(pa.struct(list(result_schema({*features, "choices", "text"}))))
    row["properties"]["parsed"] = {"description": "With --parse. Its type follows from --json-schema."}
    row["required"] = result_schema(()).names
    completion = row["properties"]["completions"]["items"]
    for name in ("logprob", "tokens", "bytes"):
        row["properties"][name]["type"] = [row["properties"][name]["type"], "null"]
    completion["required"] = [name for name, (_, needs) in COMPLETION_FIELDS.items() if needs is None]
    return row


def _of_arrow(kind: pa.DataType) -> Schema:
    if pa.types.is_struct(kind):
        properties = {each.name: _of_arrow(each.type) for each in kind}
        for name in properties.keys() & _NULLABLE:
            properties[name]["type"] = [properties[name]["type"], "null"]
        return {"type": "object", "properties": properties, "required": list(properties)}
    if pa.types.is_list(kind):
        return {"type": "array", "items": _of_arrow(kind.value_type)}
    word = "integer" if pa.types.is_integer(kind) else "number" if pa.types.is_floating(kind) else "string"
    return {"type": "boolean" if pa.types.is_boolean(kind) else word, "x-arrow-type": str(kind)}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m batchgen.cli.schemas FOLDER")
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for file_name, text in generate().items():
        Path(sys.argv[1], file_name).write_text(text)
