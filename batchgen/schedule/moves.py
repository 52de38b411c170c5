"""The queue of copies that the device makes before its next forward pass."""

from typing import Literal

import numpy as np

from batchgen.core.step import Move
from batchgen.schedule.arrays import columns


class Moves:
    """The device makes them in order, so a block can be copied and then be given to another sequence."""

    def __init__(self) -> None:
        self._moves: list[Move] = []

    def add(
        self,
        kind: Literal["copy", "out", "in"],
        sources: np.ndarray,
        targets: np.ndarray,
        filled: np.ndarray | None = None,
        of_states: bool = False,
    ) -> None:
        if len(sources):
            self._moves.append(Move(kind, columns(sources, targets), filled, of_states))

    def flush(self) -> tuple[Move, ...]:
        """Return the moves that were added since the last call."""
        moves, self._moves = tuple(self._moves), []
        return moves
