"""When the pool runs out, the youngest group gives up its blocks, to be swapped in or recomputed later."""

from dataclasses import replace

import numpy as np

from batchgen.core.records import Counters
from batchgen.schedule.block_pool import FreeList
from batchgen.schedule.groups import SequenceGroup
from batchgen.schedule.running import Running


class Preemption:
    def __init__(self, running: Running, counters: Counters) -> None:
        self.host = FreeList(range(running.config.swap_blocks))
        self._running = running
        self._counters = counters

    def preempt(self, group: SequenceGroup, may_swap: bool) -> None:
        """Any group that decodes can go, and the youngest: nobody waits for blocks that it has to compute."""
        running, seqs, tables = self._running, self._running.seqs, self._running.tables
        live = [seq for seq in group.seqs if tables.count[seq]]
        if group.decoding:
            host_tables = self._swap_out(live) if may_swap else {}
            for seq in live:
                running.keep_for_later(seq)
        else:
            host_tables = {}
            for seq in live:  # a prompt's blocks are listed before they are computed
                running.pool.prefixes.forget(tables.of(seq)[seqs.computed[seq] // tables.block_size :])

        group.saved = [seqs.save(seq, host_tables.get(seq)) for seq in live if seqs.made[seq]]
        if not group.is_beam:
            group.samples = seqs.sample[group.seqs].tolist()
        group.reached = max(group.reached, seqs.computed[live].max())
        group.decoding, group.filling = False, []
        running.release(np.array(group.seqs))
        self._counters.preemptions += 1

    def discard_swapped(self, group: SequenceGroup) -> None:
        """Free a waiting group's blocks in host memory."""
        swapped = [saved.host_blocks for saved in group.saved if saved.host_blocks is not None]
        if swapped:
            self.host.give(np.unique(np.concatenate(swapped)))
            group.saved = [replace(saved, host_blocks=None) for saved in group.saved]

    def _swap_out(self, live: list[int]) -> dict[int, np.ndarray]:
        """Each sequence's table in host memory; or nothing, where recomputing is the better way."""
        running, config = self._running, self._running.config
        # A group that overflows the pool by itself is about to be split.
        if not len(self.host) or len(running.groups) == 1:
            return {}
        sizes = -(-running.seqs.computed[live] // config.block_size)
        entries = np.concatenate(
            [running.tables.of(seq)[:size] for seq, size in zip(live, sizes, strict=True)]
        )
        blocks, place, mentions = np.unique(entries, return_inverse=True, return_counts=True)
        # Blocks that other groups hold too will probably still be there, so they cost nothing to recompute.
        at_stake = np.count_nonzero(running.pool.refs[blocks] == mentions) * config.block_size
        if len(blocks) > len(self.host) or len(blocks) * config.swap_cost > at_stake:
            return {}
        homes = self.host.take(len(blocks))
        running.tables.move("out", blocks, homes)
        self._counters.blocks_swapped += len(blocks)
        return dict(zip(live, np.split(homes[place], sizes.cumsum()[:-1]), strict=True))
