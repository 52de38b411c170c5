"""Attention in which every token sees all others, for a vision tower. There is no cache and no mask.

That leaves two matrix products with a softmax between them, which can use the full tiles of gemm.py. A task
takes some queries of one head, whose keys and values stay in the second-level cache.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from batchgen_kernels.cpu.gemm import HEIGHT, MAX_SCRATCH, WIDTH
from batchgen_kernels.cpu.launch import Kernel
from batchgen_kernels.cpu.numba_types import Pointer
from batchgen_kernels.cpu.processor import LANES
from batchgen_kernels.cpu.simd import (
    exp,
    lane_numbers,
    largest,
    load,
    maximum,
    scratch,
    splat,
    store,
    store_up_to,
    total,
    where,
)
from batchgen_kernels.cpu.tiles import add_outer, store_tile, zero_tile

TILE = HEIGHT * WIDTH
MAX_TOKENS = MAX_SCRATCH // TILE * WIDTH  # A strip's scores are in scratch memory.
TASK_TOKENS = 8 * HEIGHT


def dense_attention(qkv: Tensor, scale: float) -> Tensor:
    """Map float32 [batch, tokens, 3, heads, dim], contiguous, to [batch * tokens, heads * dim]."""
    batch, tokens, _, heads, dim = qkv.shape
    assert tokens <= MAX_TOKENS and qkv.is_contiguous() and qkv.dtype == torch.float32
    keys, values = qkv[:, :, 1], qkv[:, :, 2]
    if tokens % WIDTH or dim % WIDTH:
        keys = pad(keys, (0, 0, 0, 0, 0, -tokens % WIDTH))
        values = pad(values, (0, -dim % WIDTH, 0, 0, 0, -tokens % WIDTH))
    keys = keys.unflatten(1, (-1, WIDTH)).permute(0, 3, 1, 4, 2).contiguous()  # [.., panels, dim, WIDTH]
    values = values.unflatten(3, (-1, WIDTH)).permute(0, 2, 3, 1, 4).contiguous()  # [.., panels, keys, WIDTH]
    out = qkv.new_empty(batch * tokens, heads * dim)
    _attend(batch * heads * -(-tokens // TASK_TOKENS), out, qkv, keys, values, tokens, heads, dim, scale)
    return out


@Kernel
def _attend(
    task: int, out: Pointer, qkv: Pointer, keys: Pointer, values: Pointer,
    tokens: int, heads: int, dim: int, scale: float,
) -> None:  # fmt: skip
    pair, part = divmod(task, (tokens + TASK_TOKENS - 1) // TASK_TOKENS)
    image, head = divmod(pair, heads)
    panels, width = (tokens + WIDTH - 1) // WIDTH, (dim + WIDTH - 1) // WIDTH * WIDTH
    own_keys, own_values = keys + pair * panels * dim * WIDTH, values + pair * width * panels * WIDTH
    queries, scores = scratch(dim * HEIGHT), scratch(panels * TILE)  # [dim, HEIGHT], [panels, HEIGHT, WIDTH]
    shares, sums = scratch(HEIGHT), scratch(TILE)

    for first in range(part * TASK_TOKENS, min((part + 1) * TASK_TOKENS, tokens), HEIGHT):
        for row in range(HEIGHT):  # The last query fills a strip's spare rows.
            query = qkv + ((image * tokens + min(first + row, tokens - 1)) * 3 * heads + head) * dim
            for at in range(dim):
                queries[at * HEIGHT + row] = query[at] * scale
        for panel in range(panels):
            tile, key = zero_tile(HEIGHT), own_keys + panel * dim * WIDTH
            for at in range(dim):
                left, right = load(key + at * WIDTH), load(key + at * WIDTH + LANES)
                tile = add_outer(tile, queries + at * HEIGHT, 1, left, right)
            store_tile(scores + panel * TILE, tile)

        for row in range(HEIGHT):
            own, peaks, mass = scores + row * WIDTH, splat(-math.inf), splat(0)
            for half in range(0, WIDTH, LANES):  # The last panel may end in padding.
                place, real = own + (panels - 1) * TILE + half, tokens - (panels - 1) * WIDTH - half
                store(place, where(lane_numbers() < real, load(place), -math.inf))
            for at in range(0, panels * TILE, TILE):
                peaks = maximum(peaks, maximum(load(own + at), load(own + at + LANES)))
            peak = largest(peaks)
            for at in range(0, panels * TILE, TILE):
                left, right = exp(load(own + at) - peak), exp(load(own + at + LANES) - peak)
                store(own + at, left)
                store(own + at + LANES, right)
                mass = mass + (left + right)
            shares[row] = 1 / total(mass)

        for column in range(0, dim, WIDTH):
            tile = zero_tile(HEIGHT)
            for panel in range(panels):
                value, weights = own_values + (column * panels + panel * WIDTH) * WIDTH, scores + panel * TILE
                for at in range(WIDTH):
                    left, right = load(value + at * WIDTH), load(value + at * WIDTH + LANES)
                    tile = add_outer(tile, weights + at, WIDTH, left, right)
            store_tile(sums, tile)
            for row in range(min(HEIGHT, tokens - first)):
                target = out + ((image * tokens + first + row) * heads + head) * dim + column
                for half in range(0, WIDTH, LANES):
                    result = load(sums + row * WIDTH + half) * shares[row]
                    store_up_to(target + half, dim - column - half, result)
