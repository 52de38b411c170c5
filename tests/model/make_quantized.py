"""Writes quantized/*.safetensors: one tiny model, packed by each format's own package.

    PYTHONPATH=tests python tests/model/make_quantized.py

It needs autoawq, gptqmodel, compressed-tensors and nvidia-modelopt, which the tests do not. It never imports
batchgen. Each file has the packed tensors, and the log-probabilities that transformers gives with the weights
that the same package unpacks from them. The tensors that no format packs are in unpacked.safetensors.
"""

import json
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

import oracle
import tiny

FOLDER = Path(__file__).parent / "quantized"
PROMPT, CONTINUATION = list(range(10, 30)), list(range(300, 40, -11))
# The first layer has experts, and the second an MLP.
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "head_dim": 16,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
GROUP = 32


def as_linear(weight):
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    linear.weight.data = weight
    return linear


def awq(weight):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    settings = SimpleNamespace(group_size=GROUP, zero_point=True, w_bit=4)
    rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, weight)
    layer = WQLinear_GEMM.from_linear(
        as_linear(rounded), 4, GROUP, False, scales.T.contiguous(), zeros.T.contiguous()
    )
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    return (
        config,
        layer.state_dict(),
        dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP).T,
    )


def gptq(weight, bits=4, group=GROUP, sym=False, desc_act=False, format="gptq"):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    outputs, inputs = weight.shape
    size, largest = inputs if group == -1 else group, 2**bits - 1
    g_idx = (torch.randperm(inputs) if desc_act else torch.arange(inputs)).int() // size
    groups = weight[:, g_idx.argsort()].view(outputs, -1, size)
    low, high = groups.amin(2), groups.amax(2)
    low[::5] = 0  # A zero point of 0 is where the two versions differ most.
    scales = (2 * groups.abs().amax(2) if sym else high - low) / largest
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if sym else (-low / scales).round()
    layer = TorchLinear(bits, group, sym, desc_act, inputs, outputs)
    layer.pack_original(as_linear(weight), scales, zeros, g_idx)
    layer.qzero_format(2)
    layer._init_wf_unsqueeze_buffers()
    wide = layer.dequantize_weight().T
    if format == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
    return config | {"checkpoint_format": format}, tensors, wide


def compressed_tensors(weight, preset, format, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = rule = scheme.weights.model_copy(update=changes)
    rows, columns = rule.block_structure or (1, rule.group_size or weight.shape[1])
    blocks = (
        weight.view(1, -1, 1, 1)
        if rule.strategy == "tensor"
        else weight.view(-1, rows, weight.shape[1] // columns, columns)
    )
    state = {"weight": weight}
    if rule.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, zero = calculate_qparams(low, high, rule, state.get("weight_global_scale"))
    state |= {"weight_scale": scale, "weight_zero_point": zero}
    if rule.strategy == "tensor":
        state |= {"weight_scale": scale.flatten(), "weight_zero_point": zero.flatten()}
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress(state, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=format, ignore=["lm_head"])
    return (
        json.loads(json.dumps(config.model_dump(), default=str)),
        tensors,
        compressor.decompress(tensors, scheme)["weight"],
    )


def modelopt(weight, algorithm):
    from modelopt.torch.quantization import qtensor

    if algorithm == "NVFP4":
        packed, scale, second = qtensor.NVFP4QTensor.quantize(weight, 16)
        scales = {"weight_scale": scale, "weight_scale_2": second}
        wide = packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    else:
        packed, scale = qtensor.FP8QTensor.quantize(weight)
        scales, wide = {"weight_scale": scale}, packed.dequantize(scale=scale)
    tensors = {"weight": packed._quantized_data, "input_scale": torch.ones(()), **scales}
    return (
        {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]},
        tensors,
        wide,
    )


def compressed(preset, format, **changes):
    return "compressed-tensors", partial(compressed_tensors, preset=preset, format=format, **changes)


# name -> the package, and a function from a weight to its config, its tensors and its unpacked numbers
FORMATS = {
    "awq": ("autoawq", awq),
    "gptq-v1": ("gptqmodel", gptq),
    "gptq-v2": ("gptqmodel", partial(gptq, format="gptq_v2")),
    "gptq-desc-act": ("gptqmodel", partial(gptq, sym=True, desc_act=True)),
    "gptq-8-bits": ("gptqmodel", partial(gptq, bits=8, group=-1)),
    "w4a16": compressed("W4A16", "pack-quantized", group_size=GROUP),
    "w4a16-asymmetric": compressed("W4A16_ASYM", "pack-quantized", group_size=GROUP),
    "w8a16": compressed("W8A16", "pack-quantized", strategy="channel", group_size=None),
    "w8a8": compressed("W8A8", "int-quantized"),
    "fp8-blocks": compressed("FP8_BLOCK", "float-quantized", block_structure=[16, 32]),
    "nvfp4": compressed("NVFP4A16", "nvfp4-pack-quantized"),
    "mxfp4": compressed("MXFP4A16", "mxfp4-pack-quantized"),
    "modelopt-fp8": ("nvidia-modelopt", partial(modelopt, algorithm="FP8")),
    "modelopt-nvfp4": ("nvidia-modelopt", partial(modelopt, algorithm="NVFP4")),
}


def main(folder):
    tiny.save(tiny.build("qwen3-moe", tie_word_embeddings=True, **SHAPE), folder)
    stored = {name: each.bfloat16() for name, each in load_file(folder / "model.safetensors").items()}
    matrices = {
        name.removesuffix(".weight"): stored.pop(name).float() for name in list(stored) if "_proj." in name
    }
    save_file(stored, FOLDER / "unpacked.safetensors", {"config": (folder / "config.json").read_text()})
    for name, (package, pack) in FORMATS.items():
        torch.manual_seed(0)
        packed, unpacked = {}, dict(stored)
        for module, weight in matrices.items():
            config, tensors, wide = pack(weight.clone())
            assert (wide - weight).norm() < 0.5 * weight.norm(), (name, module)
            packed |= {f"{module}.{key}": each.detach().contiguous() for key, each in tensors.items()}
            unpacked[f"{module}.weight"] = wide.detach().float().contiguous()
        save_file(unpacked, folder / "model.safetensors", {"format": "pt"})
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        about = {
            "made_by": f"{package} {version(package)}",
            "quantization_config": config,
            "unpacked_dtype": str(wide.dtype),
            "logprobs": oracle.own_logprobs(model, PROMPT, CONTINUATION).tolist(),
        }
        save_file(packed, FOLDER / f"{name}.safetensors", {"about": json.dumps(about)})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
