"""Every family, saved by transformers and loaded from disk, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from cache_sizes import cache_for

import batchgen
import oracle
import tiny
from batchgen.model import families
from batchgen.model.rope import SCALINGS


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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_float32_equals_transformers(variant, device, tmp_path, monkeypatch):
    model, prompts = tiny.build(variant), prompts_with_a_common_beginning()
    tiny.save(model, tmp_path)
    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1e9)  # admit too much, so as to preempt
    generator = batchgen.Generator(
        tmp_path, device=device, dtype="float32", block_size=4, kv_cache=cache_for(136, tmp_path)
    )

    for prompt, result in zip(prompts, generator.generate(prompts, max_tokens=16, logprobs=100), strict=True):
        [completion] = result.completions
        assert completion.token_ids == oracle.greedy(model, prompt, tiny.EOS, 16)
        wanted = oracle.logprobs(model, prompt, completion.token_ids)
        ids = torch.tensor(
            [[each.token_id for each in top_logprobs] for top_logprobs in completion.top_logprobs]
        )
        found = torch.tensor(
            [[each.logprob for each in top_logprobs] for top_logprobs in completion.top_logprobs]
        )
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
    if device == "cpu" and variant not in ("llama", "gpt2", "mixtral", "qwen3.5"):
        pytest.skip("on a CPU, four families cover the half types")
    # With every expert chosen, a near-tie in the router cannot send the two down different paths.
    settings = tiny.VARIANTS[variant][1]
    settings = settings.get("text_config", settings)
    experts = next(
        filter(None, map(settings.get, ["num_experts", "num_local_experts", "n_routed_experts"])), 0
    )
    every = (
        {"top_k_experts" if "top_k_experts" in settings else "num_experts_per_tok": experts}
        if experts
        else {}
    )
    every |= {"topk_group": settings["n_group"]} if "n_group" in settings else {}
    model = tiny.build(variant, **every).to(getattr(torch, dtype))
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


def in_attention(change):
    return lambda spec: spec.with_attention(lambda _, each: change(each, spec))


def in_rope(**changes):
    return in_attention(lambda each, _: {"rope": replace(each.rope, **changes)})


def in_mixture(**changes):
    def change(layer):
        return replace(layer, mixture=layer.mixture and replace(layer.mixture, **changes))

    return lambda spec: replace(spec, layers=tuple(map(change, spec.layers)))


@pytest.mark.parametrize(
    ("variant", "omission"),
    [
        ("mistral", in_attention(lambda each, _: {"window": each.window + 1})),
        ("smollm3", in_attention(lambda _, spec: {"rope": spec.attentions[0].rope})),
        ("gemma3", in_attention(lambda _, spec: {"rope": spec.attentions[0].rope})),
        ("gemma2", in_attention(lambda each, _: {"scale": each.head_dim**-0.5})),
        ("gemma2", lambda spec: replace(spec, attention_softcap=0.0)),
        ("gemma2", lambda spec: replace(spec, logit_softcap=0.0)),
        ("gemma2", lambda spec: replace(spec, activation="gelu")),
        ("phi3", in_rope(short_length=0)),
        ("qwen3", in_rope(magnitude=1.0)),
        ("mistral3", in_rope(query_scale_length=0)),
        ("gemma4-moe", lambda spec: replace(spec, value_norm=False)),
        ("gemma4-moe", in_rope(pairs="halves")),
        ("gemma4-e", in_attention(lambda each, _: {"kv_source": 0} if each.kv_source == 2 else {})),
        ("deepseek-v3", in_rope(pairs="halves")),
        ("gpt-oss", lambda spec: replace(spec, activation=replace(spec.activation, limit=7.0))),
        ("gpt-oss", lambda spec: replace(spec, names=replace(spec.names, interleaved_gate=False))),
        ("mixtral", in_mixture(renormalize=False)),
        ("glm4-moe", in_mixture(top_groups=3)),
        ("granite", lambda spec: replace(spec, eps=spec.eps * spec.residual_scale**2)),
        ("opt", lambda spec: replace(spec, position_offset=0)),
        ("llama-3", "llama3"),
    ],
)
def test_that_test_notices_a_missing_mechanism(variant, omission, tmp_path, monkeypatch):
    """A tensor that is left out is refused at loading. These are the mechanisms that have none."""
    family = tiny.build(variant).config.get_text_config().model_type
    if isinstance(omission, str):
        monkeypatch.setitem(SCALINGS, omission, SCALINGS["default"])
    else:
        read = families.FAMILIES[family]
        monkeypatch.setitem(families.FAMILIES, family, lambda config: omission(read(config)))
    with pytest.raises(AssertionError):
        test_float32_equals_transformers(variant, "cpu", tmp_path, monkeypatch)
