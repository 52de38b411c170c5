"""A lazily built automaton over all matchers that a job has met.

Each matcher gets a number, and its transitions and its mask are kept in NumPy tables. A step then advances
all sequences with a few lookups, and calls Python code only for what has not been seen before.
"""

from collections.abc import Callable
from typing import Self

import numpy as np

from batchgen.core.matcher import Matcher, masks_of

SPARE = 1024  # the states and masks that are kept beyond those of the running sequences
NO_STATE = 0
# A state's mask is one of these, a number from `FIRST_MASK` on, or ~token if only that token is allowed.
UNKNOWN, UNMASKED, FIRST_MASK = 0, 1, 2
STATE = np.dtype([("classifier", np.int32), ("mask", np.int32), ("ended", bool)], align=True)


class PairCache:
    """A direct-mapped cache of a function of two integers, of which the first is positive."""

    def __init__(self, size: int) -> None:
        self._bits = (size - 1).bit_length()
        self._entries = np.zeros((1 << self._bits, 2), np.int64)  # key, value

    def get(self, firsts: np.ndarray, seconds: np.ndarray, compute: Callable[[int, int], int]) -> np.ndarray:
        """Return the function's value for each pair, with one call of it for each distinct new pair."""
        keys = firsts.astype(np.int64, copy=False) << 32 | seconds
        hashes = keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        slots = (hashes >> np.uint64(64 - self._bits)).view(np.int64)
        entries = self._entries.take(slots, axis=0)
        if len(missing := np.flatnonzero(entries[:, 0] != keys)):
            wanted = keys[missing].tolist()
            found = {key: compute(key >> 32, key & 0xFFFFFFFF) for key in dict.fromkeys(wanted)}
            entries[missing, 0], entries[missing, 1] = wanted, [found[key] for key in wanted]
            self._entries[slots[missing]] = entries[missing]
        return entries[:, 1]


class Automaton:
    """The numbered states and their tables. It grows until its owner replaces it by `trimmed`."""

    def __init__(self, seqs: int) -> None:
        self._seqs = seqs
        self._matchers: dict[int, Matcher] = {}
        self._numbers: dict[Matcher, int] = {}
        self._states = np.zeros(64, STATE)
        self._states["mask"][NO_STATE] = UNMASKED
        self._classifiers: list[Callable[[int], int]] = [lambda token: 0]  # for matchers that have none
        self._classifier_numbers: dict[Callable[[int], int] | None, int] = {None: 0}
        self._masks: list[bytes] = []
        self._mask_numbers: dict[bytes, int] = {}
        self._classes, self._by_class, self._by_token = (PairCache(128 * seqs) for _ in range(3))

    @property
    def is_full(self) -> bool:
        """Whether it holds well over what the running sequences can need. A mask is about 20 KB."""
        return len(self._matchers) > 16 * (self._seqs + SPARE) or len(self._masks) > self._seqs + SPARE

    def trimmed(self, states: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return an automaton that has only these states and their masks, and their numbers there."""
        fresh, numbers = type(self)(self._seqs), np.zeros(len(self._states), np.intp)
        for state in np.unique(states[states != NO_STATE]).tolist():
            numbers[state] = number = fresh.number(self._matchers[state])
            if (mask := int(self._states["mask"][state])) >= FIRST_MASK:
                mask = fresh._number_bits(self._masks[mask - FIRST_MASK])
            fresh._states["mask"][number] = mask
        return fresh, numbers[states]

    def number(self, matcher: Matcher) -> int:
        """Return the state's number, which equal matchers share."""
        state = self._numbers.setdefault(matcher, len(self._matchers) + 1)
        if state not in self._matchers:
            self._matchers[state] = matcher
            if state == len(self._states):
                self._states = np.concatenate([self._states, np.zeros_like(self._states)])
            classifier = matcher.classifier
            if classifier and classifier not in self._classifier_numbers:
                self._classifier_numbers[classifier] = len(self._classifiers)
                self._classifiers.append(classifier)
            self._states[state] = self._classifier_numbers[classifier], UNKNOWN, matcher.ended
        return state

    def matcher(self, state: int) -> Matcher | None:
        return self._matchers.get(state)

    def advance(self, states: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the state that follows each token, and whether its sequence ends there."""
        classes = self._classes.get(self._states["classifier"].take(states) + 1, tokens, self._classify)
        following = self._by_class.get(states, classes, self._after_class)
        if len(rest := np.flatnonzero(following == NO_STATE)):
            following[rest] = self._by_token.get(states[rest], tokens[rest], self._after)
        return following, self._states["ended"].take(following)

    def masks(self, states: np.ndarray) -> np.ndarray:
        """Return each state's mask: `UNMASKED`, a number for `bits`, or ~token if that token is forced."""
        masks = self._states["mask"].take(states)
        if masks.all():
            return masks
        new = np.unique(states[masks == UNKNOWN])
        found = masks_of([self._matchers[state] for state in new.tolist()])
        self._states["mask"][new] = [self._number_mask(mask) for mask in found]
        return self._states["mask"].take(states)

    def bits(self, masks: np.ndarray) -> np.ndarray:
        """Return some numbered masks as [masks, words] int32."""
        joined = bytearray().join([self._masks[mask - FIRST_MASK] for mask in masks.tolist()])
        return np.frombuffer(joined, np.int32).reshape(len(masks), -1 if joined else 1)

    def _classify(self, classifier: int, token: int) -> int:
        return self._classifiers[classifier - 1](token)

    def _after_class(self, state: int, token_class: int) -> int:
        following = self._matchers[state].after_class(token_class)
        return NO_STATE if following is None else self.number(following)

    def _after(self, state: int, token: int) -> int:
        return self.number(self._matchers[state].after(token))

    def _number_mask(self, mask: np.ndarray | None) -> int:
        if mask is None:
            return UNMASKED
        if np.count_nonzero(mask) == 1:
            place = int(mask.astype(bool).argmax())
            if (word := int(mask[place]) & 0xFFFFFFFF).bit_count() == 1:
                return ~(32 * place + word.bit_length() - 1)
        return self._number_bits(mask.tobytes())

    def _number_bits(self, bits: bytes) -> int:
        """Return the number of a mask. Different states often have equal masks, which are uploaded once."""
        number = self._mask_numbers.setdefault(bits, FIRST_MASK + len(self._masks))
        if number == FIRST_MASK + len(self._masks):
            self._masks.append(bits)
        return number
