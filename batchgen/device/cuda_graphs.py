"""Captures a CUDA graph for each bucket of token counts. A step is padded to its bucket and replayed."""

import bisect
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

Forward = Callable[[int], None]  # runs the model on so many tokens, from and to fixed addresses


def bucket_sizes(most: int) -> list[int]:
    """Return the token counts that get a graph.

    Padding wastes about a sixteenth of a large step at most. A small step is bound by memory anyway.
    """
    sizes = [8, 16, 32, 64, 96, *range(128, 1024, 64), *range(1024, 4096, 128), *range(4096, most, 256)]
    return [size for size in sizes if size < most] + [most]


class CudaGraphs:
    """The captured graphs of the forward pass, one for each padded number of tokens."""

    def __init__(self, replays: dict[int, Callable[[], None]]) -> None:
        self._replays = replays
        self._sizes = sorted(replays)

    @classmethod
    def capture(cls, forward: Forward, sizes: Sequence[int]) -> "CudaGraphs":
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        replays: dict[int, Callable[[], None]] = {}
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _gc_disabled():
            # Run eagerly first, since a capture cannot compile, allocate cuBLAS's workspace or fail cleanly.
            forward(sizes[-1])
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            for size in reversed(sizes):  # the largest first, so that the others fit in its memory
                graph = torch.cuda.CUDAGraph()
                # Other threads may use the card meanwhile, and must not be taken for part of the capture.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    forward(size)
                finally:
                    graph.capture_end()
                replays[size] = graph.replay
        torch.cuda.current_stream().wait_stream(stream)
        return cls(replays)

    def padded(self, tokens: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, tokens)]

    def replay(self, tokens: int) -> None:
        self._replays[tokens]()


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pause the garbage collector, since freeing an earlier model's graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
