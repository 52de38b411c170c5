"""Lets waiting groups in, as long as the pool is expected to hold them as they grow."""

import numpy as np

from batchgen.errors import RowError
from batchgen.records import Request
from batchgen.schedule.forecast import Forecast
from batchgen.schedule.groups import Group, Ticket
from batchgen.schedule.layout import Layout, lay_out
from batchgen.schedule.order import Waiting
from batchgen.schedule.preemption import Preemption
from batchgen.schedule.running import Running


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
        forecast = Forecast(running, self._longest)
        while self.waiting and len(lanes.free) and tokens > 0:
            group = self.waiting.first()
            if group.ticket.error:
                self._drop(self.waiting.pop())
                continue
            if (width := self._wave_width(group, forecast)) < len(group.samples):
                self._split(self.waiting.pop(), width)
            if len(group.samples) > len(lanes.free):
                break

            layout = lay_out(group, pool.prefixes, self._limits)
            taken = layout.new + int(np.count_nonzero(pool.refs[layout.found()] == 0))
            spare = pool.available - taken - layout.next_step
            # An empty pool takes whatever can make one step, so the oldest group always advances.
            if spare >= 0 and forecast.add(group, taken, spare if running.groups else np.inf):
                tokens -= self._seat(self.waiting.pop(), layout, taken)
            elif running.groups:
                break
            else:
                self._cut_down(self.waiting.pop())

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

    def _seat(self, group: Group, layout: Layout, taken: int) -> int:
        """Give the group its lanes and blocks, and return the number of tokens that it has to compute."""
        running, lanes, pool = self._running, self._running.lanes, self._running.pool
        group.lanes = lanes.open(group).tolist()
        lane_of = dict(zip(group.samples, group.lanes, strict=True))
        group.filling = [lane_of[sample] for sample in layout.samples]

        entries = np.concatenate(layout.tables)
        is_new = entries < 0
        if not is_new.all():
            pool.share(entries[~is_new])  # before taking any, which might evict these
        fresh, numbers = pool.take(layout.new), ~entries[is_new]
        entries[is_new], pool.refs[fresh] = fresh[numbers], np.bincount(numbers, minlength=layout.new)
        end = 0
        for lane, table, computed in zip(group.filling, layout.tables, layout.computed, strict=True):
            end += len(table)
            running.tables.assign(lane, entries[end - len(table) : end])
            lanes.computed[lane] = computed
        if layout.swapped_in:
            homes, places = np.array(list(layout.swapped_in.items())).T
            running.tables.move("in", homes, fresh[~places])
        self._preemption.discard_swapped(group)

        # Listed before it is computed, so that rows of the same step share it. They come later in
        # `filling`, and a layer writes all of a step's keys before it reads any.
        first = group.filling[0]
        pool.prefixes.add(group.request.prompt, running.tables.of(first).tolist(), lanes.is_long[first])
        lanes.borrowed[group.lanes] = len(layout.tables[0]) - taken / len(group.lanes)
        running.groups[group] = running.filling[group] = None
        group.saved = []
        return sum(map(lanes.unfilled, group.filling))
