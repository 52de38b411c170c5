"""The one hook through which text enters the engine."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np


class Watcher(Protocol):
    """Follows one lane's tokens on behalf of the text layer: the engine's only view of text."""

    def fork(self) -> Watcher:
        """An independent copy, for a lane that branches off here."""

    def push(self, token: int) -> bool:
        """Take the lane's next token. True ends the lane."""

    def mask(self) -> np.ndarray | None:
        """The tokens that may come next, as bits in int32 words (lowest bit first), or None for all."""
