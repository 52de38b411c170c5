"""The torch function mode, which makes CPU tensors claim a `cuda` device and moves them between places."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from .memory import HOST, PINNED, is_card
from .operations import Operations, tensors_in

FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
MOVES = {Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as}
HOST_READS = {Tensor.tolist, Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__}
HOST_VIEWS = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
UNTOUCHED = {
    *(torch.device, torch._C._nn._parse_to, Tensor.data_ptr, Tensor.untyped_storage, Tensor.stride),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_contiguous, Tensor.element_size),
}
CLAIMS = {
    Tensor.device.__get__: lambda place: (
        torch.device("cuda", place) if is_card(place) else torch.device("cpu")
    ),
    Tensor.is_cuda.__get__: is_card,
    Tensor.is_cpu.__get__: lambda place: not is_card(place),
    Tensor.get_device: lambda place: place if is_card(place) else -1,
    Tensor.is_pinned: lambda place: place == PINNED,
    Tensor.record_stream: lambda place: None,
}


class Placement(TorchFunctionMode):
    def __init__(self, simulator):
        super().__init__()
        self._simulator, self._memory, self.is_on = simulator, simulator.memory, True

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not self.is_on or func in UNTOUCHED:
            return func(*args, **kwargs)
        if func in CLAIMS and not args[0].is_meta:
            return CLAIMS[func](self._memory.place(args[0]))
        if getattr(func, "__name__", "") == "__get__":
            return func(*args, **kwargs)
        # The mode of an enclosing simulation must not see the call again.
        with torch._C.DisableTorchFunction():
            return self._call(func, args, kwargs)

    def _call(self, func, args, kwargs):
        if func in MOVES:
            return self._move(func, args, kwargs)
        if func is Tensor.pin_memory:
            return self._pin(args[0])
        if func in _device._device_constructors() and kwargs.get("device") is None:
            kwargs = kwargs | {"device": _device.CURRENT_DEVICE}
        named = self._place_of(kwargs.get("device"))
        if is_card(named):
            kwargs = kwargs | {"device": "cpu"}
        places = [self._memory.place(each) for each in tensors_in((args, tuple(kwargs.values())))]
        inherited = next(filter(is_card, places), HOST)
        if kwargs.get("pin_memory"):
            if is_card(inherited if named is None else named):
                raise self._simulator.fault("only CPU tensors can be pinned")
            named, kwargs = PINNED, kwargs | {"pin_memory": False}
        if named in (None, HOST) and all(place == HOST for place in places):
            return func(*args, **kwargs)
        if func in HOST_VIEWS and is_card(inherited):
            raise TypeError("can't convert a cuda tensor to numpy. Use Tensor.cpu() to copy it first.")
        if func in HOST_VIEWS:  # poison catches an early read through the view
            return func(*args, **kwargs)
        if func in HOST_READS:
            Operations(self._simulator).host_reads(args[0])
            return func(*args, **kwargs)
        if func in FROM_DATA:
            with Operations(self._simulator, None, HOST):
                made = func(*args, **kwargs)
            return self._copy_to(made, inherited if named is None else named)
        with Operations(self._simulator, named, inherited):
            return func(*args, **kwargs)

    def _place_of(self, device):
        if device is None:
            return None
        if isinstance(device, int) or torch.device(device).type == "cuda":
            return self._simulator.index(device)
        return HOST

    def _pin(self, tensor):
        if is_card(self._memory.place(tensor)):
            raise self._simulator.fault("only CPU tensors can be pinned")
        return self._copy_to(tensor, PINNED)

    def _move(self, func, args, kwargs):
        tensor, *rest = args
        source, options = self._memory.place(tensor), dict(kwargs)
        copy = options.pop("copy", False)
        if func is Tensor.cuda:
            rest = [
                torch.device("cuda", self._simulator.index(rest[0] if rest else options.pop("device", None)))
            ]
        elif func is Tensor.cpu:
            rest = ["cpu"]
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*rest, **options)
        target = (
            self._memory.place(rest[0]) if rest and isinstance(rest[0], Tensor) else self._place_of(device)
        )
        if not is_card(source) and not is_card(target):
            return func(*args, **kwargs)
        if device is not None and device.type == "meta":
            return func(*args, **kwargs)
        if target in (None, source):
            with Operations(self._simulator, None, source):
                return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format)
        if not is_card(target):
            target = PINNED if non_blocking else HOST
        return self._copy_to(tensor, target, dtype, non_blocking)

    def _copy_to(self, tensor, place, dtype=None, non_blocking=False):
        if self._memory.place(tensor) == place:
            return tensor
        with Operations(self._simulator, place):
            return torch.empty_like(tensor, dtype=dtype).copy_(tensor, non_blocking)


@contextmanager
def installed(simulator):
    """A mode belongs to one thread, so each new thread enters it too."""
    mode, bootstrap = Placement(simulator), threading.Thread._bootstrap_inner

    def bootstrap_inside(thread):
        run = thread.run

        def run_inside():
            with mode:
                run()

        # An enclosing simulation wraps this in turn, so the innermost mode ends up on top.
        thread.run = run_inside
        try:
            bootstrap(thread)
        finally:
            vars(thread).pop("run", None)

    try:
        with patch.object(threading.Thread, "_bootstrap_inner", bootstrap_inside), mode:
            yield
    finally:
        mode.is_on = False
