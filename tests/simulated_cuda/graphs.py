"""CUDA graphs. A capture runs nothing. It notes addresses and scalars, and holds no tensor alive."""

import threading
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

from .memory import Allocation, poison, poisoned, tensor_on


@dataclass(frozen=True)
class Address:
    allocation: Allocation
    dtype: torch.dtype
    layout: tuple  # the offset, shape and strides


class PoolHandle:
    pool = None


class Graph:
    def __init__(self, simulator):
        self._simulator, self._stream, self._is_ready = simulator, None, False
        self.nodes, self.allocations, self.spoiled = [], set(), False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        simulator = self._simulator
        stream = simulator.stream()
        if stream in simulator.default_streams or stream.capture or self._stream:
            raise simulator.fault("a graph is captured once, on a free stream that is not the default")
        self._handle = pool or PoolHandle()
        self.memory = self._handle.pool = self._handle.pool or simulator.memory.private_pool(stream.index)
        self.memory.graphs.add(self)
        self.thread, self.mode, self._stream = threading.get_ident(), capture_error_mode, stream
        simulator.counts["captures"] += 1
        self._number, stream.capture = simulator.counts["captures"], self
        simulator.captures.append(self)

    def capture_end(self):
        if self._simulator.stream().capture is not self:
            raise self._simulator.fault("a capture must end on the stream that it began on")
        self._stream.capture = None
        self._simulator.captures.remove(self)
        if self.spoiled:
            raise self._simulator.fault("the capture failed because of an earlier error")
        self._is_ready = True

    def record(self, run, *arguments):
        """A replay will call `run(stream, *arguments)`, on whatever lies at their addresses by then."""

        def address(tensor):
            if not (allocation := self._simulator.memory.find(tensor)):
                return tensor.clone()  # a scalar of the host, which goes by value
            return Address(allocation, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

        self.nodes.append((run, tree_map_only(torch.Tensor, address, arguments)))

    def replay(self):
        simulator, scratch = self._simulator, {}
        if simulator.stream().capture:
            simulator.refuse_in_capture("replaying a graph")
        if not self._is_ready:
            raise simulator.fault("a graph is replayed without a successful capture")

        def tensor(address):
            allocation = address.allocation
            if (storage := allocation.storage()) is None:
                if allocation.pool is not self.memory:
                    raise simulator.fault("a graph uses memory that has been freed since its capture")
                if allocation not in scratch:
                    scratch[allocation] = poisoned(allocation.size, allocation.dtype)
                storage = scratch[allocation]
            return tensor_on(storage, address.dtype, *address.layout)

        with simulator.inside(), torch.inference_mode():
            simulator.counts["replays"] += 1
            for run, arguments in self.nodes:
                run(simulator.stream(self._stream.index), *tree_map_only(Address, tensor, arguments))
            if scratch:
                self._overwrite_later_graphs()

    def _overwrite_later_graphs(self):
        """The outputs of later captures in the same pool may lie where this graph has its temporaries."""
        for graph in self.memory.graphs:
            if graph._number > self._number:
                graph.allocations = {each for each in graph.allocations if each.storage() is not None}
                for allocation in graph.allocations:
                    poison(allocation.storage(), allocation.dtype)

    def pool(self):
        return self._handle

    def reset(self):
        if self._is_ready:
            self.memory.graphs.discard(self)
            for graph in self._simulator.captures:  # destroying a graph is not permitted during a capture
                graph.spoiled |= graph.thread == threading.get_ident() or graph.mode == "global"
        self.nodes, self._stream, self._is_ready = [], None, False

    __del__ = reset
