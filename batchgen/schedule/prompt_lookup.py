"""Speculative decoding by prompt lookup, which needs no draft model.

It finds a sequence's last few tokens in its prompt, in its own output or in another sample's, and takes the
tokens that followed there as a draft. A draft token is computed along with the sequence's last token, and is
accepted only if the draw before it gives that very token. A draw's noise depends only on its position, so
the output is the same as without speculation.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from batchgen.schedule.sequences import Sequences

# Each pair is the tokens that must match, and the length of the draft. A longer match is better evidence.
MATCHES = ((6, 8), (3, 4), (2, 2))
SIBLINGS = 4  # the most other samples that are searched
SEARCHES = 32  # the most in one step, since the device waits for them


def write_drafts(seqs: Sequences, at: np.ndarray, spare: int) -> np.ndarray:
    """Write at most `spare` draft tokens after these sequences' tokens, and return how many each one got."""
    counts = np.zeros(len(at), np.intp)
    length, room = seqs.num_generated[at], seqs.max_tokens[at] - seqs.num_generated[at] - 1
    due = (seqs.beam_width[at] == 1) & ~seqs.scoring[at] & (room > 0) & (length >= seqs.next_draft[at])
    for place in np.flatnonzero(due)[:SEARCHES]:
        if not spare:
            break
        draft = _look_up(seqs, at[place])[: min(spare, room[place])]
        if seqs.group[at[place]].request.images:  # The draft ends before any image's number.
            draft = draft[np.logical_and.accumulate(draft >= 0)]
        seqs.write(at[place], draft, start=length[place])
        counts[place] = len(draft)
        spare -= len(draft)
        if not len(draft):  # It sits out some steps, so that the other sequences get their turn.
            seqs.next_draft[at[place]] = length[place] + 1 + len(at) // SEARCHES
    return counts


def _look_up(seqs: Sequences, seq: int) -> np.ndarray:
    own = seqs.all_tokens(seq).astype(np.int32, copy=False)
    texts = [own.tobytes(), *itertools.islice(_siblings(seqs, seq), SIBLINGS)]
    for length, count in MATCHES:
        ending = own[-length:].tobytes()
        for text in texts:
            # This is the latest match that has a token after it.
            start = text.rfind(ending, 0, len(text) - 4)
            if start >= 0 and start % 4 == 0:
                return np.frombuffer(text, np.int32, offset=start + len(ending))[:count]
    return own[:0]


def _siblings(seqs: Sequences, seq: int) -> Iterator[bytes]:
    group = seqs.group[seq]
    yield from (np.array(each.tokens, np.int32).tobytes() for each in group.state.sequences.values())
    yield from (seqs.generated(other).tobytes() for other in group.seqs if other != seq)
