"""Top-k that reads the scores only once.

The first kernel finds the largest score in each chunk of a row. The second repeats this k times: it takes the
best token from the chunk with the largest score, and replaces that score with the chunk's next best.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from batchgen_kernels.interface import Logits, TopK
from batchgen_kernels.reference import topk as reference

CHUNK, CHUNKS_PER_PROGRAM = 128, 32
MOST_SELECTED = 256  # the ranks are found one after another, so a larger k is left to torch's topk
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def logprob(raw, token, lse):
    return tl.where(tl.abs(lse) < float("inf"), tl.load(raw + token).to(tl.float32) - lse, float("nan"))


@triton.jit
def chunk_kernel(
    raw_ptr, rows_ptr, scores_ptr, top_ptr, lse_ptr,
    RAW_STRIDE: tl.constexpr, VOCAB: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = triton.cdiv(VOCAB, CHUNK)
    draw = tl.program_id(0).to(tl.int64)
    raw = raw_ptr + tl.load(rows_ptr + draw).to(tl.int64) * RAW_STRIDE
    row = raw if scores_ptr is None else scores_ptr + draw * VOCAB
    chunk = tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    x = tl.load(row + token, token < VOCAB, -float("inf")).to(tl.float32)
    top = tl.max(x, 1)
    tl.store(top_ptr + draw * CHUNKS + chunk, top, chunk < CHUNKS)
    if scores_ptr is None:  # processed logits come with their logsumexp
        base = tl.maximum(top, -1e30)  # a chunk may be -inf throughout
        lse = base + tl.log(tl.sum(tl.exp(x - base[:, None]), 1))
        tl.store(lse_ptr + draw * CHUNKS + chunk, lse, chunk < CHUNKS)


@triton.jit
def _load_for_ranking(pointers, exists):
    """Load scores, with NaN and -inf raised to the lowest float, so that -inf can stand for no token."""
    x = tl.load(pointers, exists, 0).to(tl.float32)
    return tl.where(exists, tl.where(x > LOWEST, x, LOWEST), -float("inf"))


@triton.jit(do_not_specialize=["k"])
def select_kernel(
    raw_ptr, rows_ptr, scores_ptr, top_ptr, lse_ptr, tokens_ptr, logprobs_ptr, best_ptr, k,
    RAW_STRIDE: tl.constexpr, VOCAB: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = triton.cdiv(VOCAB, CHUNK)
    draw = tl.program_id(0).to(tl.int64)
    raw = raw_ptr + tl.load(rows_ptr + draw).to(tl.int64) * RAW_STRIDE
    chunks = tl.arange(0, triton.next_power_of_2(CHUNKS))
    if scores_ptr is None:
        parts = tl.load(lse_ptr + draw * CHUNKS + chunks, chunks < CHUNKS, -float("inf"))
        peak = tl.max(parts)
        row, lse = raw, peak + tl.log(tl.sum(tl.exp(parts - peak)))
    else:
        row, lse = scores_ptr + draw * VOCAB, tl.load(lse_ptr + draw)

    tops = _load_for_ranking(top_ptr + draw * CHUNKS + chunks, chunks < CHUNKS)
    score, token = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
    for rank in range(k):
        chunk = tl.argmax(tops, 0)
        tokens = chunk * CHUNK + tl.arange(0, CHUNK)
        x = _load_for_ranking(row + tokens, tokens < VOCAB)
        # Equal scores are taken in order of their ids, so the last token tells which ones are left.
        x = tl.where((x < score) | ((x == score) & (tokens > token)), x, -float("inf"))
        score, place = tl.max(x, 0, return_indices=True)
        token = chunk * CHUNK + place
        tops = tl.where(chunks == chunk, tl.max(tl.where(tokens == token, -float("inf"), x)), tops)
        tl.store(tokens_ptr + draw * k + rank, token)
        tl.store(logprobs_ptr + draw * k + rank, logprob(raw, token, lse))
        tl.store(best_ptr + draw * k + rank, tl.load(row + token).to(tl.float32))


def top_k(logits: Logits, out: TopK) -> None:
    (draws, k), raw = out.tokens.shape, logits.raw
    chunks = triton.cdiv(raw.shape[1], CHUNK)
    top = torch.empty(draws, chunks, dtype=torch.float32, device=raw.device)
    lse = torch.empty_like(top) if logits.lse is None else logits.lse
    inputs, shape = (raw, logits.rows, logits.processed, top, lse), (raw.stride(0), raw.shape[1], CHUNK)
    chunk_kernel[draws, triton.cdiv(chunks, CHUNKS_PER_PROGRAM)](*inputs, *shape, CHUNKS_PER_PROGRAM)
    if k <= MOST_SELECTED:
        select_kernel[(draws,)](*inputs, out.tokens, out.logprobs, out.scores, k, *shape, num_warps=2)
    else:
        reference.top_k(replace(logits, lse=lse.logsumexp(1)) if logits.lse is None else logits, out)
