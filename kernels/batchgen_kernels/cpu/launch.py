"""Launches kernels on torch's OpenMP threads. A second pool of threads would compete with those."""

import ctypes
import inspect
import struct
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import CompiledKernel
from batchgen_kernels.cpu.numba_types import Constant, Pointer


def _find_openmp() -> Any:
    """Return `GOMP_parallel(work, frame, threads, flags)`, or None. GNU, LLVM and Intel all have it."""
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    # A lookup in one of torch's libraries finds the runtime that it links. `_C` is private, but it is
    # there even in a build that keeps the others outside the package.
    extension = getattr(getattr(torch, "_C", None), "__file__", None)
    for library in filter(None, (extension, *Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"))):
        with suppress(AttributeError, OSError):
            return kind(("GOMP_parallel", ctypes.CDLL(str(library))))
    return None


IN_PARALLEL = _find_openmp()
UNTIL_DONE = 2**62  # the task count for a kernel that finds out by itself when to stop


class Recorder(Protocol):
    """While a CPU graph is captured, its recorder takes every launch and every allocation."""

    runs: bool  # whether the launches also run as they are recorded

    def record(self, address: int, frame: bytes) -> None: ...

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...


RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


class Kernel:
    """A kernel is a function of a task's number and some arguments. It is compiled for each set of types.

    `kernel(count, *arguments)` runs tasks 0 to count - 1, each on whichever thread is free next. The
    function's annotations say how an argument arrives: as an int64, as a float32, as a Constant that is
    compiled in, or as a Pointer to a tensor's first element, which is null for None. A task returns 1 to say
    that there is no work for it or for any later task.
    """

    def __init__(self, function: Callable[..., int | None], variant: str = "") -> None:
        """`variant` tells closures of the same function apart in the cache of compiled code."""
        _, *parameters = inspect.signature(function).parameters.values()
        self._function, self._name = function, f"{function.__module__} {function.__name__} {variant}"
        names = {int: "int", float: "float", Constant: "constant", Pointer: "pointer"}
        self._kinds = [names[each.annotation] for each in parameters]
        self._constants = [at for at, kind in enumerate(self._kinds) if kind == "constant"]
        self._pointers = [at for at, kind in enumerate(self._kinds) if kind == "pointer"]
        self._pointer_names = [parameters[at].name for at in self._pointers]
        self._layout = struct.Struct("qq" + "".join("f" if kind == "float" else "q" for kind in self._kinds))
        self._frame = ctypes.c_int64 * (2 + len(parameters))
        self._compiled: dict[tuple[Any, ...], CompiledKernel] = {}

    def __call__(self, count: int, *arguments: Any) -> None:
        values, dtypes = list(arguments), []
        for at in self._pointers:
            tensor = values[at]
            values[at] = 0 if tensor is None else tensor.data_ptr()
            dtypes.append(torch.float32 if tensor is None else tensor.dtype)
        key = (*dtypes, *[values[at] for at in self._constants])
        compiled = self._compiled.get(key) or self._load(key)
        if recorder := RECORDER.get():
            recorder.record(compiled.address, self._layout.pack(0, count, *values))
            if not recorder.runs:
                return
        frame = self._frame()
        self._layout.pack_into(frame, 0, 0, count, *values)
        if count > 1 and IN_PARALLEL is not None:
            # This always asks for every thread, because OpenMP ends the threads that a smaller team omits.
            IN_PARALLEL(compiled.address, frame, torch.get_num_threads(), 0)
        else:
            compiled.run(frame)

    def address(self, **arguments: Any) -> int:
        """Return what `call_task` needs to run this kernel. Pointers that are not named are to float32."""
        tensors = map(arguments.get, self._pointer_names)
        key = tuple(torch.float32 if each is None else each.dtype for each in tensors)
        return (self._compiled.get(key) or self._load(key)).address

    def _load(self, key: tuple[Any, ...]) -> CompiledKernel:
        kinds = list(self._kinds)
        for at, value in zip(self._pointers + self._constants, key, strict=True):
            kinds[at] = str(value).removeprefix("torch.")
        return self._compiled.setdefault(key, CompiledKernel(self._function, self._name, tuple(kinds)))


def empty(*shape: int, dtype: torch.dtype) -> Tensor:
    """Allocate a kernel's output, in a CPU graph's memory if one is being captured."""
    recorder = RECORDER.get()
    return recorder.empty(shape, dtype) if recorder else torch.empty(shape, dtype=dtype)


def dense_rows(x: Tensor) -> Tensor:
    """Return `x`, or a contiguous copy if its last dimension is strided."""
    return x if x.stride(-1) == 1 else x.contiguous()


def as_operand(stored: Tensor) -> Tensor:
    """Return a checkpoint's matrix so that a kernel can read it, which none can in float64."""
    return dense_rows(stored.float() if stored.dtype == torch.float64 else stored)


def rows_per_task(width: int) -> int:
    """Return how many rows of this width a task needs to outweigh the cost of claiming it."""
    return -(-8192 // width)
