from torch import Tensor

from batchgen_kernels.cpu.launch import UNTIL_DONE, Kernel, empty
from batchgen_kernels.cpu.numba_types import Constant, Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.rope import copy
from batchgen_kernels.cpu.simd import exp, load, load_up_to, scratch, splat, store, store_up_to
from batchgen_kernels.interface import CONTINUED, RUN_FIELDS, ZERO_STATE, Convolution, StateRuns

FIELDS = len(RUN_FIELDS)
TILE = 512  # the channels of a task


def convolve(x: Tensor, convolution: Convolution, states: Tensor, batch: StateRuns) -> Tensor:
    taps, channels = convolution.weight.shape
    out = empty(len(x), channels, dtype=x.dtype)
    _convolve(
        UNTIL_DONE, batch.runs, batch.count, x, x.stride(0), out, states,
        convolution.weight, convolution.bias, convolution.silu, channels, taps,
    )  # fmt: skip
    return out


@Kernel
def _convolve(
    task: int, runs: Pointer, run_count: Pointer, x: Pointer, stride: int, out: Pointer, states: Pointer,
    weight: Pointer, bias: Pointer, silu: int, channels: int, taps: Constant,
) -> int:  # fmt: skip
    """A task takes some channels through one chain of runs."""
    tiles, kept = -(-channels // TILE), taps - 1
    run, first = task // tiles, task % tiles * TILE
    if run >= run_count[0]:
        return 1
    source, width = runs[run * FIELDS + 2], min(TILE, channels - first)
    if source == CONTINUED:
        return 0

    history = scratch(kept * TILE)  # the latest inputs, oldest first
    for tap in range(kept):
        stored = states + (source * kept + tap) * channels + first
        for at in range(0, width, LANES):
            value = splat(0) if source == ZERO_STATE else load_up_to(stored + at, width - at, 0)
            store(history + tap * TILE + at, value)

    while True:
        query, count, target = runs[run * FIELDS], runs[run * FIELDS + 1], runs[run * FIELDS + 3]
        for token in range(query, query + count):
            for at in range(0, width, LANES):
                left, channel = width - at, first + at
                newer = load_up_to(x + token * stride + channel, left, 0)
                result = newer * load_up_to(weight + kept * channels + channel, left, 0)
                for tap in range(kept - 1, -1, -1):
                    older = load(history + tap * TILE + at)
                    store(history + tap * TILE + at, newer)
                    result += older * load_up_to(weight + tap * channels + channel, left, 0)
                    newer = older
                if bias:
                    result += load_up_to(bias + channel, left, 0)
                if silu:
                    result = result / (1 + exp(0 - result))
                store_up_to(out + token * channels + channel, left, result)
        for tap in range(kept):
            copy(states + (target * kept + tap) * channels + first, history + tap * TILE, width)
        run += 1
        if run == run_count[0] or runs[run * FIELDS + 2] != CONTINUED:
            return 0
