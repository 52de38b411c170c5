"""An output head in int8, whose largest logits are computed again from the weight as it is stored.

Only a few logits of a row decide its token, and int8 is exact enough to tell which those are. Their
errors also show how far off the others are. Where that is too far, the whole row is computed again in int16.
That is the rule in GPT-2, a few of whose hidden numbers are hundreds of times as large as the rest.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from batchgen_kernels.cpu.gemm_int16 import Int16Linear
from batchgen_kernels.cpu.launch import Kernel, as_operand, dense_rows
from batchgen_kernels.cpu.matmul import int8_linear
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import integer_scratch, load_up_to, prefetch, scratch, splat, total
from batchgen_kernels.cpu.topk import select
from batchgen_kernels.interface import Linear

EXACT = 32  # logits in each row
MAX_ERROR = 0.4  # the root mean square of a row's errors, in nats; SmolLM2's median is 0.12 and GPT-2's 0.6


@dataclass(frozen=True)
class Int8Head:
    rounded: Linear
    stored: Tensor  # [vocab, width]. If it is mapped from a file, only the rows in use take memory.

    @classmethod
    def pack(cls, weight: Tensor, stored: Tensor) -> Self:
        """Both tensors hold the same numbers. All of `weight` is read, and then it is let go."""
        return cls(int8_linear(weight, None), as_operand(stored))

    def __call__(self, x: Tensor) -> Tensor:
        x, logits, (vocab, width) = dense_rows(x), self.rounded(x), self.stored.shape
        errors = torch.empty(len(x), dtype=torch.float32)
        _recompute(len(x), logits, errors, x, x.stride(0), self.stored, self.stored.stride(0), vocab, width)
        if len(too_coarse := np.flatnonzero(errors.numpy() > MAX_ERROR)):
            logits[too_coarse] = self._in_int16(x[too_coarse])
        return logits

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(self(x))

    @cached_property
    def _in_int16(self) -> Linear:
        return Int16Linear.pack(self.stored, None)


@Kernel
def _recompute(
    task: int, logits: Pointer, errors: Pointer, x: Pointer, stride: int, weight: Pointer, weight_stride: int,
    vocab: int, width: int,
) -> None:  # fmt: skip
    row, x, count = logits + task * vocab, x + task * stride, min(EXACT, vocab)
    tokens, squares = integer_scratch(count), 0.0
    select(row, vocab, count, scratch(count), tokens)
    for rank in range(count):
        token, following, sums = tokens[rank], tokens[min(rank + 1, count - 1)], splat(0)
        for at in range(0, width, LANES):
            prefetch(weight + following * weight_stride + at)
            left = width - at
            sums += load_up_to(weight + token * weight_stride + at, left, 0) * load_up_to(x + at, left, 0)
        exact = total(sums)
        squares += (exact - row[token]) * (exact - row[token])
        row[token] = exact
    errors[task] = math.sqrt(squares / count)
