"""Starts runner.c under QEMU, and lends it this process's memory a page at a time."""

import ctypes
import os
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

QEMU, GCC = "qemu-aarch64", "aarch64-linux-gnu-gcc"
PAGE, DONE = 4096, -1
# What the kernels may call outside their own code.
LIBRARY = ["GOMP_parallel", "memcpy", "memmove", "memset", "bzero", "expf", "logf", "log1pf", "log", "tanhf"]


class Runner:
    def __init__(self, qemu_cpu):
        self._qemu_cpu, self._lock = qemu_cpu, threading.Lock()
        self._memory = os.open(
            "/proc/self/mem", os.O_RDONLY
        )  # A wrong address is then an error, not a crash.
        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(__file__).with_suffix(".c"), Path(folder, "runner")
            subprocess.run(
                [GCC, "-O2", source, "-o", program, "-Wl,--no-as-needed", "-lgomp", "-lm"], check=True
            )
            # With no limit on the stack, Linux maps QEMU's own memory far from the addresses of this process.
            emulator = [
                "prlimit",
                "--stack=unlimited",
                QEMU,
                "-L",
                "/usr/aarch64-linux-gnu",
                "-cpu",
                qemu_cpu,
            ]
            self._process = subprocess.Popen(
                [*emulator, program, *LIBRARY],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"GOMP_SPINCOUNT": "0"},
            )
            self.addresses = {name: self._read_number() for name in LIBRARY}

    def call(self, function, *arguments):
        """Run the Arm function at an address, with up to four integers."""
        with self._lock:
            self._write(struct.pack("5q", function, *(*arguments, 0, 0, 0, 0)[:4]))
            lent = []
            while (address := self._read_number()) != DONE:
                lent.append((address, os.pread(self._memory, PAGE, address)))
                self._write(lent[-1][1])
            for address, before in lent:
                if (after := self._read(PAGE)) != before:
                    # Python may have changed other bytes of the page meanwhile.
                    old, new = np.frombuffer(before, np.uint8), np.frombuffer(after, np.uint8)
                    page = np.frombuffer((ctypes.c_char * PAGE).from_address(address), np.uint8)
                    np.copyto(page, new, where=old != new)

    def close(self):
        self._process.kill()
        self._process.communicate()
        os.close(self._memory)

    def _write(self, content):
        self._process.stdin.write(content)
        self._process.stdin.flush()

    def _read(self, size):
        content = self._process.stdout.read(size)
        if len(content) < size:
            raise EOFError(f"QEMU ended with status {self._process.wait()}")
        return content

    def _read_number(self):
        return int.from_bytes(self._read(8), "little", signed=True)
