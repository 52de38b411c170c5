"""The logits processors. Each program processes one draw's row, in passes with a barrier after each.

A sequence may hold a token many times, so several threads may write the same score in one pass. That is safe
for two reasons. A stored score is computed from the raw logit, which is never written, so all of them store
the same value. The frequency penalty is added atomically, in equal terms, so their order does not matter.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from batchgen_kernels.interface import Logits, LogitsProcessors, ProcessorTables

TOKENS_AT_ONCE, PLACES_AT_ONCE = 2048, 256


@triton.jit
def _logsumexp(raw, VOCAB: tl.constexpr, TILE: tl.constexpr):
    top, mass = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    for first in tl.range(0, VOCAB, TILE, num_stages=4):
        token = first + tl.arange(0, TILE)
        x = tl.load(raw + token, token < VOCAB, -float("inf")).to(tl.float32)
        ratio = tl.exp(-tl.abs(x - top))
        mass, top = tl.where(x > top, mass * ratio + 1, mass + ratio), tl.where(x > top, x, top)
    peak = tl.max(top)
    return peak + tl.log(tl.sum(mass * tl.exp(top - peak)))


@triton.jit
def _unpenalized(raw, token, exists, shift, bits_ptr, words, mask, forced):
    """Return some tokens' scores before the penalties. A masked token's -inf survives any penalty."""
    x = tl.load(raw + token, exists, 0).to(tl.float32) - shift
    if mask >= 0:
        word = tl.load(bits_ptr + mask.to(tl.int64) * words + token // 32, exists & (token // 32 < words), 0)
        x = tl.where((word >> (token % 32)) & 1 != 0, x, -float("inf"))
    return tl.where((forced < 0) | (token == forced), x, -float("inf"))


@triton.jit
def _history(blocks, token_ids_ptr, place, exists, BLOCK_SIZE: tl.constexpr):
    block = tl.load(blocks + place // BLOCK_SIZE, exists, 0).to(tl.int64)
    return tl.load(token_ids_ptr + block * BLOCK_SIZE + place % BLOCK_SIZE, exists, 0)


@triton.jit(do_not_specialize=["words"])
def edit_kernel(
    raw_ptr, rows_ptr, scores_ptr, lse_ptr, log_softmax_ptr, table_ptr, length_ptr, prompt_length_ptr,
    repetition_ptr, presence_ptr, frequency_ptr, no_eos_ptr, mask_ptr, forced_ptr,
    tables_ptr, token_ids_ptr, eos_ptr, bits_ptr, words,
    RAW_STRIDE: tl.constexpr, VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    EOS: tl.constexpr, TILE: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    draw = tl.program_id(0).to(tl.int64)
    raw, row = raw_ptr + tl.load(rows_ptr + draw).to(tl.int64) * RAW_STRIDE, scores_ptr + draw * VOCAB
    lse = _logsumexp(raw, VOCAB, TILE)
    tl.store(lse_ptr + draw, lse)
    shift = tl.where(tl.load(log_softmax_ptr + draw) != 0, lse, 0)
    mask, forced = tl.load(mask_ptr + draw), tl.load(forced_ptr + draw)
    for first in range(0, VOCAB, TILE):
        tokens = first + tl.arange(0, TILE)
        scores = _unpenalized(raw, tokens, tokens < VOCAB, shift, bits_ptr, words, mask, forced)
        tl.store(row + tokens, scores, tokens < VOCAB)
    tl.debug_barrier()

    blocks = tables_ptr + tl.load(table_ptr + draw).to(tl.int64) * WIDTH
    length, prompt_length = tl.load(length_ptr + draw), tl.load(prompt_length_ptr + draw)
    repetition, presence = tl.load(repetition_ptr + draw), tl.load(presence_ptr + draw)
    frequency = tl.load(frequency_ptr + draw)
    # The prompt has a pass of its own, since a token that was also generated must end with the later value.
    for generated in tl.static_range(2):
        if (repetition != 1) | (generated * presence != 0):
            end = length if generated else prompt_length
            for first in range(generated * prompt_length, end, PLACES):
                place = first + tl.arange(0, PLACES)
                token = _history(blocks, token_ids_ptr, place, place < end, BLOCK_SIZE)
                x = _unpenalized(raw, token, place < end, shift, bits_ptr, words, mask, forced)
                x = tl.where(x < 0, x * repetition, tl.div_rn(x, repetition))
                tl.store(row + token, x - generated * presence, place < end)
        tl.debug_barrier()
    if frequency != 0:
        for first in range(prompt_length, length, PLACES):
            place = first + tl.arange(0, PLACES)
            token = _history(blocks, token_ids_ptr, place, place < length, BLOCK_SIZE)
            tl.atomic_add(row + token, -frequency, place < length, sem="relaxed")
    tl.debug_barrier()

    if tl.load(no_eos_ptr + draw) != 0:
        for at in range(EOS):
            tl.store(row + tl.load(eos_ptr + at), -float("inf"))


def process_logits(logits: Logits, processors: LogitsProcessors, tables: ProcessorTables) -> Logits:
    raw, draws = logits.raw, len(logits.rows)
    scores = torch.empty(draws, raw.shape[1], dtype=torch.float32, device=raw.device)
    lse = torch.empty(draws, dtype=torch.float32, device=raw.device)
    edit_kernel[(draws,)](
        raw, logits.rows, scores, lse,
        processors.log_softmax, processors.table, processors.length, processors.prompt_length,
        processors.repetition_penalty, processors.presence_penalty, processors.frequency_penalty,
        processors.no_eos, processors.mask, processors.forced,
        tables.tables, tables.token_ids, tables.eos, tables.bits, tables.bits.shape[1],
        raw.stride(0), raw.shape[1], tables.tables.shape[1], tables.token_ids.shape[1], len(tables.eos),
        TOKENS_AT_ONCE, PLACES_AT_ONCE, num_warps=8,
    )  # fmt: skip
    return replace(logits, processed=scores, lse=lse)
