"""The matrix product on a CPU, for any number format. The files gemm_*.py supply the formats.

The weight is packed once, into panels of WIDTH outputs. A product then takes two launches. The first packs
the input into strips of HEIGHT tokens, and applies any norm or activation on the way. The second multiplies
each strip by each panel, and keeps that HEIGHT x WIDTH tile of sums in registers.

Threads claim small units of work, each of a few strips and panels. While a thread multiplies one piece of a
panel, it prefetches the next, which hides the wait for memory behind the arithmetic. Each output is summed
in a fixed order, so it depends on neither the other tokens nor the number of threads.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from batchgen_kernels.cpu.activations import SIGMOIDS, activate_row
from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.launch import Kernel, dense_rows, empty
from batchgen_kernels.cpu.norms import norm_arguments, normalize_row
from batchgen_kernels.cpu.numba_types import Pointer, Pointers
from batchgen_kernels.cpu.processor import LANES, REGISTERS
from batchgen_kernels.cpu.simd import claim, load, load_up_to, prefetch, scratch, splat, store_up_to
from batchgen_kernels.cpu.tiles import zero_tile
from batchgen_kernels.interface import ActivationSpec, Norm, Prologue

HEIGHT, WIDTH = REGISTERS * 3 // 8, 2 * LANES  # a tile of sums takes three quarters of the registers
THIRD, TWO_THIRDS = HEIGHT // 3, 2 * HEIGHT // 3  # the last strip may use a tile of such a height
UNIT_PANELS = 16  # the most in a unit of work
UNITS_PER_THREAD = 16  # cores differ in speed, so with one equal share each, the fast ones would wait
LINE = 16  # the floats in a cache line
HEADER = 2 * LINE  # floats before the first strip; they keep the counter of claimed units in a line by itself
MAX_SCRATCH = 2**16  # floats; scratch memory is on a thread's stack, which may be small


class Scaling(NamedTuple):
    """What turns the panels' numbers into weights, as in a `PackedWeight`. Kernels get a plain tuple."""

    output_scales: Tensor | None = None  # [panels * WIDTH] float32
    scales: Tensor | None = None  # [panels, groups, WIDTH]
    zeros: Tensor | None = None  # the same shape, in uint8
    g_idx: Tensor | None = None  # [panel_length] int32
    group: int = 0
    groups: int = 0


@inlined
def _nothing(*arguments: int) -> None:
    pass


@dataclass(frozen=True)
class Format:
    """The parts of a product that depend on the number format. Its kernels call these functions."""

    name: str
    panel_length: Callable[[int], int]  # the rows of a panel, for that many inputs
    strip_size: Callable[[int], int]  # the floats that a strip takes, for that many inputs
    piece_length: int  # panels with more rows than this are multiplied a piece at a time; 0 for no limit
    tokens_at_once: int  # how many of a strip's tokens one call of `pack_tokens` packs
    # pack_tokens(strip, tokens, first, x, stride, inputs) packs the rows at `x` into a strip that will have
    # `tokens` tokens, from its token `first` on.
    pack_tokens: Callable[..., None]
    # sum_strip(sums, tokens, strip, weights, scaling, column, start, length, ahead, pace, turn, count,
    # spare) multiplies `length` rows of a panel by one of `count` strips, and stores the tile at `sums`.
    # Those rows are at `weights`, and begin at output `column` and row `start`. For each stored row, it
    # prefetches `pace` elements of `ahead`. The strips share `spare`, which has room for a piece in float32.
    sum_strip: Callable[..., None]
    packing: int = 1  # so many rows of a panel are stored as one
    piece_step: int = LANES  # a piece begins at a multiple of this many rows
    height: int = HEIGHT  # the tokens in a strip
    unit_tokens: int = 72  # the most in a unit of work; a piece of them stays in the second-level cache
    pack_tasks: int = 1  # so many tasks share the packing of a strip
    begin: Callable[..., None] = _nothing  # a task of the product calls begin(tokens) first, and end() last
    end: Callable[..., None] = _nothing

    @cached_property
    def pack(self) -> Kernel:
        function = self.pack_tokens  # Formats that have the same one share their machine code.
        return Kernel(_pack_function(self), variant=f"{function.__module__} {function.__name__}")

    @cached_property
    def multiply(self) -> Kernel:
        return Kernel(_multiply_function(self), variant=self.name)


@dataclass(frozen=True)
class PanelLinear:
    """A linear layer whose weight is packed into panels. Each format's subclass does that packing."""

    format: Format
    panels: Tensor  # [panels, panel_length / packing, WIDTH]
    scaling: Scaling
    bias: Tensor | None  # [outputs] float32
    outputs: int
    inputs: int
    prologue: Prologue | None = None

    def fuse(self, prologue: Prologue) -> Self | None:
        fits = self.format.tokens_at_once * self.inputs <= MAX_SCRATCH
        known = isinstance(prologue, Norm) or prologue.activation in SIGMOIDS
        return replace(self, prologue=prologue) if fits and known else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(empty(x.shape[0], self.outputs, dtype=torch.float32), x, adds=False)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        assert residual.shape == (x.shape[0], self.outputs)
        return self._multiply(residual.float().contiguous(), x, adds=True)

    def _multiply(self, out: Tensor, x: Tensor, adds: bool) -> Tensor:
        tasks, strips = torch.get_num_threads(), self._pack_input(dense_rows(x))
        self.format.multiply(
            tasks, tasks, out, strips, self.panels, *self.scaling, self.bias,
            adds, len(out), self.inputs, self.outputs,
        )  # fmt: skip
        return out if x.dtype == torch.float32 else out.to(x.dtype)

    def _pack_input(self, x: Tensor) -> Tensor:
        """Return the header and the strips of `x`, which is [tokens, inputs], or twice as wide if gated."""
        (tokens, width), prologue = x.shape, self.prologue
        norm = prologue if isinstance(prologue, Norm) else None
        activation = prologue if isinstance(prologue, ActivationSpec) else None
        assert width == self.inputs * (2 if activation and activation.gated else 1)
        count = -(-tokens // self.format.height)
        strips = empty(HEADER + count * self.format.strip_size(self.inputs), dtype=torch.float32)
        self.format.pack(
            count * self.format.pack_tasks, strips, x, x.stride(0), tokens, self.inputs,
            *norm_arguments(norm), *activation_arguments(activation),
        )  # fmt: skip
        return strips


def activation_arguments(spec: ActivationSpec | None) -> tuple[bool, float, float, bool]:
    """Return the last four arguments of the kernel that packs the input."""
    return (True, *SIGMOIDS[spec.activation], spec.gated) if spec else (False, 0.0, 0.0, False)


def _pack_function(format: Format) -> Callable[..., None]:
    strip_size, at_once, pack_tokens = format.strip_size, format.tokens_at_once, format.pack_tokens
    height, parts = format.height, format.pack_tasks

    def pack(
        task: int, strips: Pointer, x: Pointer, stride: int, tokens: int, inputs: int,
        weight: Pointer, bias: Pointer, eps: float, centered: int,
        activates: int, a: float, b: float, gated: int,
    ) -> None:  # fmt: skip
        """Pack a part of a strip. It is normalized first if there is a `weight`, or may be activated."""
        if task == 0:
            strips[0] = 0  # no unit of the product has been claimed yet
        number, begin = task // parts, task % parts * (height // parts)
        strip, count = strips + HEADER + number * strip_size(inputs), min(height, tokens - number * height)
        fused = bool(weight) or activates > 0
        rows = scratch(at_once * inputs if fused else 0)
        for first in range(begin, min(count, begin + height // parts), at_once):
            source = x + (number * height + first) * stride
            if not fused:
                pack_tokens(strip, count, first, source, stride, inputs)
                continue
            for row in range(min(at_once, count - first)):
                if weight:
                    normalize_row(
                        rows + row * inputs, source + row * stride, inputs, weight, bias, eps, centered
                    )
                else:
                    activate_row(rows + row * inputs, source + row * stride, inputs, a, b, gated)
            pack_tokens(strip, count, first, rows, inputs, inputs)

    return pack


def _multiply_function(format: Format) -> Callable[..., None]:
    panel_length, strip_size, piece_step = format.panel_length, format.strip_size, format.piece_step
    piece_length, sum_strip, packing = format.piece_length, format.sum_strip, format.packing
    height, unit_tokens, begin_task, end_task = format.height, format.unit_tokens, format.begin, format.end

    def multiply(
        task: int, tasks: int, out: Pointer, strips: Pointer, panels: Pointer,
        output_scales: Pointer, scales: Pointer, zeros: Pointer, g_idx: Pointer, group: int, groups: int,
        bias: Pointer, adds: int, tokens: int, inputs: int, outputs: int,
    ) -> None:  # fmt: skip
        """Do the unit with the task's own number, and then claim further units until none is left.

        Consecutive units have the same panels, so threads that run them together read those from memory once.
        """
        length, all_panels = panel_length(inputs), (outputs + WIDTH - 1) // WIDTH
        pieces = (length + piece_length - 1) // piece_length if piece_length else 1
        down = (tokens + unit_tokens - 1) // unit_tokens  # units along the tokens
        # The strips of a long input leave the cache between units, so its units get more panels.
        wanted = all_panels * down * min(max(pieces - 1, 1), 4) // (tasks * UNITS_PER_THREAD)
        unit_width = max(1, min(UNIT_PANELS, wanted)) * WIDTH
        sums, spare = scratch(height * WIDTH), scratch(piece_length * WIDTH)
        unit, scaling = task, (output_scales, scales, zeros, g_idx, group, groups)
        begin_task(tokens)
        while unit < down * ((outputs + unit_width - 1) // unit_width):
            top, bottom = _part_of(tokens, height, unit % down, down)
            left = unit // down * unit_width
            right = min(outputs, left + unit_width)
            for piece in range(pieces):
                start, end = _part_of(length, piece_step, piece, pieces)
                first_strip = strips + HEADER + top // height * strip_size(inputs) + start * height
                for column in range(left, right, WIDTH):
                    if column + WIDTH < right:
                        ahead = (column + WIDTH) * length + start * WIDTH
                    elif end < length:
                        ahead = left * length + end * WIDTH
                    else:  # the next unit is claimed early, so that it can be prefetched
                        unit = tasks + claim(strips)
                        following = unit // down * unit_width
                        ahead = following * length if following < outputs else column * length + start * WIDTH
                    weights = panels + (column * length + start * WIDTH) // packing
                    multiply_piece(
                        out + top * outputs + column, outputs, bottom - top, outputs - column,
                        first_strip, strip_size(inputs), weights, scaling, column, start, end - start,
                        panels + ahead // packing, bias + column, bool(bias) and piece == 0, adds + piece > 0,
                        sums, spare,
                    )  # fmt: skip
        end_task()

    @routine
    def multiply_piece(
        out: Pointer, stride: int, tokens: int, columns: int, strips: Pointer, size: int,
        weights: Pointer, scaling: Pointers, column: int, start: int, length: int, ahead: Pointer,
        bias: Pointer, biased: bool, adds: bool, sums: Pointer, spare: Pointer,
    ) -> None:  # fmt: skip
        """Multiply one piece of one panel by each of a unit's strips."""
        count = (tokens + height - 1) // height
        pace = (WIDTH + count - 1) // count  # each strip prefetches its share of the next piece
        for turn in range(count):
            # Packed weights are widened in the first turn. A short last strip has time to spare for that.
            number = (turn or count) - 1 if packing > 1 else turn
            rows, corner = min(height, tokens - number * height), out + number * height * stride
            for row in range(rows):
                prefetch(corner + row * stride)
                prefetch(corner + row * stride + LANES)
            sum_strip(
                sums, rows, strips + number * size, weights, scaling, column, start, length,
                ahead, pace, turn, count, spare,
            )  # fmt: skip
            ahead = ahead + pace * length // packing
            _write_tile(corner, stride, sums, rows, columns, bias, biased, adds)

    return multiply


@inlined
def in_lowest_tile(tokens: int, sum_tile: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    """Call `sum_tile(tile, *arguments)` with the lowest tile of zeros that has a row for each token."""
    if tokens <= THIRD:
        sum_tile(zero_tile(THIRD), *arguments)
    elif tokens <= TWO_THIRDS:
        sum_tile(zero_tile(TWO_THIRDS), *arguments)
    else:
        sum_tile(zero_tile(HEIGHT), *arguments)


@inlined
def prefetch_row(ahead: Pointer, pace: int) -> None:
    """Prefetch `pace` words of a panel. With AVX-512, a whole row of it takes two cache lines."""
    prefetch(ahead)
    if WIDTH > LINE and pace > LINE:
        prefetch(ahead + LINE)


@routine
def _write_tile(
    out: Pointer, stride: int, sums: Pointer, rows: int, columns: int, bias: Pointer, biased: bool, adds: bool
) -> None:
    for half in range(0, WIDTH, LANES):
        left = columns - half
        offset = load_up_to(bias + half, left, 0) if biased else splat(0)
        for row in range(rows):
            place, result = out + row * stride + half, load(sums + row * WIDTH + half) + offset
            store_up_to(place, left, result + load_up_to(place, left, 0) if adds else result)


@inlined
def _part_of(size: int, step: int, part: int, parts: int) -> tuple[int, int]:
    """Cut range(size) into nearly equal parts at multiples of `step`, and return one's start and end."""
    steps = (size + step - 1) // step
    return steps * part // parts * step, min(size, steps * (part + 1) // parts * step)
