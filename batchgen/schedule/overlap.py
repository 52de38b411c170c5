"""Planning a step while the one before it still runs, and completing the plan when its result arrives.

A sample lacks only its token. A beam also lacks its history, since any beam of its set may turn out to be its
parent. But all beams of a set have one length, so each sequence gets its position, slot and spans beforehand. A
fork then changes some entries of the sequence's table, and copies the filled slots of its last block.
"""

from dataclasses import replace

import numpy as np

from batchgen.core.step import Step, StepResult
from batchgen.schedule.arrays import columns
from batchgen.schedule.beams import Selection, beam_sets, select_beams
from batchgen.schedule.in_flight import InFlightStep
from batchgen.schedule.running import Running


class Overlap:
    """What the early plan of a step assumes about the step in flight."""

    def __init__(self, running: Running, in_flight: InFlightStep) -> None:
        self.in_flight = in_flight
        self.selections: list[Selection] = []  # once the result has arrived
        self._running = running
        self._sets = beam_sets(running.seqs, in_flight)
        self._sample_draws = in_flight.first_draws(running.config.max_seqs)
        self.awaited = self._sample_draws >= 0  # [sequences]: it is about to get a token
        self.settled = (
            running.seqs.computed.copy()
        )  # [sequences]: no fork will change its keys before this one
        for sets in self._sets:
            self._fill(sets.seqs, sets.draws >= 0)
            self.awaited[sets.seqs], self._sample_draws[sets.seqs] = True, -1
            self.settled[sets.seqs] = self._common_length(sets.seqs)[:, None]

    def complete(self, step: Step, planned: InFlightStep, result: StepResult) -> Step:
        """Return the step that was planned early, with the tokens and the forks that `result` decides."""
        tables, sampled = self._running.tables, self._sample_draws[planned.seq]
        step.tokens[planned.source[sampled >= 0]] = result.tokens[sampled[sampled >= 0]]
        if not self._sets:
            return step

        source = np.empty(len(self.awaited), np.intp)
        source[planned.seq] = planned.source
        for sets in self._sets:
            self.selections.append(selection := select_beams(self._running, sets, result))
            step.tokens[source[selection.targets]] = selection.token.take(selection.chosen)
            forked = np.flatnonzero(selection.parents != selection.targets)
            parents, children = selection.parents[forked], selection.targets[forked]
            tables.fork_in_place(parents, children, self.settled[children], step.positions[source[children]])
        moves, changes = tables.flush()
        # An entry that has changed twice is listed twice, and the device may write them in either order.
        places = step.table_changes[:, 0]
        changes = np.concatenate([columns(places, tables.blocks.take(places)), changes])
        return replace(step, moves=step.moves + moves, table_changes=changes)

    def _fill(self, members: np.ndarray, is_live: np.ndarray) -> None:
        """A sequence that holds no beam may be about to get one, so it takes part as a copy of a live beam."""
        if not is_live.all():
            index, place = np.nonzero(~is_live)
            parents, children = members[index, is_live.argmax(1)[index]], members[index, place]
            self._running.tables.fork(parents, children)
            self._running.seqs.copy(parents, children)
            self._running.seqs.decoding[children] = True

    def _common_length(self, members: np.ndarray) -> np.ndarray:
        """Return how many keys all sequences of each set have in the same full blocks."""
        size, others = self._running.config.block_size, members[:, 1:].ravel()
        leaders, full = (
            members[:, 0].repeat(members.shape[1] - 1),
            self._running.seqs.computed[others] // size,
        )
        common = self._running.tables.common_blocks(leaders, others, np.zeros_like(full), full)
        return common.reshape(len(members), -1).min(1) * size
