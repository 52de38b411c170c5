"""The logits processors. Each task processes one draw's row."""

import math
from dataclasses import replace

import numpy as np
import torch

from batchgen_kernels.cpu.compiler import routine
from batchgen_kernels.cpu.launch import Kernel, dense_rows
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import load_up_to, store_up_to
from batchgen_kernels.cpu.topk import peak_and_logsumexp
from batchgen_kernels.interface import Logits, LogitsProcessors, ProcessorTables


def process_logits(logits: Logits, processors: LogitsProcessors, tables: ProcessorTables) -> Logits:
    raw, draws = dense_rows(logits.raw), len(logits.rows)
    scores = torch.empty(draws, raw.shape[1], dtype=torch.float32)
    lse = torch.empty(draws, dtype=torch.float32)
    _process(
        draws, raw, raw.stride(0), logits.rows, raw.shape[1], scores, lse,
        processors.log_softmax, processors.table, processors.length, processors.prompt_length,
        processors.repetition_penalty, processors.presence_penalty, processors.frequency_penalty,
        processors.no_eos, processors.mask, processors.forced,
        tables.tables, tables.tables.shape[1], tables.token_ids, tables.token_ids.shape[1],
        tables.eos, len(tables.eos), tables.bits, tables.bits.shape[1],
    )  # fmt: skip
    return replace(logits, processed=scores, lse=lse)


@Kernel
def _process(
    task: int, raw: Pointer, stride: int, rows: Pointer, vocabulary: int, scores: Pointer, lse: Pointer,
    log_softmax: Pointer, table: Pointer, length: Pointer, prompt_length: Pointer,
    repetition: Pointer, presence: Pointer, frequency: Pointer,
    no_eos: Pointer, mask: Pointer, forced: Pointer,
    tables: Pointer, width: int, token_ids: Pointer, block_size: int,
    eos: Pointer, eos_count: int, bits: Pointer, words: int,
) -> None:  # fmt: skip
    raw, row = raw + rows[task] * stride, scores + task * vocabulary
    lse[task] = peak_and_logsumexp(raw, vocabulary)[1]
    shift = lse[task] if log_softmax[task] else np.float32(0)
    for at in range(0, vocabulary, LANES):
        store_up_to(row + at, vocabulary - at, load_up_to(raw + at, vocabulary - at, 0) - shift)

    blocks = tables + table[task] * width
    # Each score is computed from the raw logit, so a token that occurs twice is penalized only once.
    if repetition[task] != 1 or presence[task] != 0:
        for place in range(length[task]):
            token = token_ids[blocks[place // block_size] * block_size + place % block_size]
            score = raw[token] - shift
            score = score * repetition[task] if score < 0 else score / repetition[task]
            row[token] = score - presence[task] if place >= prompt_length[task] else score
    if frequency[task] != 0:
        for place in range(prompt_length[task], length[task]):
            row[token_ids[blocks[place // block_size] * block_size + place % block_size]] -= frequency[task]

    for at in range(eos_count if no_eos[task] else 0):
        row[eos[at]] = -math.inf
    if mask[task] >= 0:
        _apply_mask(row, vocabulary, bits + mask[task] * words, words)
    if forced[task] >= 0:
        score = row[forced[task]]
        _mask_all(row, vocabulary)
        row[forced[task]] = score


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
