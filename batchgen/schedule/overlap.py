"""Overlap scheduling: a step is scheduled while the one before it runs, and completed from that one's result.

A sample then lacks only its input token. A beam also lacks its history, since any beam of its search may turn
out to be its parent. But all beams of a search have one length, so each sequence can be given its position,
slot and spans beforehand. A fork then changes some entries of the sequence's block table, and copies the
filled slots of its last block.
"""

from dataclasses import replace

import numpy as np

from batchgen.core.step import Step, StepResult
from batchgen.schedule.arrays import columns
from batchgen.schedule.beams import Selection, beam_sets, select_beams
from batchgen.schedule.in_flight import InFlightStep
from batchgen.schedule.running import Running


class Overlap:
    """What a step that was scheduled ahead assumes about the step in flight."""

    def __init__(self, running: Running, in_flight: InFlightStep) -> None:
        self.in_flight = in_flight
        self.selections: list[Selection] = []  # `complete` sets these
        self._running = running
        self._sets = beam_sets(running.seqs, in_flight)
        self._sample_draws = in_flight.next_draws(running.config.max_seqs)
        self.awaits_token = self._sample_draws >= 0  # [max_seqs]: the step in flight gives it a token
        # [max_seqs]: the number of its first keys that no beam's fork can change
        self.stable_length = running.seqs.num_computed.copy()
        for sets in self._sets:
            self._revive(sets.seqs, sets.draws >= 0)
            self.awaits_token[sets.seqs], self._sample_draws[sets.seqs] = True, -1
            self.stable_length[sets.seqs] = self._common_length(sets.seqs)[:, None]

    def complete(self, step: Step, planned: InFlightStep, result: StepResult) -> Step:
        """Return the step that was scheduled ahead, with the tokens and the forks that `result` decides."""
        cache, sampled = self._running.cache, self._sample_draws[planned.seq]
        step.tokens[planned.source[sampled >= 0]] = result.tokens[sampled[sampled >= 0]]
        if not self._sets:
            return step

        source = np.empty(len(self.awaits_token), np.intp)
        source[planned.seq] = planned.source
        for sets in self._sets:
            self.selections.append(selection := select_beams(self._running, sets, result))
            step.tokens[source[selection.targets]] = selection.token.take(selection.chosen)
            forked = np.flatnonzero(selection.parents != selection.targets)
            parents, children = selection.parents[forked], selection.targets[forked]
            first, end = self.stable_length[children], step.positions[source[children]]
            cache.fork_in_place(parents, children, first, end)
        moves, changes = cache.flush()
        # An entry that has changed twice is listed twice, and the device may write them in either order.
        entries = step.table_changes[:, 0]
        changes = np.concatenate([columns(entries, cache.tables.blocks.take(entries)), changes])
        return replace(step, moves=step.moves + moves, table_changes=changes)

    def _revive(self, members: np.ndarray, is_live: np.ndarray) -> None:
        """Make each sequence that holds no beam a copy of a live one, since it may be about to get a beam."""
        if not is_live.all():
            index, place = np.nonzero(~is_live)
            parents, children = members[index, is_live.argmax(1)[index]], members[index, place]
            self._running.cache.fork(parents, children)
            self._running.seqs.copy(parents, children)
            self._running.seqs.decoding[children] = True

    def _common_length(self, members: np.ndarray) -> np.ndarray:
        """Return how many keys all sequences of each set have in the same full blocks."""
        size, others = self._running.config.block_size, members[:, 1:].ravel()
        leaders, full = (
            members[:, 0].repeat(members.shape[1] - 1),
            self._running.seqs.num_computed[others] // size,
        )
        common = self._running.cache.tables.common_blocks(leaders, others, np.zeros_like(full), full)
        return common.reshape(len(members), -1).min(1) * size
