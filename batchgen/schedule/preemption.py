"""When the pool runs out, the youngest group gives up its blocks, to be swapped in or recomputed later."""

from dataclasses import replace

import numpy as np

from batchgen.core.records import Counters
from batchgen.schedule.block_pool import FreeList
from batchgen.schedule.groups import Group
from batchgen.schedule.running import Running


class Preemption:
    def __init__(self, running: Running, counters: Counters) -> None:
        self.host = FreeList(range(running.limits.swap_blocks))
        self._running = running
        self._counters = counters

    def preempt(self, group: Group, may_swap: bool) -> None:
        """Any group that decodes can go, and the youngest: nobody waits for blocks that it has to compute."""
        running, lanes, tables = self._running, self._running.lanes, self._running.tables
        live = [lane for lane in group.lanes if tables.count[lane]]
        if group.decoding:
            host_tables = self._swap_out(live) if may_swap else {}
            for lane in live:
                running.keep_for_later(lane)
        else:
            host_tables = {}
            for lane in live:  # a prompt's blocks are listed before they are computed
                running.pool.prefixes.forget(tables.of(lane)[lanes.computed[lane] // tables.block_size :])

        group.saved = [lanes.save(lane, host_tables.get(lane)) for lane in live if lanes.made[lane]]
        if not group.is_beam:
            group.samples = lanes.sample[group.lanes].tolist()
        group.reached = max(group.reached, lanes.computed[live].max())
        group.decoding, group.filling = False, []
        running.release(np.array(group.lanes))
        self._counters.preemptions += 1

    def discard_swapped(self, group: Group) -> None:
        """Free a waiting group's blocks in host memory."""
        swapped = [saved.host_blocks for saved in group.saved if saved.host_blocks is not None]
        if swapped:
            self.host.give(np.unique(np.concatenate(swapped)))
            group.saved = [replace(saved, host_blocks=None) for saved in group.saved]

    def _swap_out(self, live: list[int]) -> dict[int, np.ndarray]:
        """Each lane's table in host memory; or nothing, where recomputing is the better way."""
        running, limits = self._running, self._running.limits
        # A group that overflows the pool by itself is about to be split.
        if not len(self.host) or len(running.groups) == 1:
            return {}
        sizes = -(-running.lanes.computed[live] // limits.block_size)
        entries = np.concatenate(
            [running.tables.of(lane)[:size] for lane, size in zip(live, sizes, strict=True)]
        )
        blocks, place, mentions = np.unique(entries, return_inverse=True, return_counts=True)
        # Blocks that other groups hold too will probably still be there, so they cost nothing to recompute.
        at_stake = np.count_nonzero(running.pool.refs[blocks] == mentions) * limits.block_size
        if len(blocks) > len(self.host) or len(blocks) * limits.swap_cost > at_stake:
            return {}
        homes = self.host.take(len(blocks))
        running.tables.move("out", blocks, homes)
        self._counters.blocks_swapped += len(blocks)
        return dict(zip(live, np.split(homes[place], sizes.cumsum()[:-1]), strict=True))
