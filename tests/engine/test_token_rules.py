"""Logit biases, bad words and stop tokens, from every way in, against transformers' processors."""

import json
from dataclasses import replace

import numpy as np
import pytest

import batchgen
import oracle
import tiny
from batchgen.core.errors import Refused
from batchgen.core.options import EngineOptions, Options
from batchgen.core.records import Row
from batchgen.engine.text_engine import TextEngine
from job_helpers import rows_of

PROMPT = [5, 9, 200, 31, 9, 77]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def generator(request, tiny_model):
    with batchgen.Generator(tiny_model, device=request.param, kv_cache="16MiB") as generator:
        yield generator


def tokens_of(result):
    return [each.token_ids for each in result.completions]


def random_rules(rng, reference, tokenizer, prompt):
    """Return options that get in the way of the prompt's greedy answer, and the same for transformers."""
    letters = [tokenizer.convert_tokens_to_ids(each) for each in "QXZ"]
    biases = {token: float(rng.uniform(3, 6)) for token in letters} | {int(rng.integers(3, 300)): -2.0}
    sequence_bias = [[[token], bias] for token, bias in biases.items()]
    free = oracle.greedy(reference, prompt, tiny.EOS, 8, sequence_bias=sequence_bias)
    words = ["".join(rng.choice(list("QXZ"), size)) for size in (2, 2, 3)]
    stops = [*rng.integers(3, 300, rng.integers(0, 3)).tolist(), *set(free[5:]) - set(letters)]
    ours = {"logit_bias": biases, "bad_word": words, "stop_token_id": stops, "repetition_penalty": 1.2}
    theirs = {
        "sequence_bias": sequence_bias,
        "bad_words_ids": [tokenizer.encode(space + word) for word in words for space in ("", " ")],
        "repetition_penalty": 1.2,
        "min_new_tokens": 3,
    }
    return ours | {"min_tokens": 3}, theirs, sorted({tiny.EOS, *stops})


def test_rows_with_rules_of_their_own_equal_transformers(generator, reference, tokenizer):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 300, rng.integers(4, 20)).tolist() for _ in range(8)]
    cases = [random_rules(rng, reference, tokenizer, prompt) for prompt in prompts]
    widths = [1, 3] * 4
    options = [ours | {"beam": width, "n": width} for (ours, _, _), width in zip(cases, widths, strict=True)]
    *results, plain = generator.generate([*prompts, PROMPT], row_options=[*options, None], max_tokens=12)

    assert tokens_of(plain) == [oracle.greedy(reference, PROMPT, tiny.EOS, 12)]
    for prompt, (_, theirs, eos), width, result in zip(prompts, cases, widths, results, strict=True):
        if width == 1:
            assert tokens_of(result) == [oracle.greedy(reference, prompt, eos, 12, **theirs)]
        else:
            tokens, scores = oracle.beams(reference, prompt, eos, 12, width, width, **theirs)
            assert tokens_of(result) == tokens
            assert [each.score for each in result.completions] == pytest.approx(scores, abs=1e-3)
    assert {each.finish_reason for result in results for each in result.completions} == {"stop", "length"}


def test_samples_never_hold_a_bad_word_even_when_they_are_preempted(generator, tiny_model, monkeypatch):
    options = {
        "logit_bias": {"Q": 30, "X": 30},
        "bad_word": ["QX", "XXX"],
        "n": 4,
        "max_tokens": 24,
        "seed": 1,
    }
    results = generator.generate([PROMPT] * 4, **options)
    texts = {each.text for result in results for each in result.completions}
    assert texts == {"Q" * 24, "X" + "Q" * 23, "XX" + "Q" * 22}

    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1e9)
    device = generator._engine.device
    with batchgen.Generator(tiny_model, device=device, kv_cache=208 * 256, speculate=True) as small:
        assert list(map(tokens_of, small.generate([PROMPT] * 4, **options))) == list(map(tokens_of, results))
        assert small._engine.counters.preemptions > 0


def test_a_stop_token_outlasts_ignore_eos_and_leaves_no_text(generator, reference, tokenizer):
    free = oracle.greedy(reference, PROMPT, tiny.EOS, 5)
    [result] = generator.generate([PROMPT], stop_token_id=free[3], ignore_eos=True)
    [completion] = result.completions
    assert (completion.token_ids, completion.finish_reason) == (free[:4], "stop")
    assert completion.text == generator.generate([PROMPT], max_tokens=3)[0].completion


def test_a_job_and_its_requests_take_the_rules(tiny_model, tokenizer, tmp_path):
    q, x = tokenizer.convert_tokens_to_ids(["Q", "X"])
    bodies = [{"logit_bias": {}}, {"logit_bias": {x: 100}}, {"bad_words": ["QQQ"]}, {"stop_token_ids": [q]}]
    bodies += [{"logit_bias": {"99999": 1}}]
    lines = [{"url": "/v1/completions", "body": {"prompt": "hello", **body}} for body in bodies]
    (tmp_path / "in.jsonl").write_text(
        "\n".join(json.dumps({"custom_id": str(i)} | each) for i, each in enumerate(lines))
    )
    (tmp_path / "job.toml").write_text("max_tokens = 4\nlogit_bias = { Q = 100, Z = 50 }")
    batchgen.run("in.jsonl", job="job.toml", model=tiny_model, device="cpu", output="out")
    rows = rows_of()
    assert [row["completion"] for row in rows] == ["QQQQ", "XXXX", "QQZQ", "", None]
    assert "ids end at 330" in rows[-1]["error"]
    with pytest.raises(Refused, match="--logit-bias was"):
        batchgen.run("in.jsonl", max_tokens=4, logit_bias="Q=1", model=tiny_model, device="cpu", output="out")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"logit_bias": "Q"}, "must be TOKEN=X"),
        ({"logit_bias": {"Q": float("nan")}}, "must be TOKEN=X"),
        ({"logit_bias": ["Q=1", "Q=2"]}, "once for each token"),
        ({"logit_bias": "QX=1"}, "is 2: 'Q'"),
        ({"logit_bias": {tiny.VOCAB: 1}}, "ids end at 330"),
        ({"logit_bias": "Q=1", "choice": ["a", "b"]}, "cannot be used with --choice"),
        ({"bad_word": ""}, "cannot be empty"),
        ({"bad_word": "a" * 2000}, "too long"),
        ({"stop_token_id": -1}, "must be a token id"),
        ({"stop_token_id": [3, 400]}, "ids end at 330"),
        ({"stop_token_id": 3, "regex": "a"}, "cannot be used with --regex"),
    ],
)
def test_bad_rules_are_refused(generator, options, words):
    with pytest.raises(Refused, match=words):
        generator.generate([PROMPT], **options)


def generated(engine, prompt, **options):
    options = Options.parse({"max_tokens": 10} | options)
    [result] = [each for results in engine.stream([Row(0, prompt)], options) for each in results]
    return result.completions[0]


def test_the_checkpoints_banned_tokens_apply_unless_the_job_is_older(reference, tmp_path):
    free = oracle.greedy(reference, PROMPT, tiny.EOS, 10)
    model = tiny.build("llama")
    model.generation_config.suppress_tokens = [free[6]]
    model.generation_config.bad_words_ids = [free[2:4], [tiny.EOS]]
    options = EngineOptions(str(tiny.save(model, tmp_path)), device="cpu")
    assert (
        generated(TextEngine(options), PROMPT).token_ids == oracle.greedy(model, PROMPT, tiny.EOS, 10) != free
    )
    assert generated(TextEngine(options, legacy=True), PROMPT).token_ids == free

    model.generation_config.bad_words_ids = None
    engine = TextEngine(replace(options, model=str(tiny.save(model, tmp_path / "suppressed"))))
    assert generated(engine, PROMPT).token_ids == oracle.greedy(model, PROMPT, tiny.EOS, 10) != free


def test_a_chat_ends_where_its_template_ends_a_turn(tiny_model):
    engine = TextEngine(EngineOptions(str(tiny_model), device="cpu"))
    template = tiny.CHAT_TEMPLATE.replace("<|end|>", "\n<|begin|>")
    eager = {"logit_bias": {tiny.BOS: 100}}
    assert generated(engine, "hello", chat_template=template, **eager).token_ids == [tiny.BOS]
    assert generated(engine, "hello", chat_template=template, regex="one").token_ids[-1] == tiny.BOS
    for options in ({}, {"chat": False}, {"chat_template": template, "ignore_eos": True}):
        assert generated(engine, "hello", **options, **eager).token_ids == [tiny.BOS] * 10
