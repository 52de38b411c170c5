"""Plans each step, and applies its result.

There is one rule for prompts, decoding, recomputation and scoring: a lane has tokens that are not in the
cache yet, and a step computes some of them. Lanes that decode come first, and prompts fill what is left.
"""

from dataclasses import dataclass

import numpy as np

from batchgen.core.records import Answer, Counters, Request
from batchgen.core.step import Draws, Limits, Masks, Step, StepResult
from batchgen.schedule.admission import Admission
from batchgen.schedule.arrays import ranks, starts
from batchgen.schedule.beams import Selection, advance_beams, beam_sets, select_beams
from batchgen.schedule.groups import Group
from batchgen.schedule.in_flight import DROPPED, Flight
from batchgen.schedule.overlap import Overlap
from batchgen.schedule.preemption import Preemption
from batchgen.schedule.prompt_lookup import write_drafts
from batchgen.schedule.running import Running
from batchgen.schedule.samples import advance_samples, find_twins
from batchgen.schedule.spans import all_spans, find_shared


@dataclass(frozen=True)
class Chunk:
    """Some of the tokens that a lane has to compute before it can decode."""

    lane: int
    tokens: np.ndarray
    drawing: list[int]  # if it ends a prompt: the lanes that draw their first token from its logits


class Scheduler:
    def __init__(self, limits: Limits, prefix_sharing: bool, counters: Counters) -> None:
        self.limits = limits
        self.counters = counters
        self.running = Running(limits, prefix_sharing)
        self.preemption = Preemption(self.running, counters)
        self.admission = Admission(self.running, self.preemption, by_prefix=prefix_sharing)
        self._share_reads = prefix_sharing
        self._flight = Flight(*np.zeros((5, 0), np.intp))  # of the step that was planned last
        self._overlap: Overlap | None = None  # if it was planned early, until the result before it is applied

    def submit(self, request: Request) -> None:
        self.admission.submit(request)

    def admit(self) -> None:
        self.admission.admit()

    def take_answers(self) -> list[Answer]:
        answers, self.running.answers = self.running.answers, []
        return answers

    def plan(self) -> Step | None:
        """The next step, or None if every request has been answered."""
        while True:
            if not self.running.groups:
                self.admit()
            if not self.running.groups:
                return None
            self._start_decoding()
            self._restart_long_groups()
            decoding, counts = self._make_room()
            chunks = self._next_chunks(self.limits.tokens - int(counts.sum()))
            if len(decoding) or chunks:
                return self._build(decoding, counts, chunks)

    def plan_early(self) -> Step | None:
        """The next step, planned while this one runs; or None, if it depends on more than tokens.

        It takes every lane to go on to its limit, so one that ends sooner computes a token for nothing.
        """
        lanes, limits, flight = self.running.lanes, self.limits, self._flight
        if not limits.plans_early or limits.draft_tokens or limits.short_length:
            return None
        if lanes.scoring[flight.lane[flight.ahead == 0]].any():
            return None
        self._fork()
        self._start_decoding()
        overlap = Overlap(self.running, flight)
        at = np.flatnonzero(lanes.decoding & (lanes.made + overlap.awaited < lanes.limit))
        if not self.running.tables.make_writable(at, lanes.computed[at], lanes.computed[at] + 1):
            return None
        chunks = self._next_chunks(limits.tokens - len(at))
        if not (len(at) or chunks):
            return None
        self._overlap, lanes.origin[:] = overlap, -1  # without their tokens, twins cannot be told
        return self._build(at, np.ones_like(at), chunks)

    def feed(self, early: Step, result: StepResult) -> Step:
        """Put in the tokens and the forks of beams that it was planned without."""
        assert self._overlap
        return self._overlap.complete(early, self._flight, result)

    def masks(self) -> Masks | None:
        """What the watchers allow in the planned step's draws."""
        lanes, drawing = self.running.lanes, self._flight.lane
        watched = np.flatnonzero(lanes.watchers.watched[drawing] & (self._flight.ahead == 0))
        return lanes.watchers.masks(drawing[watched], watched) if len(watched) else None

    def apply(self, result: StepResult) -> None:
        running, lanes, overlap = self.running, self.running.lanes, self._overlap
        if overlap:
            flight, selections = overlap.flight, overlap.selections
        else:
            self._fork()
            flight, selections = self._flight, self._select_beams(result)
        draws = np.flatnonzero((flight.ahead == 0) & (lanes.width[flight.lane] == 1))
        for selection in selections:
            advance_beams(running, selection, result)
            self.counters.tokens_generated += int(np.count_nonzero(selection.sets.draws >= 0))
        while len(draws):
            at = flight.lane[draws]
            if not overlap:
                lanes.computed[at] = lanes.prompt_length[at] + lanes.made[at]  # any more rest on guesses
            advance_samples(running, at, draws, result)
            self.counters.tokens_generated += len(draws)
            draws = self._standing(flight, draws[draws + 1 < len(flight.lane)] + 1)
        if overlap:
            has_ended = overlap.awaited & ~lanes.decoding
            self._flight.ahead[has_ended[self._flight.lane]] = DROPPED
            self._overlap = None

    def _select_beams(self, result: StepResult) -> list[Selection]:
        """Choose the next beams and fork their tables, where no step has been planned early."""
        selections = []
        for sets in beam_sets(self.running.lanes, self._flight):
            selections.append(selection := select_beams(self.running, sets, result))
            if (is_forked := selection.parents != selection.targets).any():
                self.running.tables.fork(selection.parents[is_forked], selection.targets[is_forked])
        return selections

    def _fork(self) -> None:
        """What follows from the running step, whichever tokens it draws. Twice does no harm."""
        lanes, flight = self.running.lanes, self._flight
        forking = flight.lane != flight.table
        if forking.any():
            parents, children = flight.table[forking], flight.lane[forking]
            self.running.tables.fork(parents, children)
            lanes.computed[children] = lanes.computed[parents]
            lanes.origin[children] = lanes.origin[parents] = parents
        lanes.decoding[flight.lane[flight.ahead == 0]] = True

    def _standing(self, flight: Flight, draws: np.ndarray) -> np.ndarray:
        """Those that go on from the token which their lane has just taken, and needed no mask."""
        lanes = self.running.lanes
        draws = draws[(flight.ahead[draws] > 0) & lanes.decoding[flight.lane[draws]]]
        at = flight.lane[draws]
        stands = lanes.tokens[at, lanes.made[at] - 1] == flight.after[draws]
        if len(watched := np.flatnonzero(stands & lanes.watchers.watched[at])):
            stands[watched] = lanes.watchers.is_free(at[watched])
        self.counters.drafts_accepted += int(np.count_nonzero(stands & ~lanes.scoring[at]))
        return draws[stands]

    def _start_decoding(self) -> None:
        """In order only, since a group may read blocks that one before it is still computing."""
        lanes, filling = self.running.lanes, self.running.filling
        while filling:
            group = next(iter(filling))
            live = [lane for lane in group.lanes if self.running.tables.count[lane]]
            if any(lanes.unfilled(lane) for lane in live):
                break
            lanes.decoding[live] = group.decoding = True
            group.filling = []
            del filling[group]

    def _restart_long_groups(self) -> None:
        """When a sequence crosses LongRoPE's threshold, all of its keys change."""
        if threshold := self.limits.short_length:
            lanes = self.running.lanes
            crossing = lanes.decoding & ~lanes.is_long & (lanes.computed >= threshold)
            for group in dict.fromkeys(lanes.group[crossing]):
                self._preempt(group, may_swap=False)

    def _preempt(self, group: Group, may_swap: bool) -> None:
        self.preemption.preempt(group, may_swap)
        self.admission.waiting.add_first(group)

    def _make_room(self) -> tuple[np.ndarray, np.ndarray]:
        """The lanes that decode in this step and how many tokens each computes, with blocks to write to."""
        lanes, tables = self.running.lanes, self.running.tables
        while True:
            at = np.flatnonzero(lanes.decoding)
            first = lanes.computed[at]
            extra = self._tokens_ahead(at)
            if extra.any() and tables.make_writable(at, first, first + 1 + extra):
                self.counters.drafts += int(extra[~lanes.scoring[at]].sum())
                return at, 1 + extra
            if tables.make_writable(at, first, first + 1):
                return at, np.ones(len(at), np.intp)
            self._preempt(next(reversed(self.running.groups)), may_swap=True)

    def _tokens_ahead(self, at: np.ndarray) -> np.ndarray:
        """Given and guessed tokens need not wait for each other, so they take what the step has to spare."""
        lanes, limits = self.running.lanes, self.limits
        extra = (lanes.limit[at] - lanes.made[at] - 1) * lanes.scoring[at]
        # A guess could carry one lane of a group over LongRoPE's threshold before the others.
        if len(at) < limits.draft_tokens and not limits.short_length:
            extra += write_drafts(lanes, at, limits.draft_tokens - len(at))
        return np.clip(limits.tokens - len(at) - starts(extra), 0, extra)

    def _next_chunks(self, budget: int) -> list[Chunk]:
        lanes = self.running.lanes
        chunks: list[Chunk] = []
        for group in self.running.filling:
            for lane in group.filling:
                if budget and self.limits.copies_beginnings:
                    self.running.copy_beginning(lane)
                first, unfilled = int(lanes.computed[lane]), lanes.unfilled(lane)
                if unfilled and not budget:
                    return chunks
                if count := min(unfilled, budget):
                    budget -= count
                    ends_prompt = count == unfilled and not lanes.made[lane]
                    drawing = [] if not ends_prompt else [lane] if group.is_beam else group.lanes
                    chunks.append(Chunk(lane, lanes.sequence(lane)[first : first + count], drawing))
                    self.counters.prompt_tokens_computed += min(
                        max(len(group.request.prompt) - first, 0), count
                    )
                    self.counters.tokens_recomputed += min(max(int(group.reached) - first, 0), count)
        return chunks

    def _build(self, decoding: np.ndarray, counts: np.ndarray, chunks: list[Chunk]) -> Step:
        """The step's tokens are those of lanes with one, then of other decoding lanes, then the chunks."""
        lanes, tables = self.running.lanes, self.running.tables
        single, twins, eldest = find_twins(lanes, decoding[counts == 1])
        lanes.computed[twins] += 1
        lanes.origin[:] = -1
        sharing = single if self._share_reads else single[:0]
        settled = self._overlap.settled if self._overlap else lanes.computed
        order, shared, covered = find_shared(tables, sharing, settled[sharing], self.limits)
        single[: len(order)] = single[order]
        decoding = np.concatenate([single, decoding[counts > 1]])
        counts = np.concatenate([np.ones_like(single), counts[counts > 1]])
        drawing, ahead = decoding.repeat(counts), ranks(counts)
        fed = lanes.tokens[drawing, lanes.made[drawing] - 1 + ahead]

        filling = np.array([chunk.lane for chunk in chunks], np.intp)
        sizes = np.array([len(chunk.tokens) for chunk in chunks], np.intp)
        at, counts = np.concatenate([decoding, filling]), np.concatenate([counts, sizes])
        first = lanes.computed[at]
        positions = first.repeat(counts) + ranks(counts)
        lanes.computed[at] += counts
        if self.limits.copies_beginnings:
            for lane, start in zip(filling, first[len(decoding) :], strict=True):
                self.running.note_computed(lane, start)

        starters = np.array([lane for chunk in chunks for lane in chunk.drawing], np.intp)
        per_chunk = np.array([len(chunk.drawing) for chunk in chunks], np.intp)
        source = np.concatenate([np.arange(len(fed)), (len(fed) + sizes.cumsum() - 1).repeat(per_chunk)])
        self._flight = Flight(
            source=source,
            lane=np.concatenate([drawing, starters]),
            table=np.concatenate([drawing, filling.repeat(per_chunk)]),
            ahead=np.concatenate([ahead, np.zeros_like(starters)]),
            after=np.concatenate([fed, np.zeros_like(starters)]),
        )
        if len(twins):
            self._flight = self._flight.with_twins(twins, self._flight.first_draws(self.limits.lanes)[eldest])
        self._count_memory()
        return Step(
            *tables.flush(),
            tokens=np.concatenate([fed, *(chunk.tokens for chunk in chunks)]),
            positions=positions,
            is_long=lanes.is_long[at].repeat(counts),
            slots=tables.slots(at.repeat(counts), positions),
            spans=all_spans(at, first, counts, shared, covered, self.limits),
            draws=self._draws(),
        )

    def _draws(self) -> Draws:
        lanes, at = self.running.lanes, self._flight.lane
        made, prompt_length = lanes.made[at] + self._flight.ahead, lanes.prompt_length[at]
        if self._overlap:
            made += self._overlap.awaited[at]
        target, scoring = np.full(len(at), -1), lanes.scoring[at]
        target[scoring] = lanes.tokens[at[scoring], made[scoring]]
        return Draws(
            source=self._flight.source,
            table=self._flight.table,
            length=prompt_length + made,
            prompt_length=prompt_length,
            noise=lanes.noise[at] + made,
            no_eos=made < lanes.min_tokens[at],
            target=target,
            rules=lanes.rule.take(at),
        )

    def _count_memory(self) -> None:
        counters, running, size = self.counters, self.running, self.limits.block_size
        entries = int(running.tables.count.sum())
        # A block that is not full belongs to one lane, now that every writer has its own.
        empty = entries * size - int(running.lanes.computed.sum())
        counters.steps += 1
        counters.blocks_unshared += entries
        counters.blocks_allocated += running.pool.used
        counters.slots_allocated += running.pool.used * size
        counters.slots_filled += running.pool.used * size - empty
