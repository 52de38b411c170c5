"""`--deterministic`: a row has the same bits alone as in any company, cache or number of threads."""

import numpy as np
import pytest
import torch

import batchgen
import oracle
import tiny
from api_helpers import command
from batchgen.device.checks.invariance import INVARIANCE
from batchgen.device.cpu import CpuPlatform
from batchgen_kernels import cpu
from batchgen_kernels.cpu import invariant
from model.cache_sizes import cache_for

TOKENS = np.random.default_rng(0).integers(3, tiny.VOCAB, 300).tolist()
PROMPTS = [
    TOKENS[:shared] + TOKENS[at : at + 4]
    for shared, at in [(70, 100), (70, 110), (70, 120), (41, 130), (0, 140), (70, 150)]
]
KINDS = [
    {"temperature": 0.0},
    {"n": 3, "temperature": 1.0, "top_p": 0.9},
    {"beam": 3, "n": 2},
    {"temperature": 0.0, "repetition_penalty": 1.3},
    {"temperature": 1.0, "top_k": 5},
    {"temperature": 0.0, "min_tokens": 4},
]


def bits(generator, rows):
    """The completions of some rows. A row's noise goes by its index, so the others stay in as one token."""
    prompts = [prompt if row in rows else [5] for row, prompt in enumerate(PROMPTS)]
    kinds = [kind if row in rows else {"max_tokens": 1} for row, kind in enumerate(KINDS)]
    results = generator.generate(prompts, row_options=kinds, max_tokens=12, logprobs=2, seed=0)
    assert not any(result.error for result in results)
    return {
        row: [
            (each.token_ids, each.token_logprobs, each.logprob, each.score, list(each.top_logprobs))
            for each in results[row].completions
        ]
        for row in rows
    }


def alone_and_crowded(folder, monkeypatch, **options):
    rows = range(len(PROMPTS))
    with batchgen.Generator(folder, **options, kv_cache="8MiB", prefix_sharing=False) as generator:
        alone = {row: bits(generator, [row])[row] for row in rows}
    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1e9)  # admit too much, so as to preempt
    size = cache_for(136, folder, getattr(torch, options["dtype"]))
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        with batchgen.Generator(folder, **options, kv_cache=size, block_size=4) as generator:
            crowded, counters = bits(generator, rows), generator._engine.counters
    finally:
        torch.set_num_threads(threads)
    assert counters.preemptions > 0
    assert counters.prompt_tokens_computed < sum(map(len, PROMPTS))  # Prompt work is still shared.
    return alone, crowded


@pytest.mark.parametrize(
    ("variant", "dtype", "more"),
    [
        ("llama", "float32", {"speculate": True}),
        ("llama", "bfloat16", {}),
        ("mixtral", "int16", {}),
        pytest.param("llama", "float16", {}, marks=pytest.mark.slow),
        pytest.param("llama", "float32", {"quantize": "int8"}, marks=pytest.mark.slow),
        pytest.param("llama", "float32", {"quantize": "int4"}, marks=pytest.mark.slow),
        ("gemma2", "float32", {}),  # windows, and capped scores and logits
        pytest.param("gpt2", "float32", {}, marks=pytest.mark.slow),
        pytest.param("gpt-oss", "float32", {}, marks=pytest.mark.slow),
        pytest.param("qwen3-next", "float32", {}, marks=pytest.mark.slow),  # recurrent, with experts
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_in_any_company(variant, dtype, more, tmp_path, monkeypatch):
    if dtype == "int16" and not CpuPlatform().computes(torch.int16):
        pytest.skip("the product needs AVX2")
    changes = {"activation_function": "gelu"} if variant == "gpt2" else {}
    model = tiny.build(variant, **changes)
    tiny.save(model, tmp_path)
    alone, crowded = alone_and_crowded(
        tmp_path, monkeypatch, device="cpu", dtype=dtype, deterministic=True, **more
    )
    assert alone == crowded
    if dtype == "float32" and "quantize" not in more:
        [(tokens, logprobs, *_)] = alone[0]
        assert logprobs == pytest.approx(oracle.own_logprobs(model, PROMPTS[0], tokens).tolist(), abs=3e-4)


def test_without_the_option_those_rows_do_differ(tiny_model, monkeypatch):
    alone, crowded = alone_and_crowded(tiny_model, monkeypatch, device="cpu", dtype="float32")
    assert alone != crowded


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["gemma2", "qwen3-next"])
def test_a_row_has_the_same_bits_on_a_gpu(variant, tmp_path, monkeypatch):
    folder = tiny.save(variant, tmp_path)
    alone, crowded = alone_and_crowded(
        folder, monkeypatch, device="cuda", dtype="bfloat16", deterministic=True
    )
    assert alone == crowded


def test_kernels_that_are_not_invariant_are_found_before_the_first_row(tmp_path, monkeypatch, capsys):
    folder = tiny.save(tiny.build("mistral", head_dim=64), tmp_path)
    doctor = "doctor", "--model", folder, "--device", "cpu", "--dtype", "float32", "--deterministic"
    assert command(*doctor) == 0
    assert INVARIANCE in capsys.readouterr().out
    monkeypatch.setattr(invariant, "attend", cpu.attend)
    assert command(*doctor) == 1
    assert INVARIANCE in capsys.readouterr().err
    with pytest.raises(batchgen.BatchgenError, match="--deterministic cannot be kept"):
        batchgen.Generator(folder, device="cpu", dtype="float32", deterministic=True).generate([[5]])


@pytest.mark.parametrize(
    ("variant", "options", "words"),
    [
        ("deepseek-v3", {}, "latent attention"),
        ("llama", {"model_impl": "transformers"}, "transformers' layers"),
    ],
)
def test_what_has_no_fixed_order_is_refused(variant, options, words, tmp_path):
    with pytest.raises(batchgen.BatchgenError, match=f"--deterministic does not support .*{words}"):
        batchgen.Generator(tiny.save(variant, tmp_path), device="cpu", deterministic=True, **options)
