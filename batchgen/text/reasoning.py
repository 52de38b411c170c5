"""Models that think first. Their tokens are `<think>`, a thought, `</think>`, line breaks and the answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

import numpy as np

from batchgen.core.matcher import Matcher, masks_of
from batchgen.text.masks import mask_of
from batchgen.text.tokenizer import Tokenizer

THINK_START, THINK_END = "<think>", "</think>"


class ReasoningPhase(Enum):
    UNDECIDED = auto()  # the next token opens a thought or begins the answer
    THINKING = auto()
    AFTER_END = auto()  # two tokens of line breaks may come before the answer,
    AFTER_BREAK = auto()  # or one,
    READY = auto()  # or none
    ANSWERING = auto()


_AFTER_BREAK = {
    ReasoningPhase.AFTER_END: ReasoningPhase.AFTER_BREAK,
    ReasoningPhase.AFTER_BREAK: ReasoningPhase.READY,
}


class ReasoningParser:
    def __init__(
        self, tokenizer: Tokenizer, start_token: int, end_token: int, vocab: int, eos: list[int]
    ) -> None:
        self.start_token, self.end_token = start_token, end_token
        line, self.separator = (each.tolist() for each in tokenizer.encode_following(["\n", "\n\n"]))
        self._breaks = {*line, *self.separator}
        self._markers = np.array([start_token, end_token, *eos, *tokenizer.controls])
        self.no_eos = ~mask_of(eos, vocab)
        # What a constraint must let through besides its own first tokens.
        self.also_allowed = dict.fromkeys(_AFTER_BREAK, mask_of(list(self._breaks), vocab))
        self.also_allowed[ReasoningPhase.UNDECIDED] = mask_of([start_token], vocab)

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab: int, eos: list[int]) -> Self | None:
        start_token, end_token = tokenizer.token_id(THINK_START), tokenizer.token_id(THINK_END)
        if start_token is None or end_token is None or max(start_token, end_token) >= vocab:
            return None
        return cls(tokenizer, start_token, end_token, vocab, eos)

    def phase_after(self, prompt: np.ndarray) -> ReasoningPhase:
        """A chat template may open the thought itself, or write an empty one to switch thinking off.

        A marker that a control token follows belongs to an earlier message.
        """
        last = prompt[np.isin(prompt, self._markers)][-1:].tolist()
        return (
            ReasoningPhase.THINKING
            if last == [self.start_token]
            else ReasoningPhase.READY
            if last == [self.end_token]
            else ReasoningPhase.UNDECIDED
        )

    def step(self, phase: ReasoningPhase, token: int) -> ReasoningPhase:
        """ANSWERING if the token is part of the answer."""
        if phase is ReasoningPhase.THINKING:
            return ReasoningPhase.AFTER_END if token == self.end_token else phase
        if phase is ReasoningPhase.UNDECIDED and token == self.start_token:
            return ReasoningPhase.THINKING
        return (
            _AFTER_BREAK.get(phase, ReasoningPhase.ANSWERING)
            if token in self._breaks
            else ReasoningPhase.ANSWERING
        )

    def is_end_token(self, token: int) -> bool:
        """Return whether the token ends a thought. These are the two classes of tokens in one."""
        return token == self.end_token

    def split(self, phase: ReasoningPhase, tokens: list[int]) -> tuple[list[int] | None, int]:
        """The thought among generated tokens, if there is one, and where the answer begins."""
        first = int(phase is ReasoningPhase.UNDECIDED and tokens[:1] == [self.start_token])
        if not first and phase is not ReasoningPhase.THINKING:
            return None, 0
        if self.end_token not in tokens:
            return tokens[first:], len(tokens)
        last = tokens.index(self.end_token)
        start, phase = last + 1, ReasoningPhase.AFTER_END
        while (
            start < len(tokens) and (phase := self.step(phase, tokens[start])) is not ReasoningPhase.ANSWERING
        ):
            start += 1
        return tokens[first:last], start


@dataclass(frozen=True, slots=True)
class ReasoningMatcher(Matcher):
    """A state before the answer. In a thought, every token but the closing one leaves it as it is."""

    reasoning: ReasoningParser
    phase: ReasoningPhase

    @property
    def classifier(self) -> Callable[[int], int]:
        return self.reasoning.is_end_token

    def after_class(self, token_class: int) -> Self | None:
        return self if self.phase is ReasoningPhase.THINKING and not token_class else None


@dataclass(frozen=True, slots=True)
class AfterReasoningMatcher(ReasoningMatcher):
    """Lets the model think, and hands over to another matcher at the answer's first token."""

    answer: Matcher
    must_answer: bool  # so the model may not end in mid-thought

    def after(self, token: int) -> Matcher:
        phase = self.reasoning.step(self.phase, token)
        return self.answer.after(token) if phase is ReasoningPhase.ANSWERING else replace(self, phase=phase)

    def mask(self) -> np.ndarray | None:
        return self.masks([self])[0]

    @classmethod
    def masks(cls, matchers: Sequence[Self]) -> list[np.ndarray | None]:
        answers = iter(
            masks_of([each.answer for each in matchers if each.phase is not ReasoningPhase.THINKING])
        )
        masks = []
        for each in matchers:
            if each.phase is ReasoningPhase.THINKING:
                masks.append(each.reasoning.no_eos if each.must_answer else None)
            else:
                mask, extra = next(answers), each.reasoning.also_allowed.get(each.phase)
                masks.append(mask if mask is None or extra is None else mask | extra)
        return masks


@dataclass(frozen=True, slots=True)
class UntilReasoningEndsMatcher(ReasoningMatcher):
    """Ends its sequence with the thought, or with the first token if there is to be none."""

    def after(self, token: int) -> "UntilReasoningEndsMatcher":
        return UntilReasoningEndsMatcher(self.reasoning, self.reasoning.step(self.phase, token))

    @property
    def ended(self) -> bool:
        return self.phase not in (ReasoningPhase.UNDECIDED, ReasoningPhase.THINKING)

    def mask(self) -> np.ndarray | None:
        return self.reasoning.no_eos if self.phase is ReasoningPhase.THINKING else None
