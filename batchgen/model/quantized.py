"""Reads checkpoints that are published in FP8. Their weights are dequantized as they are loaded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from batchgen.core.errors import Refused

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALE_SUFFIXES = ("_scale", "_scale_inv")  # despite the name, both multiply
# Scales for activations and the cache, which are not rounded here.
UNUSED_SCALES = r".*\.(input|activation|k|v|kv|q|prob)_scale(_ub)?"


def fp8_block(config: Mapping[str, Any] | None) -> tuple[int, int] | None:
    """Return the block of weights that one scale covers, if any. Refuse quantizations other than FP8."""
    if not config:
        return None
    method = config.get("quant_method")
    if method in ("fp8", "fbgemm_fp8") or (method, config.get("quant_algo")) == ("modelopt", "FP8"):
        block = config.get("weight_block_size")
    elif method == "compressed-tensors" and not config.get("transform_config"):
        schemes = [group.get("weights") or {} for group in (config.get("config_groups") or {}).values()]
        if not schemes or any((each.get("type"), each.get("num_bits")) != ("float", 8) for each in schemes):
            raise Refused(f"it is quantized ({config.get('format')}), and only FP8 is supported")
        block = schemes[0].get("block_structure")
    else:
        raise Refused(f"it is quantized ({method}), and only FP8 is supported")
    return (block[0], block[1]) if block else None


def widen(name: str, weight: Tensor, scale: Tensor, block: tuple[int, int] | None) -> Tensor:
    """Return an FP8 matrix in float32. `scale` is one number, one for each row, or one for each block."""
    if weight.dim() == 3:  # stacked experts
        scales = scale if scale.numel() > 1 else scale.flatten().expand(len(weight))
        return torch.stack([widen(name, *each, block) for each in zip(weight, scales, strict=True)])
    rows, columns = weight.shape
    if scale.numel() == 1 or (scale.numel() == len(scale) == rows):
        return weight.float() * scale.float().reshape(-1, 1)
    if not block or scale.shape != (-(-rows // block[0]), -(-columns // block[1])):
        raise Refused(
            f"the scales of {name} have the shape {tuple(scale.shape)}, which the config does not imply"
        )
    return (
        weight.float()
        * scale.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
    )
