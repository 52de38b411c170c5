"""Lets waiting groups in, as long as the pool is expected to hold them as they grow."""

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.records import Request
from batchgen.schedule.allocation import Layout, lay_out
from batchgen.schedule.forecast import Forecast
from batchgen.schedule.groups import Group, Ticket
from batchgen.schedule.preemption import Preemption
from batchgen.schedule.running import Running
from batchgen.schedule.waiting import Waiting


class Admission:
    def __init__(self, running: Running, preemption: Preemption, by_prefix: bool) -> None:
        self.waiting = Waiting(by_prefix)
        self._running = running
        self._preemption = preemption
        self._limits = running.limits
        self._longest = 1  # of all limits so far

    def submit(self, request: Request) -> None:
        options, room = request.decoding, self._limits.max_length - len(request.prompt)
        limit = max(map(len, request.given)) if request.given else min(options.max_tokens, room)
        count = len(request.given) or (options.beam if options.beam > 1 else options.n)
        ticket = Ticket(request, limit, count)
        ticket.error = self._objection(ticket)
        if ticket.error:
            self._running.settle(ticket, count)
            return
        self._longest = max(self._longest, limit)
        # A conversation's history is still in the pool, but not for long.
        (self.waiting.add_begun if request.turn else self.waiting.add)(Group(ticket, range(count)))

    def admit(self) -> None:
        """Take no more than fills the next step: blocks that wait for their tokens are wasted."""
        running, lanes, pool = self._running, self._running.lanes, self._running.pool
        backlog = sum(lanes.unfilled(lane) for group in running.filling for lane in group.filling)
        tokens = self._limits.tokens - np.count_nonzero(lanes.decoding) - backlog
        if not (self.waiting and len(lanes.free) and tokens > 0):
            return
        forecast, free = Forecast(running, self._longest), len(lanes.free)
        admitted: dict[Group, Layout] = {}
        while self.waiting and free and tokens > 0:
            group = self.waiting.first()
            if group.ticket.error:
                self._drop(self.waiting.pop())
                continue
            if (width := self._wave_width(group, forecast)) < len(group.samples):
                self._split(self.waiting.pop(), width)
            if len(group.samples) > free:
                break

            layout = lay_out(group, pool.prefixes, self._limits)
            layout.taken = layout.new + pool.count_idle(layout.found())
            spare = pool.available - layout.taken - layout.next_step
            # An empty pool takes whatever can make one step, so the oldest group always advances.
            if spare >= 0 and forecast.add(group, layout.taken, spare if running.groups else np.inf):
                self._allocate(self.waiting.pop(), layout)
                admitted[group] = layout
                tokens, free = tokens - layout.unfilled, free - len(group.samples)
            elif running.groups:
                break
            else:
                self._cut_down(self.waiting.pop())
        if admitted:
            self._seat(admitted)

    def _objection(self, ticket: Ticket) -> RowError | None:
        """Why a request can never be answered, where that is certain before it runs."""
        limits, length, beam = self._limits, len(ticket.request.prompt), ticket.request.decoding.beam
        if length + max(ticket.limit, 1) > limits.max_length:
            reason = f"the prompt has {length} tokens, which leaves too little of {limits.max_length}"
            return RowError("too_long", reason)
        if beam > limits.lanes:
            return RowError("too_wide", f"--beam {beam} is above this device's {limits.lanes} lanes")
        certain = length + max(ticket.earliest_end - 1, 0)
        return self._too_large(certain) if certain > limits.blocks * limits.block_size else None

    def _too_large(self, tokens: int, beams: int = 1) -> RowError:
        size = self._limits.blocks * self._limits.block_size
        need = f"{beams} beams of {tokens} tokens" if beams > 1 else f"{tokens} tokens"
        return RowError("too_long", f"{need} do not fit in a KV cache of {size}; raise --kv-cache")

    def _wave_width(self, group: Group, forecast: Forecast) -> int:
        """How many of a request's samples to run together: what half of the pool is expected to hold."""
        if group.is_beam or group.saved or len(group.samples) == 1:
            return len(group.samples)
        room = self._limits.blocks - len(group.request.prompt) / self._limits.block_size
        return max(1, min(self._limits.lanes // 2, int(room / 2 / forecast.peak(group))))

    def _split(self, group: Group, width: int) -> None:
        self.waiting.add_first(group.split(width))
        self.waiting.add_first(group)

    def _cut_down(self, group: Group) -> None:
        """The group is too large for the whole pool: halve its samples, or give up the row."""
        self._preemption.discard_swapped(group)
        if len(group.samples) > 1 and not group.is_beam:
            self._split(group, len(group.samples) // 2)
        else:
            length = len(group.request.prompt) + len(group.saved[0].tokens)
            group.ticket.error = self._too_large(length, group.request.decoding.beam)
            self._drop(group)

    def _drop(self, group: Group) -> None:
        self._preemption.discard_swapped(group)
        self._running.settle(group.ticket, len(group.samples))

    def _allocate(self, group: Group, layout: Layout) -> None:
        """Take the group's blocks from the pool, and put their ids in place of the layout's new entries."""
        running, pool = self._running, self._running.pool
        if found := layout.found():
            pool.share(np.array(found))  # before taking any, which might evict these
        fresh = pool.take(layout.new).tolist()
        if len(layout.tables) > 1:  # lanes that were preempted may have new blocks in common
            numbers = [~entry for table in layout.tables for entry in table if entry < 0]
            pool.refs[fresh] = np.bincount(np.array(numbers, np.intp), minlength=layout.new)
        layout.tables = [[each if each > 0 else fresh[~each] for each in table] for table in layout.tables]
        if layout.swapped_in:
            homes, places = np.array(list(layout.swapped_in.items())).T
            running.tables.move("in", homes, np.array(fresh)[~places])
        self._preemption.discard_swapped(group)

        # Listed before it is computed, so that rows of the same step share it. They come later in
        # `filling`, and a layer writes all of a step's keys before it reads any.
        is_long = group.is_longer_than(self._limits.short_length)
        pool.prefixes.add(group.request.prompt, layout.tables[0], is_long)
        running.groups[group] = running.filling[group] = None

    def _seat(self, admitted: dict[Group, Layout]) -> None:
        """Give the groups their lanes, and the lanes their block tables."""
        lanes, layouts = self._running.lanes, admitted.values()
        lanes.open(list(admitted))
        for group, layout in admitted.items():
            group.filling, group.saved = [group.lane_of(sample) for sample in layout.samples], []
        filling = np.array([lane for group in admitted for lane in group.filling])
        self._running.tables.assign(filling, [table for layout in layouts for table in layout.tables])
        lanes.computed[filling] = [count for layout in layouts for count in layout.computed]
        lanes.borrowed[[lane for group in admitted for lane in group.lanes]] = [
            len(layout.tables[0]) - layout.taken / len(group.lanes)
            for group, layout in admitted.items()
            for _ in group.lanes
        ]
