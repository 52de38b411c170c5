"""Quantized checkpoints. make_quantized.py says where the bytes and the expected numbers come from."""

import json

import pytest
import torch
from make_quantized import CONTINUATION, FOLDER, FORMATS, PROMPT
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.pytorch_utils import Conv1D

import batchgen
import oracle
import tiny
from batchgen.core.errors import Refused
from batchgen.core.options import EngineOptions, Options
from batchgen.engine.text_engine import TextEngine
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.quantized.readers import transposed
from batchgen.model.quantized.rounding import round_to_int4
from batchgen.model.sharding import ShardedWeights
from batchgen_kernels import cpu, reference
from batchgen_kernels.packed import PackedWeight
from batchgen_kernels.reference.packed import widen

# Some packages unpack into 16 bits, and so round the weights once more.
TOLERANCE = {"torch.float32": 1e-4, "torch.float16": 1e-2, "torch.bfloat16": 6e-2}
DOWN = "model.layers.1.mlp.down_proj"
CPU = torch.device("cpu")


@pytest.fixture
def products(monkeypatch):
    """Gets each packed layer's shape. The reference runs them, as each format takes seconds to compile."""
    shapes = []

    def packed_linear(weight, bias):
        shapes.append(weight.shape)
        return reference.packed_linear(weight, bias)

    monkeypatch.setattr(cpu, "packed_linear", packed_linear)
    monkeypatch.setattr("batchgen_kernels.cpu.matmul.packed_linear", packed_linear)
    return shapes


def metadata(name, key):
    with safe_open(FOLDER / f"{name}.safetensors", "pt") as file:
        return json.loads(file.metadata()[key])


def write_checkpoint(name, folder, edit=lambda tensors: None, **settings):
    tensors = load_file(FOLDER / "unpacked.safetensors") | load_file(FOLDER / f"{name}.safetensors")
    edit(tensors)
    tiny.tokenizer().save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    write_config(
        folder, metadata("unpacked", "config"), metadata(name, "about")["quantization_config"] | settings
    )
    return folder


def write_config(folder, config, quantization):
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def scored(folder, device="cpu", **options):
    with batchgen.Generator(folder, device=device, dtype="float32", kv_cache="1MiB", **options) as generator:
        [result] = generator.score([PROMPT], [CONTINUATION], logprobs=0)
    return result.completions[0].token_logprobs


def assert_as_made(name, found):
    about = metadata(name, "about")
    assert found == pytest.approx(about["logprobs"], abs=TOLERANCE[about["unpacked_dtype"]])


def assert_like(model, found):
    assert found == pytest.approx(oracle.own_logprobs(model, PROMPT, CONTINUATION).tolist(), abs=2e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_stays_packed_and_equals_transformers(name, products, tmp_path):
    assert_as_made(name, scored(write_checkpoint(name, tmp_path)))
    spec = Checkpoint(str(tmp_path)).spec
    assert (
        sum(outputs * inputs for outputs, inputs in products) == spec.parameters - spec.embedding_parameters
    )


@pytest.mark.parametrize("name", ["awq", "gptq-desc-act"])
def test_the_cpus_own_kernels(name, tmp_path):
    assert_as_made(name, scored(write_checkpoint(name, tmp_path)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.simulated] * (name == "awq")) for name in FORMATS]
)
@pytest.mark.slow
def test_each_format_on_a_gpu(name, tmp_path, caplog):
    assert_as_made(name, scored(write_checkpoint(name, tmp_path), "cuda"))
    assert "its check" not in caplog.text and "be checked" not in caplog.text


@pytest.mark.parametrize("name", FORMATS)
def test_a_rank_gets_its_part_of_each_packed_matrix(name, tmp_path):
    checkpoint = Checkpoint(str(write_checkpoint(name, tmp_path)))
    ranks = [ShardedWeights(checkpoint.weights(), checkpoint.spec, rank, 2) for rank in range(2)]
    for module, axis in (("1.mlp.down_proj", 1), ("0.mlp.experts.2.down_proj", 1), ("0.self_attn.k_proj", 0)):
        whole = checkpoint.weights().take(f"layers.{module}.weight", (None, None))
        shape = tuple(size // 2 if at == axis else size for at, size in enumerate(whole.shape))
        parts = [rank.take(f"layers.{module}.weight", shape) for rank in ranks]
        assert all(isinstance(part, PackedWeight) and part.shape == shape for part in parts)
        assert torch.equal(torch.cat([widen(part) for part in parts], axis), widen(whole))


@pytest.mark.slow
def test_two_ranks_run_a_packed_model(tmp_path):
    assert_as_made("awq", scored(write_checkpoint("awq", tmp_path), tensor_parallel=2))


def test_layers_that_are_left_unquantized_stay_so_and_count_in_full(products, tmp_path):
    def size():
        engine = TextEngine(EngineOptions(str(tmp_path), device="cpu", dtype="bfloat16"))
        return engine.resolve(Options()).weight_bytes

    weights = Checkpoint(str(write_checkpoint("awq", tmp_path))).weights()
    stored = sum(each.nbytes for each in load_file(tmp_path / "model.safetensors").values())
    assert size() == pytest.approx(stored, rel=0.02)
    plain = [
        "1.mlp.gate_proj",
        "1.mlp.up_proj",
        "1.mlp.down_proj",
        "0.self_attn.k_proj",
        "0.mlp.experts.1.up_proj",
    ]
    wide = {module: widen(weights.take(f"layers.{module}.weight", (None, None))) for module in plain}

    def unpack_some(tensors):
        for module, weight in wide.items():
            for key in ("qweight", "qzeros", "scales"):
                del tensors[f"model.layers.{module}.{key}"]
            tensors[f"model.layers.{module}.weight"] = weight

    before = size()
    assert_as_made("awq", scored(write_checkpoint("awq", tmp_path, unpack_some)))
    assert sum(rows * columns for rows, columns in products) == 55_296 - sum(map(torch.numel, wide.values()))
    assert size() - before == pytest.approx(3 * 64 * 64 * (2 - 0.5 - 3 / 32), abs=2)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("modelopt-fp8", "hf_quant_config.json", {"producer": {}, "quantization": {"quant_algo": "FP8"}}),
        (
            "modelopt-nvfp4",
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "NVFP4", "group_size": 16}},
        ),
        ("gptq-v1", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, settings, products, tmp_path):
    write_config(write_checkpoint(name, tmp_path), metadata("unpacked", "config"), None)
    (tmp_path / file).write_text(json.dumps(settings))
    assert Checkpoint(str(tmp_path)).spec.packing
    assert_as_made(name, scored(tmp_path))


@pytest.mark.parametrize("file", ["quantize_config.json", "quant_config.json"])
def test_settings_beside_weights_that_are_not_packed_change_nothing(file, tmp_path):
    model = tiny.build("llama")
    (tiny.save(model, tmp_path) / file).write_text(json.dumps({"bits": 4}))
    assert Checkpoint(str(tmp_path)).spec.packing is None
    assert_like(model, scored(tmp_path))


def test_groups_of_an_unusual_size(products, tmp_path):
    def halve_twice(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name] = tensors[name].repeat_interleave(4, 1)

    write_checkpoint("w4a16", tmp_path, halve_twice, **group(num_bits=4, group_size=8))
    assert_as_made("w4a16", scored(tmp_path))


def test_autogptqs_biases_of_zero_are_ignored_and_others_are_not(products, tmp_path):
    write_checkpoint("gptq-v1", tmp_path, lambda tensors: tensors.update({f"{DOWN}.bias": torch.zeros(64)}))
    assert_as_made("gptq-v1", scored(tmp_path))
    write_checkpoint("gptq-v1", tmp_path, lambda tensors: tensors.update({f"{DOWN}.bias": torch.ones(64)}))
    with pytest.raises(Refused, match=r"does not explain .*down_proj\.bias"):
        scored(tmp_path)


def as_gptq(weight):
    """Round a weight to 8 bits in place, and return GPTQ's tensors for it."""
    scales = weight.abs().amax(1, keepdim=True) / 127
    codes = (weight / scales).round()
    weight.copy_(codes * scales)
    zeros = torch.full((1, -(-len(weight) // 4) * 4), 128).byte().view(torch.int32)
    return {
        "qweight": (codes + 128).byte().contiguous().view(torch.int32).T,
        "scales": scales.T,
        "qzeros": zeros,
    }


def gptq_checkpoint(model, folder):
    """Save a model with all of its linear layers in GPTQ's format, even the head."""
    tensors = dict(model.state_dict())
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            weight = tensors.pop(f"{name}.weight")
            packed = as_gptq(weight.T if isinstance(module, Conv1D) else weight)
            tensors |= {f"{name}.{key}": each.contiguous() for key, each in packed.items()}
    save_file(tensors, tiny.save(model, folder) / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}
    write_config(folder, json.loads((folder / "config.json").read_text()), settings)
    return folder


@pytest.mark.parametrize("variant", ["gpt2", "phi3", "qwen3-next", "deepseek-v3"])
def test_a_packed_head_and_matrices_that_are_transposed_or_reordered(variant, products, tmp_path):
    model = tiny.build(variant, tie_word_embeddings=False)
    assert_like(model, scored(gptq_checkpoint(model, tmp_path)))
    assert products[0] == (tiny.VOCAB, 48) and len(products) > 6


def test_quantize_rounds_a_packed_checkpoint_as_it_does_the_same_numbers_unpacked(products, tmp_path):
    model = tiny.build("llama")
    packed, plain = gptq_checkpoint(model, tmp_path / "packed"), tiny.save(model, tmp_path / "plain")
    for kind in ("int4", "fp8"):
        assert scored(packed, quantize=kind) == pytest.approx(scored(plain, quantize=kind), abs=1e-4)


def test_an_adapter_widens_only_the_layers_that_it_changes(products, tmp_path):
    peft, base = pytest.importorskip("peft"), tiny.build("llama")
    base.name_or_path = str(gptq_checkpoint(base, tmp_path / "base"))
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    assert_like(model.eval(), scored(tmp_path / "adapter"))
    assert products.count((32, 48)) == 2  # each layer's keys and values


def stacked_checkpoint(folder, pack, quantization):
    """Save a model whose experts `pack` turns into tensors by their suffixes, and changes in place."""
    model = tiny.build("qwen3-moe", hidden_size=64, moe_intermediate_size=96, num_experts=3)
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if ".experts." in name:
            del tensors[name]
            tensors |= {name + suffix: each.contiguous() for suffix, each in pack(weight.data).items()}
    save_file(tensors, tiny.save(model, folder) / "model.safetensors")
    write_config(folder, json.loads((folder / "config.json").read_text()), quantization)
    return model


def test_stacked_experts_in_mxfp4_as_gpt_oss_has_them(products, tmp_path):
    def pack(weight):
        shape = *weight.shape[:2], weight.shape[2] // 32
        blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(121, 125, shape).byte()
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT)
        return {"_blocks": blocks, "_scales": scales}

    torch.manual_seed(0)
    assert_like(stacked_checkpoint(tmp_path, pack, {"quant_method": "mxfp4"}), scored(tmp_path))
    assert products == [(192, 64), (64, 96)] * 3
    assert Checkpoint(str(tmp_path)).spec.packing.dense_share == 0


@pytest.mark.parametrize("layout", [lambda each: each, lambda each: each.mT], ids=["plain", "transposed"])
def test_stacked_experts_in_fp8(layout, products, tmp_path):
    def pack(weight):
        blocks = weight.view(3, -1, 32, weight.shape[2] // 32, 32)
        scales = blocks.abs().amax((2, 4), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        blocks.copy_(codes.float() * scales)
        return {"": layout(codes.view(weight.shape)), "_scale_inv": layout(scales[:, :, 0, :, 0])}

    model = stacked_checkpoint(tmp_path, pack, {"quant_method": "fp8", "weight_block_size": [32, 32]})
    assert_like(model, scored(tmp_path))
    assert products == [(192, 64), (64, 96)] * 3


def test_a_matrix_with_a_scale_for_each_row_is_transposed_rightly():
    weight = PackedWeight("e4m3", 5, torch.randint(100, (3, 5)).byte(), torch.tensor([[1.0], [2.0], [3.0]]))
    assert torch.equal(widen(transposed(weight)), widen(weight).T)


@pytest.mark.parametrize(
    "variant",
    ["llama-3", "phi3", "gpt2", "qwen3.5-moe", "qwen3-next", "nemotron-h-moe", "gemma4-moe", "deepseek-v3"],
)
def test_int4_equals_transformers_on_the_rounded_weights(variant, products, tmp_path, monkeypatch):
    rounded = {}

    def note(weight, device):
        packed = round_to_int4(weight, device)
        rounded.update(zip(map(tuple, weight.tolist()), widen(packed), strict=True))
        return packed

    monkeypatch.setattr("batchgen.device.precision.round_to_int4", note)
    model = tiny.build(variant)
    found = scored(tiny.save(model, tmp_path), quantize="int4")
    for weight in (each.data for each in model.parameters() if each.dim() in (2, 3)):
        for row in (weight.T if variant == "gpt2" else weight).flatten(0, -2):
            row.copy_(rounded.get(tuple(row.tolist()), row))
    assert_like(model, found)
    spec = Checkpoint(str(tmp_path)).spec
    assert sum(rows * columns for rows, columns in products) > 0.8 * (
        spec.parameters - spec.embedding_parameters
    )


def test_int4_takes_the_nearest_of_16_steps():
    weight = torch.randn(8, 70, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    packed = round_to_int4(weight, CPU)
    steps = packed.scales.float()[:, packed.groups_of_inputs()]
    assert ((widen(packed) - weight).abs() <= 0.51 * steps).all()
    assert (widen(packed) - weight).norm() < 0.1 * weight.norm()
    assert round_to_int4(packed, CPU) is packed


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes; use an AWQ"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes; use an AWQ"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX; use an AWQ"),
        ({"quantization_config": {"quant_method": "hqq"}}, "with hqq"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "laid out for gemv"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "have 3 bits"),
        ({"quantization_config": {"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 2}}}}, "have 2 bits"),
        ({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}, "for marlin"),
        ({"quantization_config": {"quant_method": "gptq", "rotation": "hadamard"}}, "rotation="),
        ({"quantization_config": {"quant_method": "gptq", "group_size": "a"}}, "a group of 'a'"),
        ({"quantization_config": {"quant_algo": "W4A16_AWQ"}}, "ModelOpt's W4A16_AWQ"),
        ({"quantization_config": group(num_bits=6, type="float")}, "floats of 6 bits"),
        ({"quantization_config": group(num_bits=4) | {"format": "marlin-24"}}, "stored as marlin-24"),
        ({"quantization_config": group(num_bits=4) | {"transform_config": {"a": 1}}}, "rotated"),
        ({"quantization_config": "awq"}, "settings are not valid"),
    ],
)
def test_other_quantizations_are_refused_without_their_weights(settings, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(metadata("unpacked", "config") | settings))
    with pytest.raises(Refused, match=words):
        Checkpoint(str(tmp_path))


def test_gguf_is_refused_as_a_file_and_as_a_folder(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for model in (tmp_path / "model-Q4_K_M.gguf", tmp_path, tmp_path):
        with pytest.raises(Refused, match=r"is in GGUF.*--quantize int4"):
            Checkpoint(str(model))
        if model == tmp_path:
            (tmp_path / "config.json").write_text(json.dumps(metadata("unpacked", "config")))


@pytest.mark.parametrize(
    ("name", "tensor", "damage", "words"),
    [
        ("awq", "qzeros", None, "has no tensor .*qzeros"),
        ("awq", "qweight", lambda each: each.short(), "has the type torch.int16"),
        ("awq", "qweight", lambda each: each[:, :4], "does not fit its format"),
        ("awq", "qweight", lambda each: each[:48], "the config implies"),
        ("gptq-desc-act", "g_idx", lambda each: each + 1, "names groups that have no scales"),
        ("gptq-v1", "qzeros", lambda each: each[:, :6], "neither 4 nor 8 bits"),
        ("w4a16", "weight_scale", lambda each: each.repeat(1, 2), "which the config does not imply"),
        ("w4a16-asymmetric", "weight_zero_point", lambda each: each[:4], "unlike its scales"),
        ("w4a16-asymmetric", "weight_zero_point", None, "has no tensor .*zero_point"),
        ("w8a8", "weight_scale", None, "has the type torch.int8"),
        ("nvfp4", "weight_scale", lambda each: each.float(), "neither MXFP4 nor NVFP4"),
        ("nvfp4", "weight_global_scale", None, "has no tensor .*_scale"),
    ],
)
def test_damaged_tensors_are_named(name, tensor, damage, words, tmp_path):
    def edit(tensors):
        stored = tensors.pop(f"{DOWN}.{tensor}")
        if damage:
            tensors[f"{DOWN}.{tensor}"] = damage(stored).contiguous()

    weights = Checkpoint(str(write_checkpoint(name, tmp_path, edit))).weights()
    with pytest.raises(Refused, match=words):
        weights.take("layers.1.mlp.down_proj.weight", (64, 64))
