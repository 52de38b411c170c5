"""The block tables of sliding-window layers, which hold only the blocks that the window still covers."""

import numpy as np

from batchgen.core.step import SchedulerConfig
from batchgen.schedule.block_tables import BlockTables
from batchgen.schedule.prefix_cache import PrefixCache


class SlidingWindows:
    """Allocates and frees the blocks of every KV cache group but the first. Without those it does nothing.

    All groups take their blocks from the one pool, so whatever a window frees can hold any layer's keys.
    """

    def __init__(self, config: SchedulerConfig, tables: BlockTables, prefixes: PrefixCache) -> None:
        self._config, self._tables, self._prefixes = config, tables, prefixes
        self._groups = range(1, config.groups)
        self.reach = -(
            -(config.window - 1) // config.block_size
        )  # the blocks before its own that a query sees
        # A prompt gets only this many blocks at admission, and the rest as its window moves on.
        self.initial_blocks = self.reach + 2

    @property
    def capacity(self) -> int:
        """The tokens of the longest sequence for which an empty pool is sure to have room."""
        config = self._config
        windows = config.window_groups * (self.reach + self.initial_blocks)
        return max(config.blocks // config.groups, config.blocks - windows) * config.block_size

    def blocks_in_all_groups(self, blocks: np.ndarray | float) -> np.ndarray | float:
        """Return how many blocks a decoding sequence holds in all, if the first group has this many."""
        if not self._groups:
            return blocks
        return blocks + len(self._groups) * np.minimum(blocks, self.reach + 1)

    def start(self, num_blocks: int) -> int:
        """Return the index of the first block that is still needed after this many full blocks."""
        return max(num_blocks - self.reach, 0)

    def slide(self, num_computed: np.ndarray) -> None:
        """Free the blocks that no later query will see. `num_computed` is [max_seqs]."""
        tables, first_row = self._tables, self._config.max_seqs
        start = np.tile(num_computed // self._config.block_size - self.reach, len(self._groups))
        start = np.minimum(start, tables.count[first_row:])
        if len(moved := np.flatnonzero(start > tables.start[first_row:])):
            tables.release_before(first_row + moved, start[moved])

    def extend(self, seq: int, end: int, nodes: list[int]) -> int:
        """Give a prompt blocks up to position `end`, as far as the pool allows, and return how far that is.

        The new blocks enter the prefix cache under the prompt's `nodes`.
        """
        if not self._groups:
            return end
        tables, size, rows = self._tables, self._config.block_size, self._rows(seq)
        held = int(tables.count[rows[0]])
        count = min(-(-end // size) - held, tables.pool.available // len(rows))
        if count > 0:
            indices = np.tile(np.arange(held, held + count), len(rows))
            tables.write(rows.repeat(count), indices, tables.pool.take(len(indices)))
            tables.count[rows] += count
            self.cache_blocks(seq, nodes, first=held)
        return min(end, int(tables.count[rows[0]]) * size)

    def share(self, parent: int, child: int, num_blocks: int) -> None:
        """Give a child with empty tables the window that its parent has after `num_blocks` blocks."""
        tables, indices = self._tables, np.arange(self.start(num_blocks), num_blocks)
        for source, target in zip(self._rows(parent), self._rows(child), strict=True):
            tables.pool.share(blocks := tables.blocks[source, indices])
            tables.write(np.full_like(indices, target), indices, blocks)
            tables.start[target], tables.count[target] = self.start(num_blocks), num_blocks

    def cache_blocks(self, seq: int, nodes: list[int], first: int = 0) -> None:
        """Add a sequence's blocks from index `first` on to the prefix cache, under its tokens' nodes."""
        for group, row in zip(self._groups, self._rows(seq), strict=True):
            start = max(first, int(self._tables.start[row]))
            self.cache_table(group, self._tables.of(row)[start:].tolist(), nodes, start)

    def cache_table(self, group: int, blocks: list[int], nodes: list[int], first: int = 0) -> None:
        """Add one group's blocks, of which the first has index `first` in its table, to the prefix cache."""
        for index, block in zip(range(first, len(nodes)), blocks, strict=False):
            if block:
                self._prefixes.add_window_block(nodes[index], group, block, index + 1)

    def cached_tables(self, nodes: list[int]) -> list[list[int]]:
        """Return each group's table for a cached prefix. A block that is not cached is 0."""
        start = self.start(len(nodes))
        return [
            [0] * start + [self._prefixes.window_block(node, group) for node in nodes[start:]]
            for group in self._groups
        ]

    def last_missing(self, nodes: list[int], num_blocks: int) -> int | None:
        """Return the index of the last block that the window after `num_blocks` blocks lacks in the cache."""
        for index in reversed(range(self.start(num_blocks), num_blocks)):
            if not all(self._prefixes.window_block(nodes[index], group) for group in self._groups):
                return index
        return None

    def _rows(self, seq: int) -> np.ndarray:
        return self._tables.rows(np.array([seq]))[1:]
