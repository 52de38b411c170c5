"""The watchers of the running lanes, which end them at stop strings and mask their tokens."""

from typing import Any

import numpy as np

from batchgen.step import Masks
from batchgen.watcher import Watcher


class Watchers:
    def __init__(self, lanes: int) -> None:
        self.watched = np.zeros(lanes, bool)
        self._watcher = np.full(lanes, None, object)

    def open(self, lanes: np.ndarray, watcher: Watcher, starting: np.ndarray) -> None:
        """Watch these lanes. Those in `starting` begin now, and the others are restored or forked later."""
        self.watched[lanes] = True
        for lane in starting:
            self._watcher[lane] = watcher.fork()

    def close(self, lanes: np.ndarray) -> None:
        self.watched[lanes], self._watcher[lanes] = False, None

    def save(self, lane: int) -> Any:
        """Return what `restore` needs to go on after a preemption."""
        return self._watcher[lane]

    def restore(self, lane: int, saved: Any) -> None:
        self._watcher[lane] = saved

    def push(self, lanes: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Give each of some watched lanes its next token, and return which of them end with it."""
        pairs = zip(self._watcher[lanes], tokens.tolist(), strict=True)
        return np.array([watcher.push(token) for watcher, token in pairs], bool)

    def masks(self, lanes: np.ndarray, draws: np.ndarray) -> Masks | None:
        """Return the masks of some watched lanes' next tokens. `draws` has the draw of each."""
        masks = [watcher.mask() for watcher in self._watcher[lanes]]
        masked = [place for place, mask in enumerate(masks) if mask is not None]
        if not masked:
            return None
        return Masks(draws[masked], np.arange(len(masked)), np.stack([masks[place] for place in masked]))

    def is_free(self, lanes: np.ndarray) -> np.ndarray:
        """Return which of some watched lanes may take any token next."""
        return np.array([watcher.mask() is None for watcher in self._watcher[lanes]], bool)

    def branch(
        self, parents: np.ndarray, tokens: np.ndarray, asked: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Try the candidates of some beam searches. All arrays are [searches, candidates], best first.

        Only candidates in `asked` are tried, until `width` of them go on. Returns which ones a watcher
        ends, and the states of the others for `adopt`.
        """
        stopped, states = np.zeros(tokens.shape, bool), np.full(tokens.shape, None, object)
        for search in np.flatnonzero(asked.any(1)).tolist():
            wanted = width
            for rank in np.flatnonzero(asked[search]).tolist():
                states[search, rank] = watcher = self._watcher[parents[search, rank]].fork()
                stopped[search, rank] = watcher.push(int(tokens[search, rank]))
                wanted -= not stopped[search, rank]
                if not wanted:
                    break
        return stopped, states

    def adopt(self, lanes: np.ndarray, states: np.ndarray) -> None:
        """Give the next beams the states that `branch` made for their candidates."""
        self._watcher[lanes] = states
