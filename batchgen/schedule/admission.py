"""Lets waiting groups in, as long as the pool is expected to hold them as they grow."""

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.records import Request
from batchgen.schedule.allocation import Allocation, plan_allocation
from batchgen.schedule.forecast import Forecast
from batchgen.schedule.groups import RequestState, SequenceGroup
from batchgen.schedule.preemption import Preemption
from batchgen.schedule.running import Running
from batchgen.schedule.waiting import WaitingQueue


class Admission:
    def __init__(self, running: Running, preemption: Preemption, by_prefix: bool) -> None:
        self.waiting = WaitingQueue(by_prefix)
        self._running = running
        self._preemption = preemption
        self._config = running.config
        self._longest = 1  # of all limits so far

    def submit(self, request: Request) -> None:
        options, room = request.decoding, self._config.max_length - len(request.prompt)
        limit = max(map(len, request.given)) if request.given else min(options.max_tokens, room)
        count = len(request.given) or (options.beam if options.beam > 1 else options.n)
        state = RequestState(request, limit, count)
        state.error = self._objection(state)
        if state.error:
            self._running.settle(state, count)
            return
        self._longest = max(self._longest, limit)
        # A conversation's history is still in the pool, but not for long.
        (self.waiting.add_begun if request.turn else self.waiting.add)(SequenceGroup(state, range(count)))

    def admit(self) -> None:
        """Take no more than fills the next step: blocks that wait for their tokens are wasted."""
        running, seqs, pool = self._running, self._running.seqs, self._running.pool
        backlog = sum(seqs.unfilled(seq) for group in running.filling for seq in group.filling)
        tokens = self._config.token_budget - np.count_nonzero(seqs.decoding) - backlog
        if not (self.waiting and len(seqs.free) and tokens > 0):
            return
        forecast, free = Forecast(running, self._longest), len(seqs.free)
        admitted: dict[SequenceGroup, Allocation] = {}
        while self.waiting and free and tokens > 0:
            group = self.waiting.first()
            if group.state.error:
                self._drop(self.waiting.pop())
                continue
            if (width := self._wave_width(group, forecast)) < len(group.samples):
                self._split(self.waiting.pop(), width)
            if len(group.samples) > free:
                break

            allocation = plan_allocation(group, pool.prefixes, self._config)
            allocation.taken = allocation.new + pool.count_idle(allocation.found())
            spare = pool.available - allocation.taken - allocation.next_step
            # An empty pool takes whatever can make one step, so the oldest group always advances.
            if spare >= 0 and forecast.add(group, allocation.taken, spare if running.groups else np.inf):
                self._allocate(self.waiting.pop(), allocation)
                admitted[group] = allocation
                tokens, free = tokens - allocation.unfilled, free - len(group.samples)
            elif running.groups:
                break
            else:
                self._cut_down(self.waiting.pop())
        if admitted:
            self._seat(admitted)

    def _objection(self, state: RequestState) -> RowError | None:
        """Why a request can never be answered, where that is certain before it runs."""
        config, length, beam = self._config, len(state.request.prompt), state.request.decoding.beam
        if length + max(state.limit, 1) > config.max_length:
            reason = f"the prompt has {length} tokens, which leaves too little of {config.max_length}"
            return RowError("too_long", reason)
        if beam > config.max_seqs:
            return RowError("too_wide", f"--beam {beam} is above this device's {config.max_seqs} sequences")
        certain = length + max(state.earliest_end - 1, 0)
        return self._too_large(certain) if certain > config.blocks * config.block_size else None

    def _too_large(self, tokens: int, beams: int = 1) -> RowError:
        size = self._config.blocks * self._config.block_size
        need = f"{beams} beams of {tokens} tokens" if beams > 1 else f"{tokens} tokens"
        return RowError("too_long", f"{need} do not fit in a KV cache of {size}; raise --kv-cache")

    def _wave_width(self, group: SequenceGroup, forecast: Forecast) -> int:
        """How many of a request's samples to run together: what half of the pool is expected to hold."""
        if group.is_beam or group.saved or len(group.samples) == 1:
            return len(group.samples)
        room = self._config.blocks - len(group.request.prompt) / self._config.block_size
        return max(1, min(self._config.max_seqs // 2, int(room / 2 / forecast.peak(group))))

    def _split(self, group: SequenceGroup, width: int) -> None:
        self.waiting.add_first(group.split(width))
        self.waiting.add_first(group)

    def _cut_down(self, group: SequenceGroup) -> None:
        """The group is too large for the whole pool: halve its samples, or give up the row."""
        self._preemption.discard_swapped(group)
        if len(group.samples) > 1 and not group.is_beam:
            self._split(group, len(group.samples) // 2)
        else:
            length = len(group.request.prompt) + len(group.saved[0].tokens)
            group.state.error = self._too_large(length, group.request.decoding.beam)
            self._drop(group)

    def _drop(self, group: SequenceGroup) -> None:
        self._preemption.discard_swapped(group)
        self._running.settle(group.state, len(group.samples))

    def _allocate(self, group: SequenceGroup, allocation: Allocation) -> None:
        """Take the group's blocks from the pool, and put their ids in place of the layout's new entries."""
        running, pool = self._running, self._running.pool
        if found := allocation.found():
            pool.share(np.array(found))  # before taking any, which might evict these
        fresh = pool.take(allocation.new).tolist()
        if len(allocation.tables) > 1:  # sequences that were preempted may have new blocks in common
            numbers = [~entry for table in allocation.tables for entry in table if entry < 0]
            pool.refs[fresh] = np.bincount(np.array(numbers, np.intp), minlength=allocation.new)
        allocation.tables = [
            [each if each > 0 else fresh[~each] for each in table] for table in allocation.tables
        ]
        if allocation.swapped_in:
            homes, places = np.array(list(allocation.swapped_in.items())).T
            running.tables.move("in", homes, np.array(fresh)[~places])
        self._preemption.discard_swapped(group)

        # Listed before it is computed, so that rows of the same step share it. They come later in
        # `filling`, and a layer writes all of a step's keys before it reads any.
        is_long = group.is_longer_than(self._config.short_length)
        pool.prefixes.add(group.request.prompt, allocation.tables[0], is_long)
        running.groups[group] = running.filling[group] = None

    def _seat(self, admitted: dict[SequenceGroup, Allocation]) -> None:
        """Give the groups their sequences, and the sequences their block tables."""
        seqs, allocations = self._running.seqs, admitted.values()
        seqs.open(list(admitted))
        for group, allocation in admitted.items():
            group.filling, group.saved = [group.seq_of(sample) for sample in allocation.samples], []
        filling = np.array([seq for group in admitted for seq in group.filling])
        self._running.tables.assign(
            filling, [table for allocation in allocations for table in allocation.tables]
        )
        seqs.computed[filling] = [count for allocation in allocations for count in allocation.computed]
        seqs.borrowed[[seq for group in admitted for seq in group.seqs]] = [
            len(allocation.tables[0]) - allocation.taken / len(group.seqs)
            for group, allocation in admitted.items()
            for _ in group.seqs
        ]
