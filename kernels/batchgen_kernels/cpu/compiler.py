"""Compiles a kernel to machine code, and caches that code on disk.

Numba's own cache does not notice a change in a function that a kernel calls, and loading from it starts the
whole compiler. Here a file is named by a hash of all its inputs, and loading it only runs the linker.
"""

import ctypes
import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from batchgen_kernels import disk_cache
from batchgen_kernels.cpu import processor
from batchgen_kernels.cpu.lowering import LoweringPipeline
from batchgen_kernels.cpu.numba_types import F32, I32, I64, STORED, PointerType

# Kernels allocate nothing and raise nothing, so their code needs neither Numba's runtime nor Python's.
OPTIONS = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
    "pipeline_class": LoweringPipeline,
}


def routine(function: Callable) -> Any:
    """Mark a function that kernels may call."""
    return register_jitable(**OPTIONS)(function)


def inlined(function: Callable) -> Any:
    """Mark a routine that is always inlined, so that its vectors stay in registers."""
    return register_jitable(forceinline=True, **OPTIONS)(function)


class CompiledKernel:
    """A compiled kernel, as a C function `void work(frame)` that any number of threads may run at once.

    A frame is a struct of the next task's number, the number of tasks, and the kernel's arguments. `kinds`
    describes each argument as "int", "float", a constant's digits or a pointer's element type.
    """

    def __init__(self, kernel: Callable, name: str, kinds: tuple[str, ...]) -> None:
        if "float16" in kinds and not processor.converts_float16():
            # LLVM would call a library function that is not there, and end the process.
            raise TypeError("this processor cannot convert float16; use float32")
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        identity = hashlib.sha256(repr((_environment(), name, kinds)).encode())
        path = disk_cache.folder("kernels") / f"{kernel.__name__.strip('_')}-{identity.hexdigest()[:32]}"
        code = disk_cache.read(path)
        if code is None:
            _announce_compiling()
            code = _compile(kernel, kinds)
            disk_cache.write(path, code)
        self._linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())  # owns the code
        self._linker.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._linker.finalize_object()
        self.address: int = self._linker.get_function_address("work")
        self.run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)


@functools.cache
def _announce_compiling() -> None:
    """Say once why the first steps are slow. batchgen shows this logger's lines while it starts."""
    logging.getLogger("batchgen.status").info("compiling kernels for this processor; later runs reuse them")


@functools.cache
def _environment() -> tuple[str, ...]:
    here = Path(__file__).parent
    constants = here.parent / "interface.py", here.parent / "packed.py", here.parent / "reference" / "int8.py"
    sources = b"".join(path.read_bytes() for path in [*constants, *sorted(here.glob("*.py"))])
    return (
        hashlib.sha256(sources).hexdigest(),
        numba.__version__,
        processor.TRIPLE,
        processor.NAME,
        processor.FEATURES,
    )


def _machine() -> Any:
    target = llvm.Target.from_triple(processor.TRIPLE)
    return target.create_target_machine(cpu=processor.NAME, features=processor.FEATURES, opt=3, jit=True)


def _types_of(kind: str) -> tuple[types.Type, ir.Type]:
    """Return an argument's Numba type and its LLVM type."""
    if kind in STORED:
        return PointerType(kind), STORED[kind].as_pointer()
    if kind == "float":
        return types.float32, F32
    return types.int64 if kind == "int" else types.IntegerLiteral(int(kind)), I64


def _compile(kernel: Callable, kinds: tuple[str, ...]) -> bytes:
    signature = (types.int64, *(_types_of(kind)[0] for kind in kinds))
    task = numba.njit(**OPTIONS)(kernel)
    task.compile(signature)
    module, machine = llvm.parse_assembly(task.inspect_llvm(signature)), _machine()
    _optimize(module, machine)
    module.link_in(llvm.parse_assembly(str(_task_loop(task.overloads[signature].fndesc.mangled_name, kinds))))
    return machine.emit_object(module)


def _optimize(module: Any, machine: Any) -> None:
    """Run LLVM's -O3 passes, with the settings that Numba gives them."""
    tuning = llvm.create_pipeline_tuning_options()
    tuning.speed_level, tuning.loop_vectorization, tuning.slp_vectorization = 3, True, False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)


def _task_loop(name: str, kinds: tuple[str, ...]) -> ir.Module:
    """Return the LLVM module of `work`, which is this loop:

    while (task := atomically(frame.next++)) < frame.count and not kernel(task, *frame.arguments): pass
    """
    module = ir.Module()
    module.triple = processor.TRIPLE
    fields = [_types_of(kind)[1] for kind in kinds]
    # The first two arguments of a Numba function are the addresses for its result and its exception.
    kernel = ir.Function(module, ir.FunctionType(I32, [I64.as_pointer()] * 2 + [I64, *fields]), name)
    frame = ir.LiteralStructType([I64, I64, *fields])
    work = ir.Function(module, ir.FunctionType(ir.VoidType(), [frame.as_pointer()]), "work")
    start, claim, run, done = (work.append_basic_block() for _ in range(4))

    builder = ir.IRBuilder(start)
    counter, *others = (builder.gep(work.args[0], [I32(0), I32(at)]) for at in range(len(frame)))
    count, *arguments = (builder.load(field) for field in others)
    result, unused = builder.alloca(I64), builder.alloca(I64)
    builder.branch(claim)
    builder.position_at_end(claim)
    task = builder.atomic_rmw("add", counter, I64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", task, count), run, done)
    builder.position_at_end(run)
    builder.store(I64(0), result)
    builder.call(kernel, [result, unused, task, *arguments])
    builder.cbranch(builder.icmp_signed("==", builder.load(result), I64(0)), claim, done)
    builder.position_at_end(done)
    builder.ret_void()
    return module
