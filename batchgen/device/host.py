"""The CPU as a device."""

import psutil
import torch

from batchgen.device.runner import ModelRunner
from batchgen.model.spec import Spec
from batchgen_kernels.interface import Kernels


def available_memory() -> int:
    return psutil.virtual_memory().available


class Host:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.lanes = 512
        self.tokens = 1024
        self.logits = 2**24

    def kernels(self) -> Kernels:
        from batchgen_kernels import cpu

        return cpu

    def computes(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())

    def free_bytes(self) -> int:
        return available_memory()

    def pool_bytes(self, spec: Spec, dtype: torch.dtype) -> int:
        """A laptop has other things to do."""
        return available_memory() // 4

    def swap_bytes(self, asked_to_swap: bool) -> int:
        """Swap space is the same memory as the pool's, and does more good there."""
        return available_memory() // 8 if asked_to_swap else 0

    def prepare(self, runner: ModelRunner) -> None:
        pass

    def synchronize(self) -> None:
        pass
