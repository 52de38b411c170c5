"""Makes packed weights of random numbers, for checks and benchmarks. No wide matrix is made on the way."""

import torch
from torch import Tensor

from batchgen.model.spec import Spec
from batchgen.model.weights import Shape
from batchgen_kernels.packed import BITS, GROUP_MULTIPLE, Numbers, PackedFormat, PackedWeight

# The root mean square of each kind of code, as `random_packed` draws it.
_TYPICAL: dict[Numbers, float] = {"int4": 5.0, "int8": 80.0, "e2m1": 3.0, "e4m3": 50.0, "e5m2": 50.0}
_G_IDX_GROUP = 32


def is_packed(name: str, shape: Shape, spec: Spec) -> bool:
    """Return whether a checkpoint with the spec's packing would usually have this tensor packed."""
    names, packing = spec.names, spec.packing
    if not packing or len(shape) != 2 or not name.startswith(names.layer.format("")):
        return False
    if f".{names.experts}." in name:
        return packing.expert_share > 0
    return packing.dense_share > 0 and not name.endswith(f".{names.router}.weight")


def random_packed(
    format: PackedFormat, outputs: int, inputs: int, size: float, generator: torch.Generator | None = None
) -> PackedWeight:
    """Return a weight on the CPU, whose numbers are of about this size."""

    def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, dtype=dtype, device="cpu")

    bits, group = BITS[format.numbers], _G_IDX_GROUP if format.has_g_idx else format.group or inputs
    width, groups = -(-inputs * bits // 8), -(-inputs // group)
    words = integers(-(2**63), 2**63 - 1, -(-outputs * width // 8), dtype=torch.int64)
    codes = words.view(torch.uint8)[: outputs * width].view(outputs, width)
    if format.numbers in ("e4m3", "e5m2"):  # This leaves out the largest exponents, and NaN with them.
        codes &= 0xF7 if format.numbers == "e4m3" else 0xDB

    scales, factor, output_scales = (
        integers(64, 192, outputs, groups) / 128,
        size / _TYPICAL[format.numbers],
        None,
    )
    if format.has_output_scales:
        output_scales = integers(64, 192, outputs) / 128 * factor
    else:
        scales *= factor
    middle = 2 ** (bits - 1)
    zeros = integers(middle // 2, middle * 3 // 2 + 1, outputs, groups) if format.has_zeros else None
    g_idx = (
        torch.randperm(inputs, generator=generator, device="cpu").int() // group if format.has_g_idx else None
    )
    scales, group = scales.to(format.scale_dtype), 0 if format.has_g_idx else format.group
    weight = PackedWeight(format.numbers, inputs, codes, scales, group, zeros, output_scales, g_idx)
    return weight.with_groups(weight.groups_of_inputs()) if group % GROUP_MULTIPLE else weight
