"""Turns the tensors of each checkpoint format into a `PackedWeight`, without changing any number.

| Format             | Codes                                     | Scales                                   |
|--------------------|-------------------------------------------|------------------------------------------|
| AWQ                | qweight [inputs, outputs / 8] int32       | scales, qzeros                           |
| GPTQ               | qweight [inputs / 8, outputs] int32       | scales, qzeros, g_idx                    |
| compressed-tensors | weight_packed [outputs, inputs / 8] int32 | weight_scale, _zero_point, _g_idx        |
| 8 bits             | weight [outputs, inputs], FP8 or int8     | weight_scale or weight_scale_inv         |
| NVFP4, MXFP4       | weight or weight_packed, uint8            | weight_scale, _scale_2 or _global_scale  |
| gpt-oss's MXFP4    | _blocks [experts, outputs, groups, 16]    | _scales                                  |
"""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchgen.core.errors import Refused
from batchgen.model.quantized.settings import Quantization
from batchgen_kernels.packed import BITS, GROUP_MULTIPLE, Matrix, Numbers, PackedWeight, unpack_nibbles
from batchgen_kernels.reference.packed import widen

# These are for activations and for the KV cache, which are not rounded here.
UNUSED_SCALES = r".*[._](input|output|activation|k|v|kv|q|prob)_((global_)?scale(_ub)?|zero_point)"
# A tensor whose name ends like this belongs to a packed weight.
PACKED_SUFFIXES = (".qweight", "_packed", "_blocks", "weight_scale", "proj_scale", "_scale_inv")

_BYTES: dict[torch.dtype, Numbers] = {
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "int8",
    torch.uint8: "e2m1",
}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_BYTE_SCALES = {torch.float8_e4m3fn: 16, torch.float8_e8m0fnu: 32}  # with the size of their groups
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the place in a word of each of its eight outputs


@dataclass(frozen=True)
class PackedReader:
    """Reads the packed weights among some tensors. `load` returns a tensor and marks it as used."""

    names: Container[str]
    load: Callable[[str], Tensor]
    quantization: Quantization

    def holds(self, name: str) -> bool:
        """Return whether tensors of other names stand for the matrix `name`."""
        return any(each in self.names for each in (_qweight(name), f"{name}_packed", f"{name}_blocks"))

    def read(self, name: str) -> Matrix:
        """Return the tensor `name`, which is packed if it is stored so."""
        if _qweight(name) in self.names:
            return self._awq_or_gptq(name.removesuffix("weight"))
        if f"{name}_blocks" in self.names:
            blocks = self._tensor(f"{name}_blocks", [torch.uint8], (None, None, None, 16))
            return self._bytes(name, blocks.flatten(2), f"{name}_scales")
        if f"{name}_packed" in self.names:
            packed = self._tensor(f"{name}_packed", [torch.int32, torch.uint8], (None, None))
            if packed.dtype == torch.int32:
                return self._words(name, packed)
            return self._bytes(name, packed, f"{name}_scale")
        stored = self.load(name)
        # Despite its name, a `_scale_inv` multiplies too.
        scale = next((each for each in (f"{name}_scale", f"{name}_scale_inv") if each in self.names), None)
        return (
            self._bytes(name, stored, scale)
            if scale and stored.dtype in _BYTES and stored.dim() > 1
            else stored
        )

    def _awq_or_gptq(self, module: str) -> PackedWeight:
        method = self.quantization.method
        if method not in ("awq", "gptq", "gptq_v2"):
            raise Refused(f"the checkpoint has {module}qweight, but its config names neither AWQ nor GPTQ")
        scales = self._tensor(f"{module}scales", _FLOATS, (None, None))
        groups, outputs = scales.shape
        zeros = self._tensor(f"{module}qzeros", [torch.int32], (groups, None))
        numbers = self._integers_in(f"{module}qzeros", zeros.shape[1], outputs)
        if method == "awq":
            words = self._tensor(f"{module}qweight", [torch.int32], (None, outputs / 8))
            inputs, codes = len(words), _awq_codes(words)
            zeros = _fields(zeros, "int4").unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
        else:
            words = self._tensor(f"{module}qweight", [torch.int32], (None, outputs))
            inputs, codes = len(words) * 32 // BITS[numbers], _as_bytes(words.T)
            if (
                method == "gptq"
            ):  # Version 1 subtracts 1 from each zero point, and borrows from its neighbour.
                zeros = zeros + (0x11111111 if numbers == "int4" else 0x01010101)
            zeros = _fields(zeros, numbers)[:, :outputs]
        weight = _with_zeros(PackedWeight(numbers, inputs, codes, scales.T), zeros.T)
        return self._with_g_idx(f"{module}g_idx", weight) or self._in_blocks(f"{module}scales", weight)

    def _words(self, name: str, words: Tensor) -> PackedWeight:
        """Read the integers that compressed-tensors packs. They are stored unsigned, and lowest first."""
        _, inputs = self._tensor(f"{name}_shape", [torch.int64, torch.int32], (2,)).tolist()
        numbers = self._integers_in(f"{name}_packed", words.shape[1], inputs)
        codes = _as_bytes(words)[:, : math.ceil(inputs * BITS[numbers] / 8)]
        return self._scaled(name, PackedWeight(numbers, inputs, codes, self._scales(f"{name}_scale")))

    def _bytes(self, name: str, stored: Tensor, scale_name: str) -> PackedWeight:
        """Read a matrix, or a stack of them, in which each byte is one number or two of FP4."""
        numbers, codes, scales = _BYTES[stored.dtype], stored.view(torch.uint8), self._scales(scale_name)
        if numbers == "e2m1" and scales.dtype not in _BYTE_SCALES:
            raise Refused(
                f"{name} is packed in bytes with scales in {scales.dtype}, which is neither MXFP4 nor NVFP4"
            )
        inputs = stored.shape[-1] * 8 // BITS[numbers]
        return self._scaled(
            name, PackedWeight(numbers, inputs, codes ^ 128 if numbers == "int8" else codes, scales)
        )

    def _scaled(self, name: str, weight: PackedWeight) -> PackedWeight:
        """Return the weight with the zero points, global scale and groups that are stored beside it."""
        formats = [each for each in self.quantization.formats if each.numbers == weight.numbers]
        if f"{name}_zero_point" in self.names or (formats and all(each.has_zeros for each in formats)):
            weight = _with_zeros(weight, self._zero_points(f"{name}_zero_point", weight))
        for suffix, power in (("_scale_2", 1), ("_global_scale", -1)):
            if name + suffix in self.names:
                factor = _by_row(self._tensor(name + suffix, _FLOATS).float() ** power, weight)
                if factor is None:
                    raise Refused(f"the tensor {name}{suffix} should be one number for each matrix")
                weight = replace(weight, output_scales=factor[..., 0])
        if (
            weight.numbers == "e2m1"
            and weight.scales.dtype == torch.float8_e4m3fn
            and weight.output_scales is None
        ):
            raise Refused(
                f"the checkpoint has no tensor {name}_scale_2 or {name}_global_scale, which NVFP4 needs"
            )
        return self._with_g_idx(f"{name}_g_idx", weight) or self._in_blocks(f"the scales of {name}", weight)

    def _scales(self, name: str) -> Tensor:
        scales = self._tensor(name, [*_FLOATS, torch.float64, torch.uint8, *_BYTE_SCALES])
        if scales.dim() == 4 and scales.shape[1] == scales.shape[3] == 1:  # ModelOpt's blocks
            scales = scales[:, 0, :, 0]
        if scales.dtype == torch.uint8:
            return scales.view(torch.float8_e8m0fnu)
        return scales.float() if scales.dtype == torch.float64 else scales

    def _zero_points(self, name: str, weight: PackedWeight) -> Tensor | None:
        """Return compressed-tensors' zero points, which are packed along the outputs or are plain int8."""
        stored = self.load(name)
        if not weight.middle:
            if stored.float().any():
                raise Refused(f"{name} gives zero points to floats, which is not supported")
            return None
        if stored.dtype == torch.int32 and stored.dim() == 2:
            zeros = _fields(stored.T, weight.numbers).T[: len(weight)]
        else:
            zeros = (self._tensor(name, [torch.int8]).int() + weight.middle).to(torch.uint8)
        if zeros.shape != weight.scales.shape:
            raise Refused(f"the tensor {name} has the shape {tuple(stored.shape)}, unlike its scales")
        return zeros

    def _with_g_idx(self, name: str, weight: PackedWeight) -> PackedWeight | None:
        """Return the weight with the groups that this tensor lists, or None if it lists none."""
        if name not in self.names:
            return None
        g_idx = self._tensor(name, [torch.int32, torch.int64], (weight.inputs,))
        if (g_idx == -1).all():  # compressed-tensors leaves it so where it does not reorder
            return None
        if (
            weight.scales.shape[:-1] != weight.shape[:-1]
            or not 0 <= g_idx.min() <= g_idx.max() < weight.scales.shape[-1]
        ):
            raise Refused(f"the tensor {name} names groups that have no scales")
        return weight.with_groups(g_idx)

    def _in_blocks(self, what: str, weight: PackedWeight) -> PackedWeight:
        """Return the weight with a scale for each row and group. Its own may cover a matrix or a block."""
        (*stack, outputs, inputs), scales, zeros = weight.shape, weight.scales, weight.zeros
        if (by_row := _by_row(scales, weight)) is not None:
            return replace(weight, scales=by_row, zeros=None if zeros is None else _by_row(zeros, weight))
        own = _BYTE_SCALES.get(scales.dtype)
        for rows, group in [*self.quantization.blocks, *([(1, own)] if own else [])]:
            if scales.shape == (*stack, math.ceil(outputs / rows), math.ceil(inputs / group)):
                if rows > 1:
                    block = torch.arange(outputs) // rows
                    scales, zeros = scales[..., block, :], None if zeros is None else zeros[..., block, :]
                weight = replace(weight, scales=scales, zeros=zeros, group=group)
                return weight.with_groups(weight.groups_of_inputs()) if group % GROUP_MULTIPLE else weight
        raise Refused(f"{what} have the shape {tuple(scales.shape)}, which the config does not imply")

    def _integers_in(self, name: str, words: int, count: int) -> Numbers:
        """Return the kind of integer of which `count` fill so many 32-bit words. The config decides a tie."""
        kinds: list[Numbers] = [*(each.numbers for each in self.quantization.formats), "int4", "int8"]
        for numbers in kinds:
            if numbers.startswith("int") and words == math.ceil(count * BITS[numbers] / 32):
                return numbers
        raise Refused(f"the tensor {name} has {words} words for {count} numbers of neither 4 nor 8 bits")

    def _tensor(
        self, name: str, dtypes: Sequence[torch.dtype], shape: tuple[float | None, ...] | None = None
    ) -> Tensor:
        tensor = self.load(name)
        if tensor.dtype not in dtypes:
            raise Refused(f"the tensor {name} has the type {tensor.dtype}, where its format has {dtypes[0]}")
        if shape and not has_shape(tensor.shape, shape):
            raise Refused(
                f"the tensor {name} has the shape {tuple(tensor.shape)}, which does not fit its format"
            )
        return tensor


def has_shape(found: Sequence[int], wanted: Sequence[float | None]) -> bool:
    """Return whether a shape is the wanted one, in which None is any size."""
    return len(found) == len(wanted) and all(
        size in (None, has) for size, has in zip(wanted, found, strict=True)
    )


def transposed(weight: Matrix) -> Matrix:
    """Swap the last two dimensions. Bytes with scales for blocks stay packed, and the rest is widened."""
    if isinstance(weight, Tensor):
        return weight.mT
    differs = (weight.scales.float().diff(dim=-2) != 0).movedim(-2, 0).flatten(1).any(1)
    rows = math.gcd(*(differs.nonzero().flatten() + 1).tolist())  # the height of a block
    if weight.format != (weight.numbers, weight.group, weight.scales.dtype, False, False, False):
        return widen(weight).mT
    if BITS[weight.numbers] != 8 or rows % GROUP_MULTIPLE:
        return widen(weight).mT
    inputs = weight.shape[-2]
    scales = weight.scales[..., :: rows or inputs, :].mT[..., weight.groups_of_inputs(), :]
    return PackedWeight(weight.numbers, inputs, weight.codes.mT, scales, rows)


def _qweight(name: str) -> str:
    return f"{name.removesuffix('.weight')}.qweight" if name.endswith(".weight") else ""


def _as_bytes(words: Tensor) -> Tensor:
    """Return the bytes of each row. `view` needs a last stride of 1, even where that size is 1."""
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _fields(words: Tensor, numbers: Numbers) -> Tensor:
    """Return the integers in each row of 32-bit words, lowest first, as uint8."""
    return unpack_nibbles(_as_bytes(words)) if numbers == "int4" else _as_bytes(words)


def _awq_codes(words: Tensor) -> Tensor:
    """Return the codes of AWQ's words, each of which has eight outputs of one input."""
    stored = _as_bytes(torch.nn.functional.pad(words, (0, 0, 0, 1)) if len(words) % 2 else words)
    even, odd = stored[0::2].unflatten(1, (-1, 4)), stored[1::2].unflatten(1, (-1, 4))
    # The four bytes of a word hold the outputs (0, 2), (4, 6), (1, 3) and (5, 7).
    lower, upper = even & 15 | odd << 4, even >> 4 | odd & 0xF0
    codes = stored.new_empty(words.shape[1], 8, len(even))
    for output, place in enumerate(_AWQ_ORDER):
        codes[:, output] = (upper if place % 2 else lower)[..., place // 2].T
    return codes.flatten(0, 1)


def _with_zeros(weight: PackedWeight, zeros: Tensor | None) -> PackedWeight:
    """Symmetric formats store zero points too, all in the middle. Those would only cost time."""
    return weight if zeros is None or (zeros == weight.middle).all() else replace(weight, zeros=zeros)


def _by_row(values: Tensor, weight: PackedWeight) -> Tensor | None:
    """Return a value for each row, as a column, if `values` has one in all, or for each row or matrix."""
    *stack, outputs, _ = weight.shape
    if values.numel() == 1:
        return values.reshape(1).expand(*stack, outputs, 1)
    sizes = [*values.shape[: len(stack)]], values.shape[len(stack) :]
    if sizes[0] == stack and sizes[1] in ((), (1,), (1, 1), (outputs,), (outputs, 1)):
        return values.reshape(*stack, -1, 1).expand(*stack, outputs, 1)
    return None
