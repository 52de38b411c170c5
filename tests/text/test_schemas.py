"""Schemas that llguidance does not take as they are run all the same, and no invalid answer gets through."""

import decimal
import enum
import ipaddress
import json
import logging
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

import batchgen
from api_helpers import jsonl, rows_of


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    lives: Literal[9] = 9


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Colour(enum.StrEnum):
    RED, BLUE = "red", "blue"


class Tree(BaseModel, extra="forbid"):
    children: list["Tree"] = Field([], max_length=1)


class Chain(BaseModel, extra="forbid"):
    links: list[Annotated["Chain", Field(description="The next link.")]] = Field([], max_length=1)


def short(kind):
    return Annotated[kind, Field(max_length=2)]


# The answers of a random model to each of these must be accepted by Pydantic itself.
TYPES = {
    "tagged union with defaults": Annotated[Cat | Dog, Field(discriminator="kind")],
    "optional tagged union": Annotated[Cat | Dog, Field(discriminator="kind")] | None,
    "set": short(set[Literal[1, 2]]),
    "frozenset of enums": short(frozenset[Colour]),
    "Path": Path,
    "bytes": short(bytes),
    "SecretStr": short(pydantic.SecretStr),
    "UUID4": pydantic.UUID4,
    "Decimal": Annotated[decimal.Decimal, Field(max_digits=4, decimal_places=2, ge=0, le=99, multiple_of=1)],
    "dict with enum keys": dict[Colour, bool],
    "narrow range": Annotated[float, Field(gt=0, le=0.5)],
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "IPvAnyAddress": pydantic.IPvAnyAddress,
    "IPv4Address": ipaddress.IPv4Address,
    "UUID": uuid.UUID,
    "tuple": tuple[bool, Colour],
    "recursive": Tree,
    "recursive with a description": Chain,
    "Any": short(list[Any]),
}


def samples(generator, schema, rows=8, **options):
    return generator.generate(["a"] * rows, json_schema=schema, temperature=20, seed=0, **options)


@pytest.mark.parametrize("name", TYPES)
def test_pydantic_accepts_the_answers_to_its_schemas(generator, name):
    adapter = pydantic.TypeAdapter(TYPES[name])
    results = samples(generator, adapter.json_schema(), max_tokens=60)
    assert {each.error_code for each in results} <= {None, "invalid_answer"}
    finished = [
        each.completion for each in results if not each.error and each.completions[0].finish_reason == "stop"
    ]
    assert finished or name == "Path"  # a random model hardly ever ends a string
    for text in finished:
        adapter.validate_json(text)


DIGIT = {"enum": [1, 2, 3]}
PAIR = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 2, "uniqueItems": True}),
        (
            "contains",
            {"type": "array", "items": DIGIT, "minItems": 1, "maxItems": 2, "contains": {"const": 1}},
        ),
        ("not", DIGIT | {"not": {"const": 2}}),
        ("const", DIGIT | {"if": {"minimum": 2}, "then": {"const": 3}}),
        ("oneOf", {"oneOf": [{"anyOf": [{"const": 1}, {"$ref": "#/oneOf/1"}]}, {"enum": [2, 3]}]}),
        ("dependentRequired", PAIR | {"dependentRequired": {"a": ["b"]}}),
        ("minProperties", PAIR | {"minProperties": 2}),
        ("pattern", {"type": "string", "pattern": "^(?!(a|[)b]))[a-d]$"}),
    ],
)
def test_a_rule_that_cannot_be_enforced_fails_the_rows_that_break_it(generator, keyword, schema):
    results = samples(generator, schema, rows=40)
    assert {each.error_code for each in results} == {None, "invalid_answer"}
    for each in results:
        if each.error:
            assert f"the schema's {keyword}" in each.error
            answer = json.loads(each.error.split(": ", 1)[1])
        else:
            answer = json.loads(each.completion)
        assert jsonschema.Draft202012Validator(schema).is_valid(answer) == (each.error is None)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("joined_by", ["nothing", "allOf", "$ref", "properties"])
def test_an_excluded_bound_is_never_the_answer(generator, joined_by, sign):
    near, far = (
        ({"exclusiveMinimum": 3}, {"maximum": 3.5})
        if sign > 0
        else ({"exclusiveMaximum": -3}, {"minimum": -3.5})
    )
    near["type"] = "number"
    closed = {"type": "object", "required": ["x"], "additionalProperties": False}
    schema = {
        "nothing": near | far,
        "allOf": {"allOf": [near, far]},
        "$ref": {"$defs": {"far": far}, "$ref": "#/$defs/far", **near},
        "properties": {"allOf": [closed | {"properties": {"x": each}} for each in (near, far)]},
    }[joined_by]
    results = samples(generator, schema, rows=30, max_tokens=12)
    finished = [each.completion for each in results if each.completions[0].finish_reason == "stop"]
    assert finished
    for text in finished:
        jsonschema.validate(json.loads(text), schema)


def test_what_is_not_enforced_is_said_once_and_a_cut_answer_is_not_checked(tiny_model, caplog):
    schema = {
        "type": "array",
        "items": {"type": "string", "format": "isbn"},
        "minItems": 9,
        "uniqueItems": True,
    }
    with caplog.at_level(logging.INFO, "batchgen"):
        batchgen.run(
            jsonl([{"prompt": "a"}] * 3), model=tiny_model, json_schema=schema, max_tokens=4, output="out"
        )
    assert [
        sum(word in line for line in caplog.messages if "schema's" in line) for word in ("unique", "isbn")
    ] == [1, 1]
    assert [row["completions"][0]["finish_reason"] for row in rows_of()] == ["length"] * 3


def test_a_reference_outside_the_schema_is_never_followed(generator):
    Path("other.json").write_text("false")
    [result] = samples(
        generator, {"const": 1, "not": {"$ref": Path("other.json").resolve().as_uri()}}, rows=1
    )
    assert "cannot be checked" in result.error
