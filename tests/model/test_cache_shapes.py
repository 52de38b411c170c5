"""Models whose layers do not all cache alike (Gemma 4, DeepSeek-V3, gpt-oss) with the engine's features.

test_families.py compares every family's logits, greedy tokens and beams with those of transformers.
"""

import re

import pytest
import torch
from cache_sizes import cache_for
from engine_features import TOKENS, assert_logprobs_equal, use_short_steps

import batchgen
import oracle
import tiny
from batchgen.device.precision import Precision
from batchgen.model.checkpoint import read_config, read_spec


@pytest.fixture(scope="module", params=["gemma4-e", "deepseek-v3", "gpt-oss"])
def saved(request, tmp_path_factory):
    model = tiny.build(request.param)
    return model, tiny.save(model, tmp_path_factory.mktemp(request.param))


def test_samples_scores_and_constraints_over_a_shared_prefix_in_chunks(saved, monkeypatch):
    use_short_steps(monkeypatch)
    model, folder = saved
    prompts = [TOKENS[:128] + TOKENS[at : at + 5] for at in (150, 160, 170)]
    with batchgen.Generator(folder, device="cpu", kv_cache="4MiB") as generator:
        samples = generator.generate(prompts, n=3, temperature=1.0, max_tokens=5, logprobs=0, seed=0)
        # With sliding windows, a row computes the prefix's last block again rather than wait a step for it.
        assert generator._engine.counters.prompt_tokens_computed - (128 + 3 * 5) in (0, 16)
        scores = generator.score(prompts[:1], [[TOKENS[200:260], TOKENS[:1], TOKENS[5:8]]], logprobs=0)
        digits = generator.generate(prompts[1:], regex="[0-9]{4}", n=2, temperature=1.0, logprobs=0)
    assert all(re.fullmatch("[0-9]{4}", each.text) for result in digits for each in result.completions)
    assert_logprobs_equal(model, [*prompts, *prompts], [*samples, *scores, *digits])


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_a_preempted_sequence_gets_the_keys_of_every_layer_back(saved, preemption, monkeypatch):
    model, folder = saved
    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1e9)  # admit too much, so as to preempt
    prompts = [TOKENS[at : at + 20] for at in (0, 50, 100)]
    options = {"block_size": 4, "kv_cache": cache_for(80, folder), "preemption": preemption}
    with batchgen.Generator(folder, device="cpu", **options) as generator:
        results = generator.generate(prompts, n=2, temperature=1.0, max_tokens=20, logprobs=0, seed=0)
        counters = generator._engine.counters
    assert counters.preemptions > 0
    assert (counters.blocks_swapped > 0) == (preemption == "swap")
    assert_logprobs_equal(model, prompts, results)


def test_speculation_changes_no_token(saved):
    model, folder = saved
    # Only three tokens are likely, so that the answer repeats itself and drafts are both kept and dropped.
    options = {"max_tokens": 40, "logit_bias": dict.fromkeys(TOKENS[:3], 30), "temperature": 1.0, "seed": 0}
    tokens = []
    for speculate in (False, True):
        with batchgen.Generator(folder, device="cpu", kv_cache="4MiB", speculate=speculate) as generator:
            results = generator.generate([TOKENS[:30]], logprobs=0, **options)
            counters = generator._engine.counters
        tokens.append(results[0].completions[0].token_ids)
    assert 0 < counters.drafts_accepted < counters.drafts
    assert tokens[0] == tokens[1]
    assert_logprobs_equal(model, [TOKENS[:30]], results)


@pytest.mark.parametrize(
    ("variant", "changes", "option"),
    [
        ("gemma4-e", {}, {"quantize": "int8"}),
        ("deepseek-v3", {"first_k_dense_replace": 9}, {"quantize": "int8"}),
        ("deepseek-v3", {"first_k_dense_replace": 9}, {"kv_dtype": "fp8"}),
    ],
)
def test_narrow_types_stay_close_to_transformers(variant, changes, option, tmp_path):
    model = tiny.build(variant, **changes)
    with batchgen.Generator(tiny.save(model, tmp_path), device="cpu", kv_cache="4MiB", **option) as generator:
        [result] = generator.score([TOKENS[:4]], [[TOKENS[4:60]]], logprobs=0)
    wanted = oracle.own_logprobs(model, TOKENS[:4], TOKENS[4:60])
    assert (
        1e-3 < (torch.tensor(result.completions[0].token_logprobs) - wanted).abs().mean() < wanted.std() / 5
    )


@pytest.mark.parametrize("variant", ["gemma4-e", "deepseek-v3", "glm4-moe-lite"])
def test_the_count_of_parameters_is_that_of_the_matrices(variant):
    model = tiny.build(variant)
    matrices = [
        each.numel()
        for name, each in model.named_parameters()
        if each.dim() > 1 and not re.search(r"vision|mlp\.gate\.", name)
    ]
    assert read_spec(model.config).parameters == sum(matrices)


def test_only_latents_and_the_keys_of_their_owners_are_cached():
    def token_bytes(**config):
        return Precision(torch.bfloat16).token_bytes(read_spec(read_config(config)))

    assert token_bytes(model_type="deepseek_v3") == 61 * (512 + 64) * 2
    kinds = (["sliding_attention"] * 4 + ["full_attention"]) * 7
    e2b = {
        "num_hidden_layers": 35,
        "layer_types": kinds,
        "num_kv_shared_layers": 20,
        "num_key_value_heads": 1,
    }
    assert token_bytes(model_type="gemma4_text", **e2b) == 2 * (12 * 256 + 3 * 512) * 2


@pytest.mark.parametrize(
    ("variant", "changes", "words"),
    [
        ("gemma4-moe", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4-moe", {"num_kv_shared_layers": 2}, "no keys of their own, as in a draft model"),
        ("gemma4-moe", {"hidden_size_per_layer_input": 8}, "per-layer embeddings .* same vocabulary"),
        ("deepseek-v3", {"num_key_value_heads": 2}, "num_key_value_heads"),
        # transformers ignores these, but DeepSeek's own code does not.
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func to 'softmax'"),
        ("glm4-moe-lite", {"topk_method": "greedy"}, "topk_method to 'greedy'"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq to 2"),
    ],
)
def test_a_config_that_the_layers_would_get_wrong_is_refused(variant, changes, words):
    family, settings = tiny.VARIANTS[variant]
    with pytest.raises(batchgen.BatchgenError, match=words):
        read_spec(read_config({"model_type": family} | settings | changes))
