"""Block tables: for each sequence, the ids of the blocks that hold its keys and values, in order."""

import numpy as np

from batchgen.core.step import SchedulerConfig
from batchgen.schedule.arrays import columns, ranks
from batchgen.schedule.block_pool import BlockPool
from batchgen.schedule.moves import Moves


class BlockTables:
    """All block tables, as the rows of one array. Every entry holds one reference in the pool.

    Row i is the table of sequence i. A model with sliding windows has `max_seqs` more rows for each further
    KV cache group, and a method that takes sequences acts on all of their rows.
    """

    def __init__(self, config: SchedulerConfig, pool: BlockPool, moves: Moves) -> None:
        rows = config.groups * config.max_seqs
        self.pool, self.block_size = pool, config.block_size
        self.blocks = np.zeros((rows, config.table_width), np.int32)  # 0 outside a row's [start, count)
        self.count = np.zeros(rows, np.intp)
        self.start = np.zeros(rows, np.intp)  # the entries that a sliding window has left behind
        self._groups, self._first_rows = config.groups, np.arange(0, rows, config.max_seqs)
        self._moves = moves
        self._changed: list[np.ndarray] = []  # indices into the flattened array, for the device

    def of(self, row: int) -> np.ndarray:
        return self.blocks[row, : self.count[row]]

    def rows(self, seqs: np.ndarray) -> np.ndarray:
        """Return the rows of some sequences, [sequences * groups]. Those of one sequence are adjacent."""
        return seqs if self._groups == 1 else (seqs[:, None] + self._first_rows).ravel()

    def slots(self, seqs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the slot of each position of each sequence, [groups, positions]."""
        index, offset = np.divmod(positions, self.block_size)
        return self.blocks[self._first_rows[:, None] + seqs, index] * self.block_size + offset

    def assign(self, seqs: np.ndarray, tables: list[list[int]]) -> None:
        """Fill the empty tables of some sequences. The caller has taken the references."""
        rows = self.rows(seqs)
        self.count[rows] = counts = np.array([len(table) for table in tables])
        if self._groups > 1:
            self.start[rows] = [table.count(0) for table in tables]
        self.write(rows.repeat(counts), ranks(counts), [block for table in tables for block in table])

    def make_writable(self, seqs: np.ndarray, first: np.ndarray, end: np.ndarray) -> bool:
        """Give each sequence blocks of its own for positions [first, end), or return False and do nothing."""
        rows, first, end = self.rows(seqs), first.repeat(self._groups), end.repeat(self._groups)
        count = self.count[rows]
        missing = np.maximum(-(-end // self.block_size) - count, 0)

        # This is copy-on-write. Only a sequence's last, partly filled block can be both shared and written
        # to, and then all sequences that share it are in `seqs`. The first keeps it, and the others copy it.
        index = first // self.block_size
        partial = np.flatnonzero(index < count)
        held = self.blocks[rows[partial], index[partial]]
        copying = self.pool.refs[held] > 1
        if copying.any():
            copying[np.unique(held, return_index=True)[1]] = False
        sources, copiers = held[copying], partial[copying]

        needed = len(copiers) + int(missing.sum())
        if needed > self.pool.available:
            return False
        new = self.pool.take(needed)
        self.pool.release(sources)
        self._moves.add("copy", sources, new[: len(sources)], first[copiers] % self.block_size)
        self.write(
            np.concatenate([rows[copiers], rows.repeat(missing)]),
            np.concatenate([index[copiers], count.repeat(missing) + ranks(missing)]),
            new,
        )
        self.count[rows] += missing
        return True

    def fork(self, parents: np.ndarray, children: np.ndarray) -> None:
        """Make each child's table a copy of its parent's. The blocks themselves are shared."""
        parents, children = self.rows(parents), self.rows(children)
        width = max(self.count[parents].max(), self.count[children].max())
        new, old = self.blocks[parents, :width], self.blocks[children, :width]
        child, index = np.nonzero(new != old)
        gained, lost = new[child, index], old[child, index]
        self.pool.share(gained[gained > 0])
        self.pool.release(lost[lost > 0])
        self.write(children[child], index, gained)
        self.count[children], self.start[children] = self.count[parents], self.start[parents]

    def fork_in_place(
        self, parents: np.ndarray, children: np.ndarray, first: np.ndarray, end: np.ndarray
    ) -> None:
        """Give each child its parent's keys at positions [first, end), but keep the child's last block.

        Overlap scheduling needs this, since the next step already has a slot in that block for position
        `end`. The parent's filled slots are copied into it, and the full blocks before it are shared.
        """
        parents, children = self.rows(parents), self.rows(children)
        first, end = first.repeat(self._groups), end.repeat(self._groups)
        width, start, last = self.blocks.shape[1], first // self.block_size, end // self.block_size
        flat, counts = self.blocks.ravel(), last - start
        offsets = ranks(counts)
        entries = (children * width + start).repeat(counts) + offsets
        gained, lost = flat[(parents * width + start).repeat(counts) + offsets], flat[entries]
        differs = np.flatnonzero(gained != lost)
        self.pool.share(gained[differs])
        self.pool.release(lost[differs])
        flat[entries[differs]] = gained[differs]
        self._changed.append(entries[differs])

        filled = end - last * self.block_size
        parents, children, last, filled = (each[filled > 0] for each in (parents, children, last, filled))
        self._moves.add("copy", flat[parents * width + last], flat[children * width + last], filled)

    def common_blocks(
        self, left: np.ndarray, right: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        """Return how many leading blocks each pair of sequences shares, which is known to be in [low, high].

        It is a binary search for all pairs at once. Tables that agree on a block agree on all before it.
        """
        while (low < high).any():
            middle = (low + high + 1) // 2
            same = self.blocks[left, middle - 1] == self.blocks[right, middle - 1]
            low, high = np.where(same, middle, low), np.where(same, high, np.maximum(middle - 1, low))
        return low

    def clear(self, seqs: np.ndarray) -> None:
        """Release all blocks of some sequences."""
        rows = self.rows(seqs)
        self.release_before(rows, self.count[rows])
        self.start[rows] = self.count[rows] = 0

    def release_before(self, rows: np.ndarray, end: np.ndarray) -> None:
        """Release the entries of each row that lie before its index in `end`."""
        counts = end - self.start[rows]
        owners, indices = rows.repeat(counts), self.start[rows].repeat(counts) + ranks(counts)
        self.pool.release(self.blocks[owners, indices])
        self.start[rows] = end
        if self._groups > 1:  # A kernel may load a few masked keys before a window, so the device is told.
            self.write(owners, indices, 0)
        else:
            self.blocks[owners, indices] = 0

    def write(self, rows: np.ndarray, indices: np.ndarray, blocks: np.ndarray | list[int] | int) -> None:
        """Set some entries, and note them for the device. The caller updates the reference counts."""
        self.blocks[rows, indices] = blocks
        self._changed.append(rows * self.blocks.shape[1] + indices)

    def flush(self) -> np.ndarray:
        """Return the entries that were written since the last call, as `Step.table_changes`."""
        entries, self._changed = np.concatenate([np.zeros(0, np.intp), *self._changed]), []
        return columns(entries, self.blocks.ravel()[entries])
