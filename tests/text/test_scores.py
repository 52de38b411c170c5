"""These tests compare scores and the probabilities of labels with transformers in float32."""

import json
import math

import jsonschema
import pytest

import batchgen
import oracle
from api_helpers import ROOT, chat_tokens, command, jsonl, rows_of

PROMPT = "hello world, the user asks " * 6


def logprob(reference, prompt, tokens):
    return oracle.own_logprobs(reference, prompt, tokens).sum().item()


def test_scores_agree_with_transformers(generator, reference, tokenizer):
    prompt = chat_tokens(tokenizer, PROMPT)
    likeliest = oracle.greedy(reference, prompt, None, 5)
    texts = ["one", " two three 세계", "nine ten " * 40]
    before = generator._engine.counters.prompt_tokens_computed
    [result] = generator.score([PROMPT], [[*texts, likeliest]], logprobs=0)
    assert generator._engine.counters.prompt_tokens_computed - before <= len(prompt)
    assert [each.text for each in result.completions[:3]] == texts
    assert [each.token_ids for each in result.completions] == [*map(tokenizer.encode, texts), likeliest]
    assert [each.is_greedy for each in result.completions] == [False, False, False, True]
    for each in result.completions:
        wanted = oracle.own_logprobs(reference, prompt, each.token_ids)
        assert each.logprob == pytest.approx(wanted.sum().item(), abs=1e-3)
        assert each.token_logprobs == pytest.approx(wanted.tolist(), abs=1e-3)


def test_the_command_scores_a_column_and_fails_only_bad_rows(tiny_model, reference, tokenizer, capsys):
    endings = ["one two", ["one", "ten"], [5, 6], None, "", ["one", None], 1.5, "x" * 600, [9999]]
    source = jsonl([{"question": "hello", "text": each} for each in endings])
    flags = ["--model", tiny_model, "-o", "out", "--no-chat"]
    assert command("score", source, "--continuation", "text", *flags) == 0
    assert "warning" not in capsys.readouterr().err
    rows = rows_of()
    codes = [None, None, None, "empty", "empty", "empty", "malformed", "too_long", "malformed"]
    assert [row["error_code"] for row in rows] == codes
    assert [len(row["completions"]) for row in rows[:3]] == [1, 2, 1]
    for row in rows[:3]:
        jsonschema.validate(row, json.loads((ROOT / "schemas/shard.schema.json").read_text()))
        for each in row["completions"]:
            wanted = logprob(reference, tokenizer.encode("hello"), each["token_ids"])
            assert (each["logprob"], each["is_greedy"]) == (pytest.approx(wanted, abs=1e-3), False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "needs --continuation"),
        (["--continuation", "txet"], "did you mean 'text'"),
        (["--continuation", "text", "--n", 2], "--n cannot be used in scoring"),
        (["--continuation", "text", "--turns", "text"], "cannot be used together"),
    ],
)
def test_score_refuses_what_it_would_ignore(flags, words, capsys):
    assert command("score", jsonl([{"prompt": "a", "text": "b"}]), *flags) == 2
    assert words in capsys.readouterr().err


def test_truncation_makes_room_for_the_continuation(generator):
    prompts, continuations = [[7] * 300], [[8] * 400]
    assert generator.score(prompts, continuations)[0].error_code == "too_long"
    [result] = generator.score(prompts, continuations, truncate="left")
    assert (result.prompt_tokens, result.completions[0].token_ids) == (512 - 400, [8] * 400)


def test_label_probabilities_agree_with_transformers(generator, reference, tokenizer):
    labels, prompt = ["xa", "xb", "yz", "é"], chat_tokens(tokenizer, f"ten {PROMPT}")
    before = generator._engine.counters.prompt_tokens_computed
    [result] = generator.generate([f"ten {PROMPT}"], choice=labels)
    assert generator._engine.counters.prompt_tokens_computed - before <= len(prompt)
    logprobs = [logprob(reference, prompt, tokenizer.encode(label)) for label in labels]
    total = math.log(sum(map(math.exp, logprobs)))
    assert [each.label for each in result.choices] == labels
    found = [math.log(each.probability) for each in result.choices]
    assert found == pytest.approx([each - total for each in logprobs], abs=1e-3)
    [chosen] = result.completions
    assert (chosen.text, chosen.finish_reason) == (labels[logprobs.index(max(logprobs))], "stop")
    assert chosen.logprob == pytest.approx(max(logprobs), abs=1e-3)


def test_a_label_gets_no_credit_for_longer_ones_that_begin_with_it(generator, reference, tokenizer):
    prompt, letters = chat_tokens(tokenizer, "hello"), "qzjkpbm"
    labels = ["x", *(f"x{each}" for each in letters), "xqq"]
    begins = {label: math.exp(logprob(reference, prompt, tokenizer.encode(label))) for label in labels}
    wanted = begins | {
        "x": begins["x"] - sum(begins[f"x{each}"] for each in letters),
        "xq": begins["xq"] - begins["xqq"],
    }
    [result] = generator.generate(["hello"], choice=labels)
    found = {each.label: each.probability for each in result.choices}
    assert found == pytest.approx({label: wanted[label] / begins["x"] for label in labels}, rel=1e-4)


def test_choices_are_a_column_and_rows_may_have_their_own(tiny_model):
    rows = [{"prompt": "a", "own": None}, {"prompt": "a", "own": {"choice": ["p", "q", "r"]}}, {"prompt": ""}]
    batchgen.run(jsonl(rows), model=tiny_model, output="out", choice=["yes", "no"], row_options="own")
    *good, failed = rows_of()
    assert [[each["label"] for each in row["choices"]] for row in good] == [["yes", "no"], ["p", "q", "r"]]
    for row in good:
        assert sum(each["probability"] for each in row["choices"]) == pytest.approx(1)
        assert row["completion"] == max(row["choices"], key=lambda each: each["probability"])["label"]
    assert failed["choices"] is None
