"""Paged attention, computed one span at a time.

Attention over two ranges of keys is the mean of the attention over each range, weighted by the sum of that
range's exponentiated scores. A query's keys can therefore be taken in parts, and a prefix that many queries
share can be read once for all of them.
"""

import torch
from torch import Tensor

from batchgen_kernels.interface import AttentionMetadata, PagedKV, SpanShape


def span_shape(group: int) -> SpanShape:
    return SpanShape(wide=256, narrow=1, min_shared=32)


def attend(
    queries: Tensor, cache: PagedKV, batch: AttentionMetadata, scale: float, window: int, softcap: float,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return the attention of queries [tokens, heads, dim], with the heads flattened.

    `SPAN_FIELDS` in interface.py describes the eight numbers of a span.
    """
    tokens, heads, _ = queries.shape
    _, kv_heads, block_size, dim = cache.values.shape
    output = queries.new_zeros(tokens, heads, dim)
    for launch in batch.launches:
        for span in launch.spans[: int(launch.count)].tolist():
            query, count, table, start, end, source, target, more = span
            if window:  # The blocks before the window may have been freed.
                start = min(max(start, int(batch.positions[query : query + count].min()) + 1 - window), end)
            key = torch.arange(start, end, device=queries.device)
            block, offset = batch.tables[table, key // block_size], key % block_size
            keys, values = (
                plane[block, :, offset].float().repeat_interleave(heads // kv_heads, dim=1) for plane in cache
            )

            scores = torch.einsum("qhd,khd->qhk", queries[query : query + count].float(), keys) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            behind = batch.positions[query : query + count, None, None] - key
            ahead = key > batch.last_seen[query : query + count, None, None]
            hidden = ahead | (behind >= window) if window else ahead
            scores = scores.masked_fill(hidden, -torch.inf)

            earlier = [slice(row, row + count) for row in range(source, source + 1 + more) if source >= 0]
            lse = scores.logsumexp(2)
            for rows in earlier:
                lse = torch.logaddexp(lse, batch.partial_lse[rows])
            if sinks is not None and target < 0:
                lse = torch.logaddexp(lse, sinks)
            # A query that has seen no key yet has weights of 0, where -inf - -inf would be NaN.
            base = lse.masked_fill(lse == -torch.inf, 0)
            result = torch.einsum("qhk,khd->qhd", (scores - base[..., None]).exp(), values)
            for rows in earlier:
                result += (batch.partial_lse[rows] - base).exp()[..., None] * batch.partial[rows, :, :dim]

            if target >= 0:
                batch.partial[target : target + count, :, :dim] = result
                batch.partial_lse[target : target + count] = lse
            else:
                output[query : query + count] = result
    return output.flatten(1)
