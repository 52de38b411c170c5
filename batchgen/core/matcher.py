"""The interface through which stop strings and constraints act on an engine that knows only token ids."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import numpy as np


class Matcher(ABC):
    """A state of an automaton over a sequence's tokens, which may mask the next token or end the sequence.

    It is immutable and hashable, and equal matchers behave alike from then on. So a fork copies nothing,
    and the scheduler asks each question once, for all the sequences that ever reach an equal state.
    """

    __slots__ = ()

    @abstractmethod
    def after(self, token: int) -> Matcher:
        """Return the state that follows a token which the mask allows. Leave costly work to `mask`."""

    @property
    def ended(self) -> bool:
        """Whether the token that led here is the sequence's last."""
        return False

    def mask(self) -> np.ndarray | None:
        """Return the tokens that may come next, as bits in int32 words (lowest first), or None for all."""
        return None

    @classmethod
    def masks(cls, matchers: Sequence[Self]) -> list[np.ndarray | None]:
        """Return the mask of each. A kind of matcher that makes many at once faster overrides this."""
        return [matcher.mask() for matcher in matchers]

    @property
    def classifier(self) -> Callable[[int], int] | None:
        """A function, shared by many states, that sorts tokens into classes numbered from 0.

        Text has too many different tokens to ask about each of them in each state.
        """
        return None

    def after_class(self, token_class: int) -> Matcher | None:
        """Return the state that follows every token of a class, or None if it depends on the token."""
        return None


def masks_of(matchers: Sequence[Matcher]) -> list[np.ndarray | None]:
    """Return the masks of matchers of any kinds, with one call for each kind."""
    masks: dict[int, np.ndarray | None] = {}
    for kind in {type(matcher) for matcher in matchers}:
        places = [place for place, matcher in enumerate(matchers) if type(matcher) is kind]
        masks.update(zip(places, kind.masks([matchers[place] for place in places]), strict=True))
    return [masks[place] for place in range(len(matchers))]
