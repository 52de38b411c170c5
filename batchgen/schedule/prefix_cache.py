"""The prefix cache: it finds full blocks by their tokens, so that a common prefix is computed once."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from batchgen.schedule.arrays import common_length

Key = tuple[int, bytes]  # the node of the block before, and this block's tokens
# LongRoPE gives short and long sequences different keys for the same tokens, so each has its own root.
ROOTS = {False: 0, True: -1}


class PrefixCache:
    """A trie in which each node is one block.

    Keys hold the tokens themselves and not a hash, so nothing can collide. A node's number is never used
    again, so the children of an evicted block cannot be reached through whatever the block holds next.
    """

    def __init__(self, blocks: int, block_size: int, enabled: bool) -> None:
        self.depth = np.zeros(blocks, np.int64)  # a block's index in its table plus 1, or 0 if not cached
        self._block_size = block_size
        self._enabled = enabled
        self._entries: dict[Key, tuple[int, int]] = {}  # the block and the node for each key
        self._keys: dict[int, Key] = {}  # the key of each cached block
        self._new_nodes = itertools.count(1)
        self._latest_child: dict[int, int] = {}  # for each node, the block after it that was computed last

    def holds(self, blocks: np.ndarray | slice) -> np.ndarray:
        return self.depth[blocks] > 0

    def match(self, tokens: np.ndarray, is_long: bool) -> list[int]:
        """Return the cached blocks that hold the longest prefix of `tokens`."""
        blocks, node = [], ROOTS[is_long]
        for content in self._contents(tokens):
            entry = self._entries.get((node, content))
            if entry is None:
                break
            block, node = entry
            blocks.append(block)
        return blocks

    def add(self, tokens: np.ndarray, blocks: Sequence[int], is_long: bool) -> list[int]:
        """Cache the full blocks that hold `tokens`, unless others hold the same, and return their nodes."""
        nodes, node = [], ROOTS[is_long]
        for depth, (content, block) in enumerate(zip(self._contents(tokens), blocks, strict=False), 1):
            node = (self._entries.get((node, content)) or self._insert((node, content), block, depth))[1]
            nodes.append(node)
        return nodes

    def remove(self, blocks: np.ndarray) -> None:
        for block in np.unique(blocks[self.holds(blocks)]).tolist():
            self._delete(block)
        self.depth[blocks] = 0

    def node_of(self, block: int) -> int:
        return self._entries[self._keys[block]][1]

    def add_window_block(self, node: int, group: int, block: int, depth: int) -> None:
        """Cache the block that holds a node's tokens in a sliding-window group, as a leaf under that node."""
        if (key := (node, bytes([group]))) not in self._entries:
            self._insert(key, block, depth)

    def window_block(self, node: int, group: int) -> int:
        """Return the block that `add_window_block` cached, or 0 if there is none."""
        return self._entries.get((node, bytes([group])), (0, 0))[0]

    def note_computed(self, blocks: np.ndarray) -> None:
        """Record that these blocks have been computed, so that `partial_match` may return them."""
        cached = blocks[self.holds(blocks)].tolist()
        self._latest_child.update((self._keys[block][0], block) for block in cached)

    def partial_match(self, table: np.ndarray, tokens: np.ndarray, is_long: bool) -> tuple[int, int]:
        """Return a computed block that follows `table`, and how many of `tokens` it begins with."""
        if len(table) and not self.depth[table[-1]]:
            return 0, 0
        block = self._latest_child.get(self.node_of(table[-1]) if len(table) else ROOTS[is_long])
        if block is None:
            return 0, 0
        return block, common_length(np.frombuffer(self._keys[block][1], np.int32), tokens)

    def _insert(self, key: Key, block: int, depth: int) -> tuple[int, int]:
        if block in self._keys:  # It was cached under a parent that has since been evicted.
            self._delete(block)
        self._entries[key] = entry = block, next(self._new_nodes)
        self._keys[block], self.depth[block] = key, depth
        return entry

    def _delete(self, block: int) -> None:
        key = self._keys.pop(block)
        del self._entries[key]
        if self._latest_child.get(key[0]) == block:
            del self._latest_child[key[0]]

    def _contents(self, tokens: np.ndarray) -> Iterator[bytes]:
        data = tokens.astype(np.int32, copy=False).tobytes() if self._enabled else b""
        size = 4 * self._block_size
        return (data[end - size : end] for end in range(size, len(data) + 1, size))
