"""FP8: checkpoints that are published in it, and computing in it."""

import json

import pytest
import torch
from safetensors.torch import save_file

import batchgen
import oracle
import tiny
from batchgen_kernels.reference.fp8 import FP8, LARGEST, rounded_rows

PROMPT = list(range(10, 70))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def own_logprobs(folder, **options):
    with batchgen.Generator(folder, kv_cache="1MiB", **options) as generator:
        [result] = generator.generate([PROMPT], max_tokens=24, logprobs=0, ignore_eos=True)
    return result.completions[0].token_ids, torch.tensor(result.completions[0].token_logprobs)


def layer_matrices(model):
    return {
        name: each
        for name, each in model.named_modules()
        if ".layers." in name and isinstance(each, torch.nn.Linear)
    }


def compressed(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, **more}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "suffix", "block"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, "scale", (999, 999)),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "scale", (999, 999)),
        (compressed("channel"), "scale", (1, 999)),
        (compressed("block", block_structure=[32, 32]), "scale", (32, 32)),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "scale_inv", (32, 32)),
    ],
)
def test_a_checkpoint_in_fp8(config, suffix, block, tmp_path):
    model = tiny.build("llama")
    tiny.save(model, tmp_path)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, layer in layer_matrices(model).items():
        tiles = [list(band.split(block[1], dim=1)) for band in layer.weight.data.split(block[0])]
        scales = torch.tensor([[tile.abs().max() / LARGEST for tile in band] for band in tiles])
        for tile, scale in zip((tile for band in tiles for tile in band), scales.flatten(), strict=True):
            tile /= scale
        tensors[f"{name}.weight"] = layer.weight.data.to(FP8)
        for tile, scale in zip((tile for band in tiles for tile in band), scales.flatten(), strict=True):
            tile.copy_(tile.to(FP8).float() * scale)
        tensors[f"{name}.weight_{suffix}"] = scales.squeeze() if scales.numel() == 1 else scales
        tensors[f"{name}.input_scale"] = torch.ones(())
    save_file(tensors, tmp_path / "model.safetensors")
    stored = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"quantization_config": config}))

    tokens, found = own_logprobs(tmp_path, device="cpu")
    torch.testing.assert_close(found, oracle.own_logprobs(model, PROMPT, tokens), atol=2e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{"quantize": "fp8"}, {"kv_dtype": "fp8"}], ids=str)
def test_fp8_costs_what_the_same_rounding_costs_in_transformers(device, options, tiny_model):
    """Rounding so coarse magnifies every last bit, so the two agree in size, not value for value."""
    model = tiny.build("llama")
    tokens, found = own_logprobs(tiny_model, device=device, **options)
    exact = oracle.own_logprobs(model, PROMPT, tokens)
    for name, layer in layer_matrices(model).items():
        if "quantize" in options:
            layer.weight.data = rounded_rows(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, inputs: rounded_rows(inputs[0][0])[None])
        elif name.endswith(("k_proj", "v_proj")):
            layer.register_forward_hook(lambda _, __, output: output.to(FP8).float())
    theirs = (oracle.own_logprobs(model, PROMPT, tokens) - exact).abs().mean()
    assert theirs / 2 < (found - exact).abs().mean() < theirs * 2


def test_a_mixture_of_experts_is_not_quantized(tmp_path):
    with pytest.raises(batchgen.BatchgenError, match="mixture of experts"):
        batchgen.Generator(tiny.save("mixtral", tmp_path), quantize="fp8")
