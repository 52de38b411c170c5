"""The matchers of the running sequences, which end them at stop strings and mask their tokens."""

import numpy as np

from batchgen.core.matcher import Matcher
from batchgen.core.step import Masks
from batchgen.schedule.automaton import FIRST_MASK, NO_STATE, UNMASKED, Automaton


class Matchers:
    """Each sequence's matcher is the number of a state, so a step's tokens are looked up all at once."""

    def __init__(self, seqs: int) -> None:
        self.active = np.zeros(seqs, bool)  # the sequences that have a matcher
        self._states = np.full(seqs, NO_STATE)
        self._automaton = Automaton(seqs)

    def open(self, seqs: np.ndarray, matcher: Matcher, starting: np.ndarray) -> None:
        """Give sequences a matcher. Those in `starting` begin now, and the others are restored or forked."""
        self.active[seqs], self._states[starting] = True, self._automaton.number(matcher)

    def close(self, seqs: np.ndarray) -> None:
        self.active[seqs], self._states[seqs] = False, NO_STATE

    def save(self, seq: int) -> Matcher | None:
        """Return what `restore` needs to go on after a preemption."""
        return self._automaton.matcher(int(self._states[seq]))

    def restore(self, seq: int, saved: Matcher | None) -> None:
        self._states[seq] = NO_STATE if saved is None else self._automaton.number(saved)

    def push(self, seqs: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Give each sequence's matcher its next token, and return which of them end with it."""
        self._states[seqs], ended = self._automaton.advance(self._states[seqs], tokens)
        return ended

    def masks(self, seqs: np.ndarray, draws: np.ndarray) -> Masks | None:
        """Return the masks of some sequences' next tokens. `draws` has the draw of each.

        It may renumber the states, so it must not come between `branch` and `adopt`.
        """
        if self._automaton.is_full:
            self._automaton, self._states = self._automaton.trimmed(self._states)
        masks = self._automaton.masks(self._states[seqs])
        if not len(masked := np.flatnonzero(masks != UNMASKED)):
            return None
        rows = masks[masked].astype(np.intp)
        has_bits = np.flatnonzero(rows >= FIRST_MASK)
        is_used = np.bincount(rows[has_bits]) > 0
        rows[has_bits] = is_used.cumsum()[rows[has_bits]] - 1
        return Masks(draws[masked], rows, self._automaton.bits(np.flatnonzero(is_used)))

    def is_unmasked(self, seqs: np.ndarray) -> np.ndarray:
        """Return which of some sequences may take any token next."""
        return self._automaton.masks(self._states[seqs]) == UNMASKED

    def branch(
        self, parents: np.ndarray, tokens: np.ndarray, asked: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Try the candidates of some beam searches. All arrays are [searches, candidates], best first.

        Only candidates in `asked` are tried, and at least until `width` of them go on. It returns which
        ones a matcher ends, and the states of the others for `adopt`.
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

    def adopt(self, seqs: np.ndarray, states: np.ndarray) -> None:
        """Give the next beams the states that `branch` made for their candidates."""
        self._states[seqs] = states
