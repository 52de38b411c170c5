"""Products with packed weights, for linear layers and for experts.

With few tokens, reading the weight is the limit, so `packed_kernel` widens each tile in registers. With many,
arithmetic is, so `widen_kernel` writes some rows to scratch memory, and cuBLAS multiplies them. An expert
gets few tokens at a time and always takes the first way.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.gpu.activations import activate
from batchgen_kernels.gpu.moe import SortedPairs, rows_of_tile
from batchgen_kernels.gpu.tiles import Tile, gpu_properties, launch_fitted, packed_tile
from batchgen_kernels.interface import Activation, Experts, Linear
from batchgen_kernels.packed import Expert, Matrix, PackedWeight, concatenate, join
from batchgen_kernels.reference.packed import widen

# Widening moves about three more bytes for each weight. An H100 multiplies some 400 tokens in that time.
MANY_TOKENS = 512
SCRATCH_WEIGHTS = 2**25
WIDEN_COLUMNS, WIDEN_DEPTH = 16, 256
_BYTE_SCALES = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}


@triton.jit
def decoded(stored, NUMBERS: tl.constexpr):
    """Return codes or scales in float32. Cards before sm_89 have no FP8 type, so this goes by the bits."""
    if NUMBERS is None:
        numbers = stored.to(tl.float32)
    else:
        codes = stored.to(tl.int32)
        if NUMBERS == "e8m0":
            numbers = (codes << 23).to(tl.float32, bitcast=True)
        elif NUMBERS == "e5m2":
            numbers = _from_half(codes << 8)
        elif NUMBERS == "e4m3":  # The factor makes up for float16's larger exponent bias.
            numbers = _from_half((codes & 127) << 7 | (codes & 128) << 8) * 256.0
        elif NUMBERS == "e2m1":
            numbers = _from_half((codes & 7) << 9 | (codes & 8) << 12) * 16384.0
        else:  # The last bits of 2**23 count ones. A conversion from an integer is several times slower.
            numbers = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    return numbers


@triton.jit
def _from_half(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def weight_tile(
    codes_ptr, scales_ptr, zeros_ptr, output_scales_ptr, g_idx_ptr, row, first,
    NUMBERS: tl.constexpr, SCALES: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    INPUTS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Return the weights of these rows, from input `first` on: [COLUMNS, DEPTH], finite past the edge."""
    PACKING: tl.constexpr = 2 if NUMBERS == "int4" or NUMBERS == "e2m1" else 1
    STRIDE: tl.constexpr = (INPUTS + PACKING - 1) // PACKING
    at = first // PACKING + tl.arange(0, DEPTH // PACKING)
    codes = tl.load(codes_ptr + row[:, None] * STRIDE + at[None, :], (at < STRIDE)[None, :], 0)
    if NUMBERS is None:
        weights = codes
    else:
        if PACKING == 2:
            codes = tl.reshape(tl.join(codes & 15, codes >> 4), (COLUMNS, DEPTH))
        # Each run of SPAN inputs lies within one group, and so needs only one scale.
        SPAN: tl.constexpr = 1 if g_idx_ptr is not None else min(GROUP & -GROUP, DEPTH)
        start = tl.minimum(first + tl.arange(0, DEPTH // SPAN) * SPAN, INPUTS - 1)
        group = tl.load(g_idx_ptr + start) if g_idx_ptr is not None else start // GROUP
        place = row[:, None] * GROUPS + group[None, :]
        scales = decoded(tl.load(scales_ptr + place), SCALES)
        if output_scales_ptr is not None:
            scales *= tl.load(output_scales_ptr + row)[:, None]
        values = tl.reshape(decoded(codes, NUMBERS), (COLUMNS, DEPTH // SPAN, SPAN))
        if zeros_ptr is not None:
            values -= decoded(tl.load(zeros_ptr + place), "int8")[:, :, None]
        elif NUMBERS == "int4":
            values -= 8
        elif NUMBERS == "int8":
            values -= 128
        weights = tl.reshape(values * scales[:, :, None], (COLUMNS, DEPTH))
    return weights


@triton.jit(do_not_specialize=["tokens"])
def packed_kernel(
    x_ptr, out_ptr, bias_ptr, tokens, order_ptr, bounds_ptr, topk_weights_ptr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, OUTPUTS: tl.constexpr, OUT_STRIDE: tl.constexpr,
    codes_ptr, scales_ptr, zeros_ptr, output_scales_ptr, g_idx_ptr,
    NUMBERS: tl.constexpr, SCALES: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Compute one tile of a linear layer, or of the experts' products, whose rows are as in moe.py."""
    ACROSS: tl.constexpr = triton.cdiv(OUTPUTS, COLUMNS)
    tile = tl.program_id(0) // ACROSS
    column = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    if order_ptr is None:
        expert, first_row, end = 0, tile * ROWS, tokens
    else:
        expert, first_row, end = rows_of_tile(bounds_ptr, tile, EXPERTS, ROWS)
    if first_row < end:
        row = first_row + tl.arange(0, ROWS)
        # Rows and columns past the edge repeat the last one, so that the loop needs no masks for them.
        source = tl.minimum(row, end - 1).to(tl.int64)
        target = source
        if topk_weights_ptr is not None:
            target = tl.load(order_ptr + source)
        elif order_ptr is not None:
            source = tl.load(order_ptr + source) // TOP_K
        own = tl.minimum(column, OUTPUTS - 1).to(tl.int64) + expert * OUTPUTS
        if g_idx_ptr is not None:
            g_idx_ptr += expert * INPUTS

        depth, total = tl.arange(0, DEPTH), tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, INPUTS, DEPTH):
            live = depth < (DEPTH if INPUTS % DEPTH == 0 else INPUTS - first)
            x = tl.load(x_ptr + source[:, None] * INPUTS + first + depth[None, :], live[None, :], 0)
            weights = weight_tile(
                codes_ptr, scales_ptr, zeros_ptr, output_scales_ptr, g_idx_ptr, own, first,
                NUMBERS, SCALES, GROUP, GROUPS, INPUTS, COLUMNS, DEPTH,
            )  # fmt: skip
            total = tl.dot(x, tl.trans(weights.to(x.dtype)), total, input_precision="ieee")
        if bias_ptr is not None:
            total += tl.load(bias_ptr + own).to(tl.float32)[None, :]
        if topk_weights_ptr is not None:
            total *= tl.load(topk_weights_ptr + target)[:, None]
        inside = (row < end)[:, None] & (column < OUTPUTS)[None, :]
        tl.store(out_ptr + target[:, None] * OUT_STRIDE + column[None, :], total, inside)


@triton.jit(do_not_specialize=["first_row", "rows"])
def widen_kernel(
    out_ptr, first_row, rows, codes_ptr, scales_ptr, zeros_ptr, output_scales_ptr, g_idx_ptr,
    NUMBERS: tl.constexpr, SCALES: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    INPUTS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1) * DEPTH
    weights = weight_tile(
        codes_ptr, scales_ptr, zeros_ptr, output_scales_ptr, g_idx_ptr,
        tl.minimum(row, rows - 1).to(tl.int64) + first_row, first,
        NUMBERS, SCALES, GROUP, GROUPS, INPUTS, COLUMNS, DEPTH,
    )  # fmt: skip
    depth = first + tl.arange(0, DEPTH)
    inside = (row < rows)[:, None] & (depth < INPUTS)[None, :]
    tl.store(out_ptr + row[:, None] * INPUTS + depth[None, :], weights, inside)


def _arguments(weight: Matrix) -> tuple[Any, ...]:
    """Return a weight as the kernels take it, from `codes_ptr` to `INPUTS`."""
    if isinstance(weight, Tensor):
        return weight, None, None, None, None, None, None, 0, 0, weight.shape[1]
    kind = _BYTE_SCALES.get(weight.scales.dtype)
    scales = weight.scales.view(torch.uint8) if kind else weight.scales
    tensors = weight.codes, scales, weight.zeros, weight.output_scales, weight.g_idx
    group = weight.group or triton.next_power_of_2(weight.inputs)
    return *tensors, weight.numbers, kind, group, scales.shape[1], weight.inputs


@dataclass(frozen=True)
class UnpackingLinear:
    weight: Matrix
    bias: Tensor | None
    many_tokens: int = MANY_TOKENS

    def __call__(self, x: Tensor) -> Tensor:
        x, out = x.contiguous(), x.new_empty(len(x), len(self.weight))
        if len(x) >= self.many_tokens:
            return self._widened_product(out, x, adds=False)
        (tokens, outputs), card = out.shape, gpu_properties(x.device)
        # One token is the warm-up, after which nothing may be left to compile.
        if tokens == 1 and self.many_tokens <= MANY_TOKENS:
            widen_kernel.warmup(x, 0, 0, *_arguments(self.weight), WIDEN_COLUMNS, WIDEN_DEPTH, grid=(1,))

        def programs(tile: Tile) -> int:
            return triton.cdiv(tokens, tile.rows) * triton.cdiv(outputs, tile.columns)

        launch_fitted(
            packed_kernel, card, packed_tile(x.dtype, card), programs,
            x, out, self.bias, tokens, None, None, None, 1, 1, outputs, outputs, *_arguments(self.weight),
        )  # fmt: skip
        return out

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        if len(x) >= self.many_tokens:
            return self._widened_product(residual, x, adds=True)
        return residual.add_(self(x))

    def _widened_product(self, out: Tensor, x: Tensor, adds: bool) -> Tensor:
        outputs, inputs = self.weight.shape
        pieces = triton.cdiv(outputs * inputs, SCRATCH_WEIGHTS)
        size = triton.cdiv(outputs, pieces * 128) * 128
        scratch = x.new_empty(min(size, outputs), inputs)
        for first in range(0, outputs, size):
            wide = scratch[: outputs - first]
            grid = triton.cdiv(len(wide), WIDEN_COLUMNS), triton.cdiv(inputs, WIDEN_DEPTH)
            widen_kernel[grid](wide, first, len(wide), *_arguments(self.weight), WIDEN_COLUMNS, WIDEN_DEPTH)
            out[:, first : first + size].addmm_(x, wide.T, beta=int(adds))
        return out if self.bias is None else out.add_(self.bias)


def packed_linear(weight: PackedWeight, bias: Tensor | None) -> Linear:
    return UnpackingLinear(weight, bias)


@dataclass(frozen=True)
class Projection:
    """One matrix of every expert, and its bias."""

    weight: Matrix  # [experts * outputs, inputs], with a `g_idx` of [experts, inputs]
    bias: Tensor | None  # [experts * outputs]

    @classmethod
    def stack(cls, matrices: Sequence[Matrix], biases: Sequence[Tensor], dtype: torch.dtype) -> Self:
        """Stack the experts' matrices. If they differ in format, which one kernel cannot take, widen them."""
        packed = [each for each in matrices if isinstance(each, PackedWeight)]
        bias = torch.cat(list(biases)) if biases else None
        if len(packed) < len(matrices) or len({(each.format, each.scales.shape) for each in packed}) > 1:
            return cls(torch.cat([widen(each, dtype) for each in matrices]), bias)
        g_idx = [each.g_idx for each in packed if each.g_idx is not None]
        return cls(replace(concatenate(packed), g_idx=torch.stack(g_idx) if g_idx else None), bias)

    def multiply(self, out: Tensor, x: Tensor, pairs: SortedPairs, topk_weights: Tensor | None) -> None:
        card, outputs = gpu_properties(x.device), out.shape[1]
        launch_fitted(
            packed_kernel, card, packed_tile(x.dtype, card), partial(pairs.programs, outputs),
            x, out, self.bias, 0, pairs.order, pairs.bounds, topk_weights,
            pairs.experts, pairs.top_k, outputs, out.stride(0), *_arguments(self.weight),
        )  # fmt: skip


@dataclass(frozen=True)
class PackedExperts:
    count: int
    ups: list[Projection]  # one, unless the gate is packed differently
    down: Projection
    activation: Activation
    gated: bool

    def __call__(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        pairs, widths = (
            SortedPairs.of(topk_ids, self.count),
            [len(up.weight) // self.count for up in self.ups],
        )
        projected = x.new_empty(len(pairs.order), sum(widths))
        for up, part in zip(self.ups, projected.split(widths, 1), strict=True):
            up.multiply(part, x, pairs, None)
        out = x.new_empty(len(pairs.order), len(self.down.weight) // self.count)
        self.down.multiply(out, activate(projected, self.activation, self.gated), pairs, topk_weights)
        return out.view(*topk_ids.shape, -1).sum(1)


def packed_experts(experts: Iterable[Expert], activation: Activation, dtype: torch.dtype) -> Experts:
    experts = list(experts)
    ups: list[Sequence[Matrix]] = [join(each.up) for each in experts]
    if any(len(each) > 1 for each in ups):
        ups = [each.up for each in experts]
    widths = [len(part) for part in ups[0]]
    up_biases = [each.up_bias.split(widths) for each in experts if each.up_bias is not None]
    down_biases = [each.down_bias for each in experts if each.down_bias is not None]
    stacks = [
        Projection.stack([each[part] for each in ups], [each[part] for each in up_biases], dtype)
        for part in range(len(widths))
    ]
    down = Projection.stack([each.down for each in experts], down_biases, dtype)
    return PackedExperts(len(experts), stacks, down, activation, experts[0].is_gated)
