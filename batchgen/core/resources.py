"""How many cores and how much memory this process may use, within its cgroups and resource limits.

In a container, the figures that the system reports are those of the whole machine. The files read here are
described in the kernel's admin guide, under "Control Group v2" and "Memory Resource Controller".
"""

import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path("/")


class _MemoryFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    # Keys of memory.stat whose bytes count as usage, but are given up when the group needs the room. The
    # file lists leave out tmpfs and shared memory, which cannot be dropped.
    reclaimable: tuple[str, ...]


_MEMORY_FILES = (
    # A group is killed above memory.max, and throttled almost to a halt above memory.high.
    _MemoryFiles(
        ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file", "slab_reclaimable")
    ),
    _MemoryFiles(  # cgroup v1
        ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
    ),
)


def usable_cores(root: Path = ROOT) -> int:
    """Return the number of cores that the CPU affinity and every cgroup's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu", root):
        quota = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0].isdigit():  # No limit is written as "max" or -1.
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def available_memory(root: Path = ROOT) -> int:
    """Return how many more bytes this process can allocate and use."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups(root), *_room_in_ulimits()]))


def _room_in_cgroups(root: Path) -> Iterator[int]:
    for group in _cgroups("memory", root):
        words = _read(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        for files in _MEMORY_FILES:
            if usage := _read(group / files.usage):
                used = int(usage[0]) - sum(int(stat.get(key, 0)) for key in files.reclaimable)
                limits = (word for name in files.limits for word in _read(group / name))
                yield from (int(limit) - max(used, 0) for limit in limits if limit != "max")


def _room_in_ulimits() -> Iterator[int]:
    """Yield the room under `ulimit -v` and `ulimit -d`. They count mapped pages, even untouched ones."""
    if sys.platform == "linux":  # macOS enforces neither.
        mapped = psutil.Process().memory_info()
        for kind, used in ((resource.RLIMIT_AS, mapped.vms), (resource.RLIMIT_DATA, mapped.data)):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit - used


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, since the limits of all of them apply."""
    for line in _read(root / "proc/self/cgroup", "\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _read(file: Path, separator: str | None = None) -> list[str]:
    """Return a file's words, or none if it is missing: a container may see only some of its cgroups."""
    try:
        return [word for word in file.read_text().split(separator) if word]
    except OSError:
        return []
