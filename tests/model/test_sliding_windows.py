"""Models whose sliding-window layers free their blocks. test_families.py has each family's tokens."""

import numpy as np
import pytest
from cache_sizes import cache_for

import batchgen
import oracle
import tiny
from batchgen.device import kv_layout as layouts
from batchgen.device.kv_cache import KVCache
from batchgen.model.checkpoint import read_config, read_spec

TOKENS = np.random.default_rng(0).integers(3, tiny.VOCAB, 4000).tolist()
FIVE_OF_SIX = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}


@pytest.mark.parametrize(
    ("config", "groups", "layers_per_block", "splits"),
    [
        ({"model_type": "llama"}, 1, 32, {1}),
        ({"model_type": "gemma2"}, 2, 13, {1}),
        ({"model_type": "gemma2", "sliding_window": 8192}, 1, 26, {1}),  # as long as any sequence
        ({"model_type": "gemma3_text", "num_hidden_layers": 62}, 6, 11, {1}),
        ({"model_type": "mistral"}, 8, 4, {1}),  # Every layer has the window.
        ({"model_type": "gemma4_text"}, 4, 5, {1, 2}),  # A full layer is twice the size of the others.
    ],
)
def test_the_groups_of_published_shapes(config, groups, layers_per_block, splits):
    spec = read_spec(read_config(config))
    layout = layouts.kv_layout(spec)
    assert (layout.groups, *layout.pools.values(), set(layout.splits)) == (groups, layers_per_block, splits)
    assert len(set(layout.places.values())) == len(spec.attention_layers)
    assert all(spec.attention_layers[at].window for at, place in layout.places.items() if place.group)


def test_a_long_row_has_the_same_tokens_in_under_a_third_of_the_memory(tmp_path, monkeypatch):
    tiny.save(tiny.build("gemma3", **FIVE_OF_SIX, sliding_window=128, max_position_embeddings=4096), tmp_path)

    def run():
        with batchgen.Generator(tmp_path, device="cpu", kv_cache="32MiB") as generator:
            [result] = generator.generate([TOKENS[:3960]], max_tokens=40, ignore_eos=True)
            return result.completions[0].token_ids, generator._engine.counters.kv_peak_bytes

    tokens, peak = run()
    monkeypatch.setattr(layouts, "MAX_GROUPS", 1)
    wanted, whole = run()
    assert tokens == wanted
    assert peak <= 0.3 * whole


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("variant", "sizes", "splits", "preemption"),
    [
        ("gemma3", {}, (1, 1), "recompute"),
        ("gemma4-moe", {"head_dim": 8, "global_head_dim": 32}, (1, 2), "swap"),
        ("gemma4-moe", {"head_dim": 16, "global_head_dim": 16}, (2, 1), "swap"),
    ],
)
def test_prefixes_forks_penalties_and_preemption(
    variant, sizes, splits, preemption, device, tmp_path, monkeypatch
):
    model = tiny.build(variant, **FIVE_OF_SIX, **sizes, sliding_window=6)
    tiny.save(model, tmp_path)
    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1e9)  # admit too much, so as to preempt
    moves, move = [], KVCache.move
    monkeypatch.setattr(KVCache, "move", lambda *given: moves.append(given[1].kind) or move(*given))
    prompts = [TOKENS[:33] + TOKENS[at : at + 3] for at in (50, 60, 70, 80)]
    options = {"block_size": 4, "kv_cache": cache_for(80, tmp_path), "preemption": preemption}
    with batchgen.Generator(tmp_path, device=device, dtype="float32", **options) as generator:
        samples = generator.generate(prompts, n=2, temperature=1.0, max_tokens=14, logprobs=0, seed=0)
        assert generator._engine.counters.preemptions > 0
        assert layouts.kv_layout(generator._engine._checkpoint.spec).splits[:2] == splits
        [penalized] = generator.generate(prompts[:1], max_tokens=14, repetition_penalty=3.0)
    assert ("in" in moves) == (preemption == "swap")
    for prompt, result in zip(prompts, samples, strict=True):
        for each in result.completions:
            wanted = oracle.own_logprobs(model, prompt, each.token_ids)
            assert each.token_logprobs == pytest.approx(wanted.tolist(), abs=3e-4)
    wanted = oracle.greedy(model, prompts[0], tiny.EOS, 14, repetition_penalty=3.0)
    assert penalized.completions[0].token_ids == wanted
