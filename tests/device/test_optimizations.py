"""Each optimization takes effect exactly when it is enabled, and leaves the results alone."""

import gc
import weakref
from dataclasses import fields

import numpy as np
import pytest

import batchgen
import oracle
import tiny
from batchgen.device.config import find_platform
from batchgen.device.platform import Optimizations
from batchgen.device.runner import ModelRunner
from batchgen.model.decoder import Decoder
from batchgen.schedule.scheduler import Scheduler
from batchgen_kernels.interface import SPAN_FIELDS

NAMES = [each.name for each in fields(Optimizations)]


def spy(monkeypatch, owner, method):
    """Return a list that gets the first argument of each call."""
    calls, original = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda self, *given: calls.append(given[0]) or original(self, *given))
    return calls


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("names", [[], *([name] for name in NAMES), NAMES], ids="+".join)
def test_optimizations_take_effect_and_give_the_scores_of_transformers(names, device, tmp_path, monkeypatch):
    model = tiny.build("llama", max_position_embeddings=2048)
    platform = find_platform(device)
    platform.optimizations, platform.max_seqs, platform.token_budget = (
        Optimizations(**dict.fromkeys(names, True)),
        8,
        128,
    )
    monkeypatch.setattr("batchgen.engine.text_engine.find_platform", lambda name: platform)
    long = np.random.default_rng(0).integers(3, tiny.VOCAB, 1300).tolist()
    prompts = [long, *([*long[:22], 3 + row, 9] for row in range(6))]
    kinds = [{}, {"n": 3, "temperature": 0.3}, {"beam": 2}, {"repetition_penalty": 1.3}, {}, {}, {}]
    with batchgen.Generator(tiny.save(model, tmp_path), dtype="float32", kv_cache="8MiB") as generator:
        generator.generate([long[:40]], max_tokens=1)  # The short prompts share 1 block and 6 tokens of it.
        steps, finished = (
            spy(monkeypatch, ModelRunner, "forward"),
            spy(monkeypatch, Decoder, "finish_last_layer"),
        )
        scheduled_ahead = spy(monkeypatch, Scheduler, "complete")
        results = generator.generate(prompts, row_options=kinds, max_tokens=12, logprobs=0)
    positions = np.concatenate([step.positions for step in steps])
    in_effect = {
        "trim_last_layer": 0 < sum(map(len, finished)) < len(positions),  # A CUDA graph makes no calls.
        "copy_partial_blocks": 20 not in positions,
        "split_kv": any(spans[:, SPAN_FIELDS.index("more")].any() for step in steps for spans in step.spans),
        "overlap_scheduling": bool(scheduled_ahead),
    }
    assert in_effect == {name: name in names for name in NAMES}
    assert results[0].completions[0].token_ids == oracle.greedy(model, long, tiny.EOS, 12)
    for prompt, result in zip(prompts, results, strict=True):
        for each in result.completions:
            wanted = oracle.own_logprobs(model, prompt, each.token_ids)
            assert each.token_logprobs == pytest.approx(wanted.tolist(), abs=2e-4)


@pytest.mark.slow
def test_a_prompt_of_32000_tokens(tmp_path):
    model = tiny.build(
        "llama", max_position_embeddings=32768, num_hidden_layers=1, num_attention_heads=2, head_dim=16
    )
    prompt = np.random.default_rng(0).integers(3, tiny.VOCAB, 32_000).tolist()
    generator = batchgen.Generator(tiny.save(model, tmp_path), device="cpu", dtype="float32")
    [[found]] = (each.completions for each in generator.generate([prompt], max_tokens=3, logprobs=0))
    model.set_attn_implementation("sdpa")  # which never holds all the scores
    wanted = oracle.own_logprobs(model, prompt, found.token_ids)
    assert found.token_logprobs == pytest.approx(wanted.tolist(), abs=2e-3)


@pytest.mark.parametrize(
    ("variant", "dtype", "calls_torch"),
    [
        ("llama", "float32", False),
        ("mixtral", "float32", True),
        ("gemma3", "float32", True),
        ("qwen2-moe", "bfloat16", True),
    ],
)
def test_a_cpu_graph_gives_the_same_bits_as_python(variant, dtype, calls_torch, tmp_path):
    from batchgen_kernels.cpu.gemm_float import FloatLinear

    def logprobs():
        generator = batchgen.Generator(folder, device="cpu", dtype=dtype)
        runner = generator._engine._runner
        graphs = runner.cpu_graphs = None if found else runner.cpu_graphs
        results = generator.generate([[5, 6, 7], [9]], max_tokens=9, logprobs=0, ignore_eos=True)
        if graphs and isinstance(runner.decoder.head, FloatLinear):
            assert graphs.capturable and graphs.calls_torch == calls_torch
        return [result.completions[0].token_logprobs for result in results]

    folder, found = tiny.save(variant, tmp_path), None
    found = logprobs()
    assert found == logprobs()


def test_a_dropped_generator_frees_its_model_without_a_collection(tiny_model):
    generator = batchgen.Generator(tiny_model, device="cpu")
    generator.generate([[5, 6]], max_tokens=2)
    runner = weakref.ref(generator._engine._runner)
    gc.disable()
    try:
        del generator
        assert runner() is None
    finally:
        gc.enable()
