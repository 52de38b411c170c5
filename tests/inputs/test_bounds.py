"""One large or strange row costs about its own size, and harms no other."""

import json

import numpy as np
import pyarrow as pa
import pytest

from batchgen.core.options import JobOptions
from batchgen.inputs import json_values, row_sizes, text_reader
from batchgen.inputs.source import Source, identify
from input_helpers import read
from job_helpers import jsonl, parquet, write

LARGE = "x" * 30_000
TEXTS = ["a"] * 300 + [LARGE] * 200


def batches_of(name, **options):
    source = Source.scan(identify([name]), JobOptions(**options), print)
    return [chunk.batch for _, chunk in source.chunks(source.schema.names, 0, source.rows)]


def test_lines_that_each_open_a_quote_are_read_at_most_twice(monkeypatch):
    count, lines = [0], text_reader.lines

    def counted(file):
        for each in lines(file):
            count[0] += 1
            yield each

    monkeypatch.setattr(text_reader, "lines", counted)
    name = write("a.csv", "id,prompt\n" + 'a","b\n' * 1000)
    assert len(read(name).errors) == 1000
    assert count[0] < 10_000  # two passes read them twice, and each separator is tried


@pytest.mark.parametrize("cell", ['a ""line""\n' * 50, "x" * 500 + "\nmore", "more\n" + "x" * 500 + "\nend"])
def test_a_csv_cell_of_many_lines_past_the_limit_is_one_failed_row(cell, monkeypatch):
    monkeypatch.setattr(text_reader, "MAX_LINE", 100)
    found = read(write("a.csv", f'prompt\na\n"{cell}"\n"b\nb"\nc\n'))
    assert [row["prompt"] for row in found.rows] == ["a", None, "b\nb", "c"]
    assert found.errors[1].code == "too_large"
    assert f"lines 3 to {3 + cell.count(chr(10))}:" in found.errors[1].message


@pytest.mark.parametrize("last", ["c", '"c'])
def test_a_quote_that_stays_open_past_the_limit_fails_only_its_line(last, monkeypatch):
    monkeypatch.setattr(text_reader, "MAX_LINE", 100)
    found = read(write("a.csv", 'prompt\n"a\n' + "b\n" * 200 + last))
    assert [row["prompt"] for row in found.rows[:-1]] == [None] + ["b"] * 200


def test_a_carriage_return_does_not_end_a_line_that_is_too_long(monkeypatch):
    monkeypatch.setattr(text_reader, "MAX_LINE", 10)
    assert len(read(write("a.txt", "a\n" + "x" * 10 + "\rrest\nb\n")).rows) == 3


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (json.dumps('"]' * 9000), "20,000 characters"),
        (json.dumps([[]] * 2500), "4,000 values"),
        ("[" * 3000 + "]" * 3000, "100 levels"),
        ("9" * 5000, "too many digits"),
    ],
    ids=len,
)
@pytest.mark.parametrize("layout", ["[{},\n{},\n{}]", "{}\n{}\n{}"])
def test_a_json_row_past_a_limit_fails_alone(layout, item, cause, monkeypatch):
    monkeypatch.setattr(text_reader, "MAX_LINE", 20_000)
    monkeypatch.setattr(json_values, "MAX_VALUES", 4000)
    commas = "," * 5000  # in a string, these are no values
    found = read(
        write("a.json", layout.format(*(f'{{"prompt": {each}}}' for each in (1, item, f'"{commas}"'))))
    )
    assert [row["prompt"] for row in found.rows] == [1, None, commas]
    assert "a.json, line 2" in found.errors[1].message
    assert cause in found.errors[1].message


def test_a_row_with_too_many_columns_fails_alone():
    found = read(jsonl([{"prompt": "a"}, dict.fromkeys(map(str, range(10_001)))]))
    assert (found.rows, found.errors[1].code) == ([{"prompt": "a"}, {"prompt": None}], "too_large")


@pytest.mark.parametrize("is_nested", [True, False])
def test_one_row_of_many_keys_does_not_widen_the_others(is_nested):
    objects = {f"o{outer}": {f"k{inner}": 1 for inner in range(60)} for outer in range(60)}
    wide = {"prompt": "b", "small": {"a": 1}} | ({"meta": objects} if is_nested else objects)
    name = jsonl([{"prompt": "a"}] * 99 + [wide])
    found = read(name)
    assert found.rows[-1] == wide
    assert "kept as JSON text" in found.notices[0]
    [batch] = batches_of(name)
    assert batch.nbytes / 100 < (500 if is_nested else 10_000)
    assert pa.types.is_struct(batch["small"].type)


def encoded(kind):
    texts = pa.array(TEXTS)
    indices = pa.array([0] * 300 + [1] * 200)
    return {
        "plain": texts,
        "dictionary": pa.DictionaryArray.from_arrays(indices, ["a", LARGE]),
        "runs": pa.RunEndEncodedArray.from_arrays([300, 500], ["a", LARGE]),
        "views": pa.array(["a", LARGE], pa.string_view())
        .cast(pa.string())
        .take(indices)
        .cast(pa.string_view()),
        "chats": pa.array([[{"content": text}] for text in TEXTS]),
    }[kind]


@pytest.mark.parametrize("kind", ["plain", "dictionary", "runs", "views", "chats"])
def test_arrow_batches_are_bounded_by_their_decoded_size(kind, monkeypatch):
    monkeypatch.setattr(row_sizes, "CHUNK_BYTES", 100_000)
    table = pa.table({"prompt": encoded(kind)})
    with pa.ipc.new_file("a.arrow", table.schema) as writer:
        writer.write_table(table)
    batches = batches_of("a.arrow")
    assert pa.Table.from_batches(batches).to_pylist() == table.to_pylist()
    assert max(batch.nbytes for batch in batches) < 110_000
    assert len(batches) < 80


@pytest.mark.parametrize("kind", ["plain", "dictionary", "chats"])
def test_parquet_is_decoded_in_bounded_batches(kind, monkeypatch):
    monkeypatch.setattr(row_sizes, "CHUNK_BYTES", 100_000)
    table = pa.table({"prompt": encoded(kind)})
    batches = batches_of(parquet(table))
    assert pa.Table.from_batches(batches).to_pylist() == table.to_pylist()
    assert max(batch.get_total_buffer_size() for batch in batches) < 150_000  # a slice counts all it holds


def test_small_parquet_rows_still_come_in_large_batches(monkeypatch):
    sizes, of_batch = [], pa.concat_batches
    monkeypatch.setattr(pa, "concat_batches", lambda parts: sizes.extend(map(len, parts)) or of_batch(parts))
    assert len(batches_of(parquet({"prompt": np.arange(3000).astype(str)}))) == 3
    assert max(sizes) == 128


def test_exploding_a_large_row_gives_bounded_batches(monkeypatch):
    monkeypatch.setattr(row_sizes, "CHUNK_BYTES", 100_000)
    batches = batches_of(jsonl([{"text": LARGE, "items": list(range(50))}]), explode="items")
    assert pa.Table.from_batches(batches)["items"].to_pylist() == list(range(50))
    assert max(batch.nbytes for batch in batches) < 110_000
