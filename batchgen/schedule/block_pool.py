"""The pool of KV blocks, with reference counts."""

import numpy as np

from batchgen.schedule.prefix_cache import PrefixCache


class FreeList:
    """A stack of ids. The last one freed is used first, so untouched memory stays untouched."""

    def __init__(self, ids: range) -> None:
        self._ids = np.array(ids[::-1], np.intp)
        self._count = len(ids)

    def __len__(self) -> int:
        return self._count

    def take(self, count: int) -> np.ndarray:
        assert count <= self._count
        self._count -= count
        return self._ids[self._count : self._count + count][::-1].copy()

    def give(self, ids: np.ndarray) -> None:
        self._ids[self._count : self._count + len(ids)] = ids
        self._count += len(ids)


class BlockPool:
    """A block is used (some table names it), idle (unused, but still in the prefix index) or free."""

    def __init__(self, blocks: int, block_size: int, prefix_sharing: bool) -> None:
        self.size = blocks
        self.used = 0
        self.refs = np.zeros(blocks + 1, np.intp)
        self.prefixes = PrefixCache(blocks + 1, block_size, prefix_sharing)
        self._free = FreeList(range(1, blocks + 1))
        self._released_at = np.zeros(blocks + 1, np.int64)
        self._clock = 0

    @property
    def available(self) -> int:
        return self.size - self.used

    def count_idle(self, blocks: np.ndarray | list[int]) -> int:
        """Return how many distinct blocks among these no table names."""
        if not len(blocks):
            return 0
        blocks = np.asarray(blocks)
        return len(set(blocks[self.refs[blocks] == 0].tolist()))

    def take(self, count: int) -> np.ndarray:
        if count > len(self._free):
            self._evict(count - len(self._free))
        blocks = self._free.take(count)
        self.refs[blocks] = 1
        self.used += count
        return blocks

    def share(self, blocks: np.ndarray) -> None:
        """Add a reference for each mention of a used or idle block."""
        self.used += self.count_idle(blocks)
        np.add.at(self.refs, blocks, 1)

    def release(self, blocks: np.ndarray) -> None:
        """Drop a reference for each mention."""
        np.subtract.at(self.refs, blocks, 1)
        unused = np.unique(blocks[self.refs[blocks] == 0])
        self.used -= len(unused)
        self._clock += 1
        self._released_at[unused] = self._clock
        self._free.give(unused[~self.prefixes.holds(unused)])

    def _evict(self, count: int) -> None:
        """Free the idle blocks that were released longest ago, the ends of sequences first."""
        idle = np.flatnonzero((self.refs == 0) & self.prefixes.holds(slice(None)))
        # Finding them is a pass over the pool, so a large pool gives up a few more than were asked for.
        count = min(max(count, self.size // 256), len(idle))
        rank = (self._released_at[idle] << 24) - self.prefixes.depth[idle]
        evicted = idle[np.argpartition(rank, count - 1)[:count]]
        self.prefixes.forget(evicted)
        self._free.give(evicted)
