"""A watcher for the fake runner's tokens."""

from dataclasses import dataclass, replace

import numpy as np
from fake import VOCAB


@dataclass
class SumWatcher:
    """Ends a lane when its tokens add up to a multiple of 11, and rules out a token that depends on them."""

    total: int = 1

    def fork(self):
        return replace(self)

    def push(self, token):
        self.total += token
        return self.total % 11 == 0

    def mask(self):
        return np.array([~(1 << self.total % VOCAB)], np.int32) if self.total % 2 else None
