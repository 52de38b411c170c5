"""The functions and classes of `torch.cuda`, answered by the simulated device."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from .graphs import Graph, PoolHandle
from .streams import Event, Stream


class Generator(torch.Generator):
    """A card's random numbers come from the CPU's generator."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        pass


@contextmanager
def installed(simulator):
    card, memory, thread, index = simulator.card, simulator.memory, simulator.thread, simulator.index

    def bound(kind):
        def __init__(self, *arguments, **options):
            kind.__init__(self, simulator, *arguments, **options)

        return type(kind.__name__, (kind,), {"__init__": __init__})

    def get_device_properties(device=None):
        return SimpleNamespace(
            name=card.name,
            major=card.capability[0],
            minor=card.capability[1],
            total_memory=card.total_memory,
            multi_processor_count=card.processors,
            shared_memory_per_block_optin=card.shared_memory,
            warp_size=32,
            uuid=f"simulated-{index(device)}",
        )

    def set_device(device):
        thread.index = index(device)

    def set_stream(stream):
        thread.index, thread.streams[stream.index] = stream.index, stream

    class OnDevice:
        def __init__(self, device):
            self._index = index(device)

        def __enter__(self):
            self._before, thread.index = thread.index, self._index

        def __exit__(self, *_):
            thread.index = self._before

    @contextmanager
    def on_stream(stream):
        stream = stream or simulator.stream()
        before = simulator.stream(stream.index)
        with OnDevice(stream.index):
            set_stream(stream)
            try:
                yield
            finally:
                set_stream(before)

    @contextmanager
    def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        simulator.synchronize()
        empty_cache()
        with on_stream(stream or Stream(simulator)):
            cuda_graph.capture_begin(pool, capture_error_mode)
            try:
                yield
            finally:
                cuda_graph.capture_end()

    def empty_cache():
        simulator.refuse_in_capture("emptying the cache")
        memory.empty_cache()

    def reset_peak_memory_stats(device=None):
        memory.peak[index(device)] = memory.allocated(index(device))

    answers = {
        "is_available": lambda: True,
        "init": lambda: None,
        "device_count": lambda: card.count,
        "current_device": index,
        "set_device": set_device,
        "device": OnDevice,
        "get_device_properties": get_device_properties,
        "get_device_name": lambda device=None: get_device_properties(device).name,
        "get_device_capability": lambda device=None: card.capability,
        "is_bf16_supported": lambda including_emulation=True: (
            including_emulation or card.capability >= (8, 0)
        ),
        "mem_get_info": lambda device=None: (memory.free(index(device)), card.total_memory),
        "memory_allocated": lambda device=None: memory.allocated(index(device)),
        "memory_reserved": lambda device=None: memory.reserved(index(device)),
        "max_memory_allocated": lambda device=None: memory.peak[index(device)],
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "empty_cache": empty_cache,
        "synchronize": simulator.synchronize,
        "Stream": bound(Stream),
        "Event": bound(Event),
        "current_stream": simulator.stream,
        "default_stream": lambda device=None: simulator.default_streams[index(device)],
        "set_stream": set_stream,
        "stream": on_stream,
        "CUDAGraph": bound(Graph),
        "graph": graph,
        "graph_pool_handle": PoolHandle,
        "is_current_stream_capturing": lambda: simulator.stream().capture is not None,
    }
    with patch.multiple(torch.cuda, **answers), patch.object(torch, "Generator", Generator):
        yield
