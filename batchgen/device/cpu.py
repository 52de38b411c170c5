"""The CPU as a device, within the limits of the container that it may be in."""

import ctypes
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from batchgen.device.platform import Optimizations
from batchgen.device.runner import ModelRunner
from batchgen.model.spec import Spec
from batchgen_kernels.interface import Kernels

ROOT = Path("/")
# The files of a limit and of its use, and the part of that use which is cached files that can be dropped.
MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),  # version 1 of cgroups
)


class CpuPlatform:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.max_seqs = 512
        self.token_budget = 512  # products gain nothing from more, and later steps can copy from earlier ones
        # In float32 this is under 32 MiB, above which glibc maps fresh pages for every allocation.
        self.max_logits = 8_000_000
        self.optimizations = Optimizations(trim_last_layer=True, copy_partial_blocks=True, split_kv=True)

    @property
    def parallel_spans(self) -> int:
        return torch.get_num_threads()

    def kernels(self) -> Kernels:
        """They run on torch's threads. Any more of those than cores would wait for each other's turns."""
        from batchgen_kernels import cpu

        if "OMP_NUM_THREADS" not in os.environ and (cores := usable_cores()) < torch.get_num_threads():
            torch.set_num_threads(cores)
        return cpu

    def computes(self, dtype: torch.dtype) -> bool:
        if dtype == torch.int8:
            from batchgen_kernels.cpu import gemm_int8

            return gemm_int8.is_supported()
        if dtype == torch.bfloat16:
            return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        return dtype == torch.float32

    def free_bytes(self) -> int:
        return available_memory()

    def kv_cache_bytes(self, spec: Spec, dtype: torch.dtype) -> int:
        """A laptop has other things to do."""
        return available_memory() // 4

    def swap_bytes(self, asked_to_swap: bool) -> int:
        """Swap space is the same memory as the pool's, and does more good there."""
        return available_memory() // 8 if asked_to_swap else 0

    def prepare(self, runner: ModelRunner) -> None:
        from batchgen_kernels.cpu.graphs import CpuGraphs

        runner.cpu_graphs = CpuGraphs()
        # Huge pages for the pool: far fewer faults as it fills, and fewer TLB misses between blocks.
        if hasattr(mmap, "MADV_HUGEPAGE"):
            pool = runner.cache.layers[0].keys.untyped_storage()
            start, size = pool.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, pool.nbytes()
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)

    def synchronize(self) -> None:
        pass


def usable_cores(root: Path = ROOT) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu", root):
        share = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(
            group / "cpu.cfs_period_us"
        )
        if len(share) == 2 and share[0].isdigit():  # no limit is "max" or -1
            cores = min(cores, math.ceil(int(share[0]) / int(share[1])))
    return cores


def available_memory(root: Path = ROOT) -> int:
    """In a container the system's own figure is that of the whole machine."""
    available = psutil.virtual_memory().available
    for group in _control_groups("memory", root):
        for limit_file, use_file, droppable in MEMORY_FILES:
            limit, use, statistics = (_words(group / name) for name in (limit_file, use_file, "memory.stat"))
            if limit and use and limit != ["max"]:
                cached = int(statistics[statistics.index(droppable) + 1]) if droppable in statistics else 0
                available = min(available, max(0, int(limit[0]) - int(use[0]) + cached))
    return available


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and all above it, since the limits of each apply. A container may see only one."""
    for line in _words(root / "proc/self/cgroup", "\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _words(file: Path, separator: str | None = None) -> list[str]:
    try:
        return [word for word in file.read_text().split(separator) if word]
    except OSError:
        return []
