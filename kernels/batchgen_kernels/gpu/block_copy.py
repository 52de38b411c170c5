"""Copies blocks of the KV cache, for copy-on-write and for swapping.

A GPU can address pinned host memory, so a swap is also a single launch, however scattered its blocks are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["source_blocks", "target_blocks"])
def copy_kernel(
    source_ptr, target_ptr, pairs_ptr, filled_ptr, source_blocks, target_blocks,
    HEADS: tl.constexpr, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    ELEMENTS: tl.constexpr = HEADS * BLOCK_SIZE * DIM
    pair, plane = pairs_ptr + 2 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    source = source_ptr + (plane * source_blocks + tl.load(pair)) * ELEMENTS
    target = target_ptr + (plane * target_blocks + tl.load(pair + 1)) * ELEMENTS
    filled = tl.load(filled_ptr + tl.program_id(0))
    for first in range(0, ELEMENTS, TILE):
        at = first + tl.arange(0, TILE)
        wanted = (at < ELEMENTS) & (at // DIM % BLOCK_SIZE < filled)
        tl.store(target + at, tl.load(source + at, wanted), wanted)


def copy_blocks(source: Tensor, target: Tensor, pairs: Tensor, filled: Tensor) -> None:
    if source.itemsize == 1:  # FP8 is copied as bytes
        source, target = source.view(torch.uint8), target.view(torch.uint8)
    planes, _, heads, block_size, dim = source.shape
    tile = min(triton.next_power_of_2(heads * block_size * dim), 8192)
    copy_kernel[len(pairs), planes](
        source,
        target,
        pairs,
        filled,
        source.shape[1],
        target.shape[1],
        heads,
        block_size,
        dim,
        tile,
        num_warps=8,
    )
