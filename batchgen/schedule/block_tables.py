"""Block tables: for each sequence, the blocks that hold its keys and values, in order."""

from typing import Literal

import numpy as np

from batchgen.core.step import Move, SchedulerConfig
from batchgen.schedule.arrays import columns, ranks
from batchgen.schedule.block_pool import BlockPool


class BlockTables:
    """Every entry holds one reference in the pool. Changes and copies are noted for the device."""

    def __init__(self, config: SchedulerConfig, pool: BlockPool) -> None:
        self.pool = pool
        self.block_size = config.block_size
        self.blocks = np.zeros((config.max_seqs, config.table_width), np.int32)  # 0 past a sequence's count
        self.count = np.zeros(config.max_seqs, np.intp)
        self._changed: list[np.ndarray] = []  # places in the flattened table
        self._moves: list[Move] = []

    def of(self, seq: int) -> np.ndarray:
        return self.blocks[seq, : self.count[seq]]

    def assign(self, seqs: np.ndarray, tables: list[list[int]]) -> None:
        """Fill the empty tables of some sequences. The caller has taken the references."""
        self.count[seqs] = counts = np.array([len(table) for table in tables])
        owners, places = seqs.repeat(counts), ranks(counts)
        self.blocks[owners, places] = [block for table in tables for block in table]
        self._note(owners, places)

    def fork(self, parents: np.ndarray, children: np.ndarray) -> None:
        """Make each child's table its parent's. Nothing is copied until one of them writes."""
        width = max(self.count[parents].max(), self.count[children].max())
        new, old = self.blocks[parents, :width], self.blocks[children, :width]
        child, place = np.nonzero(new != old)
        gained, lost = new[child, place], old[child, place]
        self.pool.share(gained[gained > 0])
        self.pool.release(lost[lost > 0])
        self.blocks[children[child], place] = gained
        self.count[children] = self.count[parents]
        self._note(children[child], place)

    def fork_in_place(
        self, parents: np.ndarray, children: np.ndarray, first: np.ndarray, end: np.ndarray
    ) -> None:
        """Give each child its parent's keys at positions [first, end), and leave it its own last block.

        That block is the one that position `end` will be written to. The parent's filled slots are copied
        into it, and the full blocks are shared.
        """
        width, start, last = self.blocks.shape[1], first // self.block_size, end // self.block_size
        flat, counts = self.blocks.ravel(), last - start
        offsets = ranks(counts)
        places = (children * width + start).repeat(counts) + offsets
        gained, lost = flat[(parents * width + start).repeat(counts) + offsets], flat[places]
        differs = np.flatnonzero(gained != lost)
        self.pool.share(gained[differs])
        self.pool.release(lost[differs])
        flat[places[differs]] = gained[differs]
        self._changed.append(places[differs])

        filled = end - last * self.block_size
        parents, children, last, filled = (each[filled > 0] for each in (parents, children, last, filled))
        self.move("copy", flat[parents * width + last], flat[children * width + last], filled)

    def common_blocks(
        self, left: np.ndarray, right: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        """Return how many first blocks each pair of sequences shares, which is known to be in [low, high].

        It is a binary search for all pairs at once. Tables that agree on a block agree on all before it.
        """
        while (low < high).any():
            middle = (low + high + 1) // 2
            same = self.blocks[left, middle - 1] == self.blocks[right, middle - 1]
            low, high = np.where(same, middle, low), np.where(same, high, np.maximum(middle - 1, low))
        return low

    def clear(self, seqs: np.ndarray) -> None:
        counts = self.count[seqs]
        entries = seqs.repeat(counts), ranks(counts)
        self.pool.release(self.blocks[entries])
        self.blocks[entries] = 0
        self.count[seqs] = 0

    def make_writable(self, seqs: np.ndarray, first: np.ndarray, end: np.ndarray) -> bool:
        """Give each sequence blocks of its own for positions [first, end), or do nothing if there are too few."""
        count = self.count[seqs]
        missing = np.maximum(-(-end // self.block_size) - count, 0)

        # Copy on write. Only a sequence's partly filled block can be both shared and written to, and then
        # all of its holders are here. The first keeps it.
        place = first // self.block_size
        partial = np.flatnonzero(place < count)
        held = self.blocks[seqs[partial], place[partial]]
        copying = self.pool.refs[held] > 1
        if copying.any():
            copying[np.unique(held, return_index=True)[1]] = False
        sources, copiers = held[copying], partial[copying]

        needed = len(copiers) + int(missing.sum())
        if needed > self.pool.available:
            return False
        fresh = self.pool.take(needed)
        self.pool.release(sources)
        self.move("copy", sources, fresh[: len(sources)], first[copiers] % self.block_size)
        owners = np.concatenate([seqs[copiers], seqs.repeat(missing)])
        places = np.concatenate([place[copiers], count.repeat(missing) + ranks(missing)])
        self.blocks[owners, places] = fresh
        self.count[seqs] += missing
        self._note(owners, places)
        return True

    def slots(self, seqs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        place, offset = np.divmod(positions, self.block_size)
        return self.blocks[seqs, place] * self.block_size + offset

    def move(
        self,
        kind: Literal["copy", "out", "in"],
        sources: np.ndarray,
        targets: np.ndarray,
        filled: np.ndarray | None = None,
    ) -> None:
        if len(sources):
            self._moves.append(Move(kind, columns(sources, targets), filled))

    def flush(self) -> tuple[tuple[Move, ...], np.ndarray]:
        """The moves and the changed entries since the last call."""
        places = np.concatenate([np.zeros(0, np.intp), *self._changed])
        moves, self._moves, self._changed = tuple(self._moves), [], []
        return moves, columns(places, self.blocks.ravel()[places])

    def _note(self, seqs: np.ndarray, places: np.ndarray) -> None:
        self._changed.append(seqs * self.blocks.shape[1] + places)
