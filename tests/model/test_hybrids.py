"""Models with recurrent layers, through the features of the engine that handle their states.

test_families.py compares every family's logits, greedy tokens and beams with those of transformers.
"""

import json
import re
from dataclasses import replace

import pytest
import torch
from cache_sizes import cache_for
from engine_features import TOKENS, assert_logprobs_equal, use_short_steps
from safetensors.torch import save_file

import batchgen
import oracle
import tiny
from api_helpers import command, jsonl
from batchgen.device.cpu import CpuPlatform
from batchgen.device.precision import Precision
from batchgen.device.recurrent_states import RecurrentStates
from batchgen.device.state_budget import state_slots
from batchgen.model.checkpoint import Checkpoint, read_config, read_spec


@pytest.fixture(scope="module", params=["qwen3.5", "lfm2", "nemotron-h"])
def hybrid(request, tmp_path_factory):
    """A model with each kind of recurrent layer, and its folder."""
    model = tiny.build(request.param)
    return model, tiny.save(model, tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save("qwen3.5", tmp_path_factory.mktemp("qwen3.5"))


def test_samples_scores_and_constraints_over_a_shared_prefix_in_chunks(hybrid, monkeypatch):
    use_short_steps(monkeypatch)
    model, folder = hybrid
    prompts = [TOKENS[:128] + TOKENS[at : at + 5] for at in (150, 160, 170)]
    with batchgen.Generator(folder, device="cpu", kv_cache="4MiB") as generator:
        samples = generator.generate(prompts, n=3, temperature=1.0, max_tokens=5, logprobs=0, seed=0)
        assert generator._engine.counters.prompt_tokens_computed == 128 + 3 * 5
        scores = generator.score(prompts[:1], [[TOKENS[200:260], TOKENS[:1], TOKENS[5:8]]], logprobs=0)
        digits = generator.generate(prompts[1:], regex="[0-9]{4}", n=2, temperature=1.0, logprobs=0)
    assert len({tuple(each.token_ids) for each in samples[0].completions}) > 1
    assert all(re.fullmatch("[0-9]{4}", each.text) for result in digits for each in result.completions)
    assert_logprobs_equal(model, [*prompts, *prompts], [*samples, *scores, *digits])


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_a_preempted_sequence_gets_its_state_back(hybrid, preemption, monkeypatch):
    model, folder = hybrid
    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1e9)  # admit too much, so as to preempt
    moves, move = [], RecurrentStates.move
    monkeypatch.setattr(RecurrentStates, "move", lambda *given: moves.append(given[1].kind) or move(*given))
    prompts = [TOKENS[at : at + 20] for at in (0, 50, 100)]
    options = {"block_size": 4, "kv_cache": cache_for(80, folder), "preemption": preemption}
    with batchgen.Generator(folder, device="cpu", **options) as generator:
        results = generator.generate(prompts, n=2, temperature=1.0, max_tokens=20, logprobs=0, seed=0)
        assert generator._engine.counters.preemptions > 0
    assert ("in" in moves) == (preemption == "swap")
    assert_logprobs_equal(model, prompts, results)


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_beams_and_early_ends_with_steps_scheduled_ahead_as_on_a_gpu(folder, preemption, monkeypatch):
    def start_overlapping(self, start=CpuPlatform.__init__):
        start(self)
        self.optimizations = replace(self.optimizations, overlap_scheduling=True)

    monkeypatch.setattr(CpuPlatform, "__init__", start_overlapping)
    monkeypatch.setattr("batchgen.schedule.forecast.CAUTION", -1e9)  # admit too much, so as to preempt
    model, prompts = tiny.build("qwen3.5"), [TOKENS[:12] + TOKENS[at : at + 8] for at in range(50, 110, 10)]
    stops = list(range(3, tiny.VOCAB, 12))
    kinds = [{"beam": 2, "n": 2}] * 3 + [{"n": 2, "temperature": 1.0, "stop_token_id": stops}] * 3
    options = {"block_size": 4, "kv_cache": cache_for(56, folder), "preemption": preemption}
    with batchgen.Generator(folder, device="cpu", **options) as generator:
        results = generator.generate(prompts, row_options=kinds, max_tokens=16, logprobs=0, seed=0)
        assert generator._engine.counters.preemptions > 0
    for prompt, result in zip(prompts[:3], results, strict=False):
        tokens, _ = oracle.beams(model, prompt, tiny.EOS, 16, 2, 2)
        assert [each.token_ids for each in result.completions] == tokens
    assert any(each.finish_reason == "stop" for result in results[3:] for each in result.completions)
    assert_logprobs_equal(model, prompts, results)


def test_a_qwen_mixture_as_it_is_published(tmp_path):
    """It has vision tensors, stacked experts and an MTP layer. Only its text config has the dtype."""
    model = tiny.build("qwen3.5-moe")
    config = json.loads((tiny.save(model, tmp_path) / "config.json").read_text())
    del config["architectures"]
    whole = {"model_type": "qwen3_5_moe", "text_config": config | {"dtype": "bfloat16"}}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    tensors = {
        name.replace("model.", "model.language_model.", 1): each for name, each in model.state_dict().items()
    }
    unused = {name: torch.zeros(2) for name in ("mtp.fc.weight", "model.visual.pos_embed.weight")}
    save_file(tensors | unused, tmp_path / "model.safetensors")

    assert Checkpoint(str(tmp_path)).dtype == torch.bfloat16
    with batchgen.Generator(tmp_path, device="cpu", dtype="float32", kv_cache="4MiB") as generator:
        results = generator.generate([TOKENS[:20]], max_tokens=4, logprobs=0)
    assert_logprobs_equal(model, [TOKENS[:20]], results)


def test_a_cpu_graph_holds_the_recurrent_layers(hybrid, monkeypatch):
    runners, prepare = [], CpuPlatform.prepare
    monkeypatch.setattr(CpuPlatform, "prepare", lambda *given: runners.append(given[1]) or prepare(*given))
    with batchgen.Generator(hybrid[1], device="cpu", kv_cache="4MiB") as generator:
        generator.generate([TOKENS[:5]], max_tokens=2)
        assert runners[0].cpu_graphs.capturable


@pytest.mark.slow
def test_int8_fuses_the_norm_into_the_gates_too(folder, monkeypatch):
    def logprobs():
        with batchgen.Generator(folder, device="cpu", kv_cache="4MiB", quantize="int8") as generator:
            return (
                generator.score([TOKENS[:4]], [[TOKENS[4:20]]], logprobs=0)[0].completions[0].token_logprobs
            )

    fused = logprobs()
    monkeypatch.setattr("batchgen.device.loader.fuse_decoder", lambda decoder: decoder)
    assert fused == pytest.approx(logprobs(), abs=0.02)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"speculate": True}, "--speculate does not support recurrent layers"),
        ({"tensor_parallel": 2}, "--tensor-parallel does not support hybrid models"),
        ({"kv_cache": "64KiB"}, "--kv-cache is less than 8 recurrent states and a block, which take"),
    ],
)
def test_what_a_hybrid_cannot_do_is_refused_by_name(folder, options, words):
    with pytest.raises(batchgen.BatchgenError, match=words):
        batchgen.Generator(folder, device="cpu", **options).generate([TOKENS[:3]])


@pytest.mark.parametrize(
    ("variant", "changes", "words"),
    [
        ("qwen3-next", {"hidden_act": "gelu"}, "recurrent layers have only silu"),
        ("qwen3-next", {"linear_num_key_heads": 4}, "6 recurrent heads cannot form 4 equal groups"),
        ("qwen3-next", {"layer_types": ["linear_attention"] * 3}, "none of its layers has attention"),
        ("qwen3-next", {"output_gate_type": "sigmoid"}, "output_gate_type to 'sigmoid'"),
        ("lfm2", {"use_pos_enc": False}, "use_pos_enc to False"),
        ("granite-hybrid", {"normalization_function": "layernorm"}, "implements only 'rmsnorm'"),
        ("lfm2", {"conv_L_cache": 1}, "convolution has a length of 1"),
        ("nemotron-h", {"time_step_limit": [0.01, 5.0]}, "limits the time step"),
        ("nemotron-h-moe", {"mlp_bias": True}, "experts have biases"),
    ],
)
def test_a_config_that_the_layers_would_get_wrong_is_refused(variant, changes, words):
    family, settings = tiny.VARIANTS[variant]
    with pytest.raises(batchgen.BatchgenError, match=words):
        read_spec(read_config({"model_type": family} | settings | changes))


@pytest.mark.parametrize("variant", ["qwen3-next", "lfm2", "granite-hybrid-moe", "nemotron-h-moe"])
def test_the_count_of_parameters_is_that_of_the_matrices(variant):
    model = tiny.build(variant)
    matrices = [
        each.numel()
        for name, each in model.named_parameters()
        if each.dim() > 1 and not re.search(r"(conv|conv1d|gate|router)\.weight", name)
    ]
    assert read_spec(model.config).parameters == sum(matrices)


def test_the_27b_qwen_keeps_147_mib_for_a_sequence():
    shape = {"num_hidden_layers": 64, "linear_num_value_heads": 48}
    spec = read_spec(read_config({"model_type": "qwen3_5_text"} | shape))
    assert round(Precision(torch.bfloat16).state_bytes(spec) / 2**20) == 147
    assert Precision(torch.bfloat16).token_bytes(spec) == 16 * 2 * 4 * 256 * 2


@pytest.mark.parametrize(
    ("budget", "wanted"), [(900, (4, 4)), (4000, (16, 4)), (18_000, (80, 10)), (10**6, (512, 64))]
)
def test_states_take_at_most_half_of_a_budget_that_has_room(budget, wanted):
    assert state_slots(budget, 100, 1000, 512) == (*wanted, 100 * sum(wanted))


def test_states_get_the_memory_that_short_sequences_cannot_fill(folder):
    def max_seqs(**options):
        with batchgen.Generator(folder, device="cpu", kv_cache="1MiB", block_size=4, **options) as generator:
            generator.generate([TOKENS[:2]], max_tokens=1)
            config = generator._engine._runner.config
        assert (config.max_seqs + config.saved_states) * config.state_bytes <= (
            2**20 - config.blocks * config.block_bytes
        )
        return config.max_seqs, config.blocks * config.block_size // config.max_seqs

    (usual, _), (short, tokens_each) = max_seqs(), max_seqs(max_length=8)
    assert short > 1.5 * usual
    assert tokens_each == 8


def test_more_samples_than_states_take_turns_and_more_beams_are_refused(folder):
    with batchgen.Generator(folder, device="cpu", kv_cache=cache_for(160, folder)) as generator:
        kinds = [{"n": 9, "temperature": 1.0, "logprobs": 0}, {"beam": 5}]
        samples, beams = generator.generate([TOKENS[:40]] * 2, row_options=kinds, max_tokens=3, seed=0)
        assert generator._engine.counters.prompt_tokens_computed < 2 * 40
    assert len(samples.completions) == 9
    assert_logprobs_equal(tiny.build("qwen3.5"), [TOKENS[:40]], [samples])
    assert "4 sequences; each needs a recurrent state, so raise --kv-cache" in str(beams.error)


def test_states_and_blocks_stay_within_the_kv_cache(folder, monkeypatch):
    runners, prepare = [], CpuPlatform.prepare
    monkeypatch.setattr(CpuPlatform, "prepare", lambda *given: runners.append(given[1]) or prepare(*given))
    with batchgen.Generator(folder, device="cpu", kv_cache="1MiB") as generator:
        generator.generate([TOKENS[:5]], max_tokens=1)
    states, (keys, values) = runners[0].states, *runners[0].cache.layers  # Only one layer has attention.
    held = states.history.nbytes + states.matrices.nbytes
    assert 0.48 * 2**20 < held <= 2**19
    assert 0.99 * 2**20 < held + keys[1:].nbytes + values[1:].nbytes <= 2**20


def test_the_plan_counts_the_states(folder, capsys):
    assert command("plan", jsonl([{"prompt": "hello"}]), "--model", folder, "-o", "out") == 0
    assert re.search(r"a token and 15(\.\d)? KiB of recurrent state a sequence", capsys.readouterr().out)


def test_gated_attention_takes_a_rope_whose_dimensions_are_reordered(tmp_path):
    model = tiny.build("qwen3-next", **tiny.rope("proportional", partial_rotary_factor=0.5))
    assert read_spec(model.config).attentions[0].rope.pairs != "halves"
    with batchgen.Generator(tiny.save(model, tmp_path), device="cpu", kv_cache="4MiB") as generator:
        results = generator.score([TOKENS[:4]], [[TOKENS[4:20]]], logprobs=0)
    assert_logprobs_equal(model, [TOKENS[:4]], results)
