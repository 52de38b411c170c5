"""Checkpoints as they are published, and the ones that must be refused."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import batchgen
import oracle
import tiny
from batchgen.core.options import EngineOptions, Options
from batchgen.engine.text_engine import TextEngine

PROMPT = list(range(10, 50))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_config(folder, name="config.json", **changes):
    config = json.loads((folder / name).read_text()) | changes
    (folder / name).write_text(
        json.dumps({key: value for key, value in config.items() if value != "removed"})
    )


def assert_runs_like(folder, model):
    [result] = batchgen.Generator(folder, device="cpu").generate(
        [PROMPT], max_tokens=4, logprobs=0, ignore_eos=True
    )
    [completion] = result.completions
    wanted = oracle.own_logprobs(model, PROMPT, completion.token_ids)
    assert completion.token_logprobs == pytest.approx(wanted.tolist(), abs=1e-4)


def test_sharded_safetensors(tmp_path):
    model = tiny.build("llama")
    tiny.save(model, tmp_path, max_shard_size="60KB")
    assert_runs_like(tmp_path, model)
    sorted(tmp_path.glob("*.safetensors"))[1].unlink()
    with pytest.raises(batchgen.BatchgenError, match="lacks model-00002"):
        batchgen.Generator(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_old_pickled_weights(folder, zipped):
    model = tiny.build("llama")
    (folder / "model.safetensors").unlink()
    tensors = model.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_runs_like(folder, model)


@pytest.mark.parametrize(
    "variant",
    [
        "mixtral",
        "qwen3-moe",
        "glm4-moe",
        "deepseek-v3",
        "mistral3",
        "qwen2.5-vl",
        "qwen3.5-moe",
        "qwen3-next",
        "granite-hybrid-moe",
        "nemotron-h-moe",
    ],
)
def test_tensors_under_the_names_that_they_have_in_memory(variant, tmp_path):
    """The tests of the families save them under their published names. These stack the experts."""
    model = tiny.build(variant)
    published = load_file(tiny.save(model, tmp_path / "published") / "model.safetensors")
    own = load_file(tiny.save(model, tmp_path, save_original_format=False) / "model.safetensors")
    assert {(name, each.shape) for name, each in own.items()} != {
        (name, each.shape) for name, each in published.items()
    }
    assert_runs_like(tmp_path, model)


def test_gemma_4_is_published_with_keys_that_its_last_layers_do_not_use_and_an_audio_tower(tmp_path):
    model = tiny.build("gemma4-e")
    tensors = load_file(tiny.save(model, tmp_path) / "model.safetensors")
    spare = [f"language_model.layers.3.self_attn.{name}" for name in ("k_proj", "v_proj", "k_norm")]
    spare += ["audio_tower.output_proj", "embed_audio.embedding_projection"]
    stored = {name: each.clone() for name, each in tensors.items()}
    save_file(
        stored | {f"model.{name}.weight": torch.ones(8) for name in spare}, tmp_path / "model.safetensors"
    )
    assert_runs_like(tmp_path, model)


def test_stacked_experts_may_be_transposed_as_in_the_published_qwen3_vl(tmp_path):
    model = tiny.build("qwen3-vl-moe")  # Its gate and up projections together are square.
    tensors = load_file(tiny.save(model, tmp_path) / "model.safetensors")
    stored = {
        name: (each.mT if ".experts." in name else each).clone().contiguous()
        for name, each in tensors.items()
    }
    save_file(stored, tmp_path / "model.safetensors")
    assert_runs_like(tmp_path, model)


def test_stacked_experts_of_the_wrong_shape_are_refused(tmp_path):
    tiny.save("qwen3-moe", tmp_path, save_original_format=False)
    edit_config(tmp_path, moe_intermediate_size=12)
    with pytest.raises(batchgen.BatchgenError, match=r"experts of layers.0.mlp.experts have the shapes"):
        batchgen.Generator(tmp_path)


def test_the_layer_that_predicts_further_tokens_is_skipped(tmp_path):
    tiny.save(tiny.build("glm4-moe", num_hidden_layers=3), tmp_path)
    edit_config(tmp_path, num_hidden_layers=2, num_mtp_layers="removed", num_nextn_predict_layers=1)
    assert_runs_like(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    edit_config(tmp_path, num_nextn_predict_layers=0)
    with pytest.raises(batchgen.BatchgenError, match=r"does not explain .* layers\.2\."):
        batchgen.Generator(tmp_path)


def test_old_config_spellings(tmp_path):
    model = tiny.build("llama-3")
    scaling = dict(model.config.rope_parameters)
    old = {
        "rope_theta": scaling.pop("rope_theta"),
        "rope_scaling": scaling | {"type": scaling.pop("rope_type")},
    }
    tiny.save(model, tmp_path)
    edit_config(
        tmp_path, rope_parameters="removed", dtype="removed", torch_dtype="float32", unknown_key=1, **old
    )
    assert_runs_like(tmp_path, model)


def test_yarn_extends_the_length_that_the_config_states(folder):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_config(folder, rope_scaling=scaling)
    assert TextEngine(EngineOptions(str(folder))).resolve(Options()).max_length == 2048


def test_a_checkpoints_code_is_never_run(folder, tmp_path, caplog):
    marker = tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    edit_config(
        folder,
        auto_map={"AutoConfig": "custom.ConfigReader", "AutoModelForCausalLM": "custom.LlamaForCausalLM"},
    )
    edit_config(folder, "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Tokenizer"]})
    assert_runs_like(folder, tiny.build("llama"))
    assert "model code of its own, which is never run; it runs as transformers' llama" in caplog.text

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Code()}, folder / "pytorch_model.bin")
    with pytest.raises(batchgen.BatchgenError, match="never runs"):
        batchgen.Generator(folder)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mamba"}, "linear_attention layers.*these families: .*gemma2, .*llama"),
        ({"model_type": "removed"}, "has no model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "quantized .*aqlm"),
        ({"hidden_act": "mish"}, "'mish' is not supported; these are: silu"),
        (
            {"rope_parameters": {"rope_type": "axial", "rope_theta": 10.0}},
            "'axial' is not supported; .* try --model-impl transformers",
        ),
        (
            {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
            "partial_rotary_factor",
        ),
        ({"per_layer_config": {"1": {"intermediate_size": 40}}}, "intermediate_size differs from layer to"),
        ({"is_causal": False}, "bidirectional .* use the causal model"),
        ({"model_type": "mistral3", "is_causal": False}, "bidirectional"),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": None}},
            "rope_theta is None; compare its",
        ),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0}},
            "'dynamic' sets alpha, which is not implemented; if you know .* remove it from config.json",
        ),
        ({"auto_map": {"AutoModelForCausalLM": "own.LoopedLlama"}}, "own.LoopedLlama, .* remove auto_map"),
        (
            {"model_type": "mistral3", "text_config": {"model_type": "bert"}},
            "no causal language model for 'mistral3'",
        ),
        ({"is_encoder_decoder": True}, "sets is_encoder_decoder to True"),
        ({"num_key_value_heads": 4}, "cannot share"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
    ],
)
def test_an_unsupported_config_is_refused_without_the_weights(folder, changes, reason):
    (folder / "model.safetensors").unlink()
    edit_config(folder, **changes)
    with pytest.raises(batchgen.BatchgenError, match=reason) as refusal:
        TextEngine(EngineOptions(str(folder)))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "no tensor norm.weight"),
        (
            lambda tensors: tensors.update({"model.layers.0.self_attn.sinks": torch.ones(6)}),
            "does not explain .*sinks",
        ),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(5, 48)}), r"shape \(5, 48\)"),
        (
            lambda tensors: tensors.update({"model.norm.weight": torch.ones(48, dtype=torch.int8)}),
            "type torch.int8",
        ),
    ],
)
def test_tensors_must_match_the_config(folder, damage, reason):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    damage(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(batchgen.BatchgenError, match=reason):
        batchgen.Generator(folder)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("model.safetensors", b"\x08\x00", "cannot be read"),
        ("model.safetensors", None, "has no weights"),
        ("config.json", b"{", "cannot be read"),
        ("config.json", None, "has no config.json"),
        ("tokenizer.json", b"{", "tokenizer .* cannot be loaded"),
        ("tokenizer*", None, "tokenizer"),
    ],
)
def test_a_damaged_or_missing_file_is_named(folder, name, content, reason):
    for file in folder.glob(name):
        file.write_bytes(content) if content else file.unlink()
    with pytest.raises(batchgen.BatchgenError, match=reason):
        batchgen.Generator(folder)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"device": "tpu"}, "--device must be"),
        ({"device": "cuda:99"}, "is not there"),
        ({"max_length": 513}, "above its 512 positions"),
        ({"kv_cache": 100}, "less than one block"),
        ({"kv_cache": "900TiB"}, "has .* free"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_impossible_engine_options(tiny_model, options, reason):
    with pytest.raises(batchgen.BatchgenError, match=reason):
        batchgen.Generator(tiny_model, **options)


def test_a_model_too_large_for_the_device_is_refused_without_the_weights(folder):
    (folder / "model.safetensors").unlink()
    edit_config(folder, intermediate_size=10**11)
    with pytest.raises(batchgen.BatchgenError, match=r"the weights take .* use a smaller model"):
        batchgen.Generator(folder)


def test_a_fingerprint_follows_the_contents_and_not_the_place(tiny_model, folder):
    def fingerprint(path):
        return TextEngine(EngineOptions(str(path))).resolve(Options()).fingerprint

    assert fingerprint(folder) == fingerprint(tiny_model)
    assert fingerprint(tiny.save(tiny.build("llama", seed=1), folder)) != fingerprint(tiny_model)


def test_each_refusal_by_the_hub_says_what_to_do(tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            code = next(
                code for code in ("GatedRepo", "RepoNotFound", "RevisionNotFound") if code in self.path
            )
            self.send_response({"GatedRepo": 403, "RepoNotFound": 401}.get(code, 404))
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    program = """if True:
        from huggingface_hub import constants
        from batchgen.model.hub import ModelFiles
        for name in "a/GatedRepo", "a/RepoNotFound", "a/RevisionNotFound", "a/offline":
            constants.HF_HUB_OFFLINE = name == "a/offline"
            try:
                ModelFiles(name, "v2")
            except Exception as error:
                print(type(error).__name__, error)
    """
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        local = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        done = subprocess.run(
            [sys.executable, "-c", program], env=os.environ | local, capture_output=True, text=True
        )
        hub.shutdown()
    gated, private, revision, offline = done.stdout.splitlines()
    assert gated.startswith("Refused a/GatedRepo is gated: accept its terms") and "HF_TOKEN" in gated
    assert private.startswith("Refused 'a/RepoNotFound' is neither") and "HF_TOKEN" in private
    assert revision == "Refused a/RevisionNotFound has no revision 'v2'"
    assert offline.startswith("Refused a/offline is not in the cache, and the hub cannot be reached")


@pytest.mark.parametrize("variant", ["qwen3", "phi3"])
def test_the_callers_default_type_changes_nothing(variant, tmp_path):
    folder, common = tiny.save(variant, tmp_path), list(range(5, 305))

    def completions():
        with batchgen.Generator(folder, device="cpu", dtype="float32", kv_cache="1MiB") as generator:
            results = generator.generate([[*common, 3], [*common, 4]], max_tokens=3)
        return [(each.token_ids, each.logprob) for result in results for each in result.completions]

    wanted = completions()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert completions() == wanted
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("variant", ["qwen2", "gpt2"])  # with biases, and with transposed matrices
def test_bfloat16_weights_give_the_same_bits_as_their_copy_in_float32(variant, tmp_path):
    model, found = tiny.build(variant).bfloat16(), []
    for stored in (torch.bfloat16, torch.float32):
        folder = tiny.save(model.to(stored), tmp_path / str(stored))
        with batchgen.Generator(folder, device="cpu", dtype="float32") as generator:
            [result] = generator.generate([PROMPT], max_tokens=4, logprobs=0, ignore_eos=True)
        found.append(result.completions[0].token_logprobs)
    assert found[0] == found[1] and len(found[0]) == 4
