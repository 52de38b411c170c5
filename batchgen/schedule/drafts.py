"""Guesses a lane's next tokens by finding its last few in the prompt, in itself, or in a sibling sample.

A guess is fed to the model along with the lane's last token, and stands only if the draw before it gives
that very token. Noise depends on the position alone, so the output is what it would have been without.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from batchgen.schedule.lanes import Lanes

# (tokens that must match, tokens that are then guessed): a longer match is better evidence.
MATCHES = ((6, 8), (3, 4), (2, 2))
SIBLINGS = 4


def write_drafts(lanes: Lanes, at: np.ndarray, spare: int) -> np.ndarray:
    """Put guesses after these lanes' tokens, `spare` of them at most, and return how many each has."""
    counts = np.zeros(len(at), np.intp)
    for place, lane in enumerate(at.tolist()):
        most = min(spare, int(lanes.limit[lane] - lanes.made[lane]) - 1)
        if most > 0 and lanes.width[lane] == 1 and not lanes.scoring[lane]:
            draft = _look_up(lanes, lane)[:most]
            lanes.write(lane, draft, start=lanes.made[lane])
            counts[place] = len(draft)
            spare -= len(draft)
    return counts


def _look_up(lanes: Lanes, lane: int) -> np.ndarray:
    own = lanes.sequence(lane).astype(np.int32, copy=False)
    texts = [own.tobytes(), *itertools.islice(_siblings(lanes, lane), SIBLINGS)]
    for length, count in MATCHES:
        ending = own[-length:].tobytes()
        for text in texts:
            # The latest match that has a token after it.
            start = text.rfind(ending, 0, len(text) - 4)
            if start >= 0 and start % 4 == 0:
                return np.frombuffer(text, np.int32, offset=start + len(ending))[:count]
    return own[:0]


def _siblings(lanes: Lanes, lane: int) -> Iterator[bytes]:
    group = lanes.group[lane]
    yield from (np.array(each.tokens, np.int32).tobytes() for each in group.ticket.sequences.values())
    yield from (lanes.generated(other).tobytes() for other in group.lanes if other != lane)
