"""Every family, saved by transformers and loaded from disk, against transformers."""

import numpy as np
import pytest
import torch

import batchgen
import oracle
import tiny


def prompts_with_a_common_beginning():
    rng = np.random.default_rng(0)
    common = rng.integers(3, tiny.VOCAB, 70).tolist()
    return [
        [7],
        *(
            common[:shared] + rng.integers(3, tiny.VOCAB, own).tolist()
            for shared, own in [(70, 3), (70, 9), (41, 30)]
        ),
    ]


def pool_of(tokens, folder):
    from batchgen.model.checkpoint import Checkpoint

    return tokens * Checkpoint(str(folder)).spec.kv_elements * 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_float32_equals_transformers(variant, device, tmp_path, monkeypatch):
    model, prompts = tiny.build(variant), prompts_with_a_common_beginning()
    tiny.save(model, tmp_path)
    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1e9)  # admit too much, so as to preempt
    generator = batchgen.Generator(
        tmp_path, device=device, dtype="float32", block_size=4, kv_cache=pool_of(136, tmp_path)
    )

    for prompt, result in zip(prompts, generator.generate(prompts, max_tokens=16, logprobs=100), strict=True):
        [completion] = result.completions
        assert completion.token_ids == oracle.greedy(model, prompt, tiny.EOS, 16)
        wanted = oracle.logprobs(model, prompt, completion.token_ids)
        ids = torch.tensor([[each.token_id for each in rivals] for rivals in completion.top_logprobs])
        found = torch.tensor([[each.logprob for each in rivals] for rivals in completion.top_logprobs])
        torch.testing.assert_close(found, wanted.gather(1, ids), atol=2e-4, rtol=0)
        torch.testing.assert_close(found, wanted.topk(100).values, atol=2e-4, rtol=0)

    for prompt, result in zip(prompts, generator.generate(prompts, max_tokens=10, beam=3, n=3), strict=True):
        tokens, scores = oracle.beams(model, prompt, tiny.EOS, 10, 3, 3)
        assert [each.token_ids for each in result.completions] == tokens
        assert [each.score for each in result.completions] == pytest.approx(scores, abs=1e-3)
    counters = generator._engine.counters
    assert counters.preemptions > 0
    assert counters.blocks_allocated < counters.blocks_unshared


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_half_types_are_as_close_to_float32_as_those_of_transformers(variant, device, dtype, tmp_path):
    if device == "cpu" and variant not in ("llama", "gpt2"):
        pytest.skip("on a CPU, two families cover the half types")
    model = tiny.build(variant).to(getattr(torch, dtype))
    tiny.save(model, tmp_path)
    common = np.random.default_rng(0).integers(3, tiny.VOCAB, 260).tolist()
    prompts = [[*common, 5], [*common, 6, 7], common[:9]]
    with batchgen.Generator(tmp_path, device=device, dtype=dtype, kv_cache="8MiB") as generator:
        kinds = [{"n": 3, "top_p": 0.9}, {"beam": 3, "n": 2}, {"repetition_penalty": 1.2}]
        results = generator.generate(prompts, row_options=kinds, max_tokens=20, logprobs=0, ignore_eos=True)

    cases = [
        (prompt, each) for prompt, result in zip(prompts, results, strict=True) for each in result.completions
    ]
    assert len(cases) == 6
    ours = torch.tensor([each.token_logprobs for _, each in cases])
    theirs = torch.stack([oracle.own_logprobs(model, prompt, each.token_ids) for prompt, each in cases])
    exact_model = type(model).from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    exact = torch.stack([oracle.own_logprobs(exact_model, prompt, each.token_ids) for prompt, each in cases])
    assert (ours - exact).abs().mean() < 2 * (theirs - exact).abs().mean()
