"""Starts runner.c under QEMU, and lends it this process's memory a page at a time."""

import ctypes
import os
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

QEMU, GCC, NM = "qemu-aarch64", "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-nm"
ARM_ROOT = "/usr/aarch64-linux-gnu"
PAGE, DONE = 4096, -1


def library_functions():
    """Return the names of what a kernel may call outside its own code."""
    command = [NM, "--dynamic", "--defined-only", "--just-symbols", f"{ARM_ROOT}/lib/libm.so.6"]
    mathematics = {line.partition("@")[0] for line in subprocess.check_output(command, text=True).split()}
    return ["GOMP_parallel", "memcpy", "memmove", "memset", "memset_pattern16", "bzero", *mathematics]


class Runner:
    def __init__(self, qemu_cpu):
        self._lock, names = threading.Lock(), library_functions()
        self._memory = os.open("/proc/self/mem", os.O_RDONLY)  # A wrong address then raises an error.
        # With no limit on the stack, Linux maps QEMU's own memory far from the addresses of this process.
        emulator = ["prlimit", "--stack=unlimited", QEMU, "-L", ARM_ROOT, "-cpu", qemu_cpu]
        with tempfile.TemporaryDirectory() as folder:
            source, program = Path(__file__).with_suffix(".c"), Path(folder, "runner")
            linking = ["-rdynamic", "-Wl,--no-as-needed", "-lgomp", "-lm"]
            subprocess.check_call([GCC, "-O2", source, "-o", program, *linking])
            self._process = subprocess.Popen(
                [*emulator, program, *names],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"GOMP_SPINCOUNT": "0"},
            )
            self.addresses = {name: self._read_number() for name in names}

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
