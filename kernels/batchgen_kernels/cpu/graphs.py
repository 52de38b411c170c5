"""CPU graphs. Like a CUDA graph, one records a forward pass's launches and replays them without Python.

Each matrix product pushes the interpreter out of the processor's caches, so a launch from Python takes
several times as long in a forward pass as it does in a tight loop.
"""

import ctypes
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchgen_kernels.cpu.launch import IN_PARALLEL, RECORDER, Kernel
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.simd import call_address

Result = TypeVar("Result")
KEPT = 256  # the most graphs that are kept
AT_ONCE = 16  # launches that are replayed in one call; between calls, Python can handle a signal
LINE = 64  # the bytes in a cache line
# The torch methods that may be called during a capture, as long as they make no copy.
HARMLESS = {
    "__get__",
    "__getitem__",
    "__len__",
    "contiguous",
    "data_ptr",
    "float",
    "is_contiguous",
    "stride",
    "view",
}


class CpuGraphs:
    """The graphs of one function, one for each size.

    The function's launches must depend only on the size, and its inputs must stay at the same addresses.
    """

    def __init__(self) -> None:
        self.capturable: bool | None = None  # False if the work computes anything with torch
        self._memory: dict[tuple[int, int], np.ndarray] = {}  # shared, since one graph runs at a time
        self._graphs: dict[int, tuple[list[Tensor], Any]] = {}  # least recently used first

    def replay(self, work: Callable[[int], Result], size: int) -> Result:
        """Return `work(size)`. The next call may overwrite the result."""
        if self.capturable is None:
            self.capturable = IN_PARALLEL is not None and self._can_record(work)
        if not self.capturable:
            return work(size)
        pieces, result = self._graphs.pop(size) if size in self._graphs else self._record(work, size)
        self._graphs[size] = pieces, result
        if len(self._graphs) > KEPT:
            del self._graphs[next(iter(self._graphs))]
        in_parallel = ctypes.cast(IN_PARALLEL, ctypes.c_void_p).value
        for piece in pieces:
            _replay(1, piece, len(piece), in_parallel, torch.get_num_threads())
        return result

    def _can_record(self, work: Callable[[int], object]) -> bool:
        try:
            with _NoArithmetic():
                self._record(work, 1)
        except _NotRecordable:
            return False
        return True

    def _record(self, work: Callable[[int], Result], size: int) -> tuple[list[Tensor], Result]:
        recording = _Recording(self._memory)
        before = RECORDER.set(recording)
        try:
            result = work(size)
        finally:
            RECORDER.reset(before)
        launches = recording.launches
        pieces = (bytearray().join(launches[at : at + AT_ONCE]) for at in range(0, len(launches), AT_ONCE))
        return [torch.from_numpy(np.frombuffer(piece, np.int64)) for piece in pieces], result


class _Recording:
    def __init__(self, memory: dict[tuple[int, int], np.ndarray]) -> None:
        self.launches: list[bytes] = []  # each is int64s: its own length, a kernel's address, and a frame
        self._memory = memory
        self._lent: dict[int, list[weakref.ref[np.ndarray]]] = defaultdict(list)

    def record(self, address: int, frame: bytes) -> None:
        words = 2 + -(-len(frame) // 8)
        self.launches.append((np.array([words, address]).tobytes() + frame).ljust(8 * words))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Lend a buffer. Launches run in order, so one can be reused once Python no longer refers to it."""
        size = math.prod(shape) * dtype.itemsize
        room = 1 << size.bit_length()
        lent = self._lent[room]
        number = next(at for at in itertools.count() if at == len(lent) or lent[at]() is None)
        if (room, number) not in self._memory:
            whole = np.empty(room + LINE, np.uint8)
            self._memory[room, number] = whole[-whole.ctypes.data % LINE :]
        part = self._memory[room, number][:size]  # it lives as long as the tensor and its views do
        lent[number : number + 1] = [weakref.ref(part)]
        return torch.from_numpy(part).view(dtype).view(shape)


class _NotRecordable(Exception):
    pass


class _NoArithmetic(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function.__name__ not in HARMLESS:
            raise _NotRecordable
        result = function(*arguments, **options or {})
        if isinstance(result, Tensor) and result.untyped_storage() is not arguments[0].untyped_storage():
            raise _NotRecordable
        return result


@Kernel
def _replay(task: int, launches: Pointer, length: int, in_parallel: int, threads: int) -> None:
    at = 0
    while at < length:
        frame = launches + at + 2
        frame[0] = 0  # reset the number of the next task
        call_address(in_parallel, launches[at + 1], frame, threads, 0)
        at += launches[at]
