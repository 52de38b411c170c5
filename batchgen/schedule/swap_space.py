"""The blocks in host memory to which preempted sequences are swapped out."""

from dataclasses import replace

import numpy as np

from batchgen.core.records import Counters
from batchgen.core.step import SchedulerConfig
from batchgen.schedule.allocation import Allocation
from batchgen.schedule.block_pool import FreeList
from batchgen.schedule.block_tables import BlockTables
from batchgen.schedule.groups import NOT_HELD, SequenceGroup, SwappedSequence
from batchgen.schedule.moves import Moves


class SwapSpace:
    """Tracks the free host memory, and queues the copies that swap sequences out and back in."""

    def __init__(self, config: SchedulerConfig, tables: BlockTables, moves: Moves) -> None:
        self.free_blocks = FreeList(range(config.swap_blocks))
        self.free_states = FreeList(range(config.swap_states))
        self._config, self._tables, self._moves = config, tables, moves

    def swap_out(
        self, seqs: list[int], num_computed: np.ndarray, counters: Counters
    ) -> dict[int, SwappedSequence]:
        """Copy some sequences to host memory, and return where each one is there.

        It returns nothing if they do not fit, or if recomputing them would take less time.
        """
        config, num_states = self._config, len(seqs) * self._config.recurrent
        if not len(self.free_blocks) or num_states > len(self.free_states):
            return {}
        sizes = -(-num_computed // config.block_size)
        tables = self._tables.blocks.reshape(config.groups, config.max_seqs, -1)[:, seqs, : sizes.max()]
        tables = tables * (np.arange(sizes.max()) < sizes[:, None])  # [groups, sequences, blocks]
        blocks, index = np.unique(tables[tables > 0], return_inverse=True)
        if len(blocks) > len(self.free_blocks) or not self._is_faster(tables[0], len(blocks), num_states):
            return {}

        host_blocks, host_states = self.free_blocks.take(len(blocks)), self.free_states.take(num_states)
        self._moves.add("out", blocks, host_blocks)
        self._moves.add("out", np.array(seqs[:num_states]), host_states, of_states=True)
        counters.blocks_swapped += len(blocks)
        host_tables = np.full(tables.shape, NOT_HELD)
        host_tables[tables > 0] = host_blocks[index]
        return {
            seq: SwappedSequence(host_tables[:, i, : sizes[i]], int(host_states[i]) if num_states else None)
            for i, seq in enumerate(seqs)
        }

    def swap_in(self, group: SequenceGroup, allocation: Allocation, new: list[int]) -> None:
        """Copy a group's blocks back into the `new` blocks of its allocation, and free its swap space."""
        if allocation.swapped_in:
            host_blocks, entries = np.array(list(allocation.swapped_in.items())).T
            self._moves.add("in", host_blocks, np.array(new)[~entries])
        self.discard(group)

    def discard(self, group: SequenceGroup) -> None:
        """Free a waiting group's swap space, if it has any. Its sequences can then only be recomputed."""
        if swapped := [saved.swapped for saved in group.saved if saved.swapped]:
            blocks = np.concatenate([each.tables.ravel() for each in swapped])
            self.free_blocks.give(np.unique(blocks[blocks != NOT_HELD]))
            self.free_states.give(np.array([each.state for each in swapped if each.state is not None]))
            group.saved = [replace(saved, swapped=None) for saved in group.saved]

    def _is_faster(self, tables: np.ndarray, num_blocks: int, num_states: int) -> bool:
        """Return whether swapping beats recomputing the sequences that have these tables."""
        config = self._config
        # Blocks that other groups use too will probably still be cached, and cost nothing to recompute.
        blocks, mentions = np.unique(tables[tables > 0], return_counts=True)
        to_recompute = np.count_nonzero(self._tables.pool.refs[blocks] == mentions) * config.block_size
        to_swap = num_blocks + num_states * config.state_bytes / max(config.block_bytes, 1)
        return bool(to_swap * config.swap_cost <= to_recompute)
