import torch
from torch import Tensor

from batchgen_kernels.cpu.launch import Kernel
from batchgen_kernels.cpu.simd import copy_bytes
from batchgen_kernels.cpu.values import Pointer


def copy_blocks(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    """A task is one plane. It copies bytes, so one compiled kernel serves every type."""
    source, target = source.view(torch.int8), target.view(torch.int8)
    planes, _, size = source.shape
    assert source.stride(1) == target.stride(1) == size
    _copy(planes, source, source.stride(0), target, target.stride(0), size, pairs.contiguous(), len(pairs))


@Kernel
def _copy(
    task: int, source: Pointer, source_stride: int, target: Pointer, target_stride: int,
    size: int, pairs: Pointer, count: int,
) -> None:  # fmt: skip
    source, target = source + task * source_stride, target + task * target_stride
    for pair in range(count):
        copy_bytes(target + pairs[2 * pair + 1] * size, source + pairs[2 * pair] * size, size)
