"""Copies blocks of the KV cache. It copies bytes, so one compiled kernel serves every type."""

import torch
from torch import Tensor

from batchgen_kernels.cpu.launch import Kernel
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.simd import copy_bytes


def copy_blocks(source: Tensor, target: Tensor, pairs: Tensor, filled: Tensor) -> None:
    source, target = source.view(torch.int8), target.view(torch.int8)
    planes, _, heads, block_size, slot_bytes = source.shape
    assert source[0].is_contiguous() and target[0].is_contiguous()
    _copy(
        planes, source, source.stride(0), target, target.stride(0),
        heads, block_size * slot_bytes, slot_bytes, pairs.contiguous(), filled.contiguous(), len(pairs),
    )  # fmt: skip


@Kernel
def _copy(
    task: int, source: Pointer, source_stride: int, target: Pointer, target_stride: int,
    heads: int, head_bytes: int, slot_bytes: int, pairs: Pointer, filled: Pointer, count: int,
) -> None:  # fmt: skip
    """Copy the blocks of one plane."""
    source, target = source + task * source_stride, target + task * target_stride
    for pair in range(count):
        origin, place = pairs[2 * pair] * heads, pairs[2 * pair + 1] * heads
        for head in range(heads):
            copy_bytes(
                target + (place + head) * head_bytes,
                source + (origin + head) * head_bytes,
                filled[pair] * slot_bytes,
            )
