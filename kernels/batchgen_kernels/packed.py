"""A weight in 4 or 8 bits. Every checkpoint format is read into this one type, and every back end takes it.

reference/packed.py defines the numbers that it stands for.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

# What a code means: an unsigned integer, or a float with that many bits of exponent and of mantissa.
Numbers = Literal["int4", "int8", "e2m1", "e4m3", "e5m2"]
BITS: dict[Numbers, int] = {"int4": 4, "int8": 8, "e2m1": 4, "e4m3": 8, "e5m2": 8}
GROUP_MULTIPLE = 16  # Kernels are fast for groups whose size is a multiple of this.
_BY_OUTPUT = ("codes", "scales", "zeros", "output_scales")


class PackedFormat(NamedTuple):
    """All that decides which kernel a packed weight needs, apart from its shape."""

    numbers: Numbers
    group: int  # the consecutive inputs that share a scale; 0 for a whole row, or if there is a `g_idx`
    scale_dtype: torch.dtype
    has_zeros: bool = False
    has_output_scales: bool = False
    has_g_idx: bool = False

    @property
    def bytes_per_weight(self) -> float:
        per_group = self.scale_dtype.itemsize + self.has_zeros
        return BITS[self.numbers] / 8 + (per_group / self.group if self.group else 0)

    def __str__(self) -> str:
        groups = "reordered groups" if self.has_g_idx else f"groups of {self.group}" if self.group else "rows"
        return f"{self.numbers} in {groups}"


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A matrix [outputs, inputs], whose element is (code - zero) * scale * output_scale.

    The matrices of several experts may be stacked along a further first dimension.
    """

    numbers: Numbers
    inputs: int
    codes: Tensor  # [outputs, bytes] uint8; of two 4-bit codes, the earlier is in the lower half of the byte
    scales: Tensor  # [outputs, groups]: float32, 16-bit floats, float8_e4m3fn or float8_e8m0fnu
    group: int = 0  # as in `PackedFormat`; the last group may be shorter
    zeros: Tensor | None = None  # [outputs, groups] uint8; without it, integers have their zero in the middle
    output_scales: Tensor | None = None  # [outputs] float32
    g_idx: Tensor | None = None  # [inputs] int32: each input's group, where groups are not consecutive

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.inputs)

    @property
    def format(self) -> PackedFormat:
        optional = (each is not None for each in (self.zeros, self.output_scales, self.g_idx))
        return PackedFormat(self.numbers, self.group, self.scales.dtype, *optional)

    @property
    def middle(self) -> int:
        """The zero point where there are no `zeros`."""
        return {"int4": 8, "int8": 128}.get(self.numbers, 0)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice | Tensor) -> Self:
        """Index the first dimension, as a tensor does."""
        return self._map(lambda name: getattr(self, name)[index])

    def to(self, device: torch.device) -> Self:
        """Return the weight on a device, with contiguous tensors."""
        moved = self._map(lambda name: getattr(self, name).contiguous().to(device))
        return moved if self.g_idx is None else replace(moved, g_idx=self.g_idx.to(device))

    def groups_of_inputs(self) -> Tensor:
        """Return each input's group, [inputs] int32."""
        if self.g_idx is not None:
            return self.g_idx
        positions = torch.arange(self.inputs, dtype=torch.int32, device=self.codes.device)
        return positions // (self.group or self.inputs)

    def with_groups(self, g_idx: Tensor) -> Self:
        """Return the weight with these groups for its inputs, in the fastest form that can express them."""
        changes = (g_idx.diff().nonzero().flatten() + 1).tolist()
        size = math.gcd(*changes)
        if size % GROUP_MULTIPLE:
            return replace(self, group=0, g_idx=g_idx.int().contiguous())
        used = g_idx[:: size or self.inputs].long()
        zeros = None if self.zeros is None else self.zeros[..., used]
        return replace(self, scales=self.scales[..., used], zeros=zeros, group=size, g_idx=None)

    def columns(self, start: int, count: int) -> Self:
        """Return the part of the weight that multiplies `count` of its inputs."""
        if BITS[self.numbers] == 8:
            codes = self.codes[..., start : start + count]
        else:
            codes = pack_nibbles(unpack_nibbles(self.codes)[..., start : start + count])
        part = replace(self, inputs=count, codes=codes)
        return part.with_groups(self.groups_of_inputs()[start : start + count])

    def _map(self, make: Callable[[str], Tensor]) -> Self:
        """Return a weight with other tensors in place of those that have a row for each output."""
        tensors = {name: make(name) for name in _BY_OUTPUT if getattr(self, name) is not None}
        return replace(self, **tensors)  # type: ignore[arg-type]


Matrix = Tensor | PackedWeight  # [outputs, inputs]


class Expert(NamedTuple):
    """One expert of a mixture. A matrix that is not packed has the model's dtype, as have the biases."""

    up: Sequence[Matrix]  # Their outputs are concatenated. Those of a gate come first.
    down: Matrix
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    @property
    def is_gated(self) -> bool:
        return sum(map(len, self.up)) > self.down.shape[1]


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Return the two halves of each byte, lower first: [..., n] uint8 gives [..., 2 * n]."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    even = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return even[..., 0::2] | even[..., 1::2] << 4


def concatenate(parts: Sequence[PackedWeight]) -> PackedWeight:
    """Return the rows of weights of one format as one weight. It has the `g_idx` of the first."""
    return parts[0]._map(lambda name: torch.cat([getattr(part, name) for part in parts]))


def runs_of_alike(parts: Sequence[Matrix]) -> list[list[Matrix]]:
    """Divide matrices into runs that can be concatenated, since they are wide, or packed in the same way."""
    runs: list[list[Matrix]] = []
    for part in parts:
        if runs and _are_alike(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs


def join(parts: Sequence[Matrix]) -> list[Matrix]:
    """Return the rows of these matrices in as few matrices as their formats allow."""

    def joined(run: list) -> Matrix:
        return run[0] if len(run) == 1 else torch.cat(run) if isinstance(run[0], Tensor) else concatenate(run)

    return [joined(run) for run in runs_of_alike(parts)]


def _are_alike(first: Matrix, second: Matrix) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    if first.format != second.format or first.scales.shape[1] != second.scales.shape[1]:
        return False
    return first.g_idx is None or torch.equal(first.g_idx, second.groups_of_inputs())
