"""`Generator.apply`, typed results, `batchgen.read` and what a notebook shows."""

from typing import Literal

import datasets
import pandas
import polars
import pyarrow as pa
import pydantic
import pytest

import batchgen
from batchgen import BatchgenError
from job_helpers import jsonl, run, shards_of

COLUMNS = {"text": ["one", None, "three"], "stars": [1, 2, 3], "error": ["a", "b", "c"]}
KINDS = {
    "pandas": (
        lambda columns: pandas.DataFrame(columns, index=[7, 7, 0]),
        lambda frame: frame.to_dict("list"),
    ),
    "polars": (polars.DataFrame, lambda frame: frame.to_dict(as_series=False)),
    "table": (pa.table, pa.Table.to_pydict),
    "batch": (pa.record_batch, pa.RecordBatch.to_pydict),
    "dataset": (datasets.Dataset.from_dict, datasets.Dataset.to_dict),
}


class Verdict(pydantic.BaseModel):
    mood: Literal["up", "down"]
    sure: bool


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_kind_comes_back_in_order(kind, generator):
    make, as_columns = KINDS[kind]
    given = make(COLUMNS)
    result = generator.apply(given, template="{stars}: {text}", choice=["Yes", "No"])
    expected = generator.generate(["1: one", "3: three"], choice=["Yes", "No"])
    columns = as_columns(result)
    assert type(result) is type(given)
    assert list(as_columns(given)) == list(COLUMNS)
    assert (columns["stars"], columns["input_error"], columns["error_code"][1]) == (
        [1, 2, 3],
        ["a", "b", "c"],
        "empty",
    )
    probabilities = [each[0]["probability"] for each in columns["choices"][::2]]
    assert probabilities == pytest.approx([each.choices[0].probability for each in expected], abs=1e-4)
    assert kind != "pandas" or list(result.index) == [7, 7, 0]


@pytest.mark.parametrize("kind", ["pandas", "polars", "table", "dataset"])
def test_an_empty_table_gains_the_columns(kind, generator):
    given = KINDS[kind][0](COLUMNS)
    empty = given.select([]) if kind == "dataset" else given[:0]
    assert KINDS[kind][1](generator.apply(empty, column="text"))["completion"] == []


def test_pandas_columns_of_any_objects_and_a_series(generator):
    prompts = ["one", [{"role": "user", "content": "two", "name": None}], [5, 6], float("nan")]
    frame = pandas.DataFrame({"prompt": prompts, 0: [object()] * 4})
    expected = [each.completion for each in generator.generate(prompts[:3], max_tokens=3)]
    for given in (frame, pandas.Series(prompts), pandas.Series(prompts, name="My text")):
        result = generator.apply(given, max_tokens=3)
        assert (list(result["completion"][:3]), result["error_code"][3]) == (expected, "empty")


def test_categories_a_shuffled_dataset_and_its_features(generator, monkeypatch):
    monkeypatch.setattr("batchgen.inputs.row_sizes.CHUNK_ROWS", 2)
    texts = ["bb", "a", "cccc"]
    lengths = [each.prompt_tokens for each in generator.generate(texts, max_tokens=1)]
    categories = polars.Series("text", texts, polars.Categorical)
    assert generator.apply(categories, max_tokens=1)["prompt_tokens"].to_list() == lengths
    dataset = datasets.Dataset.from_dict({"text": texts, "label": ["x", "y", "x"]}).class_encode_column(
        "label"
    )
    result = generator.apply(dataset.select([2, 0, 1]), max_tokens=1)
    assert list(zip(result["text"], result["prompt_tokens"], strict=True)) == [
        (texts[at], lengths[at]) for at in (2, 0, 1)
    ]
    assert result.features["label"] == dataset.features["label"]


def test_wrong_arguments_name_the_way_that_works(generator):
    frame = pandas.DataFrame(COLUMNS)
    for call, advice in [
        (lambda: generator.generate(frame), "use apply"),
        (lambda: generator.generate(datasets.Dataset.from_dict(COLUMNS)), "use apply"),
        (lambda: batchgen.run(frame), "use Generator.apply"),
        (lambda: batchgen.run(frame["text"]), "use Generator.apply"),
        (lambda: batchgen.generate_dataset(frame), "use Generator.apply"),
        (lambda: generator.apply(["a"]), "use generate"),
        (lambda: generator.apply(polars.LazyFrame(COLUMNS)), "collect"),
        (lambda: generator.apply(frame, output="out"), "--output is for a whole job"),
        (lambda: generator.apply(frame, dtype="float32"), "pass it to Generator"),
        (lambda: generator.generate(["a"], parse=True), "needs --json-schema"),
    ]:
        with pytest.raises(BatchgenError, match=advice):
            call()


def test_a_class_gives_instances_and_a_frame_gets_structs(generator, caplog):
    own = [None, {"max_tokens": 2}, {"json_schema": {"enum": [[1]]}}, {"regex": "7"}]
    results = generator.generate(["a"] * 4, json_schema=Verdict, parse=True, row_options=own, max_tokens=60)
    assert [each.parsed for each in results] == [
        Verdict.model_validate_json(results[0].completion),
        None,
        [1],
        None,
    ]
    frame = generator.apply(pandas.Series(["a"]), json_schema=Verdict, parse=True, max_tokens=60)
    assert frame["parsed"][0] == results[0].parsed.model_dump()
    assert "allows keys" not in caplog.text
    generator.generate(["a"], json_schema=Verdict.model_json_schema(), max_tokens=1)
    assert "allows keys beyond its properties" in caplog.text


def test_an_answer_that_a_validator_rejects_fails_its_row(generator):
    class Never(Verdict):
        @pydantic.field_validator("sure")
        def reject(cls, value):
            raise ValueError("not sure")

    [result] = generator.generate(["a"], parse=True, row_options=[{"json_schema": Never}], max_tokens=60)
    assert result.error_code == "invalid_answer"
    assert "Never.sure (Value error, not sure)" in result.error


def test_read_gives_input_order_and_names_missing_rows(small_shards, caplog):
    run(jsonl([{"prompt": str(at)} for at in range(120)]))
    assert batchgen.read("out")["prompt"].to_pylist() == [str(at) for at in range(120)]
    assert not caplog.text
    shards_of()[-1].unlink()
    assert len(batchgen.read("out")) < 120
    assert "missing" in caplog.text
    with pytest.raises(BatchgenError, match="nowhere"):
        batchgen.read("nowhere")


def test_a_notebook_gets_escaped_html(generator):
    [result] = generator.generate(["a"], choice=["<b>", "No"], logprobs=1)
    assert f"&lt;b&gt; {result.choices[0].probability:.1%}" in result._repr_html_()
    shown = run(jsonl([{"prompt": "<script>"}])).finished._repr_html_()
    assert "finished, 1 of 1 row," in shown
    assert "prompt: &lt;script&gt;" in shown
