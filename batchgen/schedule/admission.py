"""Admits waiting groups, as long as the pool is expected to hold them while they grow."""

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.records import Request
from batchgen.schedule.allocation import Allocation
from batchgen.schedule.forecast import Forecast
from batchgen.schedule.groups import RequestState, SequenceGroup
from batchgen.schedule.images import ImageScheduler, longest_unsplit
from batchgen.schedule.partial import groups_of
from batchgen.schedule.running import Running
from batchgen.schedule.waiting import WaitingQueue


class Admission:
    """Holds the waiting queue, and moves groups from it to `Running` when the forecast has room for them."""

    def __init__(self, running: Running) -> None:
        self.waiting = WaitingQueue(by_prefix=running.cache.prefix_sharing)
        self._running, self._cache, self._config = running, running.cache, running.config
        self._longest = 1  # the largest `max_tokens` so far

    def submit(self, request: Request) -> None:
        """Queue a request, or fail it at once if it can never run."""
        options, room = request.decoding, self._config.max_length - len(request.prompt)
        max_tokens = max(map(len, request.continuations), default=min(options.max_tokens, room))
        count = len(request.continuations) or (options.beam if options.beam > 1 else options.n)
        state = RequestState(request, max_tokens, count)
        state.error = self._refusal(state)
        if state.error:
            self._running.finish(state, count)
            return
        self._longest = max(self._longest, max_tokens)
        groups = [SequenceGroup(state, range(count))]
        if request.partial and options.beam == 1 and not request.continuations:
            groups = groups_of(state, self._config.eos)
            self._running.finish(state, len(state.sequences))
        if request.images and groups:
            self._running.number_images(state)
        for group in groups:
            # A conversation's later turns go ahead of new requests, while its history is still cached.
            (self.waiting.add_started if request.turn else self.waiting.add)(group)

    def admit(self) -> None:
        """Start just enough groups to fill the next step. More would only hold blocks while they wait."""
        running, seqs, cache, waiting = self._running, self._running.seqs, self._cache, self.waiting
        backlog = sum(seqs.num_to_prefill(seq) for group in running.prefilling for seq in group.prefilling)
        tokens = self._config.token_budget - np.count_nonzero(seqs.decoding) - backlog
        if not (waiting and len(seqs.free) and tokens > 0):
            return
        if images := running.images:
            self._prepare_images(images)
        forecast, free_seqs = Forecast(running, self._longest), len(seqs.free)
        admitted: dict[SequenceGroup, Allocation] = {}
        while free_seqs and tokens > 0 and (group := waiting.first()):
            if group.state.error:  # Another group of the same request has failed.
                self._drop(waiting.pop())
                continue
            if (count := self._samples_at_once(group, forecast)) < len(group.samples):
                self._split(waiting.pop(), count)
            if len(group.samples) > free_seqs:
                break

            allocation = cache.plan(group)
            if cache.must_wait(allocation):
                if (cache.states and cache.states.is_crowded) or not waiting.skip():
                    break
                continue
            if images and (error := images.wait_for(group.request, min(allocation.num_computed))):
                group.state.error = error
                continue
            spare = cache.pool.available - allocation.num_taken - allocation.num_reserved
            # An empty pool takes any group that can make one step, so the oldest group always advances.
            if spare >= 0 and forecast.add(group, allocation.num_own, spare if running.groups else np.inf):
                cache.allocate(waiting.pop(), allocation, waiting.common_lengths(group))
                admitted[group] = allocation
                running.groups[group] = running.prefilling[group] = None
                tokens, free_seqs = tokens - allocation.num_to_prefill, free_seqs - len(group.samples)
            elif running.groups:
                break
            else:
                self._split_or_fail(waiting.pop())
        waiting.rewind()
        if admitted:
            self._start(admitted)
            if images:
                images.start(admitted)
                self._prepare_images(images)

    def _prepare_images(self, images: ImageScheduler) -> None:
        """Have the next images decoded, and evict the blocks of those that the sweep has left behind.

        Such blocks are seldom asked for again, and on a CPU each block that the pool hands out takes memory.
        """
        images.prefetch(self._running.prefilling, self.waiting.upcoming())
        pool, tokens = self._cache.pool, 2 * max(self._config.image_tokens, images.longest_prompt)
        pool.trim(max(pool.used, tokens // self._config.block_size * self._config.groups))

    def _start(self, admitted: dict[SequenceGroup, Allocation]) -> None:
        """Give the groups their sequences, and the sequences their block tables."""
        seqs, allocations = self._running.seqs, list(admitted.values())
        seqs.open(list(admitted))
        for group, allocation in admitted.items():
            group.prefilling, group.saved = [group.seq_of(sample) for sample in allocation.samples], []
        prefilling = np.array([seq for group in admitted for seq in group.prefilling])
        self._cache.assign(prefilling, allocations)
        seqs.num_computed[prefilling] = [count for each in allocations for count in each.num_computed]
        seqs.shared_blocks[[seq for group in admitted for seq in group.seqs]] = [
            len(allocation.tables[0]) - allocation.num_own / len(group.seqs)
            for group, allocation in admitted.items()
            for _ in group.seqs
        ]

    def _refusal(self, state: RequestState) -> RowError | None:
        """Return why a request can never finish, if that is certain before it runs."""
        config, length, beam = self._config, len(state.request.prompt), state.request.decoding.beam
        if length + max(state.max_tokens, 1) > config.max_length:
            reason = f"the prompt has {length} tokens, which leaves too little of {config.max_length}"
            return RowError("too_long", reason)
        if beam > config.max_seqs:
            reason = f"--beam {beam} is above this device's {config.max_seqs} sequences"
            advice = "; each needs a recurrent state, so raise --kv-cache" if config.recurrent else ""
            return RowError("too_wide", reason + advice)
        if state.request.images and (size := longest_unsplit(state.request.images)) > config.token_budget:
            reason = f"an image has {size} tokens that see each other, and a step takes {config.token_budget}"
            return RowError("too_long", f"{reason}; lower --image-pixels")
        at_least = length + max(state.earliest_end - 1, 0)
        return self._too_large(at_least) if at_least > self._cache.windows.capacity else None

    def _too_large(self, tokens: int, beams: int = 1) -> RowError:
        need = f"{beams} beams of {tokens} tokens" if beams > 1 else f"{tokens} tokens"
        capacity = self._cache.windows.capacity
        return RowError("too_long", f"{need} do not fit in a KV cache of {capacity}; raise --kv-cache")

    def _samples_at_once(self, group: SequenceGroup, forecast: Forecast) -> int:
        """Return how many of a request's samples run together: as many as half of the pool should hold."""
        if group.is_beam or group.saved or len(group.samples) == 1:
            return len(group.samples)
        in_all_groups = self._cache.windows.blocks_in_all_groups
        room = self._config.blocks - in_all_groups(len(group.request.prompt) / self._config.block_size)
        return max(1, min(self._config.max_seqs // 2, int(room / 2 / in_all_groups(forecast.peak(group)))))

    def _split(self, group: SequenceGroup, count: int) -> None:
        self.waiting.add_first(group.split(count))
        self.waiting.add_first(group)

    def _split_or_fail(self, group: SequenceGroup) -> None:
        """Halve the samples of a group that is too large for the whole pool, or fail its request."""
        self._cache.swap_space.discard(group)
        if len(group.samples) > 1 and not group.is_beam:
            self._split(group, len(group.samples) // 2)
        else:
            # A prompt can get here before its first token, if an image needs many window blocks at once.
            length = len(group.request.prompt) + (len(group.saved[0].tokens) if group.saved else 0)
            group.state.error = self._too_large(length, group.request.decoding.beam)
            self._drop(group)

    def _drop(self, group: SequenceGroup) -> None:
        self._cache.swap_space.discard(group)
        self._running.finish(group.state, len(group.samples))
