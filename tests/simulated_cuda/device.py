"""The state of a simulated machine: its memory, its streams, and what the host has waited for."""

import threading
from collections import Counter
from contextlib import contextmanager, suppress

import torch

from . import Fault
from .memory import Memory
from .streams import Stream
from .transfers import Transfers


class PerThread(threading.local):
    def __init__(self):
        self.index = 0  # of the current card
        self.streams = {}  # card -> its current stream, where that is not the default
        self.has_cublas = False


class Device:
    """`counts` tallies operations, launches, uploads, downloads, waits, captures, replays and compilations.

    `launched` tallies Triton's kernels by name, those in graphs too. `faults` lists each trap that fired.
    """

    def __init__(self, card):
        self.card, self.memory, self.transfers = card, Memory(card), Transfers(self.fault)
        self.counts, self.launched, self.faults = Counter(), Counter(), []
        self.thread, self._lock = PerThread(), threading.RLock()
        self.streams, self.captures = [], []
        self.default_streams = [Stream(self, index) for index in range(card.count)]
        self.waited = Counter()  # stream -> how many of its operations the host knows to be done

    def fault(self, message):
        self.faults.append(message)
        return Fault(message)

    def raise_faults(self):
        """Raise the first fault so far, whether or not it was caught, and forget them all."""
        with self.inside(), suppress(Fault):
            self.transfers.check()
        faults, self.faults = self.faults, []
        if faults:
            raise Fault(f"the simulated device met {len(faults)} faults, first: {faults[0]}")

    @contextmanager
    def inside(self):
        """One thread at a time works in the simulator, and sees its tensors as the CPU's that they are."""
        with self._lock, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield

    def index(self, device=None):
        """The card that an argument of `torch.cuda` names."""
        if isinstance(device, str | torch.device):
            device = torch.device(device)
            if device.type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = device.index
        if device is not None and device >= self.card.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.thread.index if device is None else device

    def stream(self, device=None):
        index = self.index(device)
        return self.thread.streams.get(index, self.default_streams[index])

    def refuse_in_capture(self, what):
        for graph in self.captures:
            if graph.thread == threading.get_ident() or graph.mode == "global":
                graph.spoiled = True
                raise self.fault(f"{what} is not permitted while a stream is capturing")

    def wait(self, clock, what):
        """The host waits until each stream has got as far as `clock` says."""
        self.refuse_in_capture(what)
        with self.inside():
            self.counts["waits"] += 1
            self.waited |= clock
            self.transfers.finish(self.waited)

    def synchronize(self, device=None):
        index, clock = self.index(device), Counter()
        for stream in self.streams:
            if stream.index == index:
                clock |= stream.clock
        self.wait(clock, "synchronizing")

    def queue(self, stream, reads, writes):
        """Number one operation, and refuse it if another stream may be using its allocations meanwhile."""
        stream.clock[stream] += 1
        earlier = [each.written for each in (*reads, *writes)] + [each.read for each in writes]
        for uses in earlier:
            for other, number in uses.items():
                if number > stream.clock[other] and number > self.waited[other]:
                    raise self.fault("two streams use the same memory, and neither waits for the other")
        for uses in [each.read for each in reads if each.pool] + [
            each.written for each in writes if each.pool
        ]:
            uses[stream] = stream.clock[stream]
