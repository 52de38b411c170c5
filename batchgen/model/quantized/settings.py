"""Reads how a checkpoint is quantized, and refuses what cannot be run before any weights are fetched.

A config only has to tell what the tensors cannot. Which layers are packed, and how, shows in their names,
types and shapes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from batchgen.core.errors import Refused
from batchgen.model.quantized import INSTEAD
from batchgen_kernels.packed import Numbers, PackedFormat

MXFP4 = PackedFormat("e2m1", 32, torch.float8_e8m0fnu)
NVFP4 = PackedFormat("e2m1", 16, torch.float8_e4m3fn, has_output_scales=True)
MXFP8 = PackedFormat("e4m3", 32, torch.float8_e8m0fnu)
FP8_ROWS = PackedFormat("e4m3", 0, torch.float32)
# Activations are never rounded here, so algorithms that differ only in those have the same format.
_MODELOPT = {
    **dict.fromkeys(["FP8", "FP8_PER_CHANNEL_PER_TOKEN"], FP8_ROWS),
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], NVFP4),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], MXFP4),
    "FP8_PB_WO": FP8_ROWS._replace(group=128),
    "MXFP8": MXFP8,
}
_INTEGERS: dict[Any, Numbers] = {4: "int4", 8: "int8"}

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Quantization:
    """What a checkpoint's config says about its packed weights. The default is that of an ordinary one."""

    method: str | None = None
    formats: tuple[PackedFormat, ...] = ()  # as far as the config tells, which leaves some scales' types open
    blocks: tuple[
        tuple[int, int], ...
    ] = ()  # the rows and columns that one scale may cover, if not whole rows
    experts_only: bool = False


def read_quantization(stored: Config, read_json: Callable[[str], Config | None]) -> Quantization:
    """Return the quantization of the checkpoint with this config.json. `read_json` reads its other files."""
    try:
        return _read(stored, read_json)
    except (AttributeError, KeyError, TypeError, IndexError) as error:
        raise Refused(f"its quantization settings are not valid ({type(error).__name__}: {error})") from None


def _read(stored: Config, read_json: Callable[[str], Config | None]) -> Quantization:
    if "group_size" in (stored.get("quantization") or ()):
        raise Refused(f"it is quantized for MLX; {INSTEAD}")
    config = _find_config(stored, read_json)
    if not config:
        return Quantization()
    method = str(config.get("quant_method") or "modelopt" * ("quant_algo" in config)).lower()
    if method == "bitsandbytes" or config.get("load_in_4bit") or config.get("load_in_8bit"):
        raise Refused(f"it is quantized with bitsandbytes; {INSTEAD}")
    if method in ("fp8", "fbgemm_fp8"):
        if not (block := config.get("weight_block_size")):
            return Quantization("fp8", (FP8_ROWS,))
        rows, group = _size(block[0]), _size(block[1])
        return Quantization("fp8", (FP8_ROWS._replace(group=group),), ((rows, group),))
    if method == "mxfp4":
        return Quantization(method, (MXFP4,), experts_only=True)
    if method in ("awq", "gptq"):
        return _awq_or_gptq(method, config)
    if method == "compressed-tensors":
        return _compressed_tensors(config, stored)
    if method.startswith("modelopt"):
        return _modelopt(config)
    raise Refused(f"it is quantized with {method or 'an unnamed method'}, which is not supported; {INSTEAD}")


def _find_config(stored: Config, read_json: Callable[[str], Config | None]) -> Config | None:
    for holder in (stored, stored.get("text_config") or {}):
        if config := holder.get("quantization_config") or holder.get("compression_config"):
            return config.get("quantization", config)
    # ModelOpt, and the first versions of AutoGPTQ and AutoAWQ, wrote a file of their own.
    if config := read_json("hf_quant_config.json"):
        return config["quantization"]
    if config := read_json("quantize_config.json"):
        return {"quant_method": "gptq", **config}
    if (config := read_json("quant_config.json")) and "w_bit" in config:
        return {
            "quant_method": "awq",
            "bits": config["w_bit"],
            "group_size": config["q_group_size"],
            **config,
        }
    return None


def _awq_or_gptq(method: str, config: Config) -> Quantization:
    name, known = method.upper(), ("gemm",) if method == "awq" else ("gptq", "gptq_v2")
    keys = ("version", "format", "checkpoint_format") if method == "awq" else ("checkpoint_format", "format")
    layout = str(next(filter(None, map(config.get, keys)), known[0])).lower()
    if config.get("is_marlin_format") or config.get("backend") == "llm-awq":
        layout = "marlin" if config.get("is_marlin_format") else "llm-awq"
    if layout not in known:
        raise Refused(f"its {name} weights are laid out for {layout}, not {' or '.join(known)}; {INSTEAD}")
    if extra := next(filter(config.get, ("rotation", "adapter")), None):
        raise Refused(f"its {name} settings have {extra}={config[extra]!r:.40}, which is not supported")

    formats, sizes = [], []
    # GPTQModel's `dynamic` gives some layers other settings.
    for each in (config, *({**config, **other} for other in (config.get("dynamic") or {}).values() if other)):
        bits, group = each.get("bits", 4), each.get("group_size", 128)
        if bits != 4 and (bits != 8 or method == "awq"):
            raise Refused(f"its {name} weights have {bits!r} bits; use a checkpoint with 4")
        sizes.append(group := 0 if group == -1 else _size(group))
        has_zeros = method == "awq" or not each.get("sym", True)
        has_g_idx = bool(group and each.get("desc_act") and not each.get("static_groups"))
        formats.append(_integer_format(bits, group, torch.float16, has_zeros, has_g_idx))
    blocks = tuple((1, size) for size in sizes if size)
    return Quantization("awq" if method == "awq" else layout, tuple(dict.fromkeys(formats)), blocks)


def _compressed_tensors(config: Config, stored: Config) -> Quantization:
    if config.get("transform_config"):
        raise Refused(f"its weights are rotated (transform_config), which is not supported; {INSTEAD}")
    layouts = {config.get("format"), (config.get("sparsity_config") or {}).get("format")}
    if sparse := next((each for each in layouts if each and each.startswith(("sparse", "marlin"))), None):
        raise Refused(f"its weights are stored as {sparse}, which is not supported; {INSTEAD}")
    scale_dtype = getattr(torch, str(stored.get("dtype") or stored.get("torch_dtype")), torch.bfloat16)
    formats, blocks = [], []
    for weights in filter(
        None, (each.get("weights") for each in (config.get("config_groups") or {}).values())
    ):
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        rows, group = weights.get("block_structure") or (1, max(weights.get("group_size") or 0, 0))
        blocks += [(_size(rows), _size(group))] if group else []
        if kind == "int" and bits in _INTEGERS:
            has_g_idx = weights.get("actorder") in (True, "group", "dynamic")
            formats.append(
                _integer_format(bits, group, scale_dtype, not weights.get("symmetric", True), has_g_idx)
            )
        elif (kind, bits) == ("float", 8):
            is_mxfp8 = "uint8" in str(weights.get("scale_dtype"))
            formats.append(MXFP8 if is_mxfp8 else PackedFormat("e4m3", group, scale_dtype))
        elif (kind, bits) == ("float", 4) and group in (16, 32):
            formats.append(NVFP4 if group == 16 else MXFP4)
        else:
            raise Refused(f"its weights are {kind}s of {bits} bits, which is not supported; {INSTEAD}")
    return Quantization("compressed-tensors", tuple(dict.fromkeys(formats)), tuple(blocks))


def _modelopt(config: Config) -> Quantization:
    names = [config.get("quant_algo")]
    if names == ["MIXED_PRECISION"]:
        names = [each["quant_algo"] for each in config["quantized_layers"].values()]
    if unknown := next((name for name in names if name and name not in _MODELOPT), None):
        raise Refused(f"it is quantized with ModelOpt's {unknown}, which is not supported; {INSTEAD}")
    return Quantization(
        "modelopt", tuple(dict.fromkeys(_MODELOPT[name] for name in names if name)), ((128, 128),)
    )


def _integer_format(
    bits: int, group: int, scale_dtype: torch.dtype, has_zeros: bool, has_g_idx: bool
) -> PackedFormat:
    return PackedFormat(_INTEGERS[bits], 0 if has_g_idx else group, scale_dtype, has_zeros, False, has_g_idx)


def _size(value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise Refused(f"its quantization settings have a group of {value!r:.40} weights")
    return value
