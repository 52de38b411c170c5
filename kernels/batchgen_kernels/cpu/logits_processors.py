"""The logits processors. Each task processes one draw's row."""

import math
from dataclasses import replace

import numpy as np
import torch

from batchgen_kernels.cpu.compiler import inlined, routine
from batchgen_kernels.cpu.launch import Kernel, dense_rows
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import load_up_to, store_up_to
from batchgen_kernels.cpu.topk import peak_and_logsumexp
from batchgen_kernels.interface import Logits, LogitsProcessors, ProcessorTables


def process_logits(logits: Logits, processors: LogitsProcessors, tables: ProcessorTables) -> Logits:
    raw, draws, rules = dense_rows(logits.raw), len(logits.rows), tables.rules
    scores = torch.empty(draws, raw.shape[1], dtype=torch.float32)
    lse = torch.empty(draws, dtype=torch.float32)
    _process(
        draws, raw, raw.stride(0), logits.rows, raw.shape[1], scores, lse,
        processors.log_softmax, processors.rules,
        processors.table, processors.length, processors.prompt_length,
        processors.repetition_penalty, processors.presence_penalty, processors.frequency_penalty,
        processors.no_eos, processors.mask, processors.forced,
        tables.tables, tables.tables.shape[1], tables.token_ids, tables.token_ids.shape[1],
        tables.eos, len(tables.eos), tables.bits, tables.bits.shape[1],
        rules.starts, rules.bias_tokens, rules.biases, rules.stop_tokens,
        rules.word_starts, rules.word_tokens,
    )  # fmt: skip
    return replace(logits, processed=scores, lse=lse)


@Kernel
def _process(
    task: int, raw: Pointer, stride: int, rows: Pointer, vocabulary: int, scores: Pointer, lse: Pointer,
    log_softmax: Pointer, rules: Pointer, table: Pointer, length: Pointer, prompt_length: Pointer,
    repetition: Pointer, presence: Pointer, frequency: Pointer,
    no_eos: Pointer, mask: Pointer, forced: Pointer,
    tables: Pointer, width: int, token_ids: Pointer, block_size: int,
    eos: Pointer, eos_count: int, bits: Pointer, words: int,
    starts: Pointer, bias_tokens: Pointer, biases: Pointer, stop_tokens: Pointer,
    word_starts: Pointer, word_tokens: Pointer,
) -> None:  # fmt: skip
    raw, row = raw + rows[task] * stride, scores + task * vocabulary
    lse[task] = peak_and_logsumexp(raw, vocabulary)[1]
    shift = lse[task] if log_softmax[task] else np.float32(0)
    for at in range(0, vocabulary, LANES):
        store_up_to(row + at, vocabulary - at, load_up_to(raw + at, vocabulary - at, 0) - shift)

    start, end = starts + 3 * rules[task], starts + 3 * rules[task] + 3
    for at in range(start[0], end[0]):
        row[bias_tokens[at]] += biases[at]

    blocks = tables + table[task] * width
    # Each score is computed from the raw logit, so a token that occurs twice is penalized only once.
    if repetition[task] != 1 or presence[task] != 0:
        for place in range(length[task]):
            token = _token_at(place, blocks, token_ids, block_size)
            score = raw[token] - shift + _bias_of(token, bias_tokens, biases, start[0], end[0])
            score = score * repetition[task] if score < 0 else score / repetition[task]
            row[token] = score - presence[task] if place >= prompt_length[task] else score
    if frequency[task] != 0:
        for place in range(prompt_length[task], length[task]):
            row[_token_at(place, blocks, token_ids, block_size)] -= frequency[task]

    for word in range(start[2], end[2]):
        at, place = word_starts[word + 1] - 2, length[task] - 1  # compare backwards, from its last but one
        while at >= word_starts[word] and place >= 0:
            if word_tokens[at] != _token_at(place, blocks, token_ids, block_size):
                break
            at, place = at - 1, place - 1
        if at < word_starts[word]:
            row[word_tokens[word_starts[word + 1] - 1]] = -math.inf
    if no_eos[task]:
        for at in range(eos_count):
            row[eos[at]] = -math.inf
        for at in range(start[1], end[1]):
            row[stop_tokens[at]] = -math.inf
    if mask[task] >= 0:
        _apply_mask(row, vocabulary, bits + mask[task] * words, words)
    if forced[task] >= 0:
        score = row[forced[task]]
        _mask_all(row, vocabulary)
        row[forced[task]] = score


@inlined
def _token_at(place: int, blocks: Pointer, token_ids: Pointer, block_size: int) -> int:
    return token_ids[blocks[place // block_size] * block_size + place % block_size]


@inlined
def _bias_of(token: int, bias_tokens: Pointer, biases: Pointer, start: int, end: int) -> np.float32:
    """Find a token's bias by binary search, and return 0 if it has none."""
    low, count = np.int64(start), np.int64(end - start)
    while count > 1:
        half = count // 2
        low, count = low + half if bias_tokens[low + half] <= token else low, count - half
    return biases[low] if count and bias_tokens[low] == token else np.float32(0)


@routine
def _apply_mask(row: Pointer, vocabulary: int, bits: Pointer, words: int) -> None:
    for first in range(0, vocabulary, 32):
        word, count = bits[first // 32] if first // 32 < words else 0, min(32, vocabulary - first)
        if word == 0:
            _mask_all(row + first, count)
        elif word != -1:
            for bit in range(count):
                row[first + bit] = row[first + bit] if word >> bit & 1 else np.float32(-math.inf)


@routine
def _mask_all(scores: Pointer, count: int) -> None:
    for at in range(0, count, LANES):
        store_up_to(scores + at, count - at, -math.inf)
