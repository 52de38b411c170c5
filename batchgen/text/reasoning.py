"""This module handles reasoning models, which think before they answer.

Their output has the form `<think>`, reasoning, `</think>`, line breaks, answer, though some models have other
markers. Constraints and stop strings apply to the answer alone. gpt-oss has a format of its own: harmony.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from batchgen.core.matcher import Matcher, masks_of
from batchgen.text.masks import mask_of
from batchgen.text.reasoning_markers import Markers
from batchgen.text.tokenizer import Tokenizer


class ReasoningPhase(Enum):
    """The phase says how far a sequence has come on its way to the answer."""

    UNDECIDED = auto()  # what comes next is either `<think>` or the start of the answer
    THINKING = auto()  # inside the reasoning block
    AFTER_END = auto()  # just after `</think>`; up to two line-break tokens may precede the answer
    AFTER_BREAK = auto()  # one more line-break token may precede the answer
    READY = auto()  # the next token starts the answer
    ANSWERING = auto()


_PHASE_AFTER_LINE_BREAK = {
    ReasoningPhase.AFTER_END: ReasoningPhase.AFTER_BREAK,
    ReasoningPhase.AFTER_BREAK: ReasoningPhase.READY,
}


class ReasoningState(NamedTuple):
    phase: ReasoningPhase
    matched: int = 0  # how many bytes of the next marker have been written


class Split(NamedTuple):
    """A generated sequence, divided into its reasoning and its answer."""

    reasoning: str | None = None  # None if there is no reasoning block
    answer_start: int = 0  # the index of the answer's first token
    answer_head: str = ""  # the start of the answer, if it shares a token with the end of `</think>`
    phase: ReasoningPhase = ReasoningPhase.ANSWERING  # where the sequence stands at `answer_start`


class ReasoningParser:
    """The `ReasoningParser` follows the phase of a sequence, and splits it into reasoning and answer."""

    def __init__(self, tokenizer: Tokenizer, markers: Markers, vocab: int, eos: list[int]) -> None:
        self._tokenizer, self._markers, self._vocab = tokenizer, markers, vocab
        line, blank_line, self.separator = (
            each.tolist() for each in tokenizer.encode_following(["\n", "\n\n", markers.spelling.separator])
        )
        self.closing = [*markers.end_tokens, *self.separator]  # what ends reasoning that was cut off
        self._line_breaks = {*line, *blank_line}
        self._boundaries = np.array(
            [token for token in {*eos, *tokenizer.special_tokens} if not self._is_marker(token)]
        )
        self._no_eos = ~mask_of(eos, vocab)
        # This is the token classifier of the reasoning matchers.
        self.may_end = cache(lambda token: markers.end[:1] in markers.bytes_of(token))
        self.allowed = cache(self._allowed)

    def phase_after(self, prompt: np.ndarray) -> ReasoningPhase:
        """Return the phase in which generation starts after this prompt.

        A chat template may open the reasoning block itself, or write an empty one to switch thinking off. A
        marker that is followed by a special token belongs to an earlier message, and is ignored.
        """
        boundary = np.flatnonzero(np.isin(prompt, self._boundaries)).max(initial=-1)
        last = self._markers.last_in(prompt[boundary + 1 :])
        if last is None:
            return ReasoningPhase.UNDECIDED
        return ReasoningPhase.THINKING if last == self._markers.start else ReasoningPhase.READY

    def step(self, state: ReasoningState, token: int) -> ReasoningState:
        """Return the state after a token. Its phase is ANSWERING if the token is part of the answer."""
        start, end, data = self._markers.start, self._markers.end, self._markers.bytes_of(token)
        if state.phase is ReasoningPhase.THINKING:
            return self._thinking(end[: state.matched] + data)
        if state.phase is ReasoningPhase.UNDECIDED:
            seen = (start[: state.matched] + data).removeprefix(b" ")
            if seen.startswith(start):
                return self._thinking(seen[len(start) :])
            if len(seen) > state.matched and start.startswith(seen):
                return ReasoningState(state.phase, len(seen))
        elif token in self._line_breaks and state.phase in _PHASE_AFTER_LINE_BREAK:
            return ReasoningState(_PHASE_AFTER_LINE_BREAK[state.phase])
        return ReasoningState(ReasoningPhase.ANSWERING)

    def split(self, phase: ReasoningPhase, tokens: list[int]) -> Split:
        """Divide the tokens that were generated after a prompt that ended in this phase."""
        state, index = ReasoningState(phase), 0
        while state.phase is ReasoningPhase.UNDECIDED and index < len(tokens):
            state, index = self.step(state, tokens[index]), index + 1
        if state.phase is not ReasoningPhase.THINKING:
            return Split()
        while state.phase is ReasoningPhase.THINKING and index < len(tokens):
            if state.matched or self.may_end(tokens[index]):
                state = self.step(state, tokens[index])
            index += 1

        spelling, text, head = self._markers.spelling, self._tokenizer.decode(tokens[:index]), ""
        if phase is ReasoningPhase.UNDECIDED:
            text = text.partition(spelling.start)[2].removeprefix(spelling.heading)
        if state.phase is not ReasoningPhase.THINKING:
            text, _, head = text.rpartition(spelling.end)
        reasoning = self._tokenizer.strip_special_tokens(text, tokens[:index]).strip()
        while state.phase in _PHASE_AFTER_LINE_BREAK and self._line_breaks.intersection(tokens[index:][:1]):
            state, index = self.step(state, tokens[index]), index + 1
        return Split(reasoning, index, head.lstrip("\n"), state.phase)

    def before_answer(
        self, prompt: np.ndarray, answer: Matcher, is_constraint: bool, may_reason: bool
    ) -> Matcher:
        """Return the matcher that applies `answer` after any reasoning.

        Without `may_reason`, there is reasoning only if the prompt has opened it.
        """
        phase = self._first_phase(prompt, may_reason)
        if phase is ReasoningPhase.READY:
            return answer
        return AfterReasoningMatcher(self, ReasoningState(phase), answer, must_answer=is_constraint)

    def until_answer(self, prompt: np.ndarray, may_reason: bool) -> Matcher | None:
        """Return the matcher that ends a sequence with its reasoning, or None if there can be none."""
        phase = self._first_phase(prompt, may_reason)
        return (
            None if phase is ReasoningPhase.READY else UntilReasoningEndsMatcher(self, ReasoningState(phase))
        )

    def closing_after(self, prompt: np.ndarray, tokens: list[int]) -> tuple[bool, list[int]]:
        """Return whether to keep what `until_answer` let through, and what leads from there to the answer."""
        split = self.split(self.phase_after(prompt), tokens)
        closings = {ReasoningPhase.THINKING: self.closing, ReasoningPhase.AFTER_END: self.separator}
        return split.reasoning is not None, closings.get(split.phase, [])

    def _first_phase(self, prompt: np.ndarray, may_reason: bool) -> ReasoningPhase:
        phase = self.phase_after(prompt)
        return ReasoningPhase.READY if phase is ReasoningPhase.UNDECIDED and not may_reason else phase

    def _thinking(self, seen: bytes) -> ReasoningState:
        """Return the state after these bytes of reasoning."""
        end = self._markers.end
        _, found, rest = seen.partition(end)
        if not found:
            matched = next(size for size in reversed(range(len(end))) if seen.endswith(end[:size]))
            return ReasoningState(ReasoningPhase.THINKING, matched)
        if rest.strip(b"\n"):
            return ReasoningState(ReasoningPhase.READY)
        return ReasoningState(ReasoningPhase.AFTER_BREAK if rest else ReasoningPhase.AFTER_END)

    def _allowed(self, state: ReasoningState) -> np.ndarray:
        """Return the mask of the tokens that may come next on the way to a constrained answer.

        During the reasoning these are all but EOS, and but the tokens that would begin the answer along with
        the end of `</think>`. Those that start the answer are not included.
        """
        if state.phase in _PHASE_AFTER_LINE_BREAK:
            return mask_of(list(self._line_breaks), self._vocab)
        following = {token: self.step(state, token).phase for token in self._markers.candidates}
        if state.phase is ReasoningPhase.THINKING:
            overshooting = [token for token, phase in following.items() if phase is ReasoningPhase.READY]
            return self._no_eos & ~mask_of(overshooting, self._vocab)
        opening = [token for token, phase in following.items() if phase is not ReasoningPhase.ANSWERING]
        return mask_of(opening, self._vocab)

    def _is_marker(self, token: int) -> bool:
        return self._markers.bytes_of(token) in (self._markers.start, self._markers.end)


@dataclass(frozen=True, slots=True)
class ReasoningMatcher(Matcher):
    """This is the base of the matchers that run before the answer. Only `</think>` ends THINKING."""

    reasoning: ReasoningParser
    state: ReasoningState

    @property
    def is_thinking(self) -> bool:
        return self.state.phase is ReasoningPhase.THINKING

    @property
    def classifier(self) -> Callable[[int], int]:
        return self.reasoning.may_end

    def after_class(self, token_class: int) -> Self | None:
        return self if self.is_thinking and not self.state.matched and not token_class else None


@dataclass(frozen=True, slots=True)
class AfterReasoningMatcher(ReasoningMatcher):
    """This matcher lets the model reason freely, and hands over to `answer` at the answer's first token."""

    answer: Matcher
    must_answer: bool  # if set, EOS is masked during the reasoning
    # The first tokens of a `<think>` in several tokens may turn out to be the start of the answer. This is
    # the answer's matcher after them, or None if it does not allow them.
    begun: Matcher | None = None

    def after(self, token: int) -> Matcher:
        state, answer = self.reasoning.step(self.state, token), self._answer_so_far()
        if state.phase is ReasoningPhase.ANSWERING:
            return (answer or self.answer).after(token)
        if state.phase is ReasoningPhase.UNDECIDED and answer and _allows(answer, token):
            begun = answer.after(token)
            return begun if begun.ended else replace(self, state=state, begun=begun)
        return replace(self, state=state, begun=None)

    def mask(self) -> np.ndarray | None:
        return self.masks([self])[0]

    @classmethod
    def masks(cls, matchers: Sequence[Self]) -> list[np.ndarray | None]:
        answers = [each._answer_so_far() for each in matchers]
        answer_masks = iter(masks_of([each for each in answers if each]))
        masks = []
        for each, answer in zip(matchers, answers, strict=True):
            if answer is None:
                masks.append(each.reasoning.allowed(each.state) if each.must_answer else None)
            elif (mask := next(answer_masks)) is None or each.state.phase is ReasoningPhase.READY:
                masks.append(mask)
            else:
                masks.append(mask | each.reasoning.allowed(each.state))
        return masks

    def _answer_so_far(self) -> Matcher | None:
        """Return the answer's matcher, or None if the next token cannot belong to the answer."""
        return None if self.is_thinking else self.begun if self.state.matched else self.answer


@dataclass(frozen=True, slots=True)
class UntilReasoningEndsMatcher(ReasoningMatcher):
    """This matcher ends its sequence at `</think>`, or as soon as it does not begin with `<think>`."""

    def after(self, token: int) -> "UntilReasoningEndsMatcher":
        return UntilReasoningEndsMatcher(self.reasoning, self.reasoning.step(self.state, token))

    @property
    def ended(self) -> bool:
        return self.state.phase not in (ReasoningPhase.UNDECIDED, ReasoningPhase.THINKING)

    def mask(self) -> np.ndarray | None:
        return self.reasoning.allowed(self.state) if self.is_thinking else None


def _allows(matcher: Matcher, token: int) -> bool:
    mask = matcher.mask()
    return mask is None or bool(mask[token // 32] >> (token % 32) & 1)
