"""This module rewrites a JSON Schema into one that llguidance can enforce.

A rewrite either narrows the schema, so that every answer is still valid, or relaxes it. The answers to a
relaxed schema are checked against the original afterwards, by `answer_checks`.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from batchgen.core.errors import Refused
from batchgen.core.json_schemas import subschemas
from batchgen.text.schema_graph import Schema

FindProblem = Callable[[Schema], str | None]  # returns the reason why llguidance rejects a schema

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_UNENFORCEABLE = (
    *(
        "uniqueItems",
        "contains",
        "minContains",
        "maxContains",
        "unevaluatedItems",
        "not",
        "if",
        "then",
        "else",
    ),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
_MAX_EXACT_INTEGER = 2**53  # llguidance reads numbers as floats
_MARGIN = 1e-12

# These are formats that Pydantic writes and llguidance does not know.
_FORMATS: dict[str, Schema] = {
    **{name: {} for name in ("path", "file-path", "directory-path", "binary", "password")},
    **{
        f"uuid{version}": {
            "pattern": f"^x{{8}}-x{{4}}-{version}x{{3}}-[89ab]x{{3}}-x{{12}}$".replace("x", "[0-9a-f]")
        }
        for version in range(1, 9)
    },
    **{
        name: {"pattern": f"^({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?$"}
        for name, letter in (("base64", "[A-Za-z0-9+/]"), ("base64url", "[A-Za-z0-9_-]"))
    },
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
# The pieces of a pattern: an escape, a class, the opening of a look-around, or any other character.
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\\\]\[])*\]|\(\?<?[=!]|.", re.DOTALL)


@dataclass
class Rewritten:
    """A schema that llguidance enforces exactly, and what the original asks for beyond it."""

    schema: Schema
    relaxed: set[str] = field(default_factory=set)  # keywords that must be checked in each answer
    unknown_formats: set[str] = field(default_factory=set)  # these are neither enforced nor checked


def rewrite(text: str, find_problem: FindProblem) -> Rewritten:
    """Return the schema with as few rewrites as llguidance needs. Raise Refused if they are not enough."""
    result = Rewritten(json.loads(text))
    _correct_numbers(result)
    problem = find_problem(result.schema)
    for rule in _RULES:
        if problem is None:
            break
        before = json.dumps(result.schema)
        for schema in subschemas(result.schema):
            rule(schema, result, find_problem)
        if json.dumps(result.schema) != before:
            problem = find_problem(result.schema)
    if problem is not None:
        raise Refused(problem)
    return result


def _correct_numbers(result: Rewritten) -> None:
    """Deal with the numeric keywords that llguidance accepts, but does not enforce exactly."""
    schemas = list(subschemas(result.schema))
    for schema in schemas:
        # A huge bound is dropped, which only works if it leaves the ordinary numbers in the range.
        low = max(_number(schema, name) or 0 for name in ("minimum", "exclusiveMinimum"))
        high = min(_number(schema, name) or 0 for name in ("maximum", "exclusiveMaximum"))
        if huge := _huge_integer([schema.get("const"), schema.get("enum"), max(low, 0), min(high, 0)]):
            raise Refused(f"{huge} would be rounded, as would any whole number beyond 2**53; use a string")
        _drop(schema, result, *(name for name in _BOUNDS if _huge_integer(_number(schema, name))))
        result.relaxed.update(_huge_bounds(schema))  # for an integer, llguidance clamps them to 64 bits
        required = schema.get("required")
        if (_number(schema, "minProperties") or 0) > 1 + (len(required) if isinstance(required, list) else 0):
            result.relaxed.add("minProperties")  # the grammar would count a repeated key twice

    # In a range such as 0 < x <= 0.5, llguidance allows the whole number that is excluded. `allOf` and `$ref`
    # can bring any two bounds together, so each exclusive bound is compared with all those of the schema.
    for sign, near, far in ((1, "Minimum", "Maximum"), (-1, "Maximum", "Minimum")):
        others = (_number(each, name) for each in schemas for name in (far.lower(), f"exclusive{far}"))
        narrow = {math.floor(sign * bound) for bound in others if bound is not None and bound % 1}
        for schema in schemas:
            bound = _number(schema, f"exclusive{near}")
            if bound is not None and sign * bound >= 0 and sign * bound in narrow:
                inside = max(sign * bound + _MARGIN, math.nextafter(sign * bound, math.inf))
                inclusive = _number(schema, near.lower())
                schema[near.lower()] = sign * (inside if inclusive is None else max(inside, sign * inclusive))


def _require_tag(schema: Schema, _result: Rewritten, _find_problem: FindProblem) -> None:
    """Pydantic leaves a tag with a default optional, which makes the branches of a tagged union overlap."""
    discriminator, required = schema.get("discriminator"), schema.get("required", [])
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if "oneOf" in schema and isinstance(tag, str) and isinstance(required, list) and tag not in required:
        schema["required"] = [*required, tag]


def _replace_format(schema: Schema, result: Rewritten, find_problem: FindProblem) -> None:
    name = schema.get("format")
    if not isinstance(name, str) or not find_problem({"type": "string", "format": name}):
        return
    del schema["format"]
    if name == "binary" and "maxLength" in schema:  # Pydantic counts bytes, and llguidance characters
        _also_require(schema, {"pattern": r"^[\x00-\x7f]*$"})
    elif name in _FORMATS:
        _also_require(schema, json.loads(json.dumps(_FORMATS[name])))
    elif schema.get("type") not in (
        "integer",
        "number",
    ):  # a format of numbers, such as int32, only annotates
        result.unknown_formats.add(name)


def _drop_keywords(schema: Schema, result: Rewritten, _find_problem: FindProblem) -> None:
    names = schema.get("propertyNames")
    if isinstance(names, dict) and not {"properties", "patternProperties"} & schema.keys():
        # This is a Python dict whose keys are an enum. A model could hardly guess them.
        definitions = result.schema.get("$defs")
        if isinstance(definitions, dict):
            names = definitions.get(str(names.get("$ref")).removeprefix("#/$defs/"), names)
        keys = names.get("enum") if isinstance(names, dict) and names.keys() <= _ENUM_KEYWORDS else None
        if isinstance(keys, list) and all(isinstance(key, str) for key in keys):
            schema["properties"] = dict.fromkeys(keys, schema.get("additionalProperties", True))
            schema["additionalProperties"] = False
            del schema["propertyNames"]
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    _drop(schema, result, *_UNENFORCEABLE, *_huge_bounds(schema))


def _relax_pattern(schema: Schema, result: Rewritten, find_problem: FindProblem) -> None:
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and find_problem({"type": "string", "pattern": pattern}):
        _drop(schema, result, "pattern")
        if not find_problem({"type": "string", "pattern": (wider := _without_lookarounds(pattern))}):
            schema["pattern"] = wider


def _relax_one_of(schema: Schema, result: Rewritten, _find_problem: FindProblem) -> None:
    """llguidance takes `oneOf` only if it can prove that no value fits two branches."""
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = schema["$ref"].replace("/oneOf/", "/anyOf/")
    if "oneOf" in schema:
        _also_require(schema, {"anyOf": schema["oneOf"]})
        _drop(schema, result, "oneOf")


def _drop_property_counts(schema: Schema, result: Rewritten, _find_problem: FindProblem) -> None:
    _drop(schema, result, "minProperties", "maxProperties")


def _drop_pattern_properties(schema: Schema, result: Rewritten, _find_problem: FindProblem) -> None:
    """llguidance takes `patternProperties` only if it can prove that no key fits two patterns."""
    if "patternProperties" in schema:
        _drop(schema, result, "patternProperties", "additionalProperties")


# These are applied in order until llguidance takes the schema, so those that lose most come last.
_RULES = (
    _require_tag,
    _replace_format,
    _drop_keywords,
    _relax_pattern,
    _relax_one_of,
    _drop_property_counts,
    _drop_pattern_properties,
)
_ENUM_KEYWORDS = {"enum", "type", "title", "description"}


def _drop(schema: Schema, result: Rewritten, *keywords: str) -> None:
    for keyword in schema.keys() & keywords:
        del schema[keyword]
        result.relaxed.add(keyword)


def _also_require(schema: Schema, more: Schema) -> None:
    """Add keywords to a schema, without replacing any that it has."""
    if schema.keys().isdisjoint(more):
        schema |= more
    elif isinstance(schema.setdefault("allOf", []), list):
        schema["allOf"].append(more)


def _without_lookarounds(pattern: str) -> str:
    """Return a pattern that matches at least the same texts. Pydantic's pattern for a Decimal looks ahead."""
    kept, depth = [], 0  # the depth of parentheses within a look-around
    for piece in _PATTERN_PIECE.findall(pattern):
        if piece.startswith("(?") or (depth and piece == "("):
            depth += 1
        elif not depth:
            kept.append(piece)
        elif piece == ")":
            depth -= 1
    return "".join(kept)


def _number(schema: Schema, keyword: str) -> float | None:
    """Return the value of a keyword if it is a number. In draft 4, an exclusive bound is marked by `true`."""
    value = schema.get(keyword)
    if value is True and keyword.startswith("exclusive"):
        return _number(schema, keyword.removeprefix("exclusive").lower())
    return value if type(value) in (int, float) else None


def _huge_bounds(schema: Schema) -> list[str]:
    return [name for name in _BOUNDS if abs(_number(schema, name) or 0) > _MAX_EXACT_INTEGER]


def _huge_integer(value: Any) -> int | None:
    """Return an integer nested anywhere in `value` that is too large for a float to hold exactly, or None."""
    if isinstance(value, list | dict):
        return next(
            filter(None, map(_huge_integer, value.values() if isinstance(value, dict) else value)), None
        )
    return value if isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER else None
