"""Planning a step while the one before it still runs, and completing the plan when its result arrives.

A sample lacks only its token. A beam also lacks its history, since any beam of its set may turn out to be its
parent. But all beams of a set have one length, so each lane gets its position, slot and spans beforehand. A
fork then changes some entries of the lane's table, and copies the filled slots of its last block.
"""

from dataclasses import replace

import numpy as np

from batchgen.core.step import Step, StepResult
from batchgen.schedule.arrays import columns
from batchgen.schedule.beams import Selection, beam_sets, select_beams
from batchgen.schedule.in_flight import Flight
from batchgen.schedule.running import Running


class Overlap:
    """What the early plan of a step assumes about the step in flight."""

    def __init__(self, running: Running, flight: Flight) -> None:
        self.flight = flight
        self.selections: list[Selection] = []  # once the result has arrived
        self._running = running
        self._sets = beam_sets(running.lanes, flight)
        self._sample_draws = flight.first_draws(running.limits.lanes)
        self.awaited = self._sample_draws >= 0  # [lanes]: it is about to get a token
        self.settled = running.lanes.computed.copy()  # [lanes]: no fork will change its keys before this one
        for sets in self._sets:
            self._fill(sets.lanes, sets.draws >= 0)
            self.awaited[sets.lanes], self._sample_draws[sets.lanes] = True, -1
            self.settled[sets.lanes] = self._common_length(sets.lanes)[:, None]

    def complete(self, step: Step, planned: Flight, result: StepResult) -> Step:
        """Return the step that was planned early, with the tokens and the forks that `result` decides."""
        tables, sampled = self._running.tables, self._sample_draws[planned.lane]
        step.tokens[planned.source[sampled >= 0]] = result.tokens[sampled[sampled >= 0]]
        if not self._sets:
            return step

        source = np.empty(len(self.awaited), np.intp)
        source[planned.lane] = planned.source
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
        """A lane that holds no beam may be about to get one, so it takes part as a copy of a live beam."""
        if not is_live.all():
            index, place = np.nonzero(~is_live)
            parents, children = members[index, is_live.argmax(1)[index]], members[index, place]
            self._running.tables.fork(parents, children)
            self._running.lanes.copy(parents, children)
            self._running.lanes.decoding[children] = True

    def _common_length(self, members: np.ndarray) -> np.ndarray:
        """Return how many keys all lanes of each set have in the same full blocks."""
        size, others = self._running.limits.block_size, members[:, 1:].ravel()
        leaders, full = (
            members[:, 0].repeat(members.shape[1] - 1),
            self._running.lanes.computed[others] // size,
        )
        common = self._running.tables.common_blocks(leaders, others, np.zeros_like(full), full)
        return common.reshape(len(members), -1).min(1) * size
