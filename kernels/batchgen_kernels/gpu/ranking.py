"""Top-k in one read of the logits: a row's k best tokens lie in the k chunks with the largest maxima."""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK, CHUNKS_A_PROGRAM = 128, 32


@triton.jit
def chunk_kernel(
    logits_ptr,
    top_ptr,
    lse_ptr,
    ROW_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
):
    CHUNKS: tl.constexpr = triton.cdiv(VOCAB, CHUNK)
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    x = tl.load(logits_ptr + row * ROW_STRIDE + token, token < VOCAB, -float("inf")).to(tl.float32)
    top = tl.max(x, 1)
    base = tl.maximum(top, -1e30)  # a chunk may be masked whole
    tl.store(top_ptr + row * CHUNKS + chunk, top, chunk < CHUNKS)
    tl.store(
        lse_ptr + row * CHUNKS + chunk, base + tl.log(tl.sum(tl.exp(x - base[:, None]), 1)), chunk < CHUNKS
    )


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, CHUNK)
    top, lse = (torch.empty(rows, chunks, dtype=torch.float32, device=logits.device) for _ in range(2))
    chunk_kernel[rows, triton.cdiv(chunks, CHUNKS_A_PROGRAM)](
        logits, top, lse, logits.stride(0), vocab, CHUNK, CHUNKS_A_PROGRAM
    )
    if 8 * k > chunks:  # too little would be left out to pay for the indexes
        values, ids = logits.topk(k)
        return values.float(), ids, lse.logsumexp(1)

    # A short last chunk does not fit in the grid of candidates, so it is always added to them.
    whole = vocab // CHUNK
    best = top[:, :whole].topk(k, sorted=False).indices
    candidates = (best[:, :, None] * CHUNK + torch.arange(CHUNK, device=logits.device)).flatten(1)
    if whole < chunks:
        last = torch.arange(whole * CHUNK, vocab, device=logits.device)
        candidates = torch.cat([candidates, last.expand(rows, -1)], dim=1)
    values, places = logits.gather(1, candidates).topk(k)
    return values.float(), candidates.gather(1, places), lse.logsumexp(1)
