"""The decoding options, on a tiny model, against transformers."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import batchgen
import oracle
import tiny

PROMPT = [5, 9, 200, 31, 9, 77]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def model():
    return tiny.build("llama")


@pytest.fixture(scope="module", params=DEVICES)
def generator(request, tiny_model):
    with batchgen.Generator(tiny_model, device=request.param, kv_cache="16MiB") as generator:
        yield generator


@pytest.mark.parametrize("eos", [[1], [1, 40], [1, 40, 90]])
def test_beam_search_under_every_option(eos, tmp_path):
    model = tiny.build("llama-3", tie_word_embeddings=False)
    with torch.no_grad():  # so that hypotheses end at all sorts of lengths
        model.lm_head.weight[eos] *= 3
    model.generation_config.eos_token_id = eos
    rng = np.random.default_rng(len(eos))
    cases = []
    for penalty, early in itertools.product([-1.0, 0.0, 1.0, 2.0], [True, False, "never"]):
        beam = int(rng.integers(2, 5))
        cases.append(
            {
                "beam": beam,
                "n": int(rng.integers(1, beam + 1)),
                "length_penalty": penalty,
                "early_stopping": early,
                "repetition_penalty": float(rng.choice([1.0, 1.4])),
                "min_tokens": int(rng.choice([0, 3])),
            }
        )
    prompts = [rng.integers(3, tiny.VOCAB, rng.integers(1, 30)).tolist() for _ in cases]
    generator = batchgen.Generator(tiny.save(model, tmp_path), device="cpu")
    results = generator.generate(prompts, row_options=cases, max_tokens=14)

    for prompt, case, result in zip(prompts, cases, results, strict=True):
        case["min_new_tokens"] = case.pop("min_tokens")
        tokens, scores = oracle.beams(model, prompt, eos, 14, **case)
        assert [each.token_ids for each in result.completions] == tokens
        assert [each.score for each in result.completions] == pytest.approx(scores, abs=1e-3, rel=1e-5)
        best = result.completions[0]
        assert best.logprob == pytest.approx(
            oracle.own_logprobs(model, prompt, best.token_ids).sum().item(), abs=1e-3
        )
    assert len({len(each.token_ids) for result in results for each in result.completions}) > 4


def test_beam_search_ends_at_stop_strings_as_transformers_does(model, generator):
    tokenizer = tiny.tokenizer()
    [plain] = generator.generate([PROMPT], beam=3, max_tokens=12)
    letters = [
        text
        for text in map(tokenizer.decode, plain.completions[0].token_ids[2:])
        if text.isascii() and text.isalpha()
    ]
    [result] = generator.generate([PROMPT], beam=3, n=3, max_tokens=12, stop=letters[0], length_penalty=0)
    tokens, scores = oracle.beams(
        model, PROMPT, tiny.EOS, 12, 3, 3, stop_strings=letters[:1], tokenizer=tokenizer, length_penalty=0
    )
    assert [each.token_ids for each in result.completions] == tokens
    assert [each.score for each in result.completions] == pytest.approx(scores, abs=1e-3)
    assert result.completions[0].stop == letters[0]
    assert not any(letters[0] in each.text for each in result.completions)


def test_the_repetition_penalty_equals_transformers(model, generator):
    [result] = generator.generate([PROMPT], max_tokens=40, repetition_penalty=0.7)
    assert result.completions[0].token_ids == oracle.greedy(
        model, PROMPT, tiny.EOS, 40, repetition_penalty=0.7
    )
    assert result.completions[0].token_ids != oracle.greedy(model, PROMPT, tiny.EOS, 40)


def test_presence_and_frequency_count_generated_tokens_only(model, generator):
    penalties = [(-1.0, 0.0), (0.0, -0.4), (-2.0, 0.7), (0.0, 0.0)]
    options = [
        {"presence_penalty": presence, "frequency_penalty": frequency} for presence, frequency in penalties
    ]
    prompt = list(range(3, 200))
    results = generator.generate([prompt] * 4, row_options=options, max_tokens=40, ignore_eos=True)
    for (presence, frequency), result in zip(penalties, results, strict=True):
        tokens = result.completions[0].token_ids
        chosen = torch.nn.functional.one_hot(torch.tensor(tokens), tiny.VOCAB)
        counts = chosen.cumsum(0) - chosen
        scores = oracle.logprobs(model, prompt, tokens) - presence * (counts > 0) - frequency * counts
        assert scores.argmax(1).tolist() == tokens
    assert len({tuple(result.completions[0].token_ids) for result in results}) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.7, "top_k": 12},
        {"temperature": 1.3, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 0.5},
    ],
)
def test_samples_follow_the_filtered_distribution(model, generator, options):
    with torch.no_grad():
        scores = model(torch.tensor([PROMPT])).logits[:, -1]
    for name, warper in [
        ("repetition_penalty", transformers.RepetitionPenaltyLogitsProcessor),
        ("temperature", transformers.TemperatureLogitsWarper),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
    ]:
        if name in options:
            scores = warper(options[name])(torch.tensor([PROMPT]), scores)
    expected = scores[0].double().softmax(0).numpy() * 4000

    results = generator.generate([PROMPT] * 4, n=1000, max_tokens=1, seed=1, **options)
    drawn = np.bincount(
        [each.token_ids[0] for result in results for each in result.completions], minlength=tiny.VOCAB
    )
    assert not drawn[expected == 0].any()
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    observed, expected = (
        [*each[common], each[rare].sum()][: common.sum() + rare.any()] for each in (drawn, expected)
    )
    assert pytest.importorskip("scipy.stats").chisquare(observed, expected).pvalue > 1e-3


def test_a_seed_gives_the_same_samples_on_any_engine(tiny_model, generator, monkeypatch):
    rng = np.random.default_rng(0)
    common = rng.integers(3, tiny.VOCAB, 48).tolist()
    prompts = [common + rng.integers(3, tiny.VOCAB, size).tolist() for size in (1, 5, 20, 2, 9)]
    kinds = [
        {"n": 4, "top_p": 0.9},
        {"n": 3, "presence_penalty": -1},
        {"beam": 4, "n": 4},
        {"n": 9, "top_k": 5},
        {},
    ]

    def tokens(generator, count=5):
        results = generator.generate(prompts[:count], row_options=kinds[:count], max_tokens=24, seed=7)
        return [[each.token_ids for each in result.completions] for result in results]

    wanted = tokens(generator)
    assert tokens(generator, 1) == wanted[:1]
    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1e9)
    for options in (
        {"block_size": 5, "preemption": "recompute"},
        {"block_size": 16, "preemption": "swap"},
        {"block_size": 1, "preemption": "auto", "swap_space": "1MiB"},
        {"block_size": 8, "prefix_sharing": False},
    ):
        with batchgen.Generator(
            tiny_model, device=generator._engine.device, kv_cache=208 * 256, **options
        ) as small:
            assert tokens(small) == wanted
            assert small._engine.counters.preemptions > 0
            if options.get("preemption") in ("swap", "recompute"):
                assert bool(small._engine.counters.blocks_swapped) == (options["preemption"] == "swap")


def test_rows_samples_seeds_and_calls_have_noise_of_their_own(generator):
    def samples(**options):
        results = generator.generate([PROMPT] * 8, n=8, max_tokens=8, ignore_eos=True, **options)
        return [tuple(each.token_ids) for result in results for each in result.completions]

    assert samples(seed=1) == samples(seed=1)
    everything = samples(seed=1) + samples(seed=2) + samples() + samples()
    assert max(Counter(everything).values()) == 1


def test_every_eos_id_ends_a_completion_unless_it_is_ignored_or_too_early(model, tmp_path):
    free = oracle.greedy(model, PROMPT, tiny.EOS, 12)
    assert len(set(free[:5])) == 5
    model = tiny.build("llama", eos_token_id=free[4])
    model.generation_config.eos_token_id = [3, free[2]]
    generator = batchgen.Generator(tiny.save(model, tmp_path), device="cpu")
    kinds = [{}, {"ignore_eos": True}, {"min_tokens": 5}]
    ended, ignored, late = (
        each.completions[0] for each in generator.generate([PROMPT] * 3, row_options=kinds, max_tokens=12)
    )
    assert (ended.token_ids, ended.finish_reason) == (free[:3], "stop")
    assert (ignored.token_ids, ignored.finish_reason) == (free, "length")
    assert late.token_ids == oracle.greedy(
        model, PROMPT, [tiny.EOS, 3, free[2], free[4]], 12, min_new_tokens=5
    )
    [result] = generator.generate([PROMPT + free[:3]])
    assert result.completions[0].token_ids == free[3:5]  # the id that only config.json names


def test_the_checkpoint_supplies_sampling_defaults_but_no_lengths_or_beams(tmp_path):
    from batchgen.core.options import Decoding, EngineOptions, Options
    from batchgen.engine.text_engine import TextEngine

    model = tiny.build("llama")
    model.generation_config.update(
        do_sample=True, temperature=0.6, top_p=0.9, repetition_penalty=1.1, num_beams=3, max_new_tokens=5
    )
    engine = TextEngine(EngineOptions(str(tiny.save(model, tmp_path))))
    assert engine.resolve(Options(decoding={})).decoding == Decoding(
        temperature=0.6, top_p=0.9, repetition_penalty=1.1
    )
    assert engine.resolve(Options(decoding={"top_p": 1.0})).decoding == Decoding(
        temperature=0.6, repetition_penalty=1.1
    )
    assert engine.resolve(Options(decoding={"beam": 2})).decoding == Decoding(beam=2, repetition_penalty=1.1)
