"""Products with packed weights. A few rows at a time are widened, and then multiplied as usual."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.interface import Activation, Experts, Linear
from batchgen_kernels.packed import BITS, Expert, Matrix, PackedWeight, join, unpack_nibbles
from batchgen_kernels.reference.activations import activate
from batchgen_kernels.reference.matmul import concatenated, linear
from batchgen_kernels.reference.moe import SequentialExperts

AT_ONCE = 2**21  # weights; widening makes several copies of them in float32


def widen(weight: Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the numbers that a matrix stands for."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    wide = weight.codes.new_empty(weight.shape, dtype=dtype)
    for rows in row_chunks(weight):
        wide[rows] = _widen_rows(weight[rows])
    return wide


def row_chunks(weight: Matrix) -> list[slice]:
    """Return slices of a matrix's rows, each with about AT_ONCE weights."""
    rows = max(AT_ONCE // weight.shape[-1], 1)
    return [slice(start, start + rows) for start in range(0, len(weight), rows)]


def _widen_rows(weight: PackedWeight) -> Tensor:
    codes = unpack_nibbles(weight.codes)[..., : weight.inputs] if BITS[weight.numbers] == 4 else weight.codes
    groups = weight.groups_of_inputs()
    if weight.numbers == "e2m1":  # 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and then their negatives
        exponent, fraction = (codes >> 1 & 3).float(), (codes & 1) / 2
        size = torch.where(exponent == 0, fraction, (1 + fraction) * (exponent - 1).exp2())
        values = torch.where(codes < 8, size, -size)
    elif weight.numbers in ("e4m3", "e5m2"):
        values = codes.view(torch.float8_e4m3fn if weight.numbers == "e4m3" else torch.float8_e5m2).float()
    else:
        values = codes.float() - (weight.middle if weight.zeros is None else weight.zeros[..., groups])
    scales = weight.scales.float()
    if weight.output_scales is not None:
        scales = scales * weight.output_scales[..., None]
    return values * scales[..., groups]


@dataclass(frozen=True)
class WideningLinear:
    weight: PackedWeight
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        parts = [functional.linear(x, widen(self.weight[rows], x.dtype)) for rows in row_chunks(self.weight)]
        return torch.cat(parts, 1) if self.bias is None else torch.cat(parts, 1) + self.bias

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(self(x))


def packed_linear(weight: PackedWeight, bias: Tensor | None) -> Linear:
    return WideningLinear(weight, bias)


def packed_experts(experts: Iterable[Expert], activation: Activation, dtype: torch.dtype) -> Experts:
    return sequential_experts(experts, activation, linear, packed_linear, activate)


def sequential_experts(
    experts: Iterable[Expert],
    activation: Activation,
    linear: Callable[[Tensor, Tensor | None], Linear],
    packed_linear: Callable[[PackedWeight, Tensor | None], Linear],
    activate: Callable[[Tensor, Activation, bool], Tensor],
) -> SequentialExperts:
    """Return experts that run one after another, on the operations of some back end."""

    def make(weight: Matrix, bias: Tensor | None) -> Linear:
        return linear(weight, bias) if isinstance(weight, Tensor) else packed_linear(weight, bias)

    ups, downs, gated = [], [], False
    for expert in experts:
        ups.append(concatenated(make, join(expert.up), expert.up_bias))
        downs.append(make(expert.down, expert.down_bias))
        gated = expert.is_gated
    return SequentialExperts(ups, downs, activation, gated, activate)
