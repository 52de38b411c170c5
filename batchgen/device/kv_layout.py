"""Decides which layers share a block of the KV cache.

Ordinarily a block holds its tokens in every layer. A model with sliding windows could then free nothing,
since its other layers need those tokens for ever. So its layers are divided into KV cache groups of equal
size, and a block holds its tokens in the layers of one group. Any group can use any block of the pool.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from batchgen.model.spec import Spec

Shape = tuple[int, int, int]  # of one token in one layer: planes, heads and dimensions

MAX_GROUPS = 12  # Each group adds a block table to every sequence.
LONG_SEQUENCE = 4  # in windows; see `_cost`


class LayerPlace(NamedTuple):
    """Where one layer's keys and values are."""

    group: int
    pool: Shape  # the key of its tensor in `KVLayout.pools`
    number: int  # among the layers of its group in that tensor


@dataclass(frozen=True)
class KVLayout:
    """The tensors of a KV cache, and the place of each layer in them."""

    pools: dict[Shape, int]  # a tensor for each shape, and how many layers of that shape it has room for
    places: dict[int, LayerPlace]  # for each attention layer that stores keys of its own
    # For each group, how many of its layers take the room of one. That is more than 1 only where windowed
    # and full layers differ in size, and the tensor has the shape of the larger ones.
    splits: tuple[int, ...] = (1,)
    window: int = 0  # of every group but the first

    @property
    def groups(self) -> int:
        return len(self.splits)

    @property
    def token_elements(self) -> int:
        """The number of elements that a block has for each of its tokens."""
        return sum(count * math.prod(shape) for shape, count in self.pools.items())


def kv_layout(spec: Spec) -> KVLayout:
    """Return the layout that takes the least memory, which has one group unless windows can free blocks."""
    shapes = {at: each.kv_shape for at, each in enumerate(spec.attention_layers) if each.kv_source is None}
    reach = dict.fromkeys(shapes, 0)  # the most keys that any reader of a layer's cache sees
    for at, each in enumerate(spec.attention_layers):
        owner = at if each.kv_source is None else each.kv_source
        reach[owner] = max(reach[owner], each.window or spec.max_length)
    windowed = {at: shape for at, shape in shapes.items() if reach[at] < spec.max_length}
    full = {at: shape for at, shape in shapes.items() if at not in windowed}

    candidates = [_one_group(shapes)]
    if len(set(windowed.values())) == 1 and len(set(full.values())) <= 1:
        window = max(reach[at] for at in windowed)
        candidates += filter(None, (_grouped(full, windowed, size, window) for size in range(1, len(shapes))))
    return min(candidates, key=_cost)


def _one_group(shapes: dict[int, Shape]) -> KVLayout:
    places, pools = {}, Counter[Shape]()
    for at, shape in shapes.items():
        places[at] = LayerPlace(0, shape, pools[shape])
        pools[shape] += 1
    return KVLayout(dict(pools), places)


def _grouped(full: dict[int, Shape], windowed: dict[int, Shape], size: int, window: int) -> KVLayout | None:
    """Return the layout in which a block has room for `size` of the largest layers, if there is one."""
    window_shape = next(iter(windowed.values()))
    full_shape = next(iter(full.values()), window_shape)
    pool = max(window_shape, full_shape, key=math.prod)
    (full_split, left), (window_split, other_left) = (
        divmod(math.prod(pool), math.prod(shape)) for shape in (full_shape, window_shape)
    )
    if left or other_left or full_shape[0] != window_shape[0] or len(full) > size * full_split:
        return None

    # The first group keeps every block, and the penalties read their token ids from those. Where it has
    # room to spare, it takes windowed layers too.
    spare = size * full_split - len(full) if full_split == window_split else 0
    first, rest = [*full, *list(windowed)[:spare]], list(windowed)[spare:]
    per_group = size * window_split
    groups = 1 + -(-len(rest) // per_group)
    if not 1 < groups <= MAX_GROUPS:
        return None
    places = {at: LayerPlace(0, pool, index) for index, at in enumerate(first)}
    places |= {at: LayerPlace(1 + n // per_group, pool, n % per_group) for n, at in enumerate(rest)}
    return KVLayout({pool: size}, places, (full_split, *[window_split] * (groups - 1)), window)


def _cost(layout: KVLayout) -> float:
    """Return the memory for each token of a sequence inside the window, plus that of a long sequence.

    Smaller groups free more of a long sequence. But a last group that is not full wastes memory in all.
    """
    return layout.token_elements * (layout.groups + 1 + (layout.groups - 1) / LONG_SEQUENCE)
