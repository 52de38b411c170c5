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
    """Return some tokens' scores before any bias or penalty. A masked token's -inf survives those."""
    x = tl.load(raw + token, exists, 0).to(tl.float32) - shift
    if mask >= 0:
        word = tl.load(bits_ptr + mask.to(tl.int64) * words + token // 32, exists & (token // 32 < words), 0)
        x = tl.where((word >> (token % 32)) & 1 != 0, x, -float("inf"))
    return tl.where((forced < 0) | (token == forced), x, -float("inf"))


@triton.jit
def _history(blocks, token_ids_ptr, place, exists, BLOCK_SIZE: tl.constexpr):
    block = tl.load(blocks + place // BLOCK_SIZE, exists, 0).to(tl.int64)
    return tl.load(token_ids_ptr + block * BLOCK_SIZE + place % BLOCK_SIZE, exists, 0)


@triton.jit
def _bias_of(token, bias_tokens_ptr, biases_ptr, start, end):
    """Find each token's bias by binary search, and return 0 for those that have none."""
    low, count = tl.zeros(token.shape, tl.int32) + start, end - start
    while count > 1:
        half = count // 2
        low = tl.where(tl.load(bias_tokens_ptr + low + half) <= token, low + half, low)
        count -= half
    return tl.load(biases_ptr + low, tl.load(bias_tokens_ptr + low, low < end, -1) == token, 0)


@triton.jit
def _ban_words(
    row, word, exists, word_starts_ptr, word_tokens_ptr, blocks, token_ids_ptr, length,
    BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Compare some bad words with the sequence, backwards from its end, and ban those that match."""
    last = tl.load(word_starts_ptr + word + 1, exists, 1) - 1
    before = last - tl.load(word_starts_ptr + word, exists, 0)  # the tokens that must match
    matches, back = exists & (before <= length), tl.full((), 1, tl.int32)
    while tl.max(tl.where(matches, before, 0)) >= back:
        seen = _history(blocks, token_ids_ptr, length - back, back <= length, BLOCK_SIZE)
        wanted = tl.load(word_tokens_ptr + last - back, matches & (back <= before), 0)
        matches &= (back > before) | (wanted == seen)
        back += 1
    tl.store(row + tl.load(word_tokens_ptr + last, matches, 0), -float("inf"), matches)


@triton.jit(do_not_specialize=["words"])
def process_kernel(
    raw_ptr, rows_ptr, scores_ptr, lse_ptr,
    log_softmax_ptr, rules_ptr, table_ptr, length_ptr, prompt_length_ptr,
    repetition_ptr, presence_ptr, frequency_ptr, no_eos_ptr, mask_ptr, forced_ptr,
    tables_ptr, token_ids_ptr, eos_ptr, bits_ptr, words,
    starts_ptr, bias_tokens_ptr, biases_ptr, stop_tokens_ptr, word_starts_ptr, word_tokens_ptr,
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

    starts = starts_ptr + 3 * tl.load(rules_ptr + draw)
    bias_start, bias_end = tl.load(starts), tl.load(starts + 3)
    for first in range(bias_start, bias_end, PLACES):
        place = first + tl.arange(0, PLACES)
        token = tl.load(bias_tokens_ptr + place, place < bias_end, 0)
        x = _unpenalized(raw, token, place < bias_end, shift, bits_ptr, words, mask, forced)
        tl.store(row + token, x + tl.load(biases_ptr + place, place < bias_end, 0), place < bias_end)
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
                x += _bias_of(token, bias_tokens_ptr, biases_ptr, bias_start, bias_end)
                x = tl.where(x < 0, x * repetition, tl.div_rn(x, repetition))
                tl.store(row + token, x - generated * presence, place < end)
        tl.debug_barrier()
    if frequency != 0:
        for first in range(prompt_length, length, PLACES):
            place = first + tl.arange(0, PLACES)
            token = _history(blocks, token_ids_ptr, place, place < length, BLOCK_SIZE)
            tl.atomic_add(row + token, -frequency, place < length, sem="relaxed")
    tl.debug_barrier()

    words_end = tl.load(starts + 5)
    for first in range(tl.load(starts + 2), words_end, PLACES):
        word = first + tl.arange(0, PLACES)
        _ban_words(
            row, word, word < words_end, word_starts_ptr, word_tokens_ptr, blocks, token_ids_ptr, length,
            BLOCK_SIZE,
        )  # fmt: skip
    if tl.load(no_eos_ptr + draw) != 0:
        for at in range(EOS):
            tl.store(row + tl.load(eos_ptr + at), -float("inf"))
        for at in range(tl.load(starts + 1), tl.load(starts + 4)):
            tl.store(row + tl.load(stop_tokens_ptr + at), -float("inf"))


def process_logits(logits: Logits, processors: LogitsProcessors, tables: ProcessorTables) -> Logits:
    raw, draws, rules = logits.raw, len(logits.rows), tables.rules
    scores = torch.empty(draws, raw.shape[1], dtype=torch.float32, device=raw.device)
    lse = torch.empty(draws, dtype=torch.float32, device=raw.device)
    process_kernel[(draws,)](
        raw, logits.rows, scores, lse,
        processors.log_softmax, processors.rules,
        processors.table, processors.length, processors.prompt_length,
        processors.repetition_penalty, processors.presence_penalty, processors.frequency_penalty,
        processors.no_eos, processors.mask, processors.forced,
        tables.tables, tables.token_ids, tables.eos, tables.bits, tables.bits.shape[1],
        rules.starts, rules.bias_tokens, rules.biases, rules.stop_tokens,
        rules.word_starts, rules.word_tokens,
        raw.stride(0), raw.shape[1], tables.tables.shape[1], tables.token_ids.shape[1], len(tables.eos),
        TOKENS_AT_ONCE, PLACES_AT_ONCE, num_warps=8,
    )  # fmt: skip
    return replace(logits, processed=scores, lse=lse)
