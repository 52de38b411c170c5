"""The owner of the KV cache: the block pool, the block tables, the prefix cache and the swap space.

The scheduler asks it to allocate, extend, fork and free sequences. It holds only block ids. The keys and
values are on the device, which learns of each change from the next Step.

Hybrid models also have sliding-window or recurrent layers. What those need is in hybrid/, and a first
reading can skip every line here that mentions `hybrid` or `states`.
"""

from collections.abc import Iterable

import numpy as np

from batchgen.core.records import Counters
from batchgen.core.step import Move, SchedulerConfig
from batchgen.schedule.allocation import Allocation, plan_prefill, plan_swap_in
from batchgen.schedule.block_pool import BlockPool
from batchgen.schedule.block_tables import BlockTables
from batchgen.schedule.groups import SequenceGroup
from batchgen.schedule.hybrid.prefills import HybridPrefills
from batchgen.schedule.hybrid.recurrent_states import RecurrentStates
from batchgen.schedule.hybrid.sliding_windows import SlidingWindows
from batchgen.schedule.moves import Moves
from batchgen.schedule.prefix_cache import PrefixCache
from batchgen.schedule.swap_space import SwapSpace


class KVCacheManager:
    """Allocates, forks and frees the sequences' blocks, for every kind of layer that a model has."""

    def __init__(self, config: SchedulerConfig, prefix_sharing: bool) -> None:
        self.config, self.prefix_sharing = config, prefix_sharing
        self.moves = Moves()
        self.prefixes = PrefixCache(config.blocks + 1, config.block_size, prefix_sharing)
        self.pool = BlockPool(config.blocks, self.prefixes)
        self.tables = BlockTables(config, self.pool, self.moves)
        self.swap_space = SwapSpace(config, self.tables, self.moves)
        self.windows = SlidingWindows(config, self.tables, self.prefixes)
        self.states = RecurrentStates(config, self.moves) if config.recurrent else None
        is_hybrid = config.window_groups or config.recurrent
        self.hybrid = HybridPrefills(config, self.prefixes, self.windows, self.states) if is_hybrid else None
        self.copies_partial_blocks = config.copy_partial_blocks and not is_hybrid

    # Admission

    def plan(self, group: SequenceGroup) -> Allocation:
        """Return the blocks that a waiting group would find in the prefix cache, and those that it lacks."""
        if group.saved and group.saved[0].swapped:
            allocation = plan_swap_in(group, self.prefixes, self.config)
        elif self.hybrid:
            allocation = self.hybrid.plan(group)
        else:
            allocation = plan_prefill(group, self.prefixes, self.config)
        allocation.count_taken(self.pool)
        return allocation

    def must_wait(self, allocation: Allocation) -> bool:
        """Return whether a group should wait until a running one has computed their common prefix."""
        return bool(self.hybrid and self.hybrid.must_wait(allocation))

    def allocate(self, group: SequenceGroup, allocation: Allocation, common_lengths: Iterable[int]) -> None:
        """Take the planned blocks from the pool, and write their ids into the allocation's tables.

        `common_lengths` are the lengths of the prefixes that waiting prompts share with this one.
        """
        if found := allocation.found():
            self.pool.share(np.array(found))  # This comes first, since taking blocks could evict these.
        new = self.pool.take(allocation.num_new).tolist()
        if len(allocation.samples) > 1:  # Preempted sequences may have new blocks in common.
            self.pool.refs[new] = allocation.mentions_of_new()
        allocation.place(new)
        self.swap_space.swap_in(group, allocation, new)

        # The prompt's blocks enter the prefix cache before they are computed, so that other prompts of the
        # same step can share them. That is safe because those prompts are computed later in the step, and a
        # layer stores all of a step's keys before it reads any.
        is_long = group.is_longer_than(self.config.short_length)
        nodes = self.prefixes.add(group.request.prompt, allocation.tables[0], is_long)
        if self.hybrid:
            self.hybrid.allocate(group, allocation, nodes, common_lengths)

    def assign(self, seqs: np.ndarray, allocations: list[Allocation]) -> None:
        """Give newly opened sequences their block tables. `seqs` follows the order of the allocations."""
        self.tables.assign(seqs, [table for each in allocations for table in each.tables])
        if self.hybrid:
            self.hybrid.assign(seqs, allocations)

    # Each step

    def append_slots(self, seqs: np.ndarray, first: np.ndarray, end: np.ndarray) -> bool:
        """Give each decoding sequence slots for positions [first, end), or return False and do nothing."""
        return self.tables.make_writable(seqs, first, end)

    def prefill_slots(self, seq: int, first: int, count: int) -> int:
        """Return how many of a prompt's next `count` tokens have slots. The caller must schedule those.

        Full attention got blocks for the whole prompt at admission, so only a hybrid model can fall short.
        """
        return self.hybrid.prefill_slots(seq, first, count) if self.hybrid and count else count

    def copy_partial_block(self, seq: int, first: int, tokens: np.ndarray, is_long: bool) -> int:
        """Copy the KV of a prefix of `tokens` from a cached block, and return the length of that prefix.

        A shared prefix seldom ends at a block boundary. Its full blocks are shared, and its tail is copied.
        """
        table, index = self.tables.of(seq), first // self.config.block_size
        block, count = self.prefixes.partial_match(table[:index], tokens, is_long)
        if count:
            self.moves.add("copy", np.array([block]), table[index : index + 1], np.array([count]))
        return count

    def note_prefilled(self, seqs: np.ndarray, first: np.ndarray, counts: np.ndarray) -> None:
        """Record the chunks of a step, so that later steps can copy from the blocks that they fill."""
        if self.copies_partial_blocks:
            size = self.config.block_size
            for seq, start, end in zip(seqs, first // size, (first + counts) // size, strict=True):
                self.prefixes.note_computed(self.tables.of(seq)[start:end])

    def slide_windows(self, num_computed: np.ndarray) -> None:
        """Free the blocks that have left the sliding windows. `num_computed` is [max_seqs]."""
        if self.config.window_groups:
            self.windows.slide(num_computed)

    def flush(self) -> tuple[tuple[Move, ...], np.ndarray]:
        """Return the moves and the changes to the block tables that the device has not been told of."""
        if self.hybrid:
            self.hybrid.end_step()
        return self.moves.flush(), self.tables.flush()

    # Forking and freeing

    def fork(self, parents: np.ndarray, children: np.ndarray) -> None:
        """Make each child share its parent's blocks. A block is copied only when one of them writes to it."""
        self.tables.fork(parents, children)
        if self.states:
            self.states.copy(parents, children)

    def fork_in_place(
        self, parents: np.ndarray, children: np.ndarray, first: np.ndarray, end: np.ndarray
    ) -> None:
        """Fork beams that already have their slots in the next step. See `BlockTables.fork_in_place`."""
        self.tables.fork_in_place(parents, children, first, end)
        if self.states:
            self.states.copy(parents, children)

    def free(self, seqs: np.ndarray) -> None:
        """Drop the sequences' references to their blocks."""
        self.tables.clear(seqs)

    def cache_blocks(self, seq: int, tokens: np.ndarray, is_long: bool) -> None:
        """Add to the prefix cache the full blocks in which a sequence holds `tokens`."""
        nodes = self.prefixes.add(tokens, self.tables.of(seq).tolist(), is_long)
        self.windows.cache_blocks(seq, nodes)

    def abandon_prefill(self, seq: int, num_computed: int) -> None:
        """Remove from the prefix cache the blocks that a preempted sequence will now not compute."""
        for row in self.tables.rows(np.array([seq])):
            self.prefixes.remove(self.tables.of(row)[num_computed // self.config.block_size :])
        if self.hybrid:
            self.hybrid.abandon(seq)

    def count_usage(self, num_computed: np.ndarray, counters: Counters) -> None:
        """Add the cache's use in one step to the counters. `num_computed` is [max_seqs]."""
        config, tables, size, used = self.config, self.tables, self.config.block_size, self.pool.used
        # Every writer has been given a block of its own, so no empty slot is counted twice.
        empty = int(np.maximum(tables.count.reshape(config.groups, -1) * size - num_computed, 0).sum())
        counters.blocks_unshared += int(tables.count.sum() - tables.start.sum())
        counters.blocks_allocated += used
        counters.slots_allocated += used * size
        counters.slots_filled += used * size - empty
        states = (
            np.count_nonzero(tables.count[: config.max_seqs]) + self.states.num_saved if self.states else 0
        )
        held = used * config.block_bytes + int(states) * config.state_bytes
        counters.kv_peak_bytes = max(counters.kv_peak_bytes, held)
