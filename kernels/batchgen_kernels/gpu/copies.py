import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["source_blocks", "target_blocks"])
def copy_kernel(
    source_ptr,
    target_ptr,
    pairs_ptr,
    source_blocks,
    target_blocks,
    ELEMENTS: tl.constexpr,
    TILE: tl.constexpr,
):
    pair, plane = pairs_ptr + 2 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    source = source_ptr + (plane * source_blocks + tl.load(pair)) * ELEMENTS
    target = target_ptr + (plane * target_blocks + tl.load(pair + 1)) * ELEMENTS
    for first in range(0, ELEMENTS, TILE):
        at = first + tl.arange(0, TILE)
        tl.store(target + at, tl.load(source + at, at < ELEMENTS), at < ELEMENTS)


def copy_blocks(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    """A GPU can address pinned host memory, so swapping is one launch too, however scattered the blocks."""
    if source.itemsize == 1:  # FP8 needs no meaning to be copied
        source, target = source.view(torch.uint8), target.view(torch.uint8)
    planes, _, elements = source.shape
    tile = min(triton.next_power_of_2(elements), 8192)
    copy_kernel[len(pairs), planes](
        source, target, pairs, source.shape[1], target.shape[1], elements, tile, num_warps=8
    )
