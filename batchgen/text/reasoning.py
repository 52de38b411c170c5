"""This module handles reasoning models, which think before they answer.

Their output has the form `<think>`, reasoning, `</think>`, line breaks, answer. Constraints and stop strings
apply to the answer alone.
"""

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
    """The phase says how far a sequence has come on its way to the answer."""

    UNDECIDED = auto()  # the next token is either `<think>` or the start of the answer
    THINKING = auto()  # inside the reasoning block
    AFTER_END = auto()  # just after `</think>`; up to two line-break tokens may precede the answer
    AFTER_BREAK = auto()  # one more line-break token may precede the answer
    READY = auto()  # the next token starts the answer
    ANSWERING = auto()


_PHASE_AFTER_LINE_BREAK = {
    ReasoningPhase.AFTER_END: ReasoningPhase.AFTER_BREAK,
    ReasoningPhase.AFTER_BREAK: ReasoningPhase.READY,
}


class ReasoningParser:
    """The `ReasoningParser` follows the phase of a sequence, and splits it into reasoning and answer."""

    def __init__(
        self, tokenizer: Tokenizer, start_token: int, end_token: int, vocab: int, eos: list[int]
    ) -> None:
        self.start_token, self.end_token = start_token, end_token
        line, self.separator = (each.tolist() for each in tokenizer.encode_following(["\n", "\n\n"]))
        self._line_breaks = {*line, *self.separator}
        self._markers = np.array([start_token, end_token, *eos, *tokenizer.special_tokens])
        self.no_eos = ~mask_of(eos, vocab)
        # In each phase, these tokens are allowed in addition to the ones that can start the answer.
        self.also_allowed = dict.fromkeys(_PHASE_AFTER_LINE_BREAK, mask_of(list(self._line_breaks), vocab))
        self.also_allowed[ReasoningPhase.UNDECIDED] = mask_of([start_token], vocab)

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab: int, eos: list[int]) -> Self | None:
        """Return the parser for a model, or None if `<think>` and `</think>` are not among its tokens."""
        start_token, end_token = tokenizer.token_id(THINK_START), tokenizer.token_id(THINK_END)
        if start_token is None or end_token is None or max(start_token, end_token) >= vocab:
            return None
        return cls(tokenizer, start_token, end_token, vocab, eos)

    def phase_after(self, prompt: np.ndarray) -> ReasoningPhase:
        """Return the phase in which generation starts after this prompt.

        A chat template may open the reasoning block itself, or write an empty one to switch thinking off. A
        marker that is followed by a special token belongs to an earlier message, and is ignored.
        """
        last = prompt[np.isin(prompt, self._markers)][-1:].tolist()
        if last == [self.start_token]:
            return ReasoningPhase.THINKING
        return ReasoningPhase.READY if last == [self.end_token] else ReasoningPhase.UNDECIDED

    def step(self, phase: ReasoningPhase, token: int) -> ReasoningPhase:
        """Return the phase after a token. It is ANSWERING if the token is part of the answer."""
        if phase is ReasoningPhase.THINKING:
            return ReasoningPhase.AFTER_END if token == self.end_token else phase
        if phase is ReasoningPhase.UNDECIDED and token == self.start_token:
            return ReasoningPhase.THINKING
        if token in self._line_breaks:
            return _PHASE_AFTER_LINE_BREAK.get(phase, ReasoningPhase.ANSWERING)
        return ReasoningPhase.ANSWERING

    def is_end_token(self, token: int) -> bool:
        """Return whether the token is `</think>`. This is the token classifier of the reasoning matchers."""
        return token == self.end_token

    def split(self, phase: ReasoningPhase, tokens: list[int]) -> tuple[list[int] | None, int]:
        """Return the reasoning's tokens, or None if there is no such block, and the answer's start index."""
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
    """This is the base of the matchers that run before the answer. Only `</think>` ends THINKING."""

    reasoning: ReasoningParser
    phase: ReasoningPhase

    @property
    def classifier(self) -> Callable[[int], int]:
        return self.reasoning.is_end_token

    def after_class(self, token_class: int) -> Self | None:
        return self if self.phase is ReasoningPhase.THINKING and not token_class else None


@dataclass(frozen=True, slots=True)
class AfterReasoningMatcher(ReasoningMatcher):
    """This matcher lets the model reason freely, and hands over to `answer` at the answer's first token."""

    answer: Matcher
    must_answer: bool  # if set, EOS is masked during the reasoning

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
    """This matcher ends its sequence at `</think>`, or at the first token if that is not `<think>`."""

    def after(self, token: int) -> "UntilReasoningEndsMatcher":
        return UntilReasoningEndsMatcher(self.reasoning, self.reasoning.step(self.phase, token))

    @property
    def ended(self) -> bool:
        return self.phase not in (ReasoningPhase.UNDECIDED, ReasoningPhase.THINKING)

    def mask(self) -> np.ndarray | None:
        return self.reasoning.no_eos if self.phase is ReasoningPhase.THINKING else None
