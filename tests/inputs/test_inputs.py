"""Every kind of input, saved in every way, gives the rows that a clean file gives."""

import codecs
import gzip
import json
import os
import random
import zipfile
from functools import partial

import fsspec
import pyarrow as pa
import pytest

from batchgen.core.errors import Refused, Stopped
from batchgen.core.option_files import parse_entries, parse_schema
from batchgen.core.options import JobOptions
from batchgen.inputs import row_sizes, source, text_reader
from job_helpers import jsonl, parquet, rows_of, run, table_of, write
from stand_in import StandIn

gzipped = partial(gzip.compress, mtime=0)  # a time would differ between the test ids of two workers

ROWS = [
    {"id": 1, "prompt": 'Say "hi", José'},
    {"id": 2, "prompt": "a;b\u2028c 🙂"},
    {"id": 3, "prompt": "third"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt\n1,"Say ""hi"", José"\n2,a;b\u2028c 🙂\n3,third\n'
SEMICOLONS = 'id;prompt\n1;"Say ""hi"", José"\n2;"a;b\u2028c 🙂"\n3;third\n'
TABS = 'id\tprompt\n1\tSay "hi", José\n2\ta;b\u2028c 🙂\n3\tthird\n'


def as_ipc(new, table):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema) as writer:
        writer.write_table(table, 2)
    return sink.getvalue().to_pybytes()


def inputs_of(folder="out"):
    table = table_of(folder)
    return table.select(table.column_names[: table.column_names.index("row_index")]).to_pylist()


def errors_of():
    return {row["row_index"]: row["error"] for row in rows_of() if row["error"]}


SAVED = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16-be unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32-be": lambda text: codecs.BOM_UTF32_BE + text.encode("utf-32-be"),
    "utf-32 unmarked": lambda text: text.encode("utf-32-le"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzipped(text[:9].encode()) + gzipped(text[9:].encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("name", "text"), [("a.jsonl", JSONL), ("a.csv", CSV), ("a.json", json.dumps(ROWS, indent=2))]
)
def test_a_text_file_saved_another_way(name, text, saved):
    suffix = {"gzip": ".gz", "zstd": ".zst"}.get(saved, "")
    run(write(name + suffix, SAVED[saved](text)))
    assert inputs_of() == ROWS
    assert not errors_of()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_file_that_an_option_names_may_be_in_any_unicode_encoding(encoding):
    assert parse_entries(write("a.txt", "sí\r\n🙂\r\n".encode(encoding))).texts == ("sí", "🙂")
    assert json.loads(parse_schema(write("a.json", '{"const": "sí"}'.encode(encoding)))) == {"const": "sí"}


FORMS = {
    "a.tsv": TABS,
    "tabs.csv": TABS,
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Prompts for May\n\n" + CSV,
    "padded title.csv": "Prompts,\n,\n" + CSV,
    "title with comma.csv": "Prompts, May\n\n" + SEMICOLONS,
    "comments.csv": "# Exported: 1 May, 9:00\n# By: me\n" + CSV,
    "header spaces.csv": CSV.replace("id,prompt", " id ,prompt "),
    "spaces.csv": 'id, prompt\n1, "Say ""hi"", José"\n2, a;b\u2028c 🙂\n3, third\n',
    "last separator.csv": CSV.replace("\n", ",\n") + ",,\n,,\n",
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "one a line.json": "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]",
    "last comma.json": json.dumps(ROWS)[:-1] + ",]",
    "joined.jsonl": JSONL.replace("\n{", "\n\ufeff{"),
    "no suffix": JSONL,
    "UPPER.JSONL": JSONL,
    "odd [name].jsonl": JSONL,
    "file.arrow": as_ipc(pa.ipc.new_file, pa.Table.from_pylist(ROWS)),
    "stream.arrow": as_ipc(pa.ipc.new_stream, pa.Table.from_pylist(ROWS)),
}


@pytest.mark.parametrize("name", FORMS)
def test_another_form_of_the_same_table(name):
    watch = run(write(name, FORMS[name]))
    assert inputs_of() == ROWS
    assert watch.prompts == [row["prompt"] for row in ROWS]
    assert watch.said("is skipped") == ("title" in name or "comments" in name)


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.txt", "one, two\r\n\r\n  {three}\n", ["one, two", "  {three}"]),
        ("a.csv", "PROMPT\nHello, you\nWell, now; go\n", ["Hello, you", "Well, now; go"]),
        ("a.csv", 'review\nGood, very\nBad\n"Two\nlines"\n""\n', ["Good, very", "Bad", "Two\nlines", ""]),
        ("a.csv", "My list\n\nprompt\nHello, you\nBye, now\n", ["Hello, you", "Bye, now"]),
        ("a.csv", ",prompt\n0,007\n1,12\n", ["007", "12"]),
        ("a.csv", "Who,,What\nid,name,Question\n1,a,b\n", ["b"]),
        ("a.tsv", 'id\tprompt\n1\t"Hi" he said\n2\t"open\n3\tlast\n', ['"Hi" he said', '"open', "last"]),
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.jsonl", '"a"\n"b"\n', ["a", "b"]),
        ("a.jsonl", "[1, 2]\n[3]\n", [[1, 2], [3]]),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": [1, 2]}\n{"prompt": 3}\n{}', ["a", [1, 2], 3, None]),
        ("a.csv", "id,prompt\n", []),
    ],
)
def test_prompts_of(name, text, prompts):
    assert run(write(name, text)).prompts == prompts
    assert len(rows_of()) == len(prompts)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b"42", "not a JSON object"),
        (b"[1, 2]", "not a JSON object"),
        (b'{"prompt": "a\\ud800"}', "not valid Unicode"),
        (b'{"prompt": "a", "\\udfff": {"note": ["\\ud800"]}}', "not valid Unicode"),
        (b'{"prompt": "caf\xe9"}', "save it as UTF-8"),
        (b'{"prompt": ' + b"9" * 5000 + b"}", "too many digits"),
        (b'{"prompt": ' + b"[" * 150 + b"]" * 150 + b"}", "limit of 100 levels"),
        (b'{"prompt": ' + b"[" * 100_000, "limit of 100 levels"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_one_malformed_json_line_is_one_error_row(line, cause, place):
    good = [b'{"prompt": "a"}', b'{"prompt": "\\ud83d\\ude42"}']
    watch = run(write("a.jsonl", b"\n" + b"\n".join([*good[:place], line, *good[place:]])))
    [(row, error)] = errors_of().items()
    assert row == place
    assert f"a.jsonl, line {place + 2}: " in error
    assert cause in error
    assert [prompt for prompt in watch.prompts if prompt != "malformed"] == ["a", "🙂"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"2,b,extra", "3 fields"),
        (b"2", "1 field where"),
        (b'2,"open', "quote"),
        (b'2,"a"b', "quote"),
        (b"2,caf\xe9", "UTF-8"),
    ],
)
def test_one_malformed_csv_line_is_one_error_row(line, cause):
    watch = run(write("a.csv", b'id,prompt\n1,"a\na"\n' + line + b'\n3,c\n4,"d"\n'))
    assert watch.prompts == ["a\na", "malformed", "c", "d"]
    assert "a.csv, line 4: " in errors_of()[1]
    assert cause in errors_of()[1]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.jsonl", '"a"\n"{}"\n"b"\n'), ("a.txt", "a\n{}\nb"), ("a.csv", "prompt\na\n{}\nb\n")],
)
def test_a_long_line_is_read_and_one_past_the_limit_is_an_error(name, text, monkeypatch):
    long = "x" * 3_000_000
    assert run(write(name, text.format(long))).prompts == ["a", long, "b"]
    monkeypatch.setattr(text_reader, "MAX_LINE", 100_000)
    assert run(name, overwrite=True).prompts == ["a", "too_large", "b"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", '[{"prompt": "a"},\n{"prompt": b}]', "a.json, line 2: not valid JSON"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "closing bracket"),
        ("a.jsonl", "", "empty"),
        ("a.jsonl", "just words\nand more\n", "no row can be read; a.jsonl, line 1"),
        ("a.parquet", "PAR1 and no more", "cannot read a.parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("a.jsonl.gz", gzipped(JSONL.encode() * 9)[:-20], "cannot read a.jsonl.gz"),
        ("a.xlsx", b"PK\x03\x04", "save its table as CSV"),
        ("a.dat", "words", "cannot tell what kind"),
        ("a.csv", "What is it?\nWhy so?\n", "--column"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(name, content, words):
    with pytest.raises(Refused, match=words):
        run(write(name, content))
    assert not os.path.exists("out")


def test_a_pipe_is_refused():
    os.mkfifo("a.jsonl")
    with pytest.raises(Refused, match="not a regular file"):
        run("a.jsonl")


def test_types_come_from_the_whole_file_and_values_are_unchanged():
    early = {
        "prompt": "a",
        "late": None,
        "list": [],
        "mixed": 1,
        "date": "2024-01-02",
        "x": 1,
        "id": 2**62,
        "o": {"a": 1},
    }
    last = {
        **early,
        "late": "s",
        "list": [1],
        "mixed": "1",
        "x": 0.5,
        "id": 0.5,
        "o": {"b": "c"},
        "new": True,
        "none": {},
    }
    run(jsonl([early] * 3000 + [last]))
    first, *_, final = inputs_of()
    assert first == {
        **early,
        "mixed": "1",
        "id": str(2**62),
        "o": {"a": 1, "b": None},
        "new": None,
        "none": None,
    }
    assert final == {**last, "mixed": '"1"', "id": "0.5", "o": {"a": None, "b": "c"}, "none": "{}"}


def test_a_csv_cell_is_a_number_only_if_nothing_is_lost():
    run(
        write(
            "a.csv",
            "prompt,zip,n,x,price,big,na\na,007,1,0.5,1.50,1e5,NA\nb,12,,2,2.5,99999999999999999999,\n",
        )
    )
    assert [list(row.values())[1:] for row in inputs_of()] == [
        ["007", 1, 0.5, "1.50", "1e5", "NA"],
        ["12", None, 2, "2.5", "99999999999999999999", ""],
    ]


def test_files_are_counted_in_the_order_given_and_their_columns_joined():
    names = [
        write("z.csv", "Prompt ,id,code\na,1,12\n"),
        jsonl([{"prompt": "b", "ID": 2, "code": "x", "extra": [1]}]),
        parquet({"prompt": ["c"], "id": pa.array([3], pa.int8())}),
    ]
    assert run(names).prompts == ["a", "b", "c"]
    assert [list(row.values()) for row in inputs_of()] == [
        ["a", 1, "12", None],
        ["b", 2, "x", [1]],
        ["c", 3, None, None],
    ]


@pytest.mark.parametrize(
    ("first", "second", "joined"),
    [
        (1, 0.5, [1.0, 0.5]),
        (2**60 + 1, 0.5, [str(2**60 + 1), "0.5"]),
        (1, "1", ["1", '"1"']),
        ("a", b"a", ['"a"', '"YQ=="']),
        ({"a": 1}, {"b": 2}, [{"a": 1, "b": None}, {"a": None, "b": 2}]),
        (None, [1], [None, [1]]),
    ],
)
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_column_whose_type_differs_between_files(first, second, joined, kind):
    row = {"prompt": "a", "x": first}
    name = jsonl([row]) if kind == "jsonl" else parquet(pa.Table.from_pylist([row]))
    run([name, parquet({"prompt": ["b"], "x": [second]}, "b.parquet")])
    assert table_of()["x"].to_pylist() == joined


def test_folders_and_globs():
    for name in (
        "d/b.jsonl",
        "d/a.jsonl",
        "d/sub/c.jsonl",
        "d/.hidden.jsonl",
        "d/_meta.json",
        "d/README.txt",
    ):
        jsonl([{"prompt": name}], name)
    assert run("d/*.jsonl", output="globbed").prompts == ["d/a.jsonl", "d/b.jsonl"]
    assert run("d", output="d/out").prompts == ["d/a.jsonl", "d/b.jsonl", "d/sub/c.jsonl"]
    assert run("d", output="d/out").said("already finished")
    with pytest.raises(Refused, match="no file matches"):
        run("d/*.csv")


def test_urls(tmp_path):
    memory = fsspec.filesystem("memory")
    root = f"memory://{tmp_path.name}"
    memory.pipe(f"{root}/a.jsonl.gz", gzipped(JSONL.encode()))
    memory.put(parquet(pa.Table.from_pylist(ROWS)), f"{root}/b.parquet")
    for at, url in enumerate([root, f"{root}/*.*"]):
        run(url, output=f"out{at}")
        assert inputs_of(f"out{at}") == ROWS * 2
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
    run(f"zip://a.csv::file://{tmp_path}/a.zip")
    assert inputs_of() == ROWS


def test_a_saved_dataset():
    import datasets

    dataset = datasets.Dataset.from_list(ROWS)
    dataset.save_to_disk("saved", num_shards=2)
    run("saved")
    assert inputs_of() == ROWS
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk("splits")
    with pytest.raises(Refused, match="splits train, test"):
        run("splits")


def test_one_jobs_output_feeds_the_next_in_input_order(small_shards):
    prompts = [f"p{at}" if at != 70 else "" for at in range(120)]
    run(parquet({"prompt": prompts}), output="first", n=2)
    watch = run("first", explode="completions", template="Judge {prompt}: {completions.text}", limit=200)
    expected = [
        (row["row_index"], each and f"Judge {row['prompt']}: {each['text']}")
        for row in rows_of("first")
        for each in row["completions"] or [None]
    ][:200]
    assert watch.prompts == [prompt or "empty" for _, prompt in expected]
    assert table_of()["input_row_index"].to_pylist() == [index for index, _ in expected]
    assert len(run("first", explode="completions", template="Judge {prompt}: {completions.text}").rows) == 39


def test_an_unfinished_job_is_refused_as_input(small_shards):
    run(parquet({"prompt": ["a"] * 60}), output="first")
    os.unlink("first/data/000001-00000.arrow")
    with pytest.raises(Refused, match="finish it first"):
        run("first")


def test_explode_needs_a_list():
    with pytest.raises(Refused, match="column of lists"):
        run(jsonl(ROWS), explode="id")


def test_a_parquet_string_that_is_not_utf8_is_one_error_row():
    column = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    assert run(parquet({"prompt": column})).prompts == ["a", "malformed", "c"]


def test_large_rows_come_in_small_chunks(monkeypatch):
    monkeypatch.setattr(row_sizes, "CHUNK_BYTES", 10_000)
    rows = [{"prompt": random.Random(at).randbytes(1000).hex()} for at in range(40)]
    table = pa.Table.from_pylist(rows)
    for name in (jsonl(rows), parquet(table), write("a.arrow", as_ipc(pa.ipc.new_file, table))):
        read = source.Source.scan(source.identify([name]), JobOptions(), print)
        sizes = [len(chunk) for _, chunk in read.chunks(["prompt"], 0, 40)]
        assert sum(sizes) == 40
        assert max(sizes) <= 5


@pytest.mark.parametrize(
    "change", [lambda: os.unlink("b.jsonl"), lambda: jsonl([{"prompt": "c"}], "b.jsonl")]
)
def test_an_input_that_changes_in_mid_run_stops_the_job(change):
    class ChangesTheInput(StandIn):
        def load(self):
            super().load()
            change()

    with pytest.raises(Stopped, match=r"b\.jsonl"):
        run([jsonl([{"prompt": "a"}]), jsonl([{"prompt": "b"}], "b.jsonl")], ChangesTheInput)
    assert "c" not in table_of()["prompt"].to_pylist()
