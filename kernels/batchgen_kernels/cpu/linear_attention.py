"""Linear attention, a token at a time.

A head's state stays in the core's cache from one token to the next, and the chunked form has more
arithmetic. So without matrix units, the plain recurrence is the faster one for prefill too.
"""

import math

from torch import Tensor

from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.launch import UNTIL_DONE, Kernel, empty
from batchgen_kernels.cpu.numba_types import Constant, Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.rope import copy
from batchgen_kernels.cpu.simd import load, load_up_to, prefetch, scratch, splat, store, store_up_to, total
from batchgen_kernels.interface import CONTINUED, RUN_FIELDS, ZERO_STATE, Recurrence, StateRuns

FIELDS = len(RUN_FIELDS)
STRIP = 2 * LANES  # the columns of a state that are taken together; they do not depend on the others


def linear_attention(
    qkv: Tensor, controls: Tensor, recurrence: Recurrence, states: Tensor, batch: StateRuns
) -> Tensor:
    _, heads, key_dim, value_dim = states.shape
    out = empty(len(qkv), heads * value_dim, dtype=qkv.dtype)
    _linear_attention(
        UNTIL_DONE, batch.runs, batch.count, qkv, qkv.stride(0), controls, controls.stride(0), out, states,
        recurrence.decay_rate, recurrence.step_bias, recurrence.skip,
        heads, recurrence.key_heads, key_dim, value_dim, int(recurrence.skip is None),
    )  # fmt: skip
    return out


@Kernel
def _linear_attention(
    task: int, runs: Pointer, run_count: Pointer, qkv: Pointer, stride: int,
    controls: Pointer, control_stride: int, out: Pointer, states: Pointer,
    decay_rate: Pointer, step_bias: Pointer, skip: Pointer,
    heads: int, key_heads: int, key_dim: Constant, value_dim: Constant, is_delta: Constant,
) -> int:  # fmt: skip
    """A task takes one head through one chain of runs."""
    run, head = task // heads, task % heads
    if run >= run_count[0]:
        return 1
    slot, size = runs[run * FIELDS + 2], key_dim * value_dim  # `slot` is where the latest state is
    if slot == CONTINUED:
        return 0
    if slot == ZERO_STATE:
        slot = runs[run * FIELDS + 3]
        for at in range(0, size, LANES):
            store_up_to(states + (slot * heads + head) * size + at, size - at, 0)

    q, k = scratch(key_dim + LANES), scratch(key_dim + LANES)
    key_head = head // (heads // key_heads)
    while True:
        query, count, target = runs[run * FIELDS], runs[run * FIELDS + 1], runs[run * FIELDS + 3]
        new = states + (target * heads + head) * size
        for token in range(query, query + count):
            row, control = qkv + token * stride, controls + token * control_stride + head
            _widen(q, row + key_head * key_dim, key_dim, is_delta, 1 / math.sqrt(key_dim))
            _widen(k, row + (key_heads + key_head) * key_dim, key_dim, is_delta, 1.0)
            raw = control[0] + step_bias[head]
            step = max(raw, 0) + math.log(1 + math.exp(-abs(raw)))
            _advance(
                out + (token * heads + head) * value_dim, new, states + (slot * heads + head) * size,
                q, k, row + 2 * key_heads * key_dim + head * value_dim,
                math.exp(-decay_rate[head] * step),
                1 / (1 + math.exp(-control[heads])) if is_delta else step,
                0 if is_delta else skip[head],
                key_dim, value_dim, is_delta,
            )  # fmt: skip
            slot = target
        if slot != target:
            copy(new, states + (slot * heads + head) * size, size)
        run += 1
        if run == run_count[0] or runs[run * FIELDS + 2] != CONTINUED:
            return 0


@routine
def _widen(target: Pointer, source: Pointer, dim: int, rescale: int, length: float) -> None:
    """Copy a head as float32s, padded with zeros to whole vectors, and scaled to `length` if asked."""
    squares = splat(0)
    for at in range(0, dim, LANES):
        part = load_up_to(source + at, dim - at, 0)
        squares += part * part
    scale = length / math.sqrt(total(squares) + 1e-6) if rescale else 1.0
    for at in range(0, dim, LANES):
        store(target + at, load_up_to(source + at, dim - at, 0) * scale)


@inlined
def _advance(
    out: Pointer, new: Pointer, old: Pointer, q: Pointer, k: Pointer, v: Pointer,
    decay: float, strength: float, skip: float, key_dim: int, value_dim: int, is_delta: int,
) -> None:  # fmt: skip
    """Take one token into a head's state, and write its output. `new` may be `old`.

    The output is q @ new, which is decay * (q @ old) + (q @ k) * written. So one pass over the old state
    serves both the query and the key.
    """
    products = splat(0)
    for at in range(0, key_dim, LANES):
        products += load(q + at) * load(k + at)
    overlap, fade = total(products), splat(decay)

    for first in range(0, value_dim, STRIP):
        # With whole strips these are constants, and the loops below have no masks.
        left = STRIP if value_dim % STRIP == 0 else value_dim - first
        right = left - LANES
        q_left = q_right = k_left = k_right = splat(0)
        for row in range(key_dim):
            place = old + row * value_dim + first
            prefetch(place + STRIP)
            prefetch(place + STRIP + LANES)
            s_left, s_right = load_up_to(place, left, 0), load_up_to(place + LANES, right, 0)
            q_left, q_right = q_left + q[row] * s_left, q_right + q[row] * s_right
            if is_delta:
                k_left, k_right = k_left + k[row] * s_left, k_right + k[row] * s_right

        v_left, v_right = load_up_to(v + first, left, 0), load_up_to(v + first + LANES, right, 0)
        w_left, w_right = strength * (v_left - fade * k_left), strength * (v_right - fade * k_right)
        store_up_to(out + first, left, fade * q_left + overlap * w_left + skip * v_left)
        store_up_to(out + first + LANES, right, fade * q_right + overlap * w_right + skip * v_right)

        for row in range(key_dim):
            at, key = row * value_dim + first, k[row]
            store_up_to(new + at, left, fade * load_up_to(old + at, left, 0) + key * w_left)
            at += LANES
            store_up_to(new + at, right, fade * load_up_to(old + at, right, 0) + key * w_right)
