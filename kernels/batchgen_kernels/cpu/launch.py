"""Runs a kernel's tasks on torch's own threads, since a second pool would spin against the first."""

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

from batchgen_kernels.cpu.compiler import Worker
from batchgen_kernels.cpu.numba_types import Constant, Pointer


def _find_openmp() -> Any:
    """`GOMP_parallel(work, frame, threads, flags)`, which the runtimes of GNU, LLVM and Intel all have."""
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    # A lookup in one of torch's libraries finds the runtime that it links. `_C` is private, but it is
    # there even in a build that keeps the others outside the package.
    extension = getattr(getattr(torch, "_C", None), "__file__", None)
    for library in filter(None, (extension, *Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"))):
        with suppress(AttributeError, OSError):
            return kind(("GOMP_parallel", ctypes.CDLL(str(library))))
    return None


IN_PARALLEL = _find_openmp()
UNTIL_DONE = 2**62  # a count of tasks, for a kernel that finds out by itself how many there are


class Recorder(Protocol):
    """Takes the place of running and of allocating, while a tape is made."""

    def note(self, address: int, frame: bytes) -> None: ...

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...


RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


class Kernel:
    """A function of a task's number and some arguments, compiled for each set of types and constants.

    `kernel(count, *arguments)` runs tasks 0 to count - 1, each on whichever thread is free next. The
    function's annotations say how an argument arrives: as an int64, as a float32, as a Constant in the
    code, or as a Pointer to a tensor's first element, which is null for None. A task that returns 1 says
    that it and all later ones are spare.
    """

    def __init__(self, function: Callable[..., int | None], variant: str = "") -> None:
        """`variant` tells closures of the same function apart in the cache of compiled code."""
        _, *parameters = inspect.signature(function).parameters.values()
        self._function, self._name = function, f"{function.__module__} {function.__name__} {variant}"
        names = {int: "int", float: "float", Constant: "constant", Pointer: "pointer"}
        self._kinds = [names[each.annotation] for each in parameters]
        self._constants = [at for at, kind in enumerate(self._kinds) if kind == "constant"]
        self._pointers = [at for at, kind in enumerate(self._kinds) if kind == "pointer"]
        self._layout = struct.Struct("qq" + "".join("f" if kind == "float" else "q" for kind in self._kinds))
        self._frame = ctypes.c_int64 * (2 + len(parameters))
        self._workers: dict[tuple[Any, ...], Worker] = {}

    def __call__(self, count: int, *arguments: Any) -> None:
        values, dtypes = list(arguments), []
        for at in self._pointers:
            tensor = values[at]
            values[at] = 0 if tensor is None else tensor.data_ptr()
            dtypes.append(torch.float32 if tensor is None else tensor.dtype)
        key = (*dtypes, *[values[at] for at in self._constants])
        worker = self._workers.get(key) or self._load(key)
        if recorder := RECORDER.get():
            recorder.note(worker.address, self._layout.pack(0, count, *values))
            return
        frame = self._frame()
        self._layout.pack_into(frame, 0, 0, count, *values)
        if count > 1 and IN_PARALLEL is not None:
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            IN_PARALLEL(worker.address, frame, torch.get_num_threads(), 0)
        else:
            worker.run(frame)

    def _load(self, key: tuple[Any, ...]) -> Worker:
        kinds = list(self._kinds)
        for at, value in zip(self._pointers + self._constants, key, strict=True):
            kinds[at] = str(value).removeprefix("torch.")
        return self._workers.setdefault(key, Worker(self._function, self._name, tuple(kinds)))


def empty(*shape: int, dtype: torch.dtype) -> Tensor:
    """For a kernel's output."""
    recorder = RECORDER.get()
    return recorder.empty(shape, dtype) if recorder else torch.empty(shape, dtype=dtype)


def dense_rows(x: Tensor) -> Tensor:
    """`x`, or a copy if the elements of its last dimension are not side by side."""
    return x if x.stride(-1) == 1 else x.contiguous()


def rows_per_task(width: int) -> int:
    """Enough for a task to outweigh the handing out of it."""
    return -(-8192 // width)
