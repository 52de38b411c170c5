"""This module handles harmony, the format in which gpt-oss writes. A turn is a series of messages:

    <|start|>assistant<|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>final<|message|>answer<|return|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>

The tokens up to `<|message|>` are a message's header, and the rest is its body. A chat's prompt ends within
the first header. The recipient of a call may also stand before `<|channel|>`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from batchgen.core.matcher import Matcher
from batchgen.text.masks import mask_of
from batchgen.text.tokenizer import Tokenizer

Tokens = tuple[int, ...]
Routes = tuple[tuple[Tokens, Matcher], ...]  # some headers, each with the matcher of its body

FUNCTIONS = "functions."  # the namespace of the tools that a chat offers
_MARKERS = ("start", "channel", "constrain", "message", "end", "return", "call")
_CHANNELS = ("analysis", "commentary", "final")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=(?:([^<]+?)\s*<\|constrain\|>|([^\s<]+))")


class HarmonyMessage(NamedTuple):
    channel: str
    recipient: str | None  # None unless the message is a call
    body: list[int]

    @property
    def is_reasoning(self) -> bool:
        return self.channel == "analysis" and self.recipient is None


def marker_tokens(tokenizer: Tokenizer, vocab: int) -> dict[str, int] | None:
    """Return the id of each of harmony's markers, or None if the model does not write harmony."""
    ids = {name: tokenizer.token_id(f"<|{name}|>") for name in _MARKERS}
    found = {name: token for name, token in ids.items() if token is not None and token < vocab}
    templates = tokenizer.chat_templates.sources.values()
    has_other_format = templates and not any("<|channel|>" in each for each in templates)
    return None if len(found) < len(_MARKERS) or has_other_format or tokenizer.legacy else found


def corrected_eos(eos: set[int], tokenizer: Tokenizer, vocab: int) -> set[int]:
    """Return a model's EOS ids. In harmony a call ends a turn and `<|end|>` does not, whatever they say."""
    markers = marker_tokens(tokenizer, vocab)
    return (eos | {markers["return"], markers["call"]}) - {markers["end"]} if markers else eos


class Harmony:
    """`Harmony` splits a sequence into messages, and leads a constrained one through their headers.

    It takes the place of a `ReasoningParser`.
    """

    def __init__(self, tokenizer: Tokenizer, markers: dict[str, int], vocab: int, eos: list[int]) -> None:
        self._tokenizer, self.markers, self.vocab = tokenizer, markers, vocab
        self._assistant = self._words("assistant")
        self._role = (markers["start"], *self._assistant)
        self._headers = {
            name: (markers["channel"], *self._words(name), markers["message"]) for name in _CHANNELS
        }
        self._final = self._role + self._headers["final"]
        self.closing = [markers["end"], *self._final]  # what leads from the reasoning to the answer
        self._boundaries = {markers[name] for name in ("start", "end", "return", "call")}
        self._breaks = {*self._boundaries, markers["channel"]}  # a body cannot go on after any of these
        self.reasoning_mask = ~mask_of(list({*eos, *markers.values()} - {markers["end"]}), vocab)

    def ends_body(self, token: int) -> int:
        """Return 1 if the token ends a body, and otherwise 0. This is the matchers' token classifier."""
        return int(token in self._breaks)

    def calls(self, arguments: dict[str, Matcher], answer: Matcher | None) -> Matcher:
        """Return the constraint that allows one call of any of these tools, or else any `answer`."""
        channel, constrain, message = (self.markers[name] for name in ("channel", "constrain", "message"))
        ending = (constrain, *self._words("json"), message)
        routes = tuple(
            ((channel, *self._words(f"commentary to={FUNCTIONS}{name} "), *ending), matcher)
            for name, matcher in arguments.items()
        )
        return HeaderMatcher(self, routes + (((self._headers["final"], answer),) if answer else ()))

    def before_answer(
        self, prompt: np.ndarray, answer: Matcher, is_constraint: bool, may_reason: bool
    ) -> Matcher:
        """Return the matcher that applies `answer` to the final channel.

        On the way to a constrained answer the model may write one message of analysis, and nothing else.
        """
        written, end = self._open_header(prompt), (self.markers["end"],)
        if not is_constraint:
            return self.follow_header(written, answer)
        bodies = answer.routes if isinstance(answer, HeaderMatcher) else ((self._headers["final"], answer),)
        routes = tuple((self._role + header, body) for header, body in bodies)
        after_end = HeaderMatcher(self, routes)
        analysis = ((self._role + self._headers["analysis"], AnalysisMatcher(self, after_end)),)
        for choices in (routes + analysis,) if may_reason else (routes, analysis):
            if matcher := self.route(choices, written):
                return matcher
        if written[-1] == self.markers["message"] and self._message(written, []).is_reasoning:
            return analysis[0][1]
        if isinstance(answer, HeaderMatcher):  # a call needs a message of its own
            return HeaderMatcher(self, tuple((end + header, body) for header, body in routes))
        return answer

    def until_answer(self, prompt: np.ndarray, may_reason: bool) -> Matcher | None:
        """Return the matcher that ends a sequence before its answer, or None if the answer has begun."""
        matcher = self.before_answer(prompt, ENDED, True, may_reason)
        return None if matcher is ENDED else matcher

    def closing_after(self, prompt: np.ndarray, tokens: list[int]) -> tuple[bool, list[int]]:
        """Return whether to keep what `until_answer` let through, and what leads from there to the answer."""
        has_reasoned = any(each.is_reasoning for each in self.read(prompt, tokens, is_cut_off=True))
        written = self._open_header(
            np.concatenate([prompt, tokens], dtype=np.int32) if has_reasoned else prompt
        )
        is_final = self._final[: len(written)] == written
        return has_reasoned, list(self._final[len(written) :]) if is_final else self.closing

    def read(self, prompt: np.ndarray, tokens: list[int], is_cut_off: bool) -> list[HarmonyMessage]:
        """Return the messages in the tokens that were generated after a prompt."""
        tokens, start, in_body = [*self._open_header(prompt), *tokens], 0, False
        pieces = []
        for index in np.flatnonzero(np.isin(tokens, list(self.markers.values()))).tolist():
            if tokens[index] in (self._breaks if in_body else self._boundaries):
                pieces.append(tokens[start:index])
                start, in_body = index + (tokens[index] in self._boundaries), False
            in_body |= tokens[index] == self.markers["message"]
        pieces.append(tokens[start:])
        last = (self.markers["start"], *pieces[-1])
        if is_cut_off and any(
            (self._role + each[:-1])[: len(last)] == last for each in self._headers.values()
        ):
            pieces.pop()
        return [self._split(piece) for piece in pieces if piece]

    def route(self, routes: Routes, written: Tokens) -> Matcher | None:
        """Return the matcher after the first tokens of a header, or None if no route begins with them."""
        size = len(written)
        left = tuple((header[size:], body) for header, body in routes if header[:size] == written)
        if not left:
            return None
        return HeaderMatcher(self, left) if left[0][0] else left[0][1]

    def follow_header(self, header: Tokens, answer: Matcher) -> Matcher:
        """Return the state of an unconstrained sequence that has written this much of a header."""
        if header[-1:] == (self.markers["message"],):
            message = self._message(header, [])
            is_answer = message.channel == "final" and message.recipient is None
            return answer if is_answer else UntilFinalMatcher(self, None, answer)
        if not self._is_plain_text(header):
            return UntilFinalMatcher(self, header, answer)
        for token in self._without_role(header):
            answer = answer if answer.ended else answer.after(token)
        return answer

    def _open_header(self, prompt: np.ndarray) -> Tokens:
        """Return the header of the message that a prompt leaves open, as far as it is written.

        A prompt that is not in harmony counts as the beginning of an answer.
        """
        last = int(np.flatnonzero(np.isin(prompt, list(self._boundaries))).max(initial=-1))
        if last < 0 or prompt[last] != self.markers["start"]:
            return () if last == len(prompt) - 1 else self._final
        if len(found := np.flatnonzero(prompt[last:] == self.markers["message"])):
            return tuple(prompt[last : last + found[0] + 1].tolist())
        header = tuple(prompt[last:].tolist())
        return self._final if self._is_plain_text(header) else header

    def _split(self, tokens: list[int]) -> HarmonyMessage:
        """Divide one message into header and body. If it lacks `<|message|>`, its text is still kept."""
        if (marker := self.markers["message"]) in tokens:
            size = tokens.index(marker) + 1
            return self._message(tokens[:size], tokens[size:])
        body = self._without_role(tokens)
        for channel, header in self._headers.items():
            if body[: len(header) - 1] == header[:-1]:
                return HarmonyMessage(channel, None, list(body[len(header) - 1 :]))
        return HarmonyMessage("final", None, list(body))

    def _message(self, header: Sequence[int], body: list[int]) -> HarmonyMessage:
        text = self._tokenizer.decode(header)
        channel, recipient = _CHANNEL.search(text), _RECIPIENT.search(text)
        return HarmonyMessage(
            channel[1] if channel else "final", recipient and (recipient[1] or recipient[2]), body
        )

    def _is_plain_text(self, header: Tokens) -> bool:
        """Return whether the model has begun to write text where the rest of a header belongs."""
        rest = self._without_role(header)
        if self._role[: len(header)] == header or not rest or rest[0] == self.markers["channel"]:
            return False
        return not "to=".startswith(self._tokenizer.decode(rest[:4]).lstrip()[:3])

    def _without_role(self, tokens: Iterable[int]) -> Tokens:
        rest = tuple(tokens)
        for part in (self._role[:1], self._assistant):
            rest = rest[len(part) :] if rest[: len(part)] == part else rest
        return rest

    def _words(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode_following([text], as_text=True)[0].tolist())


@dataclass(frozen=True, slots=True)
class HeaderMatcher(Matcher):
    """This matcher allows one of some headers, and then hands over to the matcher of that header's body."""

    harmony: Harmony
    routes: Routes  # only what is still to be written of each header

    def after(self, token: int) -> Matcher:
        return self.harmony.route(self.routes, (token,)) or self

    def mask(self) -> np.ndarray:
        return mask_of([header[0] for header, _ in self.routes], self.harmony.vocab)


@dataclass(frozen=True, slots=True)
class AnalysisMatcher(Matcher):
    """This matcher lets the model reason freely, until `<|end|>`. It masks EOS and the other markers."""

    harmony: Harmony
    following: Matcher

    def after(self, token: int) -> Matcher:
        return self.following if token == self.harmony.markers["end"] else self

    def mask(self) -> np.ndarray:
        return self.harmony.reasoning_mask

    @property
    def classifier(self) -> Callable[[int], int]:
        return self.harmony.ends_body

    def after_class(self, token_class: int) -> Self | None:
        return None if token_class else self


@dataclass(frozen=True, slots=True)
class UntilFinalMatcher(Matcher):
    """This matcher masks nothing. It follows the messages until `answer` takes over the final channel."""

    harmony: Harmony
    header: Tokens | None  # as far as it is written, or None in the body of another channel
    answer: Matcher

    def after(self, token: int) -> Matcher:
        markers, ends_body = self.harmony.markers, self.harmony.ends_body(token)
        if ends_body and (self.header is None or token != markers["channel"]):
            return replace(self, header=(token,) if token in (markers["start"], markers["channel"]) else ())
        return self if self.header is None else self.harmony.follow_header((*self.header, token), self.answer)

    @property
    def classifier(self) -> Callable[[int], int]:
        return self.harmony.ends_body

    def after_class(self, token_class: int) -> Self | None:
        return self if self.header is None and not token_class else None


@dataclass(frozen=True, slots=True)
class _Ended(Matcher):
    def after(self, token: int) -> Self:
        return self

    @property
    def ended(self) -> bool:
        return True


ENDED = _Ended()
