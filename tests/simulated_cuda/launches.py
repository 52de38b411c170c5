"""Triton on the simulated device.

A launch goes through Triton's own JIT, with its specializations, hooks and preloading. Only what it compiles
is a stand-in, which checks the arguments as a launcher does and runs the kernel in the interpreter.
"""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError
from triton.runtime import jit
from triton.runtime.interpreter import InterpretedFunction

from . import lockstep
from .cards import VARIABLE
from .memory import HOST, PINNED, is_card
from .operations import tensors_in

LARGEST_GRID = 2**31 - 1, 65535, 65535


class Kernel(triton.JITFunction):
    def __init__(self, simulator, interpreted):
        super().__init__(interpreted.fn, **interpreted.kwargs)
        self.simulator, self.interpreted = simulator, interpreted

    @property
    def cache_key(self):
        return self.src  # Triton's own follows the calls, and refuses those to interpreted functions

    def create_binder(self):
        made = super().create_binder()
        self.compile = partial(Compiled, self)
        return made


class Compiled:
    """Stands in for a compiled kernel. Unless the card `compiles`, it needs no shared memory or registers."""

    function = packed_metadata = None
    n_regs = n_spills = 0

    def __init__(self, kernel, source, target, options, **_):
        self._kernel, self._simulator, self._options = kernel, kernel.simulator, options
        self.name, self.src, self.asm = kernel.fn.__name__, source, {}
        self._simulator.counts["compilations"] += 1
        self.metadata = SimpleNamespace(**options | {"name": self.name, "shared": 0, "target": target})
        if self._simulator.card.compiles:
            self._compile(source, target, options)

    def _compile(self, source, target, options):
        """The compiler cannot work in a process that interprets."""
        request = {
            "module": self._kernel.fn.__module__,
            "name": self.name,
            "path": sys.path,
            "capability": target.arch,
            "signature": source.signature,
            "constants": [(key, repr(value)) for key, value in source.constants.items()],
            "attributes": list(source.attrs.items()),
            "options": {name: options[name] for name in ("num_warps", "num_stages", "maxnreg")},
        }
        variables = {
            key: value for key, value in os.environ.items() if key not in (VARIABLE, "TRITON_INTERPRET")
        }
        command = [sys.executable, "-P", Path(__file__).with_name("compiler.py")]
        done = subprocess.run(
            command, input=json.dumps(request), env=variables, capture_output=True, text=True
        )
        if done.returncode:
            raise CompilationError(None, None, done.stderr[-2000:])
        answer = json.loads(done.stdout)
        self.metadata.shared, self.asm = answer["shared"], {"ptx": answer["ptx"]}

    def _init_handles(self):
        if self.metadata.shared > (most := self._simulator.card.shared_memory):
            raise triton.OutOfResources(self.metadata.shared, most, "shared memory")

    def launch_metadata(self, *_):
        return None

    def run(self, x, y, z, stream, function, metadata, launch_metadata, on_enter, on_exit, *arguments):
        simulator, grid = self._simulator, (x, y, z)
        self._init_handles()
        with simulator.inside():
            for tensor in tensors_in(arguments):
                if tensor.numel() and (place := simulator.memory.place(tensor)) not in (PINNED, stream.index):
                    where = "pageable memory" if place == HOST else f"cuda:{place}"
                    raise simulator.fault(f"{self.name} on cuda:{stream.index} cannot address {where}")
            if any(size > most for size, most in zip(grid, LARGEST_GRID, strict=True)):
                raise simulator.fault(f"{self.name} has the grid {grid}, which is too large for CUDA")
            if stream.capture:
                stream.capture.record(partial(self._execute, grid), arguments)
            else:
                simulator.counts["launches"] += 1
                self._execute(grid, stream, arguments)

    def _execute(self, grid, stream, arguments):
        simulator, tensors = self._simulator, [each for each in tensors_in(arguments) if each.numel()]
        regions = {}
        for tensor in tensors:
            storage, allocation = tensor.untyped_storage(), simulator.memory.find(tensor)
            is_pinned = allocation is not None and not is_card(allocation.place)
            regions[storage.data_ptr()] = lockstep.Region(
                storage.data_ptr(), storage.nbytes(), allocation, is_pinned
            )
            if is_pinned:
                simulator.transfers.make_way(allocation, None, writes=False)
        simulator.launched[self.name] += 1
        try:
            lockstep.run(self._kernel, grid, arguments, list(regions.values()), self._options)
        except lockstep.IllegalAddress as error:
            raise simulator.fault(f"{self.name} {error}") from error

        used = [each for each in regions.values() if each.allocation]
        simulator.queue(
            stream, *([r.allocation for r in used if r.accesses[writes]] for writes in (False, True))
        )
        for region in used:
            if region.is_pinned:
                read, written = (
                    np.unique(np.concatenate([[], *each])).astype(int) for each in region.accesses
                )
                simulator.transfers.forget(region.allocation, written)
                simulator.transfers.begin(region.allocation, np.setdiff1d(read, written), stream)
                simulator.transfers.begin(region.allocation, written, stream, region.allocation.dtype)


@contextmanager
def installed(simulator):
    if not isinstance(triton.language.sum, InterpretedFunction):
        raise RuntimeError("Triton was imported without TRITON_INTERPRET=1, so no card can be simulated")
    card, kernels = simulator.card, {}

    def run(interpreted, *arguments, **options):
        if interpreted not in kernels:
            kernels[interpreted] = Kernel(simulator, interpreted)
        with torch._C.DisableTorchFunction():
            return kernels[interpreted].run(*arguments, **options)

    properties = {"multiprocessor_count": card.processors, "max_shared_mem": card.shared_memory}
    driver = SimpleNamespace(
        get_current_device=simulator.index,
        get_current_stream=simulator.stream,
        get_current_target=lambda: GPUTarget("cuda", 10 * card.capability[0] + card.capability[1], 32),
        get_active_torch_device=lambda: torch.device("cuda", simulator.index()),
        utils=SimpleNamespace(
            get_device_properties=lambda index: properties | {"max_num_regs": 65536, "warpSize": 32}
        ),
    )
    with (
        patch.object(InterpretedFunction, "run", run),
        patch.object(triton.runtime.driver, "_active", driver),
        # Triton's own key hashes its whole library, which takes a second.
        patch.object(
            jit, "get_cache_key", lambda source, backend, options, *_: (source.hash(), repr(options))
        ),
    ):
        yield
