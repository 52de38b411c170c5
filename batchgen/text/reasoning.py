"""Models that think first. Their tokens are `<think>`, a thought, `</think>`, line breaks and the answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

import numpy as np

from batchgen.core.matcher import Matcher, masks_of
from batchgen.text.masks import mask_of
from batchgen.text.tokenizer import Tokenizer

OPEN, CLOSE = "<think>", "</think>"


class Phase(Enum):
    UNDECIDED = auto()  # the next token opens a thought or begins the answer
    THINKING = auto()
    CLOSED = auto()  # two tokens of line breaks may come before the answer,
    SPACED = auto()  # or one,
    READY = auto()  # or none
    ANSWERING = auto()


_AFTER_BREAK = {Phase.CLOSED: Phase.SPACED, Phase.SPACED: Phase.READY}


class Reasoning:
    def __init__(self, tokenizer: Tokenizer, opener: int, closer: int, vocab: int, eos: list[int]) -> None:
        self.opener, self.closer = opener, closer
        line, self.gap = (each.tolist() for each in tokenizer.encode_following(["\n", "\n\n"]))
        self._breaks = {*line, *self.gap}
        self._landmarks = np.array([opener, closer, *eos, *tokenizer.controls])
        self.no_eos = ~mask_of(eos, vocab)
        # What a constraint must let through besides its own first tokens.
        self.detours = dict.fromkeys(_AFTER_BREAK, mask_of(list(self._breaks), vocab))
        self.detours[Phase.UNDECIDED] = mask_of([opener], vocab)

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab: int, eos: list[int]) -> Self | None:
        opener, closer = tokenizer.token_id(OPEN), tokenizer.token_id(CLOSE)
        if opener is None or closer is None or max(opener, closer) >= vocab:
            return None
        return cls(tokenizer, opener, closer, vocab, eos)

    def phase_after(self, prompt: np.ndarray) -> Phase:
        """A chat template may open the thought itself, or write an empty one to switch thinking off.

        A marker that a control token follows belongs to an earlier message.
        """
        last = prompt[np.isin(prompt, self._landmarks)][-1:].tolist()
        return (
            Phase.THINKING
            if last == [self.opener]
            else Phase.READY
            if last == [self.closer]
            else Phase.UNDECIDED
        )

    def step(self, phase: Phase, token: int) -> Phase:
        """ANSWERING if the token is part of the answer."""
        if phase is Phase.THINKING:
            return Phase.CLOSED if token == self.closer else phase
        if phase is Phase.UNDECIDED and token == self.opener:
            return Phase.THINKING
        return _AFTER_BREAK.get(phase, Phase.ANSWERING) if token in self._breaks else Phase.ANSWERING

    def closes(self, token: int) -> bool:
        """Return whether the token ends a thought. These are the two classes of tokens in one."""
        return token == self.closer

    def split(self, phase: Phase, tokens: list[int]) -> tuple[list[int] | None, int]:
        """The thought among generated tokens, if there is one, and where the answer begins."""
        first = int(phase is Phase.UNDECIDED and tokens[:1] == [self.opener])
        if not first and phase is not Phase.THINKING:
            return None, 0
        if self.closer not in tokens:
            return tokens[first:], len(tokens)
        last = tokens.index(self.closer)
        start, phase = last + 1, Phase.CLOSED
        while start < len(tokens) and (phase := self.step(phase, tokens[start])) is not Phase.ANSWERING:
            start += 1
        return tokens[first:last], start


@dataclass(frozen=True, slots=True)
class PhaseMatcher(Matcher):
    """A state before the answer. In a thought, every token but the closing one leaves it as it is."""

    reasoning: Reasoning
    phase: Phase

    @property
    def classifier(self) -> Callable[[int], int]:
        return self.reasoning.closes

    def after_class(self, token_class: int) -> Self | None:
        return self if self.phase is Phase.THINKING and not token_class else None


@dataclass(frozen=True, slots=True)
class AnswerMatcher(PhaseMatcher):
    """Lets the model think, and hands over to another matcher at the answer's first token."""

    answer: Matcher
    must_answer: bool  # so the model may not end in mid-thought

    def after(self, token: int) -> Matcher:
        phase = self.reasoning.step(self.phase, token)
        return self.answer.after(token) if phase is Phase.ANSWERING else replace(self, phase=phase)

    def mask(self) -> np.ndarray | None:
        return self.masks([self])[0]

    @classmethod
    def masks(cls, matchers: Sequence[Self]) -> list[np.ndarray | None]:
        answers = iter(masks_of([each.answer for each in matchers if each.phase is not Phase.THINKING]))
        masks = []
        for each in matchers:
            if each.phase is Phase.THINKING:
                masks.append(each.reasoning.no_eos if each.must_answer else None)
            else:
                mask, detour = next(answers), each.reasoning.detours.get(each.phase)
                masks.append(mask if mask is None or detour is None else mask | detour)
        return masks


@dataclass(frozen=True, slots=True)
class ThoughtMatcher(PhaseMatcher):
    """Ends its sequence with the thought, or with the first token if there is to be none."""

    def after(self, token: int) -> "ThoughtMatcher":
        return ThoughtMatcher(self.reasoning, self.reasoning.step(self.phase, token))

    @property
    def ended(self) -> bool:
        return self.phase not in (Phase.UNDECIDED, Phase.THINKING)

    def mask(self) -> np.ndarray | None:
        return self.reasoning.no_eos if self.phase is Phase.THINKING else None
