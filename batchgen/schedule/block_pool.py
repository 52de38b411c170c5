"""The pool of KV blocks, with their reference counts."""

import numpy as np

from batchgen.schedule.prefix_cache import PrefixCache


class FreeList:
    """A stack of free ids. The last one freed is taken first, so unused memory stays untouched."""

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
    """Hands out block ids, and counts the block tables that refer to each.

    A block that no table refers to is free, unless it is in the prefix cache. Then it keeps its contents
    until the free blocks run out, and the least recently used ones are evicted.
    """

    def __init__(self, blocks: int, prefixes: PrefixCache) -> None:
        self.size = blocks
        self.used = 0  # the blocks that have a reference
        self.refs = np.zeros(blocks + 1, np.intp)
        self._prefixes = prefixes
        self._free = FreeList(range(1, blocks + 1))
        self._released_at = np.zeros(blocks + 1, np.int64)
        self._clock = 0

    @property
    def available(self) -> int:
        """The number of blocks that are free or can be evicted."""
        return self.size - self.used

    def count_unused(self, blocks: np.ndarray | list[int]) -> int:
        """Return how many distinct blocks among these have no reference."""
        if not len(blocks):
            return 0
        blocks = np.asarray(blocks)
        return len(set(blocks[self.refs[blocks] == 0].tolist()))

    def take(self, count: int) -> np.ndarray:
        """Return `count` blocks, each with one reference."""
        if count > len(self._free):
            # Finding them takes a pass over the pool, so a large pool evicts a few more than it has to.
            self._evict(max(count - len(self._free), self.size // 256))
        blocks = self._free.take(count)
        self.refs[blocks] = 1
        self.used += count
        return blocks

    def share(self, blocks: np.ndarray) -> None:
        """Add a reference to each block, once for each time it is listed. It must be in use or cached."""
        self.used += self.count_unused(blocks)
        np.add.at(self.refs, blocks, 1)

    def release(self, blocks: np.ndarray) -> None:
        """Drop a reference to each block, once for each time it is listed."""
        np.subtract.at(self.refs, blocks, 1)
        unused = np.unique(blocks[self.refs[blocks] == 0])
        self.used -= len(unused)
        self._clock += 1
        self._released_at[unused] = self._clock
        self._free.give(unused[~self._prefixes.holds(unused)])

    def trim(self, count: int) -> None:
        """Evict cached blocks until about `count` of them are left without a reference."""
        if (excess := self.available - len(self._free) - count) > count // 4:  # to make the pass worthwhile
            self._evict(excess)

    def _evict(self, count: int) -> None:
        """Free the least recently used cached blocks. Among equals, those later in a sequence go first."""
        unused = np.flatnonzero((self.refs == 0) & self._prefixes.holds(slice(None)))
        count = min(count, len(unused))
        rank = (self._released_at[unused] << 24) - self._prefixes.depth[unused]
        evicted = unused[np.argpartition(rank, count - 1)[:count]]
        self._prefixes.remove(evicted)
        self._free.give(evicted)
