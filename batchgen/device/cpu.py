"""The CPU platform. In a container, it keeps to the container's limits on cores and memory."""

import ctypes
import mmap
import os

import torch

from batchgen.core.resources import available_memory, usable_cores
from batchgen.device.platform import Optimizations
from batchgen.device.runner import ModelRunner
from batchgen.model.spec import Spec
from batchgen.model.transformers_impl.spec import TransformersSpec
from batchgen_kernels.interface import Kernels


def release_freed_memory() -> None:
    """Return the holes that loading leaves between the weights to the system. glibc would keep them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class CpuPlatform:
    """Implements `Platform` for a CPU."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.max_seqs = 512
        # Matrix products gain nothing from more, and a later step can reuse the prefixes of an earlier one.
        self.token_budget = 512
        # In float32 this is under 32 MiB, above which glibc maps fresh pages for every allocation.
        self.max_logits = 8_000_000
        self.optimizations = Optimizations(trim_last_layer=True, copy_partial_blocks=True, split_kv=True)

    @property
    def parallel_spans(self) -> int:
        return torch.get_num_threads()

    def kernels(self) -> Kernels:
        """Return the CPU kernels. They run on torch's threads, which are capped at the usable cores."""
        from batchgen_kernels import cpu

        if "OMP_NUM_THREADS" not in os.environ and (cores := usable_cores()) < torch.get_num_threads():
            torch.set_num_threads(cores)
        return cpu

    def computes(self, dtype: torch.dtype) -> bool:
        if dtype == torch.int8:
            from batchgen_kernels.cpu import gemm_int8

            return gemm_int8.is_supported()
        if dtype == torch.int16:
            return bool(torch.cpu.get_capabilities().get("avx2"))
        # AVX-512 BF16 alone multiplies no more numbers at once than int16 does, and is less exact.
        if dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16"):
            from batchgen_kernels.cpu import amx

            return amx.is_supported()
        return dtype == torch.float32

    def free_bytes(self) -> int:
        return available_memory()

    def kv_cache_bytes(self, spec: Spec, dtype: torch.dtype) -> int:
        """Take only a quarter of the free memory, since other programs need it too."""
        return available_memory() // 4

    def swap_bytes(self, asked_to_swap: bool) -> int:
        """Swap only if asked to. It would take the same memory as the KV cache, which uses it better."""
        return available_memory() // 8 if asked_to_swap else 0

    def prepare(self, runner: ModelRunner) -> None:
        from batchgen_kernels.cpu.graphs import CpuGraphs

        if not isinstance(runner.decoder.spec, TransformersSpec):  # Its layers may run any Python.
            runner.cpu_graphs = CpuGraphs()
        release_freed_memory()
        # Huge pages give the KV cache far fewer page faults as it fills, and fewer TLB misses.
        if hasattr(mmap, "MADV_HUGEPAGE"):
            for pool in runner.cache.pools:
                start, size = pool.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, pool.nbytes
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)

    def synchronize(self) -> None:
        pass
