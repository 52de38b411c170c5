"""Finds full blocks by what they hold, so that rows with a common beginning compute it once."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from batchgen.schedule.arrays import common_length

Key = tuple[int, bytes]  # the serial number of the block before, and this block's tokens
ROOTS = {
    False: 0,
    True: -1,
}  # under LongRoPE, short and long sequences have different keys for the same tokens


class PrefixCache:
    """A trie of blocks.

    Keys are exact, so nothing can collide. A serial number is never used twice, so when a block is
    forgotten its children cannot be reached through whatever the block holds next.
    """

    def __init__(self, blocks: int, block_size: int, enabled: bool) -> None:
        self.depth = np.zeros(blocks, np.int64)  # a block's place in its sequence from 1; 0 if not listed
        self._block_size = block_size
        self._enabled = enabled
        self._entries: dict[Key, tuple[int, int]] = {}  # -> block, serial number
        self._keys: dict[int, Key] = {}
        self._serials = itertools.count(1)
        self._latest: dict[int, int] = {}  # a serial number -> the block after it that was computed last

    def holds(self, blocks: np.ndarray | slice) -> np.ndarray:
        return self.depth[blocks] > 0

    def match(self, tokens: np.ndarray, is_long: bool) -> list[int]:
        """The listed blocks that hold the longest beginning of `tokens`."""
        blocks, serial = [], ROOTS[is_long]
        for content in self._contents(tokens):
            entry = self._entries.get((serial, content))
            if entry is None:
                break
            block, serial = entry
            blocks.append(block)
        return blocks

    def add(self, tokens: np.ndarray, blocks: Sequence[int], is_long: bool) -> None:
        """List the full ones of the blocks that hold `tokens`, unless others already hold the same."""
        serial = ROOTS[is_long]
        for depth, (content, block) in enumerate(zip(self._contents(tokens), blocks, strict=False), 1):
            key = serial, content
            if key not in self._entries:
                if block in self._keys:  # under a forgotten parent
                    self._unlist(block)
                self._entries[key] = block, next(self._serials)
                self._keys[block] = key
                self.depth[block] = depth
            serial = self._entries[key][1]

    def forget(self, blocks: np.ndarray) -> None:
        for block in np.unique(blocks[self.holds(blocks)]).tolist():
            self._unlist(block)
        self.depth[blocks] = 0

    def note_computed(self, blocks: np.ndarray) -> None:
        self._latest.update((self._keys[block][0], block) for block in blocks[self.holds(blocks)].tolist())

    def nearest(self, before: np.ndarray, tokens: np.ndarray, is_long: bool) -> tuple[int, int]:
        """A computed block that follows the table `before`, and with how many of `tokens` it begins."""
        if len(before) and not self.depth[before[-1]]:
            return 0, 0
        serial = self._entries[self._keys[before[-1]]][1] if len(before) else ROOTS[is_long]
        if (block := self._latest.get(serial)) is None:
            return 0, 0
        return block, common_length(np.frombuffer(self._keys[block][1], np.int32), tokens)

    def _unlist(self, block: int) -> None:
        key = self._keys.pop(block)
        del self._entries[key]
        if self._latest.get(key[0]) == block:
            del self._latest[key[0]]

    def _contents(self, tokens: np.ndarray) -> Iterator[bytes]:
        data = tokens.astype(np.int32, copy=False).tobytes() if self._enabled else b""
        size = 4 * self._block_size
        return (data[end - size : end] for end in range(size, len(data) + 1, size))
