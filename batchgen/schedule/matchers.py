"""The watchers of the running lanes, which end them at stop strings and mask their tokens."""

import numpy as np

from batchgen.core.matcher import Watcher
from batchgen.core.step import Masks
from batchgen.schedule.automaton import FIRST_MASK, NO_STATE, UNMASKED, Automaton


class Watchers:
    """Each lane's watcher is the number of a state, so a step's tokens are looked up all at once."""

    def __init__(self, lanes: int) -> None:
        self.watched = np.zeros(lanes, bool)
        self._states = np.full(lanes, NO_STATE)
        self._automaton = Automaton(lanes)

    def open(self, lanes: np.ndarray, watcher: Watcher, starting: np.ndarray) -> None:
        """Watch these lanes. Those in `starting` begin now, and the others are restored or forked later."""
        self.watched[lanes], self._states[starting] = True, self._automaton.number(watcher)

    def close(self, lanes: np.ndarray) -> None:
        self.watched[lanes], self._states[lanes] = False, NO_STATE

    def save(self, lane: int) -> Watcher | None:
        """Return what `restore` needs to go on after a preemption."""
        return self._automaton.watcher(int(self._states[lane]))

    def restore(self, lane: int, saved: Watcher | None) -> None:
        self._states[lane] = NO_STATE if saved is None else self._automaton.number(saved)

    def push(self, lanes: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Give each of some watched lanes its next token, and return which of them end with it."""
        self._states[lanes], ended = self._automaton.advance(self._states[lanes], tokens)
        return ended

    def masks(self, lanes: np.ndarray, draws: np.ndarray) -> Masks | None:
        """Return the masks of some watched lanes' next tokens. `draws` has the draw of each.

        It may renumber the states, so it must not come between `branch` and `adopt`.
        """
        if self._automaton.is_full:
            self._automaton, self._states = self._automaton.trimmed(self._states)
        masks = self._automaton.masks(self._states[lanes])
        if not len(masked := np.flatnonzero(masks != UNMASKED)):
            return None
        rows = masks[masked].astype(np.intp)
        has_bits = np.flatnonzero(rows >= FIRST_MASK)
        is_used = np.bincount(rows[has_bits]) > 0
        rows[has_bits] = is_used.cumsum()[rows[has_bits]] - 1
        return Masks(draws[masked], rows, self._automaton.bits(np.flatnonzero(is_used)))

    def is_free(self, lanes: np.ndarray) -> np.ndarray:
        """Return which of some watched lanes may take any token next."""
        return self._automaton.masks(self._states[lanes]) == UNMASKED

    def branch(
        self, parents: np.ndarray, tokens: np.ndarray, asked: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Try the candidates of some beam searches. All arrays are [searches, candidates], best first.

        Only candidates in `asked` are tried, and at least until `width` of them go on. Returns which ones
        a watcher ends, and the states of the others for `adopt`.
        """
        stopped, states = np.zeros(tokens.shape, bool), np.full(tokens.shape, NO_STATE)

        def attempt(at: np.ndarray) -> None:
            if at.any():
                states[at], stopped[at] = self._automaton.advance(self._states[parents[at]], tokens[at])

        if asked.any():
            is_best = asked.cumsum(1) <= width
            attempt(asked & is_best)
            attempt(asked & ~is_best & stopped.any(1, keepdims=True))
        return stopped, states

    def adopt(self, lanes: np.ndarray, states: np.ndarray) -> None:
        """Give the next beams the states that `branch` made for their candidates."""
        self._states[lanes] = states
