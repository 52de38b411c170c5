"""Plans each step, and applies its result.

There is one rule for prompts, decoding, recomputation and scoring: a sequence has tokens that are not in the
cache yet, and a step computes some of them. Sequences that decode come first, and prompts fill what is left.
"""

from dataclasses import dataclass

import numpy as np

from batchgen.core.records import Counters, Request, RequestOutput
from batchgen.core.step import Masks, SamplingBatch, SchedulerConfig, Step, StepResult
from batchgen.schedule.admission import Admission
from batchgen.schedule.arrays import ranks, starts
from batchgen.schedule.beams import Selection, advance_beams, beam_sets, select_beams
from batchgen.schedule.groups import SequenceGroup
from batchgen.schedule.in_flight import DROPPED, InFlightStep
from batchgen.schedule.overlap import Overlap
from batchgen.schedule.preemption import Preemption
from batchgen.schedule.prompt_lookup import write_drafts
from batchgen.schedule.running import Running
from batchgen.schedule.samples import advance_samples, find_duplicates
from batchgen.schedule.spans import all_spans, find_shared


@dataclass(frozen=True)
class PrefillChunk:
    """Some of the tokens that a sequence has to compute before it can decode."""

    seq: int
    tokens: np.ndarray
    drawing: list[int]  # if it ends a prompt: the sequences that draw their first token from its logits


class Scheduler:
    def __init__(self, config: SchedulerConfig, prefix_sharing: bool, counters: Counters) -> None:
        self.config = config
        self.counters = counters
        self.running = Running(config, prefix_sharing)
        self.preemption = Preemption(self.running, counters)
        self.admission = Admission(self.running, self.preemption, by_prefix=prefix_sharing)
        self._share_reads = prefix_sharing
        self._in_flight = InFlightStep(*np.zeros((5, 0), np.intp))  # of the step that was planned last
        self._overlap: Overlap | None = None  # if it was planned early, until the result before it is applied

    def submit(self, request: Request) -> None:
        self.admission.submit(request)

    def admit(self) -> None:
        self.admission.admit()

    def take_outputs(self) -> list[RequestOutput]:
        outputs, self.running.outputs = self.running.outputs, []
        return outputs

    def schedule(self) -> Step | None:
        """The next step, or None if every request has been answered."""
        while True:
            if not self.running.groups:
                self.admit()
            if not self.running.groups:
                return None
            self._start_decoding()
            self._restart_long_groups()
            decoding, counts = self._make_room()
            chunks = self._next_chunks(self.config.token_budget - int(counts.sum()))
            if len(decoding) or chunks:
                return self._build(decoding, counts, chunks)

    def schedule_ahead(self) -> Step | None:
        """The next step, planned while this one runs; or None, if it depends on more than tokens.

        It takes every sequence to go on to its limit, so one that ends sooner computes a token for nothing.
        """
        seqs, config, in_flight = self.running.seqs, self.config, self._in_flight
        if not config.overlap_scheduling or config.draft_tokens or config.short_length:
            return None
        if seqs.scoring[in_flight.seq[in_flight.ahead == 0]].any():
            return None
        self._fork()
        self._start_decoding()
        overlap = Overlap(self.running, in_flight)
        at = np.flatnonzero(seqs.decoding & (seqs.made + overlap.awaited < seqs.limit))
        if not self.running.tables.make_writable(at, seqs.computed[at], seqs.computed[at] + 1):
            return None
        chunks = self._next_chunks(config.token_budget - len(at))
        if not (len(at) or chunks):
            return None
        self._overlap, seqs.origin[:] = overlap, -1  # without their tokens, twins cannot be told
        return self._build(at, np.ones_like(at), chunks)

    def complete(self, early: Step, result: StepResult) -> Step:
        """Put in the tokens and the forks of beams that it was planned without."""
        assert self._overlap
        return self._overlap.complete(early, self._in_flight, result)

    def masks(self) -> Masks | None:
        """What the matchers allow in the planned step's draws."""
        seqs, drawing = self.running.seqs, self._in_flight.seq
        watched = np.flatnonzero(seqs.matchers.watched[drawing] & (self._in_flight.ahead == 0))
        return seqs.matchers.masks(drawing[watched], watched) if len(watched) else None

    def update(self, result: StepResult) -> None:
        running, seqs, overlap = self.running, self.running.seqs, self._overlap
        if overlap:
            in_flight, selections = overlap.in_flight, overlap.selections
        else:
            self._fork()
            in_flight, selections = self._in_flight, self._select_beams(result)
        draws = np.flatnonzero((in_flight.ahead == 0) & (seqs.width[in_flight.seq] == 1))
        for selection in selections:
            advance_beams(running, selection, result)
            self.counters.tokens_generated += int(np.count_nonzero(selection.sets.draws >= 0))
        while len(draws):
            at = in_flight.seq[draws]
            if not overlap:
                seqs.computed[at] = seqs.prompt_length[at] + seqs.made[at]  # any more rest on guesses
            advance_samples(running, at, draws, result)
            self.counters.tokens_generated += len(draws)
            draws = self._standing(in_flight, draws[draws + 1 < len(in_flight.seq)] + 1)
        if overlap:
            has_ended = overlap.awaited & ~seqs.decoding
            self._in_flight.ahead[has_ended[self._in_flight.seq]] = DROPPED
            self._overlap = None

    def _select_beams(self, result: StepResult) -> list[Selection]:
        """Choose the next beams and fork their tables, where no step has been planned early."""
        selections = []
        for sets in beam_sets(self.running.seqs, self._in_flight):
            selections.append(selection := select_beams(self.running, sets, result))
            if (is_forked := selection.parents != selection.targets).any():
                self.running.tables.fork(selection.parents[is_forked], selection.targets[is_forked])
        return selections

    def _fork(self) -> None:
        """What follows from the running step, whichever tokens it draws. Twice does no harm."""
        seqs, in_flight = self.running.seqs, self._in_flight
        forking = in_flight.seq != in_flight.table
        if forking.any():
            parents, children = in_flight.table[forking], in_flight.seq[forking]
            self.running.tables.fork(parents, children)
            seqs.computed[children] = seqs.computed[parents]
            seqs.origin[children] = seqs.origin[parents] = parents
        seqs.decoding[in_flight.seq[in_flight.ahead == 0]] = True

    def _standing(self, in_flight: InFlightStep, draws: np.ndarray) -> np.ndarray:
        """Those that go on from the token which their sequence has just taken, and needed no mask."""
        seqs = self.running.seqs
        draws = draws[(in_flight.ahead[draws] > 0) & seqs.decoding[in_flight.seq[draws]]]
        at = in_flight.seq[draws]
        stands = seqs.tokens[at, seqs.made[at] - 1] == in_flight.after[draws]
        if len(watched := np.flatnonzero(stands & seqs.matchers.watched[at])):
            stands[watched] = seqs.matchers.is_free(at[watched])
        self.counters.drafts_accepted += int(np.count_nonzero(stands & ~seqs.scoring[at]))
        return draws[stands]

    def _start_decoding(self) -> None:
        """In order only, since a group may read blocks that one before it is still computing."""
        seqs, filling = self.running.seqs, self.running.filling
        while filling:
            group = next(iter(filling))
            live = [seq for seq in group.seqs if self.running.tables.count[seq]]
            if any(seqs.unfilled(seq) for seq in live):
                break
            seqs.decoding[live] = group.decoding = True
            group.filling = []
            del filling[group]

    def _restart_long_groups(self) -> None:
        """When a sequence crosses LongRoPE's threshold, all of its keys change."""
        if threshold := self.config.short_length:
            seqs = self.running.seqs
            crossing = seqs.decoding & ~seqs.is_long & (seqs.computed >= threshold)
            for group in dict.fromkeys(seqs.group[crossing]):
                self._preempt(group, may_swap=False)

    def _preempt(self, group: SequenceGroup, may_swap: bool) -> None:
        self.preemption.preempt(group, may_swap)
        self.admission.waiting.add_first(group)

    def _make_room(self) -> tuple[np.ndarray, np.ndarray]:
        """The sequences that decode in this step and how many tokens each computes, with blocks to write to."""
        seqs, tables = self.running.seqs, self.running.tables
        while True:
            at = np.flatnonzero(seqs.decoding)
            first = seqs.computed[at]
            extra = self._tokens_ahead(at)
            if extra.any() and tables.make_writable(at, first, first + 1 + extra):
                self.counters.drafts += int(extra[~seqs.scoring[at]].sum())
                return at, 1 + extra
            if tables.make_writable(at, first, first + 1):
                return at, np.ones(len(at), np.intp)
            self._preempt(next(reversed(self.running.groups)), may_swap=True)

    def _tokens_ahead(self, at: np.ndarray) -> np.ndarray:
        """Given and guessed tokens need not wait for each other, so they take what the step has to spare."""
        seqs, config = self.running.seqs, self.config
        extra = (seqs.limit[at] - seqs.made[at] - 1) * seqs.scoring[at]
        # A guess could carry one sequence of a group over LongRoPE's threshold before the others.
        if len(at) < config.draft_tokens and not config.short_length:
            extra += write_drafts(seqs, at, config.draft_tokens - len(at))
        return np.clip(config.token_budget - len(at) - starts(extra), 0, extra)

    def _next_chunks(self, budget: int) -> list[PrefillChunk]:
        seqs = self.running.seqs
        chunks: list[PrefillChunk] = []
        for group in self.running.filling:
            for seq in group.filling:
                if budget and self.config.copy_partial_blocks:
                    self.running.copy_partial_block(seq)
                first, unfilled = int(seqs.computed[seq]), seqs.unfilled(seq)
                if unfilled and not budget:
                    return chunks
                if count := min(unfilled, budget):
                    budget -= count
                    ends_prompt = count == unfilled and not seqs.made[seq]
                    drawing = [] if not ends_prompt else [seq] if group.is_beam else group.seqs
                    chunks.append(PrefillChunk(seq, seqs.sequence(seq)[first : first + count], drawing))
                    self.counters.prompt_tokens_computed += min(
                        max(len(group.request.prompt) - first, 0), count
                    )
                    self.counters.tokens_recomputed += min(max(int(group.reached) - first, 0), count)
        return chunks

    def _build(self, decoding: np.ndarray, counts: np.ndarray, chunks: list[PrefillChunk]) -> Step:
        """The step's tokens are those of sequences with one, then of other decoding sequences, then the chunks."""
        seqs, tables = self.running.seqs, self.running.tables
        single, duplicates, eldest = find_duplicates(seqs, decoding[counts == 1])
        seqs.computed[duplicates] += 1
        seqs.origin[:] = -1
        sharing = single if self._share_reads else single[:0]
        settled = self._overlap.settled if self._overlap else seqs.computed
        order, shared, covered = find_shared(tables, sharing, settled[sharing], self.config)
        single[: len(order)] = single[order]
        decoding = np.concatenate([single, decoding[counts > 1]])
        counts = np.concatenate([np.ones_like(single), counts[counts > 1]])
        drawing, ahead = decoding.repeat(counts), ranks(counts)
        fed = seqs.tokens[drawing, seqs.made[drawing] - 1 + ahead]

        filling = np.array([chunk.seq for chunk in chunks], np.intp)
        sizes = np.array([len(chunk.tokens) for chunk in chunks], np.intp)
        at, counts = np.concatenate([decoding, filling]), np.concatenate([counts, sizes])
        first = seqs.computed[at]
        positions = first.repeat(counts) + ranks(counts)
        seqs.computed[at] += counts
        if self.config.copy_partial_blocks:
            for seq, start in zip(filling, first[len(decoding) :], strict=True):
                self.running.note_computed(seq, start)

        starters = np.array([seq for chunk in chunks for seq in chunk.drawing], np.intp)
        per_chunk = np.array([len(chunk.drawing) for chunk in chunks], np.intp)
        source = np.concatenate([np.arange(len(fed)), (len(fed) + sizes.cumsum() - 1).repeat(per_chunk)])
        self._in_flight = InFlightStep(
            source=source,
            seq=np.concatenate([drawing, starters]),
            table=np.concatenate([drawing, filling.repeat(per_chunk)]),
            ahead=np.concatenate([ahead, np.zeros_like(starters)]),
            after=np.concatenate([fed, np.zeros_like(starters)]),
        )
        if len(duplicates):
            self._in_flight = self._in_flight.with_duplicates(
                duplicates, self._in_flight.first_draws(self.config.max_seqs)[eldest]
            )
        self._count_memory()
        return Step(
            *tables.flush(),
            tokens=np.concatenate([fed, *(chunk.tokens for chunk in chunks)]),
            positions=positions,
            is_long=seqs.is_long[at].repeat(counts),
            slots=tables.slots(at.repeat(counts), positions),
            spans=all_spans(at, first, counts, shared, covered, self.config),
            draws=self._draws(),
        )

    def _draws(self) -> SamplingBatch:
        seqs, at = self.running.seqs, self._in_flight.seq
        made, prompt_length = seqs.made[at] + self._in_flight.ahead, seqs.prompt_length[at]
        if self._overlap:
            made += self._overlap.awaited[at]
        target, scoring = np.full(len(at), -1), seqs.scoring[at]
        target[scoring] = seqs.tokens[at[scoring], made[scoring]]
        return SamplingBatch(
            source=self._in_flight.source,
            table=self._in_flight.table,
            length=prompt_length + made,
            prompt_length=prompt_length,
            noise=seqs.noise[at] + made,
            no_eos=made < seqs.min_tokens[at],
            target=target,
            params=seqs.params.take(at),
        )

    def _count_memory(self) -> None:
        counters, running, size = self.counters, self.running, self.config.block_size
        entries = int(running.tables.count.sum())
        # A block that is not full belongs to one sequence, now that every writer has its own.
        empty = entries * size - int(running.seqs.computed.sum())
        counters.steps += 1
        counters.blocks_unshared += entries
        counters.blocks_allocated += running.pool.used
        counters.slots_allocated += running.pool.used * size
        counters.slots_filled += running.pool.used * size - empty
