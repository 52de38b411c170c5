"""The one hook through which text enters the engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import numpy as np


class Watcher(ABC):
    """A state of an automaton over a sequence's tokens, which may mask the next token or end the sequence.

    It is immutable and hashable, and equal watchers behave alike from then on. So a fork copies nothing,
    and the scheduler asks each question once, for all the sequences that ever reach an equal state.
    """

    __slots__ = ()

    @abstractmethod
    def after(self, token: int) -> Watcher:
        """Return the state that follows a token which the mask allows. Leave costly work to `mask`."""

    @property
    def ended(self) -> bool:
        """Whether the token that led here is the sequence's last."""
        return False

    def mask(self) -> np.ndarray | None:
        """Return the tokens that may come next, as bits in int32 words (lowest first), or None for all."""
        return None

    @classmethod
    def masks(cls, watchers: Sequence[Self]) -> list[np.ndarray | None]:
        """Return the mask of each. A kind of watcher that makes many at once faster overrides this."""
        return [watcher.mask() for watcher in watchers]

    @property
    def classifier(self) -> Callable[[int], int] | None:
        """A function, shared by many states, that sorts tokens into classes numbered from 0.

        Text has too many different tokens to ask about each of them in each state.
        """
        return None

    def after_class(self, token_class: int) -> Watcher | None:
        """Return the state that follows every token of a class, or None if it depends on the token."""
        return None


def masks_of(watchers: Sequence[Watcher]) -> list[np.ndarray | None]:
    """Return the masks of watchers of any kinds, with one call for each kind."""
    masks: dict[int, np.ndarray | None] = {}
    for kind in {type(watcher) for watcher in watchers}:
        places = [place for place, watcher in enumerate(watchers) if type(watcher) is kind]
        masks.update(zip(places, kind.masks([watchers[place] for place in places]), strict=True))
    return [masks[place] for place in range(len(watchers))]
