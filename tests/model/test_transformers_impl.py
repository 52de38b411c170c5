"""`--model-impl transformers`: it gives transformers' results, or it refuses."""

import json
import logging

import pytest
import sweep_models
import tiny_of_any_type
import torch
from cache_sizes import cache_for
from safetensors.torch import load_file, save_file
from transformers.models.gpt_neox import modeling_gpt_neox

import batchgen
import oracle
import tiny
from batchgen.core.errors import Refused
from batchgen.model.checkpoint import Checkpoint

PROMPTS = sweep_models.prompts()[:4]


@pytest.fixture(scope="module")
def neox(tmp_path_factory):
    return tiny.save(tiny_of_any_type.build("gpt_neox"), tmp_path_factory.mktemp("neox"))


def config_only(folder, model_type, **changes):
    tiny_of_any_type.tiny_config(model_type, **changes).save_pretrained(folder)
    return str(folder)


def edited(source, target, **settings):
    for file in source.iterdir():
        (target / file.name).write_bytes(file.read_bytes())
    (target / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | settings)
    )
    return target


def tokens(generator, **options):
    results = generator.generate(PROMPTS, max_tokens=10, **options)
    return [[each.token_ids for each in result.completions] for result in results]


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {}),  # learned positions, and Conv1D for a linear layer
        ("gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
        ("phimoe", {"sliding_window": 20}),  # Only its mask has the window.
        ("deepseek_v2", {}),  # values that are smaller than the keys
        ("diffllama", {}),  # two calls of attention in a layer
        ("laguna", {"num_attention_heads_per_layer": [2, 6, 4, 2]}),
    ],
)
def test_it_equals_transformers(model_type, changes, tmp_path):
    model = tiny_of_any_type.build(model_type, **changes)
    tiny.save(model, tmp_path)
    assert sweep_models.largest_error(model, tmp_path, device="cpu", model_impl="transformers") < 1e-4


@pytest.mark.parametrize("preemption", ["recompute", "swap"])
def test_beams_survive_preemption(neox, preemption, monkeypatch):
    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1e9)  # admit too much, so as to preempt
    model, options = tiny_of_any_type.load(neox), {"block_size": 4, "preemption": preemption}
    with batchgen.Generator(neox, device="cpu", kv_cache=cache_for(136, neox), **options) as generator:
        found = tokens(generator, beam=3, n=3)
        assert generator._engine.counters.preemptions > 0
    assert found == [oracle.beams(model, prompt, tiny.EOS, 10, 3, 3)[0] for prompt in PROMPTS]


@pytest.mark.parametrize("engine", [{"speculate": True}, {"kv_dtype": "fp8"}])
def test_the_engines_features_work_as_with_our_decoder(tiny_model, engine):
    found = []
    for model_impl in "native", "transformers":
        with batchgen.Generator(tiny_model, device="cpu", model_impl=model_impl, **engine) as generator:
            sampled = tokens(generator, n=2, temperature=0.8, seed=1, repetition_penalty=1.3)
            found.append([tokens(generator), sampled, tokens(generator, regex="[a-z ]{30}")])
            labelled = generator.generate(PROMPTS, choice=["one two", "three", "four five six"])
            found[-1].append([result.completions[0].text for result in labelled])
    assert found[0] == found[1]


@pytest.mark.parametrize(
    "engine",
    [
        {"device": "cpu", "dtype": "bfloat16"},
        {"device": "cpu", "quantize": "int8"},
        pytest.param({"device": "cuda", "dtype": "bfloat16", "quantize": "fp8"}, marks=pytest.mark.gpu),
    ],
)
def test_narrow_types_stay_close(neox, engine):
    with batchgen.Generator(neox, kv_cache="1MiB", **engine) as generator:
        [completion] = generator.generate(PROMPTS[1:2], max_tokens=16, logprobs=0, ignore_eos=True)[
            0
        ].completions
    exact = oracle.own_logprobs(tiny_of_any_type.load(neox), PROMPTS[1], completion.token_ids)
    assert 1e-4 < (torch.tensor(completion.token_logprobs) - exact).abs().mean() < 0.15


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "changes", "has_graphs"),
    [
        ("gpt_neox", {}, True),
        ("gemma2", {}, True),
        ("olmoe", {}, True),
        ("deepseek_v2", {}, True),
        ("llama", tiny.rope("dynamic", factor=2.0), False),  # It compares positions on the host.
        ("jetmoe", {}, False),  # Its experts are its own loop.
    ],
)
def test_on_a_gpu(model_type, changes, has_graphs, tmp_path):
    model = tiny_of_any_type.build(model_type, **changes)
    tiny.save(model, tmp_path)
    options = {"device": "cuda", "dtype": "float32", "kv_cache": "1MiB", "model_impl": "transformers"}
    with batchgen.Generator(tmp_path, **options) as generator:
        results = generator.generate(PROMPTS[:3], max_tokens=3)
        assert (generator._engine._runner.graphs is not None) == has_graphs
    wanted = [oracle.greedy(model, prompt, tiny.EOS, 3) for prompt in PROMPTS[:3]]
    assert [result.completions[0].token_ids for result in results] == wanted


def test_auto_chooses_it_only_for_other_families_and_says_so(neox, tiny_model, caplog):
    with caplog.at_level(logging.WARNING, "batchgen"), batchgen.Generator(neox, device="cpu") as generator:
        generator.generate(["a"], max_tokens=1)
    assert "runs with transformers' layers, which is slower" in caplog.text
    assert Checkpoint(str(tiny_model)).notices == []
    with pytest.raises(Refused, match="does not know 'gpt_neox', so try --model-impl transformers"):
        batchgen.Generator(neox, model_impl="native")


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("mamba", {}, "it has linear_attention layers.*transformers' own generate"),
        ("qwen3_next", {}, "it has linear_attention layers.*try --model-impl native"),
        ("bloom", {}, "do not call transformers' AttentionInterface"),
        ("gpt_oss", {}, "needs attention sinks"),
        ("falcon", {"alibi": True}, "a mask or a bias of its own"),
        ("bert", {"is_decoder": False}, "bidirectional"),
        ("gpt_neox", {"is_causal": False}, "bidirectional"),
        ("bart", {}, "counts positions itself"),
        ("bart", {"is_encoder_decoder": True}, "encoder-decoder"),
        ("gpt_neox", {"quantization_config": {"quant_method": "fp8"}}, "quantized checkpoints"),
    ],
)
def test_what_would_be_wrong_is_refused_without_the_weights(model_type, changes, message, tmp_path):
    with pytest.raises(Refused, match=message):
        Checkpoint(config_only(tmp_path, model_type, **changes), model_impl="transformers")


def test_tensor_parallelism_and_adapters_are_refused_by_name(neox, tmp_path):
    with pytest.raises(Refused, match="--tensor-parallel does not support"):
        batchgen.Generator(neox, device="cpu", tensor_parallel=2)
    adapter = {"peft_type": "LORA", "base_model_name_or_path": str(neox)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    with pytest.raises(Refused, match="does not support LoRA adapters"):
        batchgen.Generator(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "changes", "limit"),
    [
        ("phi3", tiny.VARIANTS["phi3"][1], 76),
        ("llama4_text", {"attention_chunk_size": 32}, 32),
        ("llama4_text", {"floor_scale": 32}, 31),
    ],
)
def test_a_sequence_ends_before_an_unsupported_mechanism_sets_in(model_type, changes, limit, tmp_path):
    folder = config_only(tmp_path, model_type, **changes)
    checkpoint = Checkpoint(folder, model_impl="transformers")
    assert checkpoint.spec.max_length == limit
    assert f"after {limit} tokens" in checkpoint.notices[-1]
    with pytest.raises(Refused, match=f"--max-length can be at most {limit}"):
        Checkpoint(folder, max_length=limit + 1, model_impl="transformers")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_at_loading_finds_slight_mixing_outside_attention(neox, dtype, monkeypatch):
    forward = modeling_gpt_neox.GPTNeoXMLP.forward
    monkeypatch.setattr(
        modeling_gpt_neox.GPTNeoXMLP, "forward", lambda self, x: forward(self, x + 0.002 * (x.cumsum(1) - x))
    )
    with pytest.raises(Refused, match="logits differ from its own"):
        batchgen.Generator(neox, device="cpu", dtype=dtype).generate(["a"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("gpt_neox.final_layer_norm.bias"), "no tensor .*final_layer_norm.bias"),
        (
            lambda tensors: tensors.update(extra=torch.ones(1)),
            "does not explain 1 of the tensors, such as extra",
        ),
        (lambda tensors: tensors.update({"gpt_neox.final_layer_norm.bias": torch.ones(3)}), r"shape \(3,\)"),
    ],
)
def test_every_tensor_must_be_accounted_for(neox, change, message, tmp_path):
    tensors = load_file(neox / "model.safetensors")
    change(tensors)
    save_file(tensors, edited(neox, tmp_path) / "model.safetensors")
    with pytest.raises(Refused, match=message):
        batchgen.Generator(tmp_path, device="cpu").generate(["a"])


def test_a_checkpoints_code_is_never_run(neox, tmp_path):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.GPTNeoXForCausalLM"}
    edited(
        neox, tmp_path, auto_map=auto_map, _attn_implementation_internal="own", experts_implementation="own"
    )
    (tmp_path / "custom_generate").mkdir()
    for name in "own.py", "custom_generate/generate.py":
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with batchgen.Generator(tmp_path, device="cpu") as generator:
        assert tokens(generator)[0] == [oracle.greedy(tiny_of_any_type.load(neox), PROMPTS[0], tiny.EOS, 10)]
    with pytest.raises(Refused, match="does not know 'own'; the checkpoint's own code is never run"):
        batchgen.Generator(edited(neox, tmp_path, auto_map=auto_map, model_type="own"))
    assert not (tmp_path / "ran").exists()
