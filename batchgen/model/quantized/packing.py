"""Finds out how much of a model is packed, from the names of its tensors and before they are fetched."""

import re
from collections.abc import Collection
from dataclasses import replace

from batchgen.model.quantized.readers import PACKED_SUFFIXES
from batchgen.model.quantized.settings import Quantization
from batchgen.model.spec import Packing, Spec


def find_packing(spec: Spec, quantization: Quantization, tensors: Collection[str]) -> Packing | None:
    """Return the packing of a checkpoint with these tensors. Without any, all that may be packed counts."""
    if not tensors:
        return Packing(quantization.formats, 0.0 if quantization.experts_only else 1.0, 1.0)
    names = spec.names
    layer = re.compile(re.escape(names.layer).replace(r"\{\}", r"(\d+)") + r"\.(.*)")
    # A part of a layer counts as packed if its last matrix is.
    parts = {
        "mixer": (f"{names.attention_out}.", f"{names.recurrent}.out_proj."),
        "mlp": (f"{names.down}.", f"{names.shared_down}."),
        "experts": (f"{names.experts}.",),
    }
    matches = filter(None, (layer.match(name) for name in tensors if name.endswith(PACKED_SUFFIXES)))
    packed = {(int(each[1]), part) for each in matches for part in parts if each[2].startswith(parts[part])}
    if not packed:  # The settings were left over when the model was saved wide again.
        return None

    dense, experts = 0, 0
    for depth, each in enumerate(spec.layers):
        alone, mixer = replace(spec, layers=(each,)), each.attention.parameters(spec.hidden)
        dense += mixer * ((depth, "mixer") in packed)
        dense += (alone.dense_parameters - mixer) * ((depth, "mlp") in packed)
        experts += alone.expert_parameters * ((depth, "experts") in packed)
    return Packing(
        quantization.formats, dense / spec.dense_parameters, experts / (spec.expert_parameters or 1)
    )
