"""Sets of tokens as bits in int32 words, lowest bit first: the form in which the engine takes a mask."""

from collections.abc import Sequence

import numpy as np


def mask_of(tokens: Sequence[int] | np.ndarray, vocab: int) -> np.ndarray:
    ids = np.asarray(tokens, np.uint32)
    words = np.zeros(-(-vocab // 32), np.uint32)
    np.bitwise_or.at(words, ids >> 5, np.uint32(1) << (ids & 31))
    return words.view(np.int32)
