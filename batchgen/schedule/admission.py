"""Lets waiting groups in, as long as the pool is expected to hold them as they grow."""

import numpy as np

from batchgen.errors import RowError
from batchgen.records import Request
from batchgen.schedule.forecast import Demand, Forecast
from batchgen.schedule.groups import Group, Ticket
from batchgen.schedule.layout import Layout, lay_out
from batchgen.schedule.order import Waiting
from batchgen.schedule.preemption import Preemption
from batchgen.schedule.running import Running

CAUTION = 0.5  # standard deviations of the forecast that are left free


class Admission:
    def __init__(self, running: Running, preemption: Preemption, by_prefix: bool) -> None:
        self.waiting = Waiting(by_prefix)
        self._running = running
        self._preemption = preemption
        self._limits = running.limits
        self._longest = 1  # of all limits so far
        # For each lane, how many of its table's blocks are on another lane's account.
        self._borrowed = np.zeros(self._limits.lanes)

    def submit(self, request: Request) -> None:
        options, room = request.decoding, self._limits.max_length - len(request.prompt)
        limit = max(map(len, request.given)) if request.given else min(options.max_tokens, room)
        count = len(request.given) or (options.beam if options.beam > 1 else options.n)
        ticket = Ticket(request, limit, count, error=self._objection(request, limit))
        if ticket.error:
            self._running.settle(ticket, count)
            return
        self._longest = max(self._longest, limit)
        # A conversation's history is still in the pool, but not for long.
        (self.waiting.add_begun if request.turn else self.waiting.add)(Group(ticket, range(count)))

    def admit(self) -> None:
        """Take no more than fills the next step: blocks that wait for their tokens are wasted."""
        running, lanes = self._running, self._running.lanes
        tokens = self._limits.tokens - np.count_nonzero(lanes.decoding) - self._backlog()
        if not (self.waiting and len(lanes.free) and tokens > 0):
            return
        forecast = Forecast(running.lengths, self._longest)
        demand = self._running_demand(forecast)
        while self.waiting and len(lanes.free) and tokens > 0:
            group = self.waiting.first()
            if group.ticket.error:
                self._drop(self.waiting.pop())
                continue
            alive = self._alive(group, forecast)
            if (width := self._wave_width(group, forecast, alive)) < len(group.samples):
                self._split(self.waiting.pop(), width)
            if len(group.samples) > len(lanes.free):
                break

            layout = lay_out(group, running.pool.prefixes, self._limits.block_size)
            found = np.array(
                list({entry for table in layout.tables for entry in table if entry > 0}), np.intp
            )
            taken = layout.new + np.count_nonzero(running.pool.refs[found] == 0)
            spare = running.pool.available - taken - layout.next_step
            count = len(group.samples)
            held, width_of = np.array([taken / count + (count > 1)]), np.array([group.request.decoding.beam])
            own = forecast.demand(alive, held, self._growth(width_of), width_of)
            # Each lane after the first copies the prompt's last block.
            total = demand + Demand(own.mean * count + (count - 1), own.variance * count)
            # An empty pool takes whatever can make one step, so the oldest group always advances.
            if (
                running.groups
                and min(spare, spare - (total.mean + CAUTION * np.sqrt(total.variance)).max()) < 0
            ):
                break
            if spare < 0:
                self._cut_down(self.waiting.pop())
                continue
            demand = total
            tokens -= self._seat(self.waiting.pop(), layout, taken)

    def _objection(self, request: Request, limit: int) -> RowError | None:
        """Why a request can never be answered, where that is certain before it runs."""
        limits, options, length = self._limits, request.decoding, len(request.prompt)
        if length + max(limit, 1) > limits.max_length:
            return RowError(
                "too_long",
                f"the prompt has {length} tokens, which leaves too little room within {limits.max_length}",
            )
        if options.beam > limits.lanes:
            return RowError("too_wide", f"--beam {options.beam} is above this device's {limits.lanes} lanes")
        may_stop = request.watcher is not None or not (options.ignore_eos or request.given)
        certain = min(max(options.min_tokens, 1), limit) if may_stop else limit
        if length + certain - 1 > limits.blocks * limits.block_size:
            return self._too_large(length + certain - 1)
        return None

    def _too_large(self, tokens: int, beams: int = 1) -> RowError:
        size = self._limits.blocks * self._limits.block_size
        need = f"{beams} beams of {tokens} tokens" if beams > 1 else f"{tokens} tokens"
        return RowError(
            "too_long", f"{need} do not fit in the KV cache, which holds {size}; raise --kv-cache"
        )

    def _backlog(self) -> int:
        running = self._running
        return sum(running.lanes.unfilled(lane) for group in running.filling for lane in group.filling)

    def _growth(self, width: np.ndarray) -> np.ndarray:
        """Blocks a step for each lane. Beams die and fork, so a set grows about as two lanes would."""
        return np.minimum(1, 2 / width) / self._limits.block_size

    def _running_demand(self, forecast: Forecast) -> Demand:
        lanes, tables = self._running.lanes, self._running.tables
        at = np.flatnonzero(lanes.limit)
        width, made = lanes.width[at], lanes.made[at]
        growth = self._growth(width)
        shared_by_beams = made * (1 / self._limits.block_size - growth)
        held = np.maximum(tables.count[at] - self._borrowed[at] - shared_by_beams, 0)
        return forecast.demand(
            forecast.alive(made, lanes.earliest_end(at), lanes.limit[at]), held, growth, width
        )

    def _alive(self, group: Group, forecast: Forecast) -> np.ndarray:
        """[1, horizons]: the chance that one of the group's lanes runs so long."""
        request, limit = group.request, group.ticket.limit
        may_stop = request.watcher is not None or not (request.decoding.ignore_eos or request.given)
        age = len(group.saved[0].tokens) if group.saved else 0
        age_and_bounds = np.array([[age], [request.decoding.min_tokens if may_stop else limit], [limit]])
        return forecast.alive(*age_and_bounds)

    def _wave_width(self, group: Group, forecast: Forecast, alive: np.ndarray) -> int:
        """How many of a request's samples to run together: what half of the pool is expected to hold."""
        if group.is_beam or group.saved or len(group.samples) == 1:
            return len(group.samples)
        limits = self._limits
        peak = 1 + (alive * forecast.horizons).max() / limits.block_size
        room = limits.blocks - len(group.request.prompt) / limits.block_size
        return max(1, min(limits.lanes // 2, int(room / 2 / peak)))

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
        pool.share(entries[~is_new])  # before taking any, which might evict these
        fresh = pool.take(layout.new)
        entries[is_new] = fresh[~entries[is_new]]
        pool.refs[fresh] = np.bincount(~np.concatenate(layout.tables)[is_new], minlength=layout.new)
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
        pool.prefixes.add(group.request.prompt, running.tables.of(group.filling[0]).tolist())
        self._borrowed[group.lanes] = len(layout.tables[0]) - taken / len(group.lanes)
        running.groups[group] = running.filling[group] = None
        group.saved = []
        return sum(map(lanes.unfilled, group.filling))
