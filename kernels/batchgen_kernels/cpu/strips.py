"""Turns a product's input into strips of HEIGHT tokens, applying its norm or activation on the way."""

import torch
from torch import Tensor

from batchgen_kernels.cpu.activations import SIGMOIDS, activate_row
from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.launch import Kernel, dense_rows, empty
from batchgen_kernels.cpu.norms import normalize_row
from batchgen_kernels.cpu.processor import LANES, REGISTERS
from batchgen_kernels.cpu.simd import integer_scratch, scratch, transpose
from batchgen_kernels.cpu.values import Pointer
from batchgen_kernels.interface import Activate, Norm

HEIGHT = REGISTERS * 3 // 8  # a tile of sums takes three quarters of the registers
HEAD = 32  # floats before the first strip: the product's cursor, away from all else in the processor's cache
MOST_SCRATCH = 2**16  # floats, on a thread's stack, which may be small


def can_pack_after(first: Norm | Activate, inputs: int) -> bool:
    return HEIGHT * inputs <= MOST_SCRATCH and (isinstance(first, Norm) or first.activation in SIGMOIDS)


def pack_strips(x: Tensor, inputs: int, first: Norm | Activate | None) -> Tensor:
    """[tokens, inputs, or twice that for a gate] -> a cursor at 0, then [strips, inputs, HEIGHT] floats."""
    x = dense_rows(x)
    tokens, width = x.shape
    assert width == inputs * (2 if isinstance(first, Activate) and first.gated else 1)
    count = -(-tokens // HEIGHT)
    strips = empty(HEAD + count * strip_size(inputs), dtype=torch.float32)
    usual = count, strips, x, x.stride(0), tokens, inputs
    if first is None:
        _pack(*usual)
    elif isinstance(first, Norm):
        _pack_normalized(*usual, first.weight, first.bias, first.eps, first.centered)
    else:
        _pack_activated(*usual, *SIGMOIDS[first.activation], first.gated)
    return strips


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
