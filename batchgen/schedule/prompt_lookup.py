"""Guesses a sequence's next tokens by finding its last few in the prompt, in itself, or in a sibling sample.

A guess is fed to the model along with the sequence's last token, and stands only if the draw before it gives
that very token. Noise depends on the position alone, so the output is what it would have been without.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from batchgen.schedule.sequences import Sequences

# (tokens that must match, tokens that are then guessed): a longer match is better evidence.
MATCHES = ((6, 8), (3, 4), (2, 2))
SIBLINGS = 4
SEARCHES = 32  # in a step: the device waits for them


def write_drafts(seqs: Sequences, at: np.ndarray, spare: int) -> np.ndarray:
    """Put guesses after these sequences' tokens, `spare` of them at most, and return how many each has."""
    counts = np.zeros(len(at), np.intp)
    made, room = seqs.made[at], seqs.limit[at] - seqs.made[at] - 1
    due = (seqs.width[at] == 1) & ~seqs.scoring[at] & (room > 0) & (made >= seqs.next_draft[at])
    for place in np.flatnonzero(due)[:SEARCHES]:
        if not spare:
            break
        draft = _look_up(seqs, at[place])[: min(spare, room[place])]
        seqs.write(at[place], draft, start=made[place])
        counts[place] = len(draft)
        spare -= len(draft)
        if not len(draft):  # the others get their turn
            seqs.next_draft[at[place]] = made[place] + 1 + len(at) // SEARCHES
    return counts


def _look_up(seqs: Sequences, seq: int) -> np.ndarray:
    own = seqs.sequence(seq).astype(np.int32, copy=False)
    texts = [own.tobytes(), *itertools.islice(_siblings(seqs, seq), SIBLINGS)]
    for length, count in MATCHES:
        ending = own[-length:].tobytes()
        for text in texts:
            # The latest match that has a token after it.
            start = text.rfind(ending, 0, len(text) - 4)
            if start >= 0 and start % 4 == 0:
                return np.frombuffer(text, np.int32, offset=start + len(ending))[:count]
    return own[:0]


def _siblings(seqs: Sequences, seq: int) -> Iterator[bytes]:
    group = seqs.group[seq]
    yield from (np.array(each.tokens, np.int32).tobytes() for each in group.state.sequences.values())
    yield from (seqs.generated(other).tobytes() for other in group.seqs if other != seq)
