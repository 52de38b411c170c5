"""Property tests: the readers return what standard writers wrote, and never crash on arbitrary bytes."""

import csv
import io
import json
from unittest import mock

import pyarrow as pa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import input_helpers
from batchgen.core.errors import Refused
from batchgen.inputs import json_values, row_sizes
from batchgen.inputs.template import Template
from input_helpers import canonical
from job_helpers import write

seeded = settings(
    max_examples=80, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
texts = st.text(
    st.one_of(st.sampled_from('",;\t\n\r {}[]\\\u2028a1'), st.characters(codec="utf-8")), max_size=8
)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts
keys = st.sampled_from("abc")
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=5
)
objects = st.lists(st.dictionaries(keys, values, min_size=1), min_size=1, max_size=6)


def read(name, start=0):
    """Return the rows as the output would hold them, and the indices of those that failed."""
    with mock.patch.object(row_sizes, "CHUNK_ROWS", 2):
        found = input_helpers.read(name, start)
    return found.rows, list(found.errors)


@seeded
@given(
    objects,
    st.booleans(),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["utf-8", "utf-16"]),
    st.integers(0, 6),
)
def test_json_lines_round_trip_from_any_row(rows, ascii_only, end, encoding, start):
    text = end.join(json.dumps(row, ensure_ascii=ascii_only) for row in rows)
    found, failed = read(write("a.jsonl", text.encode(encoding)), start)
    assert (canonical(found), failed) == (canonical(rows[start:]), [])


@seeded
@given(
    objects | st.lists(st.floats(allow_nan=False) | texts, min_size=1),
    st.sampled_from([None, 1]),
    st.integers(1, 40),
)
def test_a_json_array_round_trips_wherever_its_blocks_end(items, indent, block):
    with mock.patch.object(json_values, "BLOCK", block):
        document = json_values.JsonStream(None, io.StringIO(json.dumps(items, indent=indent)))
        assert [item.value for item in document.items()] == items


@seeded
@given(objects, st.data())
def test_a_line_that_is_cut_short_harms_no_other(rows, data):
    rows = [{"a": 1}, *rows]
    lines = [json.dumps(row) for row in rows]
    place = data.draw(st.integers(0, len(rows) - 1))
    lines[place] = lines[place][: data.draw(st.integers(1, len(lines[place]) - 1))]
    found, failed = read(write("a.jsonl", "\n".join(lines)))
    assert failed == [place]
    assert canonical(found) == canonical([*rows[:place], {}, *rows[place + 1 :]])


@seeded
@given(
    st.lists(st.tuples(texts, texts), max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([("prompt", "note"), ("first", "second")]),
)
def test_csv_round_trips(cells, separator, quoting, header):
    rows = [{"id": at, header[0]: f"{one}.", header[1]: f"{two}."} for at, (one, two) in enumerate(cells)]
    text = io.StringIO()
    writer = csv.DictWriter(text, ["id", *header], delimiter=separator, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert read(write("a.csv", text.getvalue())) == (rows, [])


@seeded
@given(
    st.lists(
        st.from_regex(r"-?[0-9]{1,20}(\.[0-9]{1,3})?(e[+-]?[0-9]{1,2})?", fullmatch=True),
        min_size=1,
        max_size=3,
    )
)
def test_a_csv_number_keeps_its_value_and_its_digits(cells):
    rows, _ = read(write("a.csv", "prompt,x\n" + "".join(f"a,{cell}\n" for cell in cells)))
    for cell, row in zip(cells, rows, strict=True):
        assert str(row["x"]) == cell or row["x"] == int(cell)


pieces = [
    b"{",
    b"}",
    b"[",
    b"]",
    b'"',
    b",",
    b";",
    b":",
    b"\n",
    b"\r",
    b"\t",
    b"\x00",
    b"\xff",
    b"\xfe",
    b"1",
    b" ",
    b"prompt",
    b"\\ud800",
    b'{"a":1}',
]


@settings(seeded, max_examples=400)
@given(
    st.lists(st.sampled_from(pieces), max_size=14).map(b"".join),
    st.sampled_from(["jsonl", "json", "csv", "tsv", "txt"]),
)
def test_any_bytes_are_read_or_refused(content, suffix):
    try:
        rows, failed = read(write(f"a.{suffix}", content))
    except Refused as refusal:
        assert f"a.{suffix}" in str(refusal)
        assert refusal.__cause__ is None or isinstance(refusal.__cause__, UnicodeError)  # not a caught bug
    else:
        assert all(index < len(rows) for index in failed)


@seeded
@given(
    st.lists(st.sampled_from(['{"k": ', "}", "{}", " ", '{"a"}', "{2,3}", "{ x }", "%s", "\\1"])),
    texts,
    st.data(),
)
def test_a_template_changes_only_its_fields(literals, value, data):
    place = data.draw(st.integers(0, len(literals)))
    before, after = "".join(literals[:place]), "".join(literals[place:])
    template = Template(before + "{text}" + after, pa.schema({"text": pa.string()}))
    assert template.fill({"text": value + "{text}"}) == before + value + "{text}" + after
