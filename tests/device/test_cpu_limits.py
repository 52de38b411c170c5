"""A container's limits, from made-up copies of the files in which Linux gives them."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from batchgen.core import resources
from batchgen.device import cpu

GIB = 2**30
VERSION_1 = "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc\n"
# `file` includes `shmem`, which cannot be dropped.
FULL_OF_FILES = f"anon {GIB}\nfile {7 * GIB}\nshmem {GIB}\ninactive_file {GIB}\nactive_file {5 * GIB}"


@pytest.fixture
def platform(tmp_path, monkeypatch):
    """Makes a file system for a machine of 64 cores, with 100 GiB available."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))

    def make(groups, files):
        contents = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
        for name, content in (contents | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "200000 50000", "pod/job/cpu.max": "800000 100000"}, 4),
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": 200000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 2),
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_cores(platform, groups, files, cores):
    assert resources.usable_cores(platform(groups, files)) == cores


@pytest.mark.parametrize(
    ("groups", "files", "gibibytes"),
    [
        ("0::/", {"memory.max": "max", "memory.current": GIB}, 100),
        ("0::/", {"memory.max": 8 * GIB, "memory.current": 9 * GIB}, 0),
        (
            "0::/",
            {"memory.max": 8 * GIB, "memory.current": 5 * GIB, "memory.stat": f"anon 1\ninactive_file {GIB}"},
            4,
        ),
        ("0::/a b/c", {"a b/memory.max": 4 * GIB, "a b/memory.current": GIB, "a b/c/memory.max": "max"}, 3),
        ("0::/", {"memory.max": "max", "memory.high": 6 * GIB, "memory.current": GIB}, 5),
        ("0::/a", {"memory.high": 6 * GIB, "memory.current": GIB, "a/memory.high": "max"}, 5),
        ("0::/", {"memory.max": 8 * GIB, "memory.current": 8 * GIB, "memory.stat": FULL_OF_FILES}, 6),
        (
            VERSION_1,
            {
                "memory/memory.limit_in_bytes": 8 * GIB,
                "memory/memory.usage_in_bytes": 8 * GIB,
                "memory/memory.stat": f"total_active_file {5 * GIB}\ntotal_inactive_file {GIB}",
            },
            6,
        ),
        (VERSION_1, {"memory/memory.limit_in_bytes": 3 * GIB, "memory/memory.usage_in_bytes": GIB}, 2),
        (VERSION_1, {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": GIB}, 100),
    ],
)
def test_memory(platform, groups, files, gibibytes):
    assert resources.available_memory(platform(groups, files)) == gibibytes * GIB


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_under_a_ulimit_the_available_memory_can_be_mapped_and_no_more(flag):
    script = (
        "import mmap; from batchgen.core.resources import available_memory\n"
        "room = available_memory()\n"
        "for size in room - 2**23, room + 2**23: mmap.mmap(-1, size, mmap.MAP_PRIVATE).close(); print('fits')"
    )
    line = ["sh", "-c", f'ulimit {flag} 300000 && exec "$@"', "sh", sys.executable, "-c", script]
    ran = subprocess.run(line, capture_output=True, text=True)
    assert ran.stdout == "fits\n"
    assert "Cannot allocate memory" in ran.stderr


def test_a_system_without_control_groups(platform, tmp_path):
    assert (resources.usable_cores(tmp_path), resources.available_memory(tmp_path)) == (64, 100 * GIB)


@pytest.mark.parametrize(("variable", "cores", "changes"), [(None, 3, [3]), (None, 64, []), ("8", 3, [])])
def test_threads_are_only_lowered_and_never_against_the_user(monkeypatch, variable, cores, changes):
    made = []
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": variable} if variable else {})
    monkeypatch.setattr(cpu, "usable_cores", lambda: cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", made.append)
    cpu.CpuPlatform().kernels()
    assert made == changes
