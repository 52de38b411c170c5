"""CPU graphs. Like a CUDA graph, one records a forward pass's launches and replays them without Python.

Each matrix product pushes the interpreter out of the processor's caches, so a launch from Python takes
several times as long in a forward pass as it does in a tight loop.

Whatever the pass computes with torch is recorded too, and is called again between the launches.
"""

import ctypes
import itertools
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchgen_kernels.cpu.launch import IN_PARALLEL, RECORDER, Kernel, Recorder
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.simd import call_address

Result = TypeVar("Result")
Node = Callable[[], object]
KEPT = 256  # the most graphs that are kept
AT_ONCE = 16  # launches that are replayed in one call; between calls, Python can handle a signal
# Recording calls into torch costs about what this many replays save, so a size first runs as often without.
UNRECORDED_RUNS = 3
LINE = 64  # the bytes in a cache line

# These are names of torch's functions. The first kind never reads a tensor's elements.
METADATA = {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "numel", "size", "stride", "view"}
CONVERSIONS = {"contiguous", "float", "to"}  # They return their argument, or a copy of it.
# These change nothing if their result shares an argument's memory. One that is missing only costs time.
VIEWS = CONVERSIONS | {"__getitem__", "chunk", "expand_as", "flatten", "reshape", "split", "transpose"}


class CpuGraphs:
    """The graphs of one function, one for each size.

    The function's launches, its calls into torch and their shapes must depend only on the size, and its
    inputs must stay at the same addresses. A part that breaks this rule, or that has an effect of another
    kind, must be marked with torch's `wrap_torch_function`, which makes it a single call.
    """

    def __init__(self) -> None:
        self.capturable = IN_PARALLEL is not None  # It turns False if the work reads a tensor in Python.
        self.calls_torch: bool | None = None  # None until that is known
        self._memory: dict[tuple[int, int], np.ndarray] = {}  # shared, since one graph runs at a time
        self._graphs: dict[int, tuple[list[Node], Any]] = {}  # least recently used first
        self._unrecorded: Counter[int] = Counter()

    def replay(self, work: Callable[[int], Result], size: int) -> Result:
        """Return `work(size)`. The next call may overwrite the result."""
        if not self.capturable:
            return work(size)
        if self.calls_torch and size not in self._graphs:
            self._unrecorded[size] += 1
            if self._unrecorded[size] <= UNRECORDED_RUNS:
                return work(size)
            del self._unrecorded[size]
        # Calls into torch must run to be recorded. Launches alone are recorded faster without running.
        runs = size not in self._graphs and self.calls_torch is not False
        nodes, result = self._graphs.pop(size) if size in self._graphs else self._record(work, size, runs)
        self._graphs[size] = nodes, result
        if len(self._graphs) > KEPT:
            del self._graphs[next(iter(self._graphs))]
        if not runs:
            for node in nodes:
                node()
        return result

    def _record(self, work: Callable[[int], Result], size: int, runs: bool) -> tuple[list[Node], Result]:
        recording = _Recording(self._memory, runs)
        with _recorded_by(recording), _TorchCalls(recording) if runs else nullcontext():
            result = work(size)
        self.capturable = recording.is_complete
        if recording.calls_torch or size > 1:  # A single row is contiguous where more would be copied.
            self.calls_torch = self.calls_torch or recording.calls_torch
        return recording.finish(), result


@contextmanager
def _recorded_by(recorder: Recorder | None) -> Iterator[None]:
    before = RECORDER.set(recorder)
    try:
        yield
    finally:
        RECORDER.reset(before)


class _Recording:
    def __init__(self, memory: dict[tuple[int, int], np.ndarray], runs: bool) -> None:
        self.runs, self.calls_torch, self.is_complete = runs, False, True
        self._nodes: list[Node] = []
        self._launches: list[bytes] = []  # each is int64s: its own length, a kernel's address, and a frame
        self._memory = memory
        self._lent: dict[int, list[weakref.ref[np.ndarray]]] = defaultdict(list)
        self._by_address: dict[int, np.ndarray] = {}

    def record(self, address: int, frame: bytes) -> None:
        words = 2 + -(-len(frame) // 8)
        self._launches.append((np.array([words, address]).tobytes() + frame).ljust(8 * words))

    def record_call(self, function: Callable[..., object], /, *arguments: Any, **options: Any) -> None:
        self.calls_torch = True
        options = {name: self._unowned(each) for name, each in options.items()}
        self.finish().append(partial(function, *self._unowned(arguments), **options))

    def finish(self) -> list[Node]:
        """Turn the latest launches into nodes, and return all nodes so far."""
        for at in range(0, len(self._launches), AT_ONCE):
            piece = np.frombuffer(bytearray().join(self._launches[at : at + AT_ONCE]), np.int64)
            self._nodes.append(partial(_run_launches, torch.from_numpy(piece), len(piece)))
        self._launches.clear()
        return self._nodes

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Lend a buffer. Nodes run in order, so one can be reused once Python no longer refers to it."""
        size = math.prod(shape) * dtype.itemsize
        room = 1 << size.bit_length()
        lent = self._lent[room]
        number = next(at for at in itertools.count() if at == len(lent) or lent[at]() is None)
        if (room, number) not in self._memory:
            whole = np.empty(room + LINE, np.uint8)
            self._memory[room, number] = whole[-whole.ctypes.data % LINE :][:room]
        memory = self._memory[room, number]
        if number == len(lent):
            self._by_address[memory.ctypes.data] = memory
        part = memory[:size]  # it lives as long as the tensor and its views do
        lent[number : number + 1] = [weakref.ref(part)]
        return torch.from_numpy(part).view(dtype).view(shape)

    def _unowned(self, value: Any) -> Any:
        """Return `value` with each lent tensor replaced by an equal view that does not keep it lent."""
        if type(value) in (list, tuple):
            return type(value)(map(self._unowned, value))
        memory = self._by_address.get(_storage(value))
        if memory is None or not value.numel():
            return value
        whole = torch.from_numpy(memory).view(value.dtype)
        return whole.as_strided(value.shape, value.stride(), value.storage_offset())


class _TorchCalls(TorchFunctionMode):
    """Runs and records the calls into torch. A new tensor is moved into the graph's memory."""

    def __init__(self, recording: _Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name, options, recording = function.__name__, options or {}, self._recording
        if name in METADATA:
            return function(*arguments, **options)
        with _recorded_by(None):
            result = function(*arguments, **options)
        given = {_storage(each) for each in (*arguments, *options.values())} - {0}
        parts = result if isinstance(result, tuple) else () if result is None else (result,)
        if all(_storage(each) in given for each in parts):  # It made views, or it worked in place.
            if name not in VIEWS:
                recording.record_call(function, *arguments, **options)
            return result
        if not isinstance(result, Tensor):
            recording.is_complete = False
            return result
        out = recording.empty(result.shape, result.dtype).copy_(result)
        if name in CONVERSIONS:
            recording.record_call(Tensor.copy_, out, arguments[0])
        elif name != "new_empty":
            recording.record_call(_call_into, out, function, *arguments, **options)
        return out


def _storage(value: object) -> int:
    """Return the address of a tensor's storage, or 0 for anything that has none."""
    return value.untyped_storage().data_ptr() if isinstance(value, Tensor) and not value.is_mkldnn else 0


def _call_into(out: Tensor, function: Callable[..., Tensor], /, *arguments: Any, **options: Any) -> None:
    result = function(*arguments, **options)
    assert result.shape == out.shape
    out.copy_(result)


def _run_launches(launches: Tensor, length: int) -> None:
    _replay(1, launches, length, _IN_PARALLEL_ADDRESS, torch.get_num_threads())


_IN_PARALLEL_ADDRESS = ctypes.cast(IN_PARALLEL, ctypes.c_void_p).value


@Kernel
def _replay(task: int, launches: Pointer, length: int, in_parallel: int, threads: int) -> None:
    at = 0
    while at < length:
        frame = launches + at + 2
        frame[0] = 0  # reset the number of the next task
        call_address(in_parallel, launches[at + 1], frame, threads, 0)
        at += launches[at]
