"""Divides the cache's memory between the blocks of the KV cache and the states of recurrent layers."""

from typing import NamedTuple

MIN_SEQS, MIN_SAVED = 4, 4
MIN_SLOTS = MIN_SEQS + MIN_SAVED
SEQS_PER_SAVED = 8


class StateSlots(NamedTuple):
    max_seqs: int
    saved: int  # the slots for the states of shared prefixes
    bytes: int  # of all the slots together


def state_slots(budget: int, state_bytes: int, most_seqs: int) -> StateSlots:
    """Return as many slots as half of `budget` holds, but at least MIN_SLOTS.

    A running sequence needs a slot however short it is, so this is what limits the number of sequences. A
    model without recurrent layers has states of 0 bytes, and keeps `most_seqs`.
    """
    if not state_bytes:
        return StateSlots(most_seqs, 0, 0)
    slots = max(budget // 2 // state_bytes, MIN_SLOTS)
    max_seqs = min(slots - max(slots // (SEQS_PER_SAVED + 1), MIN_SAVED), most_seqs)
    saved = max(min(max_seqs // SEQS_PER_SAVED, slots - max_seqs), MIN_SAVED)
    return StateSlots(max_seqs, saved, (max_seqs + saved) * state_bytes)
