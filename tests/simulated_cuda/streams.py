"""Streams and events. A clock says how many operations of each stream are sure to be done by some point."""

import time
from collections import Counter

import torch


class Stream:
    def __init__(self, simulator, device=None, priority=0):
        self._simulator, self.index = simulator, simulator.index(device)
        self.device, self.cuda_stream = torch.device("cuda", self.index), len(simulator.streams)
        self.clock, self.capture = Counter(), None
        simulator.streams.append(self)

    def record_event(self, event=None):
        event = event or Event(self._simulator)
        event.record(self)
        return event

    def wait_event(self, event):
        self.clock |= event.clock

    def wait_stream(self, stream):
        self.clock |= stream.clock

    def synchronize(self):
        self._simulator.wait(self.clock, "waiting for a stream")

    def query(self):
        self.synchronize()
        return True


class Event:
    def __init__(self, simulator, enable_timing=False, blocking=False, interprocess=False):
        self._simulator, self._is_timed = simulator, enable_timing
        self.clock, self._time, self._was_asked = Counter(), None, False

    def record(self, stream=None):
        stream = stream or self._simulator.stream()
        self.clock, self._time, self._was_asked = stream.clock.copy(), time.perf_counter(), False

    def wait(self, stream=None):
        (stream or self._simulator.stream()).wait_event(self)

    def synchronize(self):
        self._simulator.wait(self.clock, "waiting for an event")

    def query(self):
        """False the first time, unless the host has waited, so that callers meet both answers."""
        self._simulator.refuse_in_capture("querying an event")
        if self._was_asked and not self._is_done():
            self.synchronize()
        self._was_asked = True
        return self._is_done()

    def elapsed_time(self, end):
        """Milliseconds of the host, which say nothing of a card."""
        if not all(each._is_timed and each._time and each._is_done() for each in (self, end)):
            raise self._simulator.fault("both events must be timed, recorded and waited for")
        return (end._time - self._time) * 1000

    def _is_done(self):
        return self.clock <= self._simulator.waited
