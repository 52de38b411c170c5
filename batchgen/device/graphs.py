"""One CUDA graph for each of some token counts. A step is padded up to the next."""

import bisect
from collections.abc import Callable, Sequence

import torch

Forward = Callable[[int], None]  # runs the model on so many tokens, from and to fixed addresses


def bucket_sizes(most: int) -> list[int]:
    """Padding wastes at most a sixteenth or so of a large step, and a small one is bound by memory anyway."""
    sizes = [8, 16, 32, 64, 96, *range(128, 1024, 64), *range(1024, 4096, 128), *range(4096, most, 256)]
    return [size for size in sizes if size < most] + [most]


class Graphs:
    def __init__(self, replays: dict[int, Callable[[], None]]) -> None:
        self._replays = replays
        self._sizes = sorted(replays)

    @classmethod
    def capture(cls, forward: Forward, sizes: Sequence[int]) -> "Graphs":
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        replays: dict[int, Callable[[], None]] = {}
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            forward(sizes[0])  # compiles the kernels and makes cuBLAS's workspace, which a capture cannot
            torch.cuda.synchronize()
            for size in reversed(sizes):  # the largest first, so that the others fit in its memory
                graph = torch.cuda.CUDAGraph()
                # Other threads read and tokenize meanwhile, and must not be taken for part of the capture.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                forward(size)
                graph.capture_end()
                replays[size] = graph.replay
        torch.cuda.current_stream().wait_stream(stream)
        return cls(replays)

    def padded(self, tokens: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, tokens)]

    def replay(self, tokens: int) -> None:
        self._replays[tokens]()
