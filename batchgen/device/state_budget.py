"""Divides the cache's memory between the blocks of the KV cache and the states of recurrent layers."""

from typing import NamedTuple

MIN_SEQS, MIN_SAVED = 4, 4
MIN_SLOTS = MIN_SEQS + MIN_SAVED
SEQS_PER_SAVED = 8


class StateSlots(NamedTuple):
    max_seqs: int
    saved: int  # the slots for the states of shared prefixes
    bytes: int  # of all the slots together


def state_slots(budget: int, state_bytes: int, longest_bytes: int, most_seqs: int) -> StateSlots:
    """Return the slots that `budget` pays for, which are at least MIN_SLOTS.

    A running sequence needs a slot however short it is, so this is what limits the number of sequences. Their
    lengths are not known yet, and with half of the budget each, neither states nor blocks can run out at less
    than half of the best number. But no slot leaves more for blocks than `longest_bytes`, which is what the
    longest sequence can fill. A model without recurrent layers has states of 0 bytes, and keeps `most_seqs`.
    """
    if not state_bytes:
        return StateSlots(most_seqs, 0, 0)
    slots = max(budget // (state_bytes + min(state_bytes, longest_bytes)), MIN_SLOTS)
    max_seqs = min(slots - max(slots // (SEQS_PER_SAVED + 1), MIN_SAVED), most_seqs)
    saved = max(min(max_seqs // SEQS_PER_SAVED, slots - max_seqs), MIN_SAVED)
    return StateSlots(max_seqs, saved, (max_seqs + saved) * state_bytes)
