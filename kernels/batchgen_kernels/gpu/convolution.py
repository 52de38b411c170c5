import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.gpu.state_runs import CONTINUED, FIELDS, chain_end, run_programs
from batchgen_kernels.interface import Convolution, StateRuns

ROWS, COLUMNS = 8, 256  # the tokens and the channels of a tile


@triton.jit
def convolve_kernel(
    x_ptr, weight_ptr, bias_ptr, states_ptr, out_ptr, runs_ptr, count_ptr,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes some channels through a chain of runs. Tokens are counted from the chain's first."""
    KEPT: tl.constexpr = TAPS - 1
    channel = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside, run_count = channel < CHANNELS, tl.load(count_ptr)
    kept = tl.arange(0, triton.next_power_of_2(KEPT))[:, None]
    for run in range(tl.program_id(1), run_count, tl.num_programs(1)):
        source = tl.load(runs_ptr + run * FIELDS + 2)
        if source != CONTINUED:
            end, start = chain_end(runs_ptr, run, run_count), tl.load(runs_ptr + run * FIELDS)
            last = runs_ptr + (end - 1) * FIELDS
            length = tl.load(last) + tl.load(last + 1) - start
            x, out = x_ptr + start.to(tl.int64) * STRIDE, out_ptr + start.to(tl.int64) * CHANNELS
            # The source state holds the tokens from -KEPT to -1.
            history, has_history = states_ptr + (source.to(tl.int64) + 1) * (KEPT * CHANNELS), source >= 0

            for first in range(0, length, ROWS):
                token = first + tl.arange(0, ROWS)[:, None]
                live, result = inside & (token < length), tl.zeros((ROWS, COLUMNS), tl.float32)
                for tap in tl.static_range(TAPS):
                    at = token - (KEPT - tap)
                    new = tl.load(x + at * STRIDE + channel, live & (at >= 0), 0)
                    old = tl.load(history + at * CHANNELS + channel, live & (at < 0) & has_history, 0)
                    weight = tl.load(weight_ptr + tap * CHANNELS + channel, inside, 0)
                    result += tl.where(at >= 0, new, old).to(tl.float32) * weight
                if bias_ptr is not None:
                    result += tl.load(bias_ptr + channel, inside, 0)
                if SILU:
                    result *= tl.sigmoid(result)
                tl.store(out + token * CHANNELS + channel, result, live)

            in_state = inside & (kept < KEPT)
            before = tl.load(history + (kept - KEPT) * CHANNELS + channel, in_state & has_history, 0)
            tl.debug_barrier()  # A target may be the source, which every thread must have read by now.
            for each in range(run, end):
                fields = runs_ptr + each * FIELDS
                latest = tl.load(fields) + tl.load(fields + 1) - start - KEPT + kept
                state = tl.load(x + latest * STRIDE + channel, in_state & (latest >= 0), 0).to(tl.float32)
                for row in tl.static_range(1, KEPT):  # After a few tokens, some of the source is left.
                    survivor = tl.sum(tl.where(kept == row, before.to(tl.float32), 0), 0)[None, :]
                    state = tl.where(latest == row - KEPT, survivor, state)
                target = states_ptr + tl.load(fields + 3).to(tl.int64) * (KEPT * CHANNELS)
                tl.store(target + kept * CHANNELS + channel, state, in_state)


def convolve(x: Tensor, convolution: Convolution, states: Tensor, batch: StateRuns) -> Tensor:
    taps, channels = convolution.weight.shape
    out = x.new_empty(x.shape)
    convolve_kernel[triton.cdiv(channels, COLUMNS), run_programs(len(x))](
        x, convolution.weight, convolution.bias, states, out, batch.runs, batch.count,
        x.stride(0), channels, taps, convolution.silu, ROWS, COLUMNS,
    )  # fmt: skip
    return out
