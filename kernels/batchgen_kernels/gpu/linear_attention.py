"""Linear attention. A program keeps some columns of one head's state in registers through a chain of runs.

A run of one token takes the plain recurrence. A longer one goes in chunks on the tensor cores, by the
formulas of reference/linear_attention.py. Without tensor cores, every token takes the plain recurrence.
"""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.gpu.state_runs import CONTINUED, FIELDS, chain_end, run_programs
from batchgen_kernels.gpu.tiles import gpu_properties, padded_dim
from batchgen_kernels.interface import Recurrence, StateRuns

LEVELS = tl.constexpr(4)
CHUNK = tl.constexpr(2**LEVELS.value)  # tokens
COLUMNS = 32  # of a state, for each program; they do not depend on the other columns


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away the digits of a short step, so that takes the logarithm's series.
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def _invert(system):
    """The inverse of I + `system`, which is strictly lower triangular, [CHUNK, CHUNK].

    Each round joins the inverses of neighbouring blocks on the diagonal into that of a block twice the size.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -system, 0.0))
    for level in range(1, LEVELS):
        corner = tl.where((i ^ j) >> level == 1, system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corner, input_precision="ieee"), inverse, input_precision="ieee")
    return inverse


@triton.jit
def _take_token(
    state, q_ptr, k_ptr, v_ptr, control_ptr, out_ptr, in_value, rate, bias, skip,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """Write one token's output, and return the state after it."""
    dim, column = tl.arange(0, state.shape[0]), tl.arange(0, state.shape[1])
    q = tl.load(q_ptr + dim, dim < KEY_DIM, 0).to(tl.float32)
    k = tl.load(k_ptr + dim, dim < KEY_DIM, 0).to(tl.float32)
    v = tl.load(v_ptr + column, in_value, 0).to(tl.float32)
    step = _softplus(tl.load(control_ptr).to(tl.float32) + bias)
    state *= tl.exp(-rate * step)
    if DELTA:
        q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        beta = tl.sigmoid(tl.load(control_ptr + HEADS).to(tl.float32))
        written = beta * (v - tl.sum(k[:, None] * state, 0))
    else:
        written = step * v
    state += k[:, None] * written[None, :]
    tl.store(out_ptr + column, tl.sum(q[:, None] * state, 0) + skip * v, in_value)
    return state


@triton.jit
def _take_chunk(
    state, count, q_ptr, k_ptr, v_ptr, control_ptr, out_ptr, in_value, rate, bias, skip,
    STRIDE: tl.constexpr, CONTROL_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """The same for up to CHUNK tokens. Those past `count` neither decay the state nor write to it.

    The queries and keys enter the products as they are stored, and their lengths are divided out afterwards.
    """
    token = tl.arange(0, CHUNK)
    dim, column = tl.arange(0, state.shape[0])[None, :], tl.arange(0, state.shape[1])[None, :]
    live, row = token < count, token[:, None]
    q = tl.load(q_ptr + row * STRIDE + dim, live[:, None] & (dim < KEY_DIM), 0)
    k = tl.load(k_ptr + row * STRIDE + dim, live[:, None] & (dim < KEY_DIM), 0)
    v = tl.load(v_ptr + row * STRIDE + column, live[:, None] & in_value[None, :], 0).to(tl.float32)
    controls = control_ptr + token * CONTROL_STRIDE
    step = tl.where(live, _softplus(tl.load(controls, live, 0).to(tl.float32) + bias), 0)
    total, whole = tl.cumsum(-rate * step, 0), tl.sum(-rate * step)
    from_start = tl.exp(total)
    between = tl.exp(tl.where(row >= token[None, :], total[:, None] - total[None, :], -float("inf")))
    narrow_state = state.to(q.dtype)

    if DELTA:
        wide_q, wide_k = q.to(tl.float32), k.to(tl.float32)
        q_scale = tl.rsqrt((tl.sum(wide_q * wide_q, 1) + 1e-6) * KEY_DIM)
        k_scale = tl.rsqrt(tl.sum(wide_k * wide_k, 1) + 1e-6)
        beta = tl.where(live, tl.sigmoid(tl.load(controls + HEADS, live, 0).to(tl.float32)), 0)
        system = tl.dot(k, tl.trans(k), input_precision="ieee") * between
        system = tl.where(row > token[None, :], system * (beta * k_scale)[:, None] * k_scale[None, :], 0)
        recalled = tl.dot(k, narrow_state, input_precision="ieee") * (from_start * k_scale)[:, None]
        written = tl.dot(_invert(system), beta[:, None] * (v - recalled), input_precision="ieee")
    else:
        q_scale = tl.full((CHUNK,), 1, tl.float32)
        k_scale, written = q_scale, step[:, None] * v

    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * between * q_scale[:, None] * k_scale[None, :]
    result = tl.dot(q, narrow_state, input_precision="ieee") * (from_start * q_scale)[:, None] + skip * v
    result = tl.dot(scores.to(q.dtype), written.to(q.dtype), result, input_precision="ieee")
    tl.store(out_ptr + row * (HEADS * VALUE_DIM) + column, result, live[:, None] & in_value[None, :])
    faded = (k * (k_scale * tl.exp(whole - total))[:, None]).to(q.dtype)
    return tl.dot(tl.trans(faded), written.to(q.dtype), state * tl.exp(whole), input_precision="ieee")


@triton.jit
def linear_attention_kernel(
    qkv_ptr, controls_ptr, rate_ptr, bias_ptr, skip_ptr, states_ptr, out_ptr, runs_ptr, count_ptr,
    STRIDE: tl.constexpr, CONTROL_STRIDE: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, COLUMNS: tl.constexpr,
    DELTA: tl.constexpr, CHUNKED: tl.constexpr,
):  # fmt: skip
    STRIPS: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    head, first_column = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS * COLUMNS
    dim, column = tl.arange(0, PADDED_DIM)[:, None], first_column + tl.arange(0, COLUMNS)
    in_value = column < VALUE_DIM
    place, in_state = (
        (head * KEY_DIM + dim) * VALUE_DIM + column[None, :],
        (dim < KEY_DIM) & in_value[None, :],
    )
    queries = qkv_ptr + head // (HEADS // KEY_HEADS) * KEY_DIM
    keys = queries + KEY_HEADS * KEY_DIM
    values = qkv_ptr + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + first_column
    controls, out = controls_ptr + head, out_ptr + head * VALUE_DIM + first_column
    rate, bias, run_count = tl.load(rate_ptr + head), tl.load(bias_ptr + head), tl.load(count_ptr)
    skip = 0.0 if DELTA else tl.load(skip_ptr + head)

    for run in range(tl.program_id(1), run_count, tl.num_programs(1)):
        source = tl.load(runs_ptr + run * FIELDS + 2)
        if source != CONTINUED:
            state = tl.load(states_ptr + source.to(tl.int64) * SLOT + place, in_state & (source >= 0), 0)
            tl.debug_barrier()  # A target may be the source, which every thread must have read by now.
            for each in range(run, chain_end(runs_ptr, run, run_count)):
                fields = runs_ptr + each * FIELDS
                query, count = tl.load(fields).to(tl.int64), tl.load(fields + 1)
                singly = count
                if CHUNKED:
                    singly = tl.where(count == 1, 1, 0)
                    for first in range(0, count - singly, CHUNK):
                        at = query + first
                        state = _take_chunk(
                            state, count - first, queries + at * STRIDE, keys + at * STRIDE,
                            values + at * STRIDE, controls + at * CONTROL_STRIDE,
                            out + at * (HEADS * VALUE_DIM), in_value, rate, bias, skip,
                            STRIDE, CONTROL_STRIDE, HEADS, KEY_DIM, VALUE_DIM, DELTA,
                        )  # fmt: skip
                for token in range(singly):
                    own = query + token
                    state = _take_token(
                        state, queries + own * STRIDE, keys + own * STRIDE, values + own * STRIDE,
                        controls + own * CONTROL_STRIDE, out + own * (HEADS * VALUE_DIM),
                        in_value, rate, bias, skip, HEADS, KEY_DIM, DELTA,
                    )  # fmt: skip
                tl.store(states_ptr + tl.load(fields + 3).to(tl.int64) * SLOT + place, state, in_state)


def linear_attention(
    qkv: Tensor, controls: Tensor, recurrence: Recurrence, states: Tensor, batch: StateRuns,
    chunked: bool = True,
) -> Tensor:  # fmt: skip
    _, heads, key_dim, value_dim = states.shape
    out = qkv.new_empty(len(qkv), heads * value_dim)
    linear_attention_kernel[heads * triton.cdiv(value_dim, COLUMNS), run_programs(len(qkv))](
        qkv, controls, recurrence.decay_rate, recurrence.step_bias, recurrence.skip, states, out,
        batch.runs, batch.count, qkv.stride(0), controls.stride(0), heads, recurrence.key_heads,
        key_dim, padded_dim(key_dim), value_dim, COLUMNS,
        recurrence.skip is None, chunked and gpu_properties(qkv.device).has_tensor_cores(qkv.dtype),
        num_warps=4 if key_dim <= 128 else 8, num_stages=1,
    )  # fmt: skip
    return out
