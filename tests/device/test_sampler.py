"""The sampler on steps that mix every kind of draw."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from batchgen.core.step import SAMPLING_PARAMS, Masks, SamplingBatch
from batchgen.core.token_rules import NO_RULES, TokenRules, TokenRuleTable
from batchgen.device.sampler import Sampler
from batchgen.model.decoder import Decoder
from batchgen_kernels import cpu, reference

VOCAB, EOS = 90, 7
KINDS = [
    {},
    {"temperature": 0},
    {"top_k": 5, "top_p": 0.9},
    {"top_logprobs": 3},
    {"candidates": 4, "temperature": 0},
    {"candidates": 4, "temperature": 0, "repetition_penalty": 2},
    {"presence_penalty": 1, "frequency_penalty": 0.5},
]


def sampler_for(kernels, draws_at_a_time, device="cpu"):
    """Its model's logits are the hidden states themselves."""
    spec = SimpleNamespace(vocab=VOCAB, logit_softcap=0)
    decoder = Decoder(kernels, spec, torch.float32, None, None, None, (), None, None, head=torch.clone)
    token_ids = (torch.arange(32, dtype=torch.int32) * 7 % 20).view(8, 4)
    tables = torch.arange(8, dtype=torch.int32).view(1, 2, 4)
    cache = SimpleNamespace(tables=tables.to(device), token_ids=token_ids.to(device))
    return Sampler(decoder, cache, (EOS,), draws_at_a_time * VOCAB)


def mixed_step(seed):
    """The last draws have no edits, and the first three have a forced token or share a mask."""
    rng, count = np.random.default_rng(seed), 4 * len(KINDS)
    params, at = np.zeros(count, SAMPLING_PARAMS), np.arange(count)
    for rule, kind in zip(params, KINDS * 3 + KINDS[:5] + KINDS[:2], strict=True):
        for name, value in ({"temperature": 1, "top_p": 1, "repetition_penalty": 1} | kind).items():
            rule[name] = value
    source, length = np.sort(rng.integers(0, 20, count)), rng.integers(5, 17, count)
    draws = SamplingBatch(
        source, at % 2, length, length // 2, at + seed, at == 4, np.where(at == 3, 11, -1), params
    )
    rules = [NO_RULES, TokenRules.of({9: 50.0}, (), ()), TokenRules.of({3: 2.0, 8: -1.0}, [5], [[7], [2, 4]])]
    own = np.where(at == 7, 1, 2 * np.isin(at, [4, 5, 6, 12]))
    draws = replace(draws, rules=own, rule_table=TokenRuleTable.of(rules))
    masks = Masks(np.arange(3), np.array([0, ~33, 0]), np.array([[0, 0b1010]], np.int32))
    return torch.from_numpy(rng.normal(size=(20, VOCAB)).astype(np.float32)), draws, masks


def sample(sampler, *step):
    sampler.launch(*step)
    return sampler.wait()


@pytest.mark.parametrize("draws_at_a_time", [3, 64])
def test_a_draw_in_a_mixed_step_gives_what_it_gives_alone(draws_at_a_time):
    hidden, draws, masks = mixed_step(0)
    together = sample(sampler_for(cpu, draws_at_a_time), hidden, draws, masks)
    assert (together.tokens[1], together.tokens[7]) == (33, 9)
    assert {together.tokens[0], together.tokens[2]} <= {33, 35}
    assert together.logprobs[3] == pytest.approx(float(hidden[draws.source[3]].log_softmax(0)[11]), abs=1e-5)
    for at, rule in enumerate(draws.params):
        columns = {name: each for name, each in vars(draws).items() if isinstance(each, np.ndarray)}
        draw = replace(draws, **{name: each[at : at + 1] for name, each in columns.items()})
        mask = Masks(np.zeros(1, int), masks.rows[at : at + 1], masks.bits) if at < 3 else None
        alone = sample(sampler_for(reference, 1), hidden, draw, mask)
        assert (together.tokens[at], together.stuck[at]) == (alone.tokens[0], False)
        assert together.logprobs[at] == pytest.approx(alone.logprobs[0], abs=1e-5)
        for name in ("candidates", "top_logprobs"):
            for field, expected in vars(getattr(alone, name)).items() if rule[name] else ():
                assert getattr(getattr(together, name), field)[at] == pytest.approx(expected[0], abs=1e-5)


def test_a_result_outlives_the_steps_after_it():
    sampler = sampler_for(cpu, 64)
    first = sample(sampler, *mixed_step(0))
    arrays = [first.tokens, first.logprobs, first.candidates.tokens, first.top_logprobs.logprobs]
    copies = [each.copy() for each in arrays]
    for seed in (1, 2):
        assert not np.array_equal(sample(sampler, *mixed_step(seed)).tokens, copies[0])
    assert all(map(np.array_equal, arrays, copies))


@pytest.mark.gpu
@pytest.mark.simulated
def test_a_card_samples_in_chunks_as_the_cpu_does_with_the_kernels_of_its_warm_up(monkeypatch):
    triton, gpu = pytest.importorskip("triton"), pytest.importorskip("batchgen_kernels.gpu")
    hidden, draws, masks = mixed_step(0)
    expected = sample(sampler_for(cpu, 64), hidden, draws, masks)
    sampler, there, compiled = sampler_for(gpu, 10, "cuda"), hidden.to("cuda"), []
    sampler.warm_up(there)
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"])
    )
    actual = sample(sampler, there, draws, masks)
    sampler.warm_up(there)  # later steps must leave the result alone
    assert compiled == []
    for name in ("tokens", "logprobs", "stuck"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=1e-5)
    assert actual.top_logprobs.tokens.tolist() == expected.top_logprobs.tokens.tolist()
    assert actual.candidates.scores == pytest.approx(expected.candidates.scores, abs=1e-5)
