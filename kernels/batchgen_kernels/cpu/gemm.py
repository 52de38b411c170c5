"""Turns a product's input into strips of HEIGHT tokens, applying its norm or activation on the way."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from batchgen_kernels.cpu.activations import SIGMOIDS, activate_row
from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.launch import Kernel, dense_rows, empty
from batchgen_kernels.cpu.norms import normalize_row
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES, REGISTERS
from batchgen_kernels.cpu.simd import integer_scratch, scratch, transpose
from batchgen_kernels.interface import ActivationSpec, Norm

HEIGHT = REGISTERS * 3 // 8  # a tile of sums takes three quarters of the registers
HEAD = 32  # floats before the first strip: the product's cursor, away from all else in the processor's cache
MOST_SCRATCH = 2**16  # floats, on a thread's stack, which may be small


class Packing(NamedTuple):
    """One form of strips, and the kernels that make it. A task of each makes one strip."""

    strip_size: Callable[[int], int]  # in floats, for so many inputs
    scratch_rows: int  # that a norm or an activation is applied to at once
    plain: Kernel
    normalized: Kernel
    activated: Kernel


@dataclass(frozen=True)
class StripLinear(ABC):
    """A product in two launches: one packs the input, and one multiplies that by the weight's panels."""

    packing: Packing
    panels: Tensor
    bias: Tensor | None  # [outputs] float32
    outputs: int
    inputs: int
    first: Norm | ActivationSpec | None = field(default=None, kw_only=True)

    def fuse(self, first: Norm | ActivationSpec) -> Self | None:
        fits = self.packing.scratch_rows * self.inputs <= MOST_SCRATCH
        known = isinstance(first, Norm) or first.activation in SIGMOIDS
        return replace(self, first=first) if fits and known else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._into(empty(x.shape[0], self.outputs, dtype=torch.float32), x, False)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        assert residual.shape == (x.shape[0], self.outputs)
        return self._into(residual.float().contiguous(), x, True)

    def _into(self, out: Tensor, x: Tensor, adds: bool) -> Tensor:
        self._multiply(torch.get_num_threads(), out, self._strips(dense_rows(x)), adds)
        return out if x.dtype == torch.float32 else out.to(x.dtype)

    def _strips(self, x: Tensor) -> Tensor:
        """[tokens, inputs, or twice that for a gate] -> a cursor at 0, and then the strips."""
        (tokens, width), packing, first = x.shape, self.packing, self.first
        assert width == self.inputs * (2 if isinstance(first, ActivationSpec) and first.gated else 1)
        count = -(-tokens // HEIGHT)
        strips = empty(HEAD + count * packing.strip_size(self.inputs), dtype=torch.float32)
        usual = count, strips, x, x.stride(0), tokens, self.inputs
        if first is None:
            packing.plain(*usual)
        elif isinstance(first, Norm):
            packing.normalized(*usual, first.weight, first.bias, first.eps, first.centered)
        else:
            packing.activated(*usual, *SIGMOIDS[first.activation], first.gated)
        return strips

    @abstractmethod
    def _multiply(self, tasks: int, out: Tensor, strips: Tensor, adds: bool) -> None: ...


@inlined
def strip_size(inputs: int) -> int:
    return ((inputs + LANES - 1) // LANES + 1) * LANES * HEIGHT


@Kernel
def _pack(task: int, strips: Pointer, x: Pointer, stride: int, tokens: int, inputs: int) -> None:
    _turn(task, strips, x + task * HEIGHT * stride, stride, tokens, inputs)


@Kernel
def _pack_normalized(
    task: int, strips: Pointer, x: Pointer, stride: int, tokens: int, inputs: int,
    weight: Pointer, bias: Pointer, eps: float, centered: int,
) -> None:  # fmt: skip
    rows, x = scratch(HEIGHT * inputs), x + task * HEIGHT * stride
    for row in range(min(HEIGHT, tokens - task * HEIGHT)):
        normalize_row(rows + row * inputs, x + row * stride, inputs, weight, bias, eps, centered)
    _turn(task, strips, rows, inputs, tokens, inputs)


@Kernel
def _pack_activated(
    task: int,
    strips: Pointer,
    x: Pointer,
    stride: int,
    tokens: int,
    inputs: int,
    a: float,
    b: float,
    gated: int,
) -> None:
    rows, x = scratch(HEIGHT * inputs), x + task * HEIGHT * stride
    for row in range(min(HEIGHT, tokens - task * HEIGHT)):
        activate_row(rows + row * inputs, x + row * stride, inputs, a, b, gated)
    _turn(task, strips, rows, inputs, tokens, inputs)


@routine
def _turn(number: int, strips: Pointer, rows: Pointer, stride: int, tokens: int, inputs: int) -> None:
    if number == 0:
        strips[0] = 0
    strip, starts = strips + HEAD + number * strip_size(inputs), integer_scratch(LANES)
    for row in range(LANES):
        starts[row] = min(row, HEIGHT - 1, tokens - number * HEIGHT - 1) * stride
    for at in range(0, inputs, LANES):
        # A vector is longer than HEIGHT. Each covers the excess of the one before, and the last has room.
        transpose(strip + at * HEIGHT, HEIGHT, rows + at, starts, inputs - at)


FLOAT_STRIPS = Packing(strip_size, HEIGHT, _pack, _pack_normalized, _pack_activated)  # each [inputs, HEIGHT]
