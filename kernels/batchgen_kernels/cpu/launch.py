"""Runs a kernel's tasks on torch's own threads, since a second pool would spin against the first."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchgen_kernels.cpu.compiler import Worker

Argument = Tensor | int | float | None
WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _find_openmp() -> Any:
    """`GOMP_parallel(work, frame, threads, flags)`, which the runtimes of GNU, LLVM and Intel all have."""
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    try:
        return kind(("GOMP_parallel", ctypes.CDLL(torch._C.__file__)))
    except (AttributeError, OSError):
        return None


IN_PARALLEL = _find_openmp()


class Kernel:
    """A function of a task's number and some arguments, compiled for each set of their types.

    `kernel(count, *arguments)` runs tasks 0 to count - 1, each on whichever thread is free next. A tensor
    arrives as a pointer to its first element, None as a null pointer, and a float as a float32.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._variants: dict[tuple, tuple[Worker, struct.Struct]] = {}

    def __call__(self, count: int, *arguments: Argument) -> None:
        kinds: list[Any] = []
        values: list[float] = []
        for argument in arguments:
            if isinstance(argument, int | float):
                kinds.append(float if isinstance(argument, float) else int)
                values.append(argument)
            else:
                kinds.append(torch.float32 if argument is None else argument.dtype)
                values.append(0 if argument is None else argument.data_ptr())
        worker, layout = self._variants.get(tuple(kinds)) or self._load(tuple(kinds))
        frame = (ctypes.c_int64 * (len(values) + 2))()
        layout.pack_into(frame, 0, 0, count, *values)
        if count > 1 and IN_PARALLEL is not None:
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            IN_PARALLEL(worker.address, frame, torch.get_num_threads(), 0)
        else:
            WORK(worker.address)(frame)

    def _load(self, kinds: tuple) -> tuple[Worker, struct.Struct]:
        names = tuple(
            kind.__name__ if kind in (int, float) else str(kind).removeprefix("torch.") for kind in kinds
        )
        layout = struct.Struct("qq" + "".join("f" if kind is float else "q" for kind in kinds))
        return self._variants.setdefault(kinds, (Worker(self._function, names), layout))


def dense_rows(x: Tensor) -> Tensor:
    """`x`, or a copy if the elements of its last dimension are not side by side."""
    return x if x.stride(-1) == 1 else x.contiguous()


def rows_per_task(width: int) -> int:
    """Enough for a task to outweigh the handing out of it."""
    return -(-8192 // width)
