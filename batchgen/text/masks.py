"""This module builds token bitmasks in the format that the engine takes."""

from collections.abc import Sequence

import numpy as np


def mask_of(tokens: Sequence[int] | np.ndarray, vocab: int) -> np.ndarray:
    """Return the bitmask that allows these tokens, [ceil(vocab / 32)] int32, with the lowest bit first."""
    ids = np.asarray(tokens, np.uint32)
    words = np.zeros(-(-vocab // 32), np.uint32)
    np.bitwise_or.at(words, ids >> 5, np.uint32(1) << (ids & 31))
    return words.view(np.int32)
