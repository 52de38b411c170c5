"""A file that could be split into rows in several ways is read rightly, or a notice names the doubt."""

import csv
import io
import json
import os

import pytest

from batchgen.core.errors import Refused
from input_helpers import read
from job_helpers import jsonl, rows_of, run, write

FIVE = ['"One', "two", 'three"', "four", "five"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "user", "content": "Anyone?"}]


def tsv(texts):
    return write("a.tsv", "id\tprompt\n" + "".join(f"{at}\t{text}\n" for at, text in enumerate(texts)))


def prompts_of(found):
    assert not found.errors
    return [row["prompt"] for row in found.rows]


def test_quotes_that_would_join_rows_of_a_tsv_are_text():
    watch = run(tsv(FIVE))
    assert watch.prompts == FIVE
    assert watch.said("on line 2, are read as part of the text; if they enclose cells, pass --quoting csv")
    assert prompts_of(read("a.tsv", quoting="csv")) == ["One\n1\ttwo\n2\tthree", "four", "five"]


@pytest.mark.parametrize("proof", ['"Yes," he said', 'a 5" disk', '"open'])
def test_one_quote_that_no_writer_would_leave_makes_all_quotes_text(proof):
    texts = ['"Wholly quoted."', *["plain"] * 300, proof]
    found = read(tsv(texts))
    assert (prompts_of(found), found.notices) == (texts, [])


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("text", ['Say "hi"', "two\nlines", "a\ttab"])
def test_a_tsv_that_python_quoted(text, quoting):
    written = io.StringIO()
    csv.writer(written, "excel-tab", quoting=quoting).writerows([["id", "prompt"], [1, text], [2, "b"]])
    found = read(write("a.tsv", written.getvalue()))
    assert (prompts_of(found), found.notices) == ([text, "b"], [])


def test_a_tsv_of_one_column_names_its_doubt():
    name = write("a.tsv", "\n".join(["prompt", *FIVE]))
    [notice] = read(name).notices
    assert "line 2" in notice
    assert "pass --quoting none" in notice
    assert run(name, quoting="none").prompts == FIVE


def test_a_tsv_line_of_only_quotes_is_not_dropped_in_silence():
    [notice] = read(write("a.tsv", 'id\tprompt\n\t""\n1\ta\n')).notices
    assert "on line 2, are read as enclosing cells" in notice


def test_a_job_keeps_the_layout_that_it_began_with(monkeypatch):
    run(tsv(FIVE), limit=1)
    monkeypatch.delattr("batchgen.inputs.csv_layout.find_layout")
    assert run("a.tsv").prompts == FIVE[1:]
    with pytest.raises(Refused, match="--quoting"):
        run("a.tsv", quoting="csv")


@pytest.mark.parametrize("separator", ";,|\t\x1f")
@pytest.mark.parametrize(("header", "options"), [("sentence", {}), ("My text", {"column": "my text"})])
def test_a_csv_of_one_column_whose_lines_all_have_a_separator(header, options, separator):
    lines = [f"{one}{separator} {two}" for one, two in [("tea", "coffee"), ("cat", "dog"), ("up", "down")]]
    assert run(write("a.csv", "\n".join([header, *lines])), **options).prompts == lines


@pytest.mark.parametrize(
    ("table", "options"),
    [("name,review\na,b\n", {"column": "review"}), ("name,prompt\na,b\n", {}), ("id,review\n1,b\n", {})],
)
def test_a_title_of_one_word_is_still_skipped_above_a_real_header(table, options):
    assert [list(row.values())[1] for row in read(write("a.csv", "Reviews\n" + table), **options).rows] == [
        "b"
    ]


def test_a_csv_without_a_header():
    name = write("a.csv", "Hello\nWhy is the sky blue, then?\n")
    assert run(name).said(
        "line 1 is taken as the header, with the columns 'Hello'; if it is a row, pass --no-"
    )
    assert run(name, header=False, overwrite=True).prompts == ["Hello", "Why is the sky blue, then?"]
    assert read(write("b.csv", '1;"a;b"\n2;c\n'), header=False).rows == [
        {"column_1": 1, "column_2": "a;b"},
        {"column_1": 2, "column_2": "c"},
    ]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("prompt", [CHAT, CHAT * 5000, [1, 2], [1] * 100_000], ids=len)
def test_json_lines_of_lists(prompt, count):
    assert prompts_of(read(jsonl([prompt] * count))) == [prompt] * count


def test_indented_chats_are_whole_unless_a_column_of_the_messages_is_asked_for():
    name = write("a.json", json.dumps(CHAT, indent=1) * 2)
    assert prompts_of(read(name)) == [CHAT, CHAT]
    assert read(name, column="content").rows == CHAT * 2


def test_a_first_line_of_a_list_that_is_cut_short_fails_alone():
    found = read(write("a.jsonl", json.dumps(CHAT)[:20] + f"\n{json.dumps(CHAT)}" * 2))
    assert (list(found.errors), [row["prompt"] for row in found.rows]) == ([0], [None, CHAT, CHAT])


def test_one_line_of_strings_is_rows_with_a_notice_or_else_turns():
    found = read(jsonl([["a", "b"]]))
    assert prompts_of(found) == ["a", "b"]
    assert "each of its items is a row" in found.notices[0]
    assert prompts_of(read("in.jsonl", turns="prompt")) == [["a", "b"]]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_object_that_wraps_its_rows(indent):
    name = write(
        "a.json", json.dumps({"version": 1, "data": [{"prompt": "a"}, {"prompt": "b"}]}, indent=indent)
    )
    watch = run(name)
    assert watch.prompts == ["a", "b"]
    assert watch.said("the rows are the items of 'data'")
    assert run(name, explode="data", column="data.prompt", overwrite=True).prompts == ["a", "b"]
    assert [row["version"] for row in rows_of()] == [1, 1]


def test_an_object_with_a_prompt_or_with_two_lists_is_one_row():
    row = {"examples": [{"x": 1}], "prompt": "a"}
    assert read(write("a.json", json.dumps(row))).rows == [row]
    name = write("a.json", json.dumps({"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}))
    assert "pass --explode" in read(name).notices[0]
    assert run(name, explode="test", column="test.prompt").prompts == ["b"]


def test_a_nul_in_a_key_fails_at_most_its_row():
    watch = run(jsonl([{"prompt": "a", "x\0y": 1, "x\0z": 2}, {"prompt": "b", "meta": {"x\0y": 1}}]))
    assert watch.prompts == ["malformed", "b"]
    assert json.loads(rows_of()[1]["meta"]) == {"x\0y": 1}


@pytest.mark.parametrize("pattern", ["d/**", "d/**/*", "d/**/*.jsonl", "**/*.jsonl", "d/*"])
def test_a_glob_gives_each_file_once(pattern):
    names = ["d/a.jsonl", "d/e.jsonl/part.jsonl", "d/e/b.jsonl", "d/e/f/c.jsonl"]
    for name in (*names, "d/.ipynb_checkpoints/a.jsonl"):
        jsonl([{"prompt": name}], name)
    assert sorted(prompts_of(read(pattern))) == names


def test_a_folder_whose_name_begins_with_http():
    os.mkdir("http-logs")
    jsonl([{"prompt": "a"}], "http-logs/a.jsonl")
    assert prompts_of(read("http-logs")) == prompts_of(read("http-*/*.jsonl")) == ["a"]


def test_the_word_prompt_in_a_row_does_not_displace_the_header_of_a_table_that_fits():
    found = read(write("a.tsv", "label\tnote\n\tprompt, or not\na\tb, c\n"))
    assert [row["note"] for row in found.rows] == ["prompt, or not", "b, c"]
    unquoted = read(write("a.tsv", 'label\tnote\n"a\tb"\nprompt,\t5" disk\n'))
    assert [list(row) for row in unquoted.rows] == [["label", "note"]] * 2
