"""The torch dispatch mode, which holds each operation to CUDA's rules and then runs or records it."""

import math
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .memory import HOST, PINNED, is_card, poison, poisoned, tensor_on
from .scaled_mm import broken_rule, scaled_mm
from .transfers import offsets_of

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
EMPTY = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
CUBLAS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.mv, aten.dot, aten._scaled_mm}
DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value] if value.layout == torch.strided else []
    return [each for part in value for each in tensors_in(part)] if isinstance(value, list | tuple) else []


@cache
def is_composite(func):
    return func.has_kernel_for_dispatch_key(COMPOSITE) and not func.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CPU
    )


@cache
def is_view(func):
    return func.is_view or torch.Tag.inplace_view in func.tags or func is aten._unsafe_view.default


@cache
def is_factory(func):
    """Whether it takes no more than a shape and a type from its tensor, if it has one."""
    name = func.overloadpacket.__name__
    return name.startswith("new_") or name.endswith("_like")


@cache
def written_arguments(func):
    arguments = enumerate(func._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]


def written_by(func, args, kwargs):
    return tensors_in(
        [args[at] if at < len(args) else kwargs.get(name) for at, name in written_arguments(func)]
    )


def compute(func, args, kwargs):
    # On AMX, oneDNN reads past the end of a row, where this device's memory holds NaN.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
        if func.overloadpacket in CUBLAS
        else nullcontext()
    ):
        return (scaled_mm if func is aten._scaled_mm.default else func)(*args, **kwargs)


class Operations(TorchDispatchMode):
    """The mode for one call from Python, which `named` a place for its result or `inherited` one."""

    def __init__(self, simulator, named=None, inherited=HOST):
        super().__init__()
        self._simulator, self._memory = simulator, simulator.memory
        self._named, self._inherited = named, inherited

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would import the compiler, for seconds

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_composite(func):  # inference mode hands these over whole
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if is_view(func):
            return func(*args, **kwargs)
        with self._simulator.inside():
            if func is aten.copy_.default and self._is_transfer(*args[:2]):
                return self._transfer(*args, **kwargs)
            return self._operate(func, args, kwargs)

    def host_reads(self, tensor):
        allocation = self._memory.find(tensor)
        if allocation and is_card(allocation.place):
            self._wait(allocation.place, "reading a tensor on the host", [tensor])
        elif allocation:
            self._simulator.transfers.host_reads(allocation, tensor)

    def _wait(self, index, what, reads=()):
        stream = self._simulator.stream(index)
        self._simulator.refuse_in_capture(what)
        self._queue(stream, reads, [])
        self._simulator.wait(stream.clock, what)

    def _queue(self, stream, reads, writes):
        found = [list(filter(None, map(self._memory.find, each))) for each in (reads, writes)]
        self._simulator.queue(stream, *found)

    def _operate(self, func, args, kwargs):
        simulator, inputs = self._simulator, tensors_in((args, tuple(kwargs.values())))
        written = written_by(func, args, kwargs)
        if is_factory(func) or not inputs:
            place, inputs = self._inherited if self._named is None else self._named, []
        else:
            place = self._common_place(func, args, inputs, written)
        if place == PINNED:
            simulator.transfers.host_allocates()
        if func.overloadpacket in EMPTY and place != HOST:
            return self._adopt(self._empty(func, args, kwargs), place)
        if not is_card(place):
            for tensor in inputs:
                self.host_reads(tensor)
            result = func(*args, **kwargs)
            return self._adopt(result, place) if place == PINNED else result

        self._hold_to_rules(func, args, kwargs, inputs, place)
        stream = simulator.stream(place)
        if stream.capture:
            result = self._adopt(self._placeholder(func, args, kwargs, written), place)
            stream.capture.record(partial(self._replay, func), args, kwargs, [] if written else result)
            return result
        simulator.counts["operations"] += 1
        result = self._adopt(compute(func, args, kwargs), place)
        self._queue(stream, inputs, written + tensors_in(result))
        return result

    def _common_place(self, func, args, inputs, written):
        places = [self._memory.place(each) for each in inputs]
        if (card := next(filter(is_card, places), None)) is None:
            return HOST
        indices = tensors_in(args[1]) if func.overloadpacket in INDEXING else []
        for tensor, place in zip(inputs, places, strict=True):
            may_be_on_host = tensor.dim() == 0 or any(tensor is each for each in indices)
            if place != card and (is_card(place) or not may_be_on_host or any(tensor is w for w in written)):
                raise self._simulator.fault(
                    f"Expected all tensors to be on the same device, but {func} got cuda:{card} and {place}"
                )
        return card

    def _hold_to_rules(self, func, args, kwargs, inputs, index):
        simulator, packet = self._simulator, func.overloadpacket
        if packet in INDEXING:
            masks = [each for each in tensors_in(args[1]) if each.dtype in (torch.bool, torch.uint8)]
            on_host = [each for each in inputs if self._memory.place(each) != index]
            is_fill = packet is not aten.index and len(masks) == 1 and len(on_host) == 1 and not args[2].dim()
            if (masks or on_host) and not is_fill:
                self._wait(index, "indexing by a mask, or with data from the host,")
        elif DATA_DEPENDENT.intersection(func.tags) and kwargs.get("output_size") is None:
            self._wait(index, f"{func}, which the host waits for,", inputs)
        if packet in CUBLAS:
            if not simulator.thread.has_cublas:
                simulator.refuse_in_capture("starting cuBLAS")
                simulator.thread.has_cublas = True
            if not inputs[0].is_floating_point():
                raise simulator.fault(f"{func} is not implemented for integers on CUDA")
        if packet is aten._scaled_mm and (rule := broken_rule(simulator.card, *args, **kwargs)):
            raise simulator.fault(f"_scaled_mm: {rule}")

    def _empty(self, func, args, kwargs):
        if func is aten.empty.memory_format:  # it may be larger than the host's memory
            like = func(*args, **kwargs | {"device": "meta"})
            storage = poisoned(math.prod(like.shape) * like.itemsize, like.dtype)
            return tensor_on(storage, like.dtype, 0, like.shape, like.stride())
        result = func(*args, **kwargs)
        poison(result.untyped_storage(), result.dtype)
        return result

    def _adopt(self, result, place):
        capture = self._simulator.stream(place).capture if is_card(place) else None
        for tensor in tensors_in(result):
            is_new = not self._memory.find(tensor)
            allocation = self._memory.adopt(tensor, place, capture and capture.memory)
            if capture and is_new:
                capture.allocations.add(allocation)
        return result

    def _placeholder(self, func, args, kwargs, written):
        """What a captured operation returns: tensors of the right shapes, with nothing in them yet."""
        if written:
            return written[0] if len(written) == 1 else tuple(written)

        def harmless(tensor):  # poison would be out of range as an index
            return tensor if tensor.is_floating_point() else torch.full_like(tensor, "div" in func.__name__)

        result = compute(func, *tree_map_only(Tensor, harmless, (args, kwargs)))
        for tensor in tensors_in(result):
            poison(tensor.untyped_storage(), tensor.dtype)
        return result

    def _replay(self, func, stream, args, kwargs, outputs):
        outputs = tensors_in(outputs)
        self._queue(
            stream, tensors_in((args, tuple(kwargs.values()))), written_by(func, args, kwargs) + outputs
        )
        for output, result in zip(outputs, tensors_in(compute(func, args, kwargs)), strict=False):
            output.copy_(result)

    def _is_transfer(self, target, source):
        places = self._memory.place(target), self._memory.place(source)
        return places[0] != places[1] and any(map(is_card, places))

    def _transfer(self, target, source, non_blocking=False):
        simulator, places = self._simulator, (self._memory.place(target), self._memory.place(source))
        stream = simulator.stream(next(filter(is_card, places)))
        # An upload from pageable memory takes its bytes at once, but a download to it has to wait.
        blocks = not all(map(is_card, places)) and (not non_blocking or places[0] == HOST)
        if blocks or HOST in places:
            simulator.refuse_in_capture("a copy that blocks, or that uses pageable memory,")
        if stream.capture:
            stream.capture.record(self._copy, target, source)
            return target
        simulator.counts["uploads" if is_card(places[0]) else "downloads"] += 1
        peers = [simulator.stream(place) for place in places if is_card(place)]
        for peer in peers:  # a copy between two cards is ordered on both
            stream.wait_stream(peer)
        self._copy(stream, target, source)
        for peer in peers:
            peer.wait_stream(stream)
        if blocks:
            simulator.wait(stream.clock, "a copy")
        return target

    def _copy(self, stream, target, source):
        transfers = self._simulator.transfers
        self._queue(stream, [source], [target])
        for tensor, written_as in (source, None), (target, target.dtype):
            if self._memory.place(tensor) == PINNED and tensor.numel():
                allocation, offsets = self._memory.find(tensor), offsets_of(tensor)
                transfers.make_way(allocation, offsets, writes=bool(written_as))
                target.copy_(source)
                transfers.begin(allocation, offsets, stream, written_as, kept=tensor)
                return
        target.copy_(source)
