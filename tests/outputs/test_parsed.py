"""The type of `parsed` follows from the schema, and holds the answers as they were written."""

import datetime
import enum
import json
from typing import Literal

import datasets
import polars
import pyarrow as pa
import pydantic
import pytest

import batchgen
from batchgen.core import json_schemas
from batchgen.core.errors import Refused
from batchgen.core.option_files import parse_schema
from batchgen.core.records import Completion, Result
from batchgen.outputs.json_text import is_json
from batchgen.outputs.parsed import parsed_array, parsed_field
from job_helpers import command, jsonl, rows_of, run
from stand_in import StandIn


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel, extra="allow"):
    kind: Literal["dog"]
    weight: float


class Owner(pydantic.BaseModel):
    name: str
    age: int | None = None
    born: datetime.date
    colours: list[Colour]
    pet: Cat | Dog
    place: tuple[int, float]
    counts: dict[str, int]
    code: int | str
    boss: "Owner | None" = None


OWNER = {
    "name": "Åsa",
    "age": None,
    "born": "1990-01-02",
    "colours": ["red"],
    "pet": {"kind": "dog", "weight": 3},
    "place": [1, 2.5],
    "counts": {"a": 1},
    "code": "7",
    "boss": None,
}


class Echo(StandIn):
    """Answers with the prompt. One that ends in `…` counts as cut off there."""

    def answer(self, row, options):
        result = super().answer(row, options)
        if result.error:
            return result
        reason = "length" if row.prompt.endswith("…") else "stop"
        return Result(row.index, 1, (Completion(row.prompt.rstrip("…"), [1], -1.0, reason),))


def parsed(schema, *texts):
    field = parsed_field(json.dumps(schema))
    return parsed_array([Completion(text, [], 0.0, "stop") for text in texts], field).to_pylist()


def test_the_type_of_a_pydantic_class():
    kind = parsed_field(parse_schema(Owner)).type
    assert {each.name: each.type for each in kind if not is_json(each) and each.name != "boss"} == {
        "name": pa.string(),
        "age": pa.int64(),
        "born": pa.string(),
        "colours": pa.list_(pa.string()),
        "pet": pa.struct({"kind": pa.string(), "lives": pa.int64(), "weight": pa.float64()}),
        "place": pa.list_(pa.float64()),
    }
    assert [each.name for each in kind if is_json(each)] == ["counts", "code", "boss"]


def test_a_class_is_closed_unless_it_allows_extras():
    text = parse_schema(Owner)
    closed = {name: each.get("additionalProperties") for name, each in json.loads(text)["$defs"].items()}
    assert closed == {"Cat": False, "Colour": None, "Dog": True, "Owner": False}
    assert not json_schemas.notices(text)
    assert json_schemas.notices(json.dumps(Owner.model_json_schema()))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["integer", "null"]}, "1e3", 1000),
        ({"type": "integer"}, str(2**63), None),
        ({"type": "integer"}, str(2**63 - 1), 2**63 - 1),
        ({"type": "number"}, "1e999", None),
        ({"type": "string"}, r'"\ud800"', None),
        ({"enum": [1, 2.5]}, "1", 1.0),
        ({"enum": [1, "1", True]}, '"1"', '"1"'),
        ({"properties": {"a": {"type": "boolean"}}}, '{"a": true, "extra": 1}', {"a": True}),
        ({"properties": {"a": {"type": "boolean"}}}, '"no object"', None),
        (
            {"allOf": [{"properties": {"a": {"const": 1}}}, {"properties": {"b": {}}}]},
            '{"a": 1, "b": []}',
            {"a": 1, "b": "[]"},
        ),
        (
            {"$ref": "#/$defs/a~1b", "$defs": {"a/b": {"type": "array", "items": {"type": "string"}}}},
            '["x"]',
            ["x"],
        ),
        ({"type": "object"}, '{"any": 1}', '{"any": 1}'),
        ({"properties": {"a\0": {"type": "integer"}}}, r'{"a\u0000": 1}', r'{"a\u0000": 1}'),
    ],
)
def test_values(schema, text, value):
    assert [repr(each) for each in parsed(schema, text)] == [repr(value)]


def test_references_that_double_at_each_level_give_a_bounded_type():
    both = {
        f"d{at}": {"properties": {key: {"$ref": f"#/$defs/d{at + 1}"} for key in "ab"}} for at in range(40)
    }
    assert len(str(parsed_field(json.dumps({"$ref": "#/$defs/d0", "$defs": both})).type)) < 100_000


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_job_has_one_type_for_good_failed_and_cut_off_rows(format, capsys):
    name = jsonl([{"prompt": text, "parsed": 1} for text in ("", "12…", json.dumps(OWNER))])
    finished = run(name, Echo, json_schema=Owner, parse=True, format=format).finished
    stored = OWNER | {
        "pet": {"kind": "dog", "lives": None, "weight": 3.0},
        "counts": '{"a": 1}',
        "code": '"7"',
    }
    table = batchgen.read("out")
    assert table.select(["input_parsed", "parsed"]).to_pydict() == {
        "input_parsed": [1, 1, 1],
        "parsed": [None, None, stored],
    }
    assert datasets.load_dataset("out", split="train")["parsed"][:].count(stored) == 1
    assert polars.from_arrow(table)["parsed"][2] == stored
    assert finished.stats["unparsed"] == 1
    assert (command("show", "out"), command("export", "out", "a.jsonl")) == (0, 0)
    assert "parsed is null in 1 row whose answer was cut off" in capsys.readouterr().out
    with open("a.jsonl") as lines:
        assert json.loads(list(lines)[2])["parsed"] == OWNER | {"pet": stored["pet"]}


def test_without_the_option_a_column_of_that_name_is_the_users_own():
    finished = run(
        jsonl([{"prompt": "1", "parsed": None, "logprob": "x"}]), json_schema={"type": "integer"}
    ).finished
    assert rows_of()[0].items() >= {"parsed": None, "logprob": "x"}.items()
    assert not {"unparsed", "logprob"} & finished.stats.keys()


def test_an_update_adds_the_column_without_generating():
    name, schema = jsonl([{"prompt": "12"}, {"prompt": "3…"}]), {"type": "integer"}
    run(name, Echo, json_schema=schema)
    assert not run(name, Echo, json_schema=schema, parse=True, update=True).rows
    assert [row["parsed"] for row in rows_of()] == [12, None]


def test_parse_needs_one_schema():
    name = jsonl([{"prompt": "a", "own": {"json_schema": {"type": "string"}}}])
    with pytest.raises(Refused, match="--parse needs --json-schema"):
        run(name, parse=True)
    with pytest.raises(Refused, match="a row may bring its own"):
        run(name, parse=True, json_schema={"type": "integer"}, row_options="own")
