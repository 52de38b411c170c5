"""The formats of the matrix product in gemm.py whose weights are packed into 4 or 8 bits.

An element of a panel is a 32-bit word that holds 8 or 4 consecutive inputs of one output, though the tensor's
dtype says float32. The strips and the arithmetic are those of gemm_float.py.

With a few tokens, memory is the limit, and each weight is widened in registers on its way into the sums. With
more, a piece of a panel is widened once into scratch memory, which all strips then read. Both ways add the
same products in the same order.
"""

from functools import cache
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.gemm import HEIGHT, THIRD, WIDTH, Format, PanelLinear, Scaling, in_lowest_tile
from batchgen_kernels.cpu.gemm_float import FLOAT32, sum_tile
from batchgen_kernels.cpu.numba_types import Pointer, Pointers, Tile, Vector
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import load, load_pair, prefetch, splat, store_pair
from batchgen_kernels.cpu.tiles import add_outer, store_tile, zero_tile
from batchgen_kernels.cpu.unpacking import MINIFLOATS, decoder, load_numbers
from batchgen_kernels.packed import BITS, Numbers, PackedWeight


class UnpackingLinear(PanelLinear):
    """A linear layer that keeps its weight packed, and computes in float32."""

    @classmethod
    def pack(cls, weight: PackedWeight, bias: Tensor | None) -> Self:
        outputs, inputs = weight.shape
        length = FLOAT32.panel_length(inputs)
        codes = _padded(weight.codes, -outputs % WIDTH, length * BITS[weight.numbers] // 8)
        groups = weight.scales.shape[1]

        def by_panel(each: Tensor) -> Tensor:
            return _panels(_padded(each, -outputs % WIDTH, each.shape[1]))

        # An empty tensor arrives as a null pointer of its own type, so one compiled kernel serves both cases.
        g_idx = torch.empty(0, dtype=torch.int32) if weight.g_idx is None else weight.g_idx
        scaling = Scaling(
            None if weight.output_scales is None else by_panel(weight.output_scales[:, None]),
            by_panel(weight.scales),
            torch.empty(0, dtype=torch.uint8) if weight.zeros is None else by_panel(weight.zeros),
            functional.pad(g_idx, (0, length - inputs)) if len(g_idx) else g_idx,
            weight.group or length,
            groups,
        )
        panels = _panels(codes.view(torch.int32)).view(torch.float32)
        bias = None if bias is None else bias.float().contiguous()
        return cls(_format(weight.numbers), panels, scaling, bias, outputs, inputs)


def _padded(rows: Tensor, more_rows: int, width: int) -> Tensor:
    if not more_rows and width == rows.shape[1] and rows.is_contiguous() and rows.data_ptr() % 4 == 0:
        return rows
    whole = rows.new_zeros(len(rows) + more_rows, width)
    whole[: len(rows), : rows.shape[1]] = rows
    return whole


def _panels(rows: Tensor) -> Tensor:
    """Return a copy of [outputs, n] as [panels, n, WIDTH]."""
    return rows.unflatten(0, (-1, WIDTH)).mT.clone(memory_format=torch.contiguous_format)


@cache
def _format(numbers: Numbers) -> Format:
    packing, decode = 32 // BITS[numbers], decoder(numbers)
    excess = 0 if numbers in MINIFLOATS else 2 ** BITS[numbers]  # what `decode` adds to an integer

    @inlined
    def factors(scaling: Pointers, column: int, group: int, half: int) -> tuple[Vector, Vector]:
        """Return the scale and the offset that turn the decoded codes of half a panel into weights."""
        output_scales, scales, zeros, _, _, groups = scaling
        at = column * groups + group * WIDTH + half
        scale = load_numbers(scales + at)
        if output_scales:
            scale *= load(output_scales + column + half)
        zero = load_numbers(zeros + at) if excess and zeros else splat(excess // 2)
        return scale, (-excess - zero) * scale

    @inlined
    def unpack(
        tile: Tile, strip: Pointer | None, widened: Pointer | None, words: Pointer, scaling: Pointers,
        column: int, start: int, length: int, ahead: Pointer, pace: int,
    ) -> Tile:  # fmt: skip
        """Widen a piece of a panel. Multiply it by `strip` and store it at `widened`, where given."""
        _, scales, zeros, _, size, groups = scaling
        group, first = start // size, 0
        while first < length:
            prefetch(scales + (column + WIDTH) * groups + group * WIDTH)
            prefetch(zeros + (column + WIDTH) * groups + group * WIDTH if zeros else zeros)
            left_scale, left_offset = factors(scaling, column, group, 0)
            right_scale, right_offset = factors(scaling, column, group, LANES)
            group += 1
            end = min(length, group * size - start)
            for word in range(first // packing, end // packing):
                if widened is None:
                    prefetch(ahead + word * pace)
                    prefetch(ahead + word * pace + LANES)
                left_codes, right_codes = load_pair(words + word * WIDTH)
                for place in range(packing):
                    at = word * packing + place
                    left = decode(left_codes, place) * left_scale + left_offset
                    right = decode(right_codes, place) * right_scale + right_offset
                    if strip is not None:
                        tile = add_outer(tile, strip + at * HEIGHT, 1, left, right)
                    if widened is not None:
                        store_pair(widened + at * WIDTH, left, right)
            first = end
        return tile

    @routine
    def unpack_by_g_idx(
        widened: Pointer, words: Pointer, scaling: Pointers, column: int, start: int, length: int
    ) -> None:
        """Widen a piece of a panel in which each input names its own group."""
        for at in range(length):
            group, (left, right) = scaling[3][start + at], load_pair(words + at // packing * WIDTH)
            left_scale, left_offset = factors(scaling, column, group, 0)
            right_scale, right_offset = factors(scaling, column, group, LANES)
            left = decode(left, at % packing) * left_scale + left_offset
            store_pair(widened + at * WIDTH, left, decode(right, at % packing) * right_scale + right_offset)

    @inlined
    def sum_strip(
        sums: Pointer, tokens: int, strip: Pointer, words: Pointer, scaling: Pointers, column: int,
        start: int, length: int, ahead: Pointer, pace: int, turn: int, count: int, widened: Pointer,
    ) -> None:  # fmt: skip
        piece, has_g_idx = (words, scaling, column, start, length, ahead, pace), bool(scaling[3])
        if count == 1 and tokens == 1 and not has_g_idx:
            store_tile(sums, unpack(zero_tile(1), strip, None, *piece))
        elif count == 1 and tokens <= THIRD and not has_g_idx:
            store_tile(sums, unpack(zero_tile(THIRD), strip, None, *piece))
        elif turn == 0 and tokens <= THIRD and not has_g_idx:
            store_tile(sums, unpack(zero_tile(THIRD), strip, widened, *piece))
        else:
            if turn == 0 and has_g_idx:
                unpack_by_g_idx(widened, words, scaling, column, start, length)
            elif turn == 0:
                unpack(zero_tile(1), None, widened, *piece)
            share = (pace + packing - 1) // packing  # of a row of the next piece, for each input
            in_lowest_tile(tokens, sum_tile, (sums, strip, widened, length, ahead, share, False, None))

    return Format(
        numbers, FLOAT32.panel_length, FLOAT32.strip_size, FLOAT32.piece_length, HEIGHT,
        FLOAT32.pack_tokens,
        sum_strip, packing,
    )  # fmt: skip
