"""The scheduler: it chooses the tokens of each step, and applies the step's result to the sequences.

Prefill, decoding, recomputation and scoring follow one rule: a sequence has tokens that are not in the KV
cache yet, and a step computes some of them. Decoding sequences come first, and chunks of prompts fill the
rest of the step's token budget.

A sequence is a row number in the `Sequences` table, `seqs`. Throughout, `at` is an array of such numbers.
"""

import numpy as np

from batchgen.core.records import Counters, Request, RequestOutput
from batchgen.core.step import Masks, SchedulerConfig, Step, StepResult
from batchgen.schedule.admission import Admission
from batchgen.schedule.arrays import starts
from batchgen.schedule.beams import Selection, advance_beams, beam_sets, select_beams
from batchgen.schedule.groups import SequenceGroup
from batchgen.schedule.images import chunk_end
from batchgen.schedule.in_flight import DROPPED, InFlightStep
from batchgen.schedule.overlap import Overlap
from batchgen.schedule.prompt_lookup import write_drafts
from batchgen.schedule.running import Running
from batchgen.schedule.samples import advance_samples
from batchgen.schedule.step_builder import PrefillChunk, build_step


class Scheduler:
    """Schedules by continuous batching, in which sequences join and leave the batch between any two steps."""

    def __init__(self, config: SchedulerConfig, prefix_sharing: bool, counters: Counters) -> None:
        self.config = config
        self.counters = counters
        self.running = Running(config, prefix_sharing, counters)
        self.admission = Admission(self.running)
        self._in_flight = InFlightStep(*np.zeros((5, 0), np.intp))  # the draws of the latest step
        # `schedule_ahead` sets this, and `update` clears it once the running step's result is applied.
        self._overlap: Overlap | None = None

    def submit(self, request: Request) -> None:
        self.admission.submit(request)

    def admit(self) -> None:
        self.admission.admit()

    def take_outputs(self) -> list[RequestOutput]:
        """Return the requests that have finished since the last call."""
        outputs, self.running.outputs = self.running.outputs, []
        return outputs

    def schedule(self) -> Step | None:
        """Return the next step, or None if every request has finished."""
        running = self.running
        while True:
            if not running.groups:
                self.admit()
            if not running.groups:
                return None
            self._start_decoding()
            self._restart_long_groups()
            decoding, counts = self._schedule_decodes()
            chunks = self._schedule_prefills(self.config.token_budget - int(counts.sum()))
            if len(decoding) or chunks:
                return self._build(decoding, counts, chunks)
            if running.groups:  # The oldest prompt needs blocks for its sliding windows, and none is free.
                self._preempt(next(reversed(running.groups)), may_swap=True)

    def schedule_ahead(self) -> Step | None:
        """Return the next step while the latest one still runs, or None if it has to wait for the result.

        It assumes that every sequence goes on to `max_tokens`. One that ends sooner wastes one token's
        work. `complete` must be called on the step before it runs.
        """
        running, seqs, config, in_flight = self.running, self.running.seqs, self.config, self._in_flight
        if not config.overlap_scheduling or config.draft_tokens or config.short_length:
            return None
        if seqs.scoring[in_flight.seq[in_flight.offset == 0]].any():
            return None
        self._fork_samples()
        self._start_decoding()
        overlap = Overlap(running, in_flight)
        at = np.flatnonzero(seqs.decoding & (seqs.num_generated + overlap.awaits_token < seqs.max_tokens))
        if not running.cache.append_slots(at, seqs.num_computed[at], seqs.num_computed[at] + 1):
            return None
        chunks = self._schedule_prefills(config.token_budget - len(at))
        if not (len(at) or chunks):
            return None
        self._overlap = overlap
        seqs.forked_from[:] = -1  # The drawn tokens are not known yet, so equal samples cannot be merged.
        return self._build(at, np.ones_like(at), chunks)

    def complete(self, step: Step, result: StepResult) -> Step:
        """Return a step from `schedule_ahead`, with the tokens and beam forks that `result` decides."""
        assert self._overlap
        return self._overlap.complete(step, self._in_flight, result)

    def masks(self) -> Masks | None:
        """Return the tokens that constraints allow in the draws of the latest step."""
        matchers, seqs = self.running.seqs.matchers, self._in_flight.seq
        draws = np.flatnonzero(matchers.active[seqs] & (self._in_flight.offset == 0))
        return matchers.masks(seqs[draws], draws) if len(draws) else None

    def update(self, result: StepResult) -> None:
        """Give the sequences the tokens that were drawn for them, and free those that end."""
        running, seqs, overlap = self.running, self.running.seqs, self._overlap
        if overlap:
            in_flight, selections = overlap.in_flight, overlap.selections
        else:
            self._fork_samples()
            in_flight, selections = self._in_flight, self._select_beams(result)
        draws = np.flatnonzero((in_flight.offset == 0) & (seqs.beam_width[in_flight.seq] == 1))
        for selection in selections:
            advance_beams(running, selection, result)
            self.counters.tokens_generated += int(np.count_nonzero(selection.sets.draws >= 0))
        # The first round takes each sequence's next token. Later rounds are for drafts and for scoring.
        while len(draws):
            at = in_flight.seq[draws]
            if not overlap:  # Any later keys came from draft tokens that have not been accepted yet.
                seqs.num_computed[at] = seqs.prompt_length[at] + seqs.num_generated[at]
            advance_samples(running, at, draws, result)
            self.counters.tokens_generated += len(draws)
            draws = self._accepted(in_flight, draws[draws + 1 < len(in_flight.seq)] + 1)
        if overlap:
            has_ended = overlap.awaits_token & ~seqs.decoding
            self._in_flight.offset[has_ended[self._in_flight.seq]] = DROPPED
            self._overlap = None

    def _start_decoding(self) -> None:
        """Move the groups whose prefill is done on to decoding, and let sliding windows move on.

        Groups go in order of admission, since one may read blocks that an older one has yet to compute.
        """
        running, seqs = self.running, self.running.seqs
        while running.prefilling:
            group = next(iter(running.prefilling))
            live = running.live(group)
            if any(seqs.num_to_prefill(seq) for seq in live):
                break
            seqs.decoding[live] = group.decoding = True
            group.prefilling = []
            del running.prefilling[group]
        running.cache.slide_windows(seqs.num_computed)

    def _restart_long_groups(self) -> None:
        """Recompute the groups that cross LongRoPE's threshold, since all of their keys change there."""
        if threshold := self.config.short_length:
            seqs = self.running.seqs
            crossing = seqs.decoding & ~seqs.is_long & (seqs.num_computed >= threshold)
            for group in dict.fromkeys(seqs.group[crossing]):
                self._preempt(group, may_swap=False)

    def _schedule_decodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sequences that decode in this step, and the number of tokens that each computes.

        Each gets slots for its tokens. While the pool has too few, the youngest group is preempted.
        """
        seqs, cache = self.running.seqs, self.running.cache
        while True:
            at = np.flatnonzero(seqs.decoding)
            first, extra = seqs.num_computed[at], self._extra_tokens(at)
            if extra.any() and cache.append_slots(at, first, first + 1 + extra):
                self.counters.drafts += int(extra[~seqs.scoring[at]].sum())
                return at, 1 + extra
            if cache.append_slots(at, first, first + 1):
                return at, np.ones(len(at), np.intp)
            self._preempt(next(reversed(self.running.groups)), may_swap=True)

    def _extra_tokens(self, at: np.ndarray) -> np.ndarray:
        """Return how many tokens each sequence computes beyond one: drafts, or more of a text to score."""
        seqs, config = self.running.seqs, self.config
        extra = (seqs.max_tokens[at] - seqs.num_generated[at] - 1) * seqs.scoring[at]
        # A draft could take one sequence of a group over LongRoPE's threshold before the others, and a
        # recurrent state cannot be taken back to before a rejected draft.
        if len(at) < config.draft_tokens and not (config.short_length or config.recurrent):
            extra += write_drafts(seqs, at, config.draft_tokens - len(at))
        return np.clip(config.token_budget - len(at) - starts(extra), 0, extra)

    def _schedule_prefills(self, budget: int) -> list[PrefillChunk]:
        """Return chunks of prompts, in order of admission, that have at most `budget` tokens in all."""
        seqs, cache, counters = self.running.seqs, self.running.cache, self.counters
        chunks: list[PrefillChunk] = []
        for group in self.running.prefilling:
            for seq in group.prefilling:
                if budget and cache.copies_partial_blocks:
                    self.running.copy_partial_block(seq)
                first, remaining = int(seqs.num_computed[seq]), seqs.num_to_prefill(seq)
                count = min(remaining, budget)
                if group.request.images:
                    count = chunk_end(group.request.images, first, first + count) - first
                if count := cache.prefill_slots(seq, first, count):
                    budget -= count
                    ends_prompt = count == remaining and not seqs.num_generated[seq]
                    drawing = [] if not ends_prompt else [seq] if group.is_beam else group.seqs
                    chunks.append(PrefillChunk(seq, seqs.all_tokens(seq)[first : first + count], drawing))
                    counters.prompt_tokens_computed += min(max(len(group.request.prompt) - first, 0), count)
                    counters.tokens_recomputed += min(max(group.computed_before - first, 0), count)
                if count < remaining:
                    return chunks
        return chunks

    def _preempt(self, group: SequenceGroup, may_swap: bool) -> None:
        self.running.preempt(group, may_swap)
        self.admission.waiting.add_first(group)

    def _build(self, decoding: np.ndarray, counts: np.ndarray, chunks: list[PrefillChunk]) -> Step:
        step, self._in_flight = build_step(self.running, decoding, counts, chunks, self._overlap)
        if images := self.running.images:
            sizes = [(self.running.seqs.group[chunk.seq].request, len(chunk.tokens)) for chunk in chunks]
            step = images.add_to(step, self._in_flight, sizes, self.running.prefilling)
        self.counters.steps += 1
        self.running.cache.count_usage(self.running.seqs.num_computed, self.counters)
        return step

    def _fork_samples(self) -> None:
        """Give each sample that drew from another sequence's logits a fork of that sequence's blocks.

        This is how the n samples of a request share one prefill. A second call does no harm.
        """
        seqs, in_flight = self.running.seqs, self._in_flight
        forking = in_flight.seq != in_flight.table
        if forking.any():
            parents, children = in_flight.table[forking], in_flight.seq[forking]
            self.running.cache.fork(parents, children)
            seqs.num_computed[children] = seqs.num_computed[parents]
            seqs.forked_from[children] = seqs.forked_from[parents] = parents
        seqs.decoding[in_flight.seq[in_flight.offset == 0]] = True

    def _select_beams(self, result: StepResult) -> list[Selection]:
        """Choose the next beams and fork their block tables. `Overlap` does this for an overlapped step."""
        selections = []
        for sets in beam_sets(self.running.seqs, self._in_flight):
            selections.append(selection := select_beams(self.running, sets, result))
            if (is_forked := selection.parents != selection.targets).any():
                self.running.cache.fork(selection.parents[is_forked], selection.targets[is_forked])
        return selections

    def _accepted(self, in_flight: InFlightStep, draws: np.ndarray) -> np.ndarray:
        """Verify draft tokens: return the draws whose input is the token that their sequence has just taken.

        These draws were made without a mask, so they are rejected where a constraint now has one.
        """
        seqs = self.running.seqs
        draws = draws[(in_flight.offset[draws] > 0) & seqs.decoding[in_flight.seq[draws]]]
        at = in_flight.seq[draws]
        accepted = seqs.tokens[at, seqs.num_generated[at] - 1] == in_flight.input_token[draws]
        if len(constrained := np.flatnonzero(accepted & seqs.matchers.active[at])):
            accepted[constrained] = seqs.matchers.is_unmasked(at[constrained])
        self.counters.drafts_accepted += int(np.count_nonzero(accepted & ~seqs.scoring[at]))
        return draws[accepted]
