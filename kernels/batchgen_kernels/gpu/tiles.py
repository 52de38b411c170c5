"""The shapes in which the attention kernel works, fitted to the model and to the card."""

from dataclasses import dataclass, replace
from functools import cache

import torch
import triton


@dataclass(frozen=True)
class Card:
    processors: int
    shared_memory: int  # bytes that one program may use


@dataclass(frozen=True)
class Tile:
    rows: int  # a span's queries, times the heads that share a KV head
    keys: int
    warps: int
    stages: int  # tiles of keys in flight
    programs: int  # for each processor


# The fastest on an H100 for heads of 128 in bfloat16. Compute bounds the wide tile, memory the narrow.
WIDE, NARROW = Tile(64, 64, 4, 3, 2), Tile(16, 32, 1, 5, 6)


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # the interpreter
        return Card(1, 2**30)
    properties = triton.runtime.driver.active.utils.get_device_properties(device.index)
    return Card(properties["multiprocessor_count"], properties["max_shared_mem"])


def rows_for(tile: Tile, group: int) -> int:
    return max(tile.rows, triton.next_power_of_2(group))


def padded_dim(dim: int) -> int:
    return max(triton.next_power_of_2(dim), 16)  # what tl.dot can take


@cache
def fit_tile(wide: bool, group: int, dim: int, itemsize: int, card: Card) -> Tile:
    """Larger heads and types get fewer keys at a time, and then fewer stages, until the tile fits."""
    tile = WIDE if wide else NARROW
    row_bytes, rows = padded_dim(dim) * itemsize, rows_for(tile, group)
    # The results so far live in registers, and more than 64 of them for each thread would spill.
    warps = min(max(tile.warps, rows * padded_dim(dim) // (32 * 64)), 8)
    tile = replace(tile, rows=rows, warps=warps, keys=max(min(tile.keys, tile.keys * 256 // row_bytes), 16))
    while tile.stages > 1 and (rows + 2 * tile.stages * tile.keys) * row_bytes > card.shared_memory:
        tile = replace(tile, stages=tile.stages - 1)
    return tile
