"""The sampler, with a program for each draw. reference/sampling.py explains the method.

Each thread keeps the sums of a few columns of the vocabulary, so threads exchange nothing while reading a
row.
"""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.gpu.topk import logprob
from batchgen_kernels.interface import COLUMNS, Logits, SamplerOutput, SamplingParams
from batchgen_kernels.reference import sampling as reference

LOG2E = tl.constexpr(1.4426950408889634)
STRIDE = tl.constexpr(reference.STRIDE)
FIRST_MIXER, SECOND_MIXER = tl.constexpr(reference.FIRST_MIXER), tl.constexpr(reference.SECOND_MIXER)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * FIRST_MIXER
    x = (x ^ (x >> 27)) * SECOND_MIXER
    return x ^ (x >> 31)


@triton.jit
def _pick(log2_mass, key, stage):
    counter = (tl.arange(0, log2_mass.shape[0]) + 1).to(tl.uint64) + (stage.to(tl.uint64) << 32)
    bits = (_mix(key + counter * STRIDE) >> 1).to(tl.int64)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-63, 1 - 2.0**-24)
    # This is -log(1 - u). Small u take its series, since 1 - u would lose the digits of the far tail.
    exponential = tl.where(u < 1 / 64, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
    return tl.argmax(log2_mass - tl.log2(exponential), 0)


@triton.jit
def _scan(row, scale, floor, VOCAB: tl.constexpr, COLUMNS: tl.constexpr):
    """Return each column's largest logit, that logit's token, and two masses relative to that logit.

    `whole` is the mass at temperature 1. `tempered` is the mass after the draw's temperature and top-k.
    """
    top = tl.full((COLUMNS,), -1e30, tl.float32)
    best = tl.zeros((COLUMNS,), tl.int32)
    whole, tempered = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for first in tl.range(0, VOCAB, COLUMNS, num_stages=4):
        token = first + tl.arange(0, COLUMNS)
        x = tl.load(row + token, token < VOCAB, -float("inf")).to(tl.float32)
        gap, is_top = -tl.abs(x - top), x > top
        ratio = tl.exp2(gap * LOG2E)
        whole = tl.where(is_top, whole * ratio + 1, whole + ratio)
        ratio, counts = tl.exp2(gap * scale), (x >= floor).to(tl.float32)
        tempered = tl.where(is_top, tempered * ratio + counts, tempered + ratio * counts)
        top, best = tl.where(is_top, x, top), tl.where(is_top, token, best)
    return top, best, whole, tempered


@triton.jit
def _mass_above(row, peak, scale, pivot, VOCAB: tl.constexpr, COLUMNS: tl.constexpr):
    mass = tl.zeros((COLUMNS,), tl.float32)
    for first in tl.range(0, VOCAB, COLUMNS, num_stages=4):
        token = first + tl.arange(0, COLUMNS)
        x = tl.load(row + token, token < VOCAB, -float("inf")).to(tl.float32)
        mass += tl.where(x > pivot, tl.exp2((x - peak) * scale), 0)
    return mass


@triton.jit
def _draw_above(
    row, mass, peak, scale, floor, pivot, key, attempt, VOCAB: tl.constexpr, COLUMNS: tl.constexpr
):
    column = _pick(tl.log2(mass), key, 2 * attempt)
    token = column + COLUMNS * tl.arange(0, triton.next_power_of_2(triton.cdiv(VOCAB, COLUMNS)))
    x = tl.load(row + token, token < VOCAB, -float("inf")).to(tl.float32)
    log2_mass = tl.where((x >= floor) & (x > pivot), (x - peak) * scale, -float("inf"))
    return column + COLUMNS * _pick(log2_mass, key, 2 * attempt + 1)


@triton.jit(do_not_specialize=["best_stride"])
def draw_kernel(
    raw_ptr, rows_ptr, scores_ptr, raw_lse_ptr, best_ptr, best_stride,
    noise_ptr, temperature_ptr, top_k_ptr, top_p_ptr, min_p_ptr, target_ptr,
    tokens_ptr, logprobs_ptr, stuck_ptr,
    RAW_STRIDE: tl.constexpr, VOCAB: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    draw = tl.program_id(0).to(tl.int64)
    raw = raw_ptr + tl.load(rows_ptr + draw).to(tl.int64) * RAW_STRIDE
    row = raw if scores_ptr is None else scores_ptr + draw * VOCAB
    temperature, top_k = tl.load(temperature_ptr + draw), tl.load(top_k_ptr + draw)
    floor = tl.load(best_ptr + draw * best_stride + top_k - 1, top_k > 0, -float("inf"))
    scale = LOG2E / tl.where(temperature > 0, temperature, 1)

    top, best, whole, tempered = _scan(row, scale, floor, VOCAB, COLUMNS)
    peak = tl.max(top)
    lse = peak + tl.log(tl.sum(whole * tl.exp2((top - peak) * LOG2E)))
    token = tl.min(tl.where(top == peak, best, VOCAB - 1))

    if (temperature > 0) & (tl.abs(lse) < float("inf")):
        key = _mix(tl.load(noise_ptr + draw).to(tl.uint64, bitcast=True))
        top_p, min_p = tl.load(top_p_ptr + draw), tl.load(min_p_ptr + draw)
        mass = tempered * tl.exp2((top - peak) * scale)
        total = tl.sum(mass)
        pivot, attempt, rejected = tl.full((), -float("inf"), tl.float32), tl.full((), 0, tl.int32), total > 0
        while rejected:  # the pivot rises each time, and the peak is never rejected
            token = _draw_above(row, mass, peak, scale, floor, pivot, key, attempt, VOCAB, COLUMNS)
            pivot = tl.load(row + token).to(tl.float32)
            own = tl.exp2((pivot - peak) * scale)
            # A token whose own mass is more than top-p leaves out is in the nucleus, wherever it ranks.
            rejected = (pivot < peak) & ((own < min_p) | (own < (1 - top_p) * total))
            if rejected:
                mass = _mass_above(row, peak, scale, pivot, VOCAB, COLUMNS)
                rejected = (own < min_p) | (tl.sum(mass) >= top_p * total)
            attempt += 1
    tl.store(tokens_ptr + draw, token)
    tl.store(stuck_ptr + draw, tl.where(tl.abs(lse) < float("inf"), 0, 1))
    if scores_ptr is not None:
        lse = tl.load(raw_lse_ptr + draw)
    target = tl.load(target_ptr + draw)
    tl.store(logprobs_ptr + draw, logprob(raw, tl.where(target >= 0, target, token), lse))


def sample(logits: Logits, params: SamplingParams, best: Tensor, out: SamplerOutput) -> None:
    draw_kernel[(len(logits.rows),)](
        logits.raw, logits.rows, logits.processed, logits.lse, best, best.stride(0),
        params.noise, params.temperature, params.top_k, params.top_p, params.min_p, params.target,
        out.tokens, out.logprobs, out.stuck, logits.raw.stride(0), logits.raw.shape[1], COLUMNS, num_warps=4,
    )  # fmt: skip
