"""These tests run constraints on a model with random weights, which obeys nothing but the masks."""

import itertools
import json
import re
from bisect import bisect
from pathlib import Path

import jsonschema
import pytest

import batchgen
import oracle
import tiny
from api_helpers import chat_tokens, command, jsonl, rows_of
from batchgen.core.errors import Refused

NESTED = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": -5, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-Z]{2}[0-9]$"}, {"const": None}]},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {
        "pet": {
            "type": "object",
            "properties": {"kind": {"enum": ["cat", "고양이", 3]}, "tame": {"type": "boolean"}},
            "required": ["kind"],
            "additionalProperties": False,
        }
    },
}


def completions(results):
    assert [result.error for result in results] == [None] * len(results)
    return [each for result in results for each in result.completions]


def test_200_samples_fit_a_nested_schema(generator):
    found = completions(generator.generate([f"row {row}" for row in range(20)], n=10, json_schema=NESTED))
    assert [each.finish_reason for each in found] == ["stop"] * 200
    assert len({each.text for each in found}) > 190
    for each in found:
        jsonschema.validate(json.loads(each.text), NESTED)


@pytest.mark.parametrize("options", [{}, {"beam": 4, "n": 4}])
def test_greedy_and_beam_rows_fit_a_nested_schema(generator, options):
    for each in completions(generator.generate(["one", "two"], json_schema=NESTED, **options)):
        jsonschema.validate(json.loads(each.text), NESTED)


def test_masks_survive_preemption_and_drafts(tiny_model, generator, monkeypatch):
    monkeypatch.setattr("batchgen.schedule.forecast.Forecast.add", lambda *_: True)  # admits too many
    prompts, options = ["one two one two"] * 4, {"regex": "(one|two| ){40}", "n": 2, "seed": 1}
    with batchgen.Generator(tiny_model, device="cpu", kv_cache="100KiB", speculate=True) as cramped:
        found = completions(cramped.generate(prompts, **options))
        assert cramped._engine.counters.preemptions and cramped._engine.counters.drafts
    wanted = completions(generator.generate(prompts, **options))
    assert [each.text for each in found] == [each.text for each in wanted]


@pytest.mark.parametrize("options", [{}, {"n": 20}, {"beam": 3, "n": 3}])
@pytest.mark.parametrize("pattern", [r"[0-9]{3}-(one|two|é)", r"^ ?[a-c]{1,4}/\n$"])
def test_a_pattern_is_matched_whole(generator, pattern, options):
    for each in completions(generator.generate(["hello"], regex=pattern, **options)):
        assert each.finish_reason == "stop" and re.fullmatch(pattern, each.text)


def test_logprob_is_the_models_own_and_a_cut_answer_says_so(generator, reference, tokenizer):
    [cut] = completions(generator.generate(["hello"], json_schema=NESTED, max_tokens=5))
    assert cut.finish_reason == "length"
    wanted = oracle.own_logprobs(reference, chat_tokens(tokenizer, "hello"), cut.token_ids).sum()
    assert cut.logprob == pytest.approx(wanted.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--json-schema", '{"$dynamicRef": "#a"}'], "dynamicRef"),
        (["--json-schema", '{"$dynamicRef": "#a", "x-guidance": {"lenient": true}}'], "dynamicRef"),
        (["--json-schema", '{"type": "integer", "minimum": 3, "maximum": 2}'], "not supported"),
        (["--json-schema", '{"$ref": "#/nowhere"}'], "nowhere"),
        (["--json-schema", "absent.json"], "absent.json cannot be read"),
        (["--json-schema", "broken.json"], "broken.json is not valid JSON"),
        (["--regex", "(a"], "unclosed group"),
        (["--regex", "a(?=b)"], "look-around"),
        (["--regex", "a", "--stop", "b"], "--stop cannot be used with --regex"),
        (["--regex", "a", "--json-schema", "{}"], "cannot be used with --regex"),
        (["--choice", "a"], "two or more"),
        (["--choice", "a", "--choice", "b", "--beam", 2], "--choices-file"),
        (["--choice", "a", "--choice", "b", "--top-k", 2], "--top-k cannot"),
        (["--choice", "a", "--choice", "b<|end|>"], "ordinary text"),
        (["--choices-file", "blank.txt"], "no entries"),
        (["--choices-file", "latin.txt"], "latin.txt: line 2 is not UTF-8"),
        (["--choices-file", "broken.json", "--max-tokens", 3], "needs --max-tokens"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(tiny_model, flags, words, capsys, loads):
    Path("broken.json").write_text('{"type": ')
    Path("blank.txt").write_text("\n \n")
    Path("latin.txt").write_bytes(b"tea\ncaf\xe9\n")
    assert command("run", jsonl([{"prompt": "a"}]), "--model", tiny_model, "-o", "out", *flags) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
    assert not loads and not Path("out").exists()


@pytest.mark.parametrize(
    ("option", "first", "same", "other"),
    [
        ("json_schema", '{"type": "null"}', '{\n "type":"null"\n}', '{"type": "boolean"}'),
        ("choices_file", "one\ntwo", "\ufefftwo\r\n\r\none\r\none\r\n", "one\nthree"),
    ],
)
def test_a_job_is_bound_to_the_contents_of_its_files(tiny_model, option, first, same, other):
    def run(name, content, limit):
        Path(name).write_text(content)
        return batchgen.run(source, model=tiny_model, output="out", limit=limit, **{option: name}).stats[
            "rows"
        ]

    source = jsonl([{"prompt": "a"}] * 3)
    assert (run("first", first, 1), run("moved", same, 2)) == (1, 2)
    with pytest.raises(Refused, match=option.replace("_", "-")):
        run("moved", other, 3)


def test_each_openai_request_has_its_own_format(tiny_model):
    def named(schema):
        return {"type": "json_schema", "json_schema": {"name": "it", "strict": True, "schema": schema}}

    formats = [named(NESTED), named({"const": None}), {"type": "json_object"}, {"type": "text"}]
    formats += [named({"$ref": "#/nowhere"}), named("in.jsonl")]
    body = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 120}
    requests = [
        {"custom_id": str(place), "url": "/v1/chat/completions", "body": body | {"response_format": each}}
        for place, each in enumerate(formats)
    ]
    batchgen.run(jsonl(requests), model=tiny_model, output="out")
    nested, null, anything, text, *failed = rows_of()
    jsonschema.validate(json.loads(nested["completion"]), NESTED)
    assert (null["completion"], anything["completion"][0]) == ("null", "{")
    assert not text["completion"].startswith("{")
    assert [row["error_code"] for row in failed] == ["bad_options", "malformed"]


def test_a_row_may_bring_a_constraint_but_may_not_name_a_file(generator):
    Path("schema.json").write_text("{}")
    own = [None, {"json_schema": {"const": 7}}, {"choice": ["x", "y"]}]
    own += [{"json_schema": "schema.json"}, {"choices-file": "schema.json"}]
    plain, number, label, *failed = generator.generate(["a"] * 5, row_options=own, regex="abc")
    assert (plain.completion, number.completion) == ("abc", "7")
    assert label.completion in ("x", "y")
    assert all("cannot name a file" in each.error for each in failed)


@pytest.mark.slow
def test_a_search_of_100_000_entries_equals_that_of_transformers(generator, reference, tokenizer):
    words = tiny.TEXT.split()[-10:]
    entries = [" ".join(each) for each in itertools.product(words, repeat=5)][:99_900]
    entries += [" ".join(each) for each in itertools.product(words, repeat=2)]  # beginnings of others
    Path("entries.txt").write_text("\n".join(entries))
    spellings = sorted(
        [*each.ids, tiny.EOS] for each in tokenizer.backend_tokenizer.encode_batch_fast(entries)
    )

    prompts = ["hello", "the user asks"]
    results = generator.generate(prompts, choices_file="entries.txt", beam=8, n=8)
    for prompt, result in zip([chat_tokens(tokenizer, each) for each in prompts], results, strict=True):

        def allowed(_, ids, prompt=prompt):
            begun = ids[len(prompt) :].tolist()
            alike = spellings[bisect(spellings, begun) : bisect(spellings, [*begun, tiny.VOCAB])]
            return list({each[len(begun)] for each in alike}) or [tiny.EOS]

        tokens, scores = oracle.beams(
            reference, prompt, tiny.EOS, 256, 8, 8, prefix_allowed_tokens_fn=allowed
        )
        assert [each.token_ids for each in result.completions] == tokens
        assert [each.score for each in result.completions] == pytest.approx(scores, abs=1e-3)
        assert len({each.text for each in result.completions} & set(entries)) == 8


def test_a_wide_beam_search_ranks_all_the_entries_of_a_small_file(generator, tokenizer):
    entries = ["one", "one two", "one two three", "on", "é", "ten "]
    found = completions(generator.generate(["hello"], choices_file=entries, beam=8, n=8, length_penalty=0))
    [scored] = generator.score(["hello"], [[[*tokenizer.encode(each), tiny.EOS] for each in entries]])
    ranked = sorted(zip(scored.completions, entries, strict=True), key=lambda pair: -pair[0].logprob)
    assert [each.text for each in found] == [entry for _, entry in ranked]
    sampled = completions(generator.generate(["hello"], choices_file=entries, n=300, temperature=50))
    assert {each.text for each in sampled} == set(entries)
