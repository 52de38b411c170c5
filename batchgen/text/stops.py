"""This module detects stop strings.

They are matched against the decoded text, so a match may begin or end inside a token.
"""

import codecs
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from batchgen.core.matcher import Matcher
from batchgen.text.tokenizer import CONTEXT_TOKENS, REPLACEMENT, Tokenizer

MAY_MATCH, CANNOT_MATCH = range(2)  # the token classes that `StopStrings.classify` returns
MAX_FALLBACK_RUN = 256  # the longest run of fallback bytes that is decoded again at each step


class StopStrings:
    """`StopStrings` is a set of stop strings, shared by all the sequences that use it."""

    def __init__(self, tokenizer: Tokenizer, strings: tuple[str, ...]) -> None:
        self.tokenizer, self.strings = tokenizer, strings
        self._first_characters = {string[0] for string in strings}
        self._edge_characters = {REPLACEMENT, *self._first_characters, *(string[-1] for string in strings)}
        self._joined = "".join(strings)
        self._longest = max(map(len, strings))
        self.is_ascii = self._joined.isascii()
        # Every token has at least one byte, so no stop string spans more tokens than this.
        self._max_stop_tokens = max(len(string.encode()) for string in strings)

    def matcher(self, prompt: np.ndarray, min_tokens: int) -> Matcher:
        """Return the matcher for the start of an answer to this prompt.

        It is the fast `StopMatcher`, unless the text cannot be worked out from each token's bytes alone.
        """
        tokenizer, unchecked_tokens = self.tokenizer, max(min_tokens - 1, 0)
        context = tokenizer.context(prompt)
        if (
            not tokenizer.concatenates_bytes
            or REPLACEMENT in self._joined
            or tokenizer.decode(context).endswith(REPLACEMENT)
        ):
            return DecodingStopMatcher(self, tuple(filter(tokenizer.has_token, context)), 0, unchecked_tokens)
        return StopMatcher(self, "", b"", unchecked_tokens)

    def classify(self, token: int) -> int:
        """Return CANNOT_MATCH if the token can neither begin, continue nor complete a stop string."""
        text = self.tokenizer.token_bytes(token).decode(errors="replace")
        cannot_match = self._edge_characters.isdisjoint(text) and text not in self._joined
        return CANNOT_MATCH if cannot_match else MAY_MATCH

    def partial_match(self, text: str) -> str:
        """Return the longest suffix of `text` that is a proper prefix of a stop string."""
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[start] in self._first_characters:
                end = text[start:]
                if any(string.startswith(end) and string != end for string in self.strings):
                    return end
        return ""

    def find(self, context: list[int], tokens: list[int]) -> tuple[str, str] | None:
        """Return the text before a stop string and that string, or None if the last token completes none.

        If it completes several, the one that starts first is taken.
        """
        text, before = self.tokenizer.decode_after(context, [tokens, tokens[:-1]])
        settled = len(before.rstrip(REPLACEMENT))
        matches = [(text.find(string, max(settled - len(string) + 1, 0)), string) for string in self.strings]
        start, string = min((match for match in matches if match[0] >= 0), default=(-1, ""))
        return (text[:start], string) if start >= 0 else None

    def tail(self, tokens: tuple[int, ...]) -> tuple[int, ...]:
        """Return enough of the last tokens to tell whether the next one completes a stop string.

        A run of fallback bytes is kept whole, since any of them may change how the others are decoded.
        """
        start, first = len(tokens), max(len(tokens) - self._max_stop_tokens - MAX_FALLBACK_RUN, 0)
        for skipped in (1, self._max_stop_tokens + CONTEXT_TOKENS):
            start = max(start - skipped, first)
            while start > first and self.tokenizer.is_fallback_byte(tokens[start]):
                start -= 1
        return tokens[start:]


@dataclass(frozen=True, slots=True)
class StopMatcher(Matcher):
    """This matcher finds stop strings by following the bytes of each token.

    It remembers only text that could still become a stop string, so nearly all sequences share one state.
    """

    stops: StopStrings
    partial_match: str  # the end of the text so far, if it is the beginning of a stop string
    unfinished: bytes  # the first bytes of an incomplete character
    unchecked_tokens: int  # how many more tokens cannot end the sequence, because of --min-tokens
    # SentencePiece decodes a whole run of byte tokens as U+FFFD if any part of it is invalid UTF-8.
    in_invalid_run: bool = False
    found: bool = False

    def after(self, token: int) -> "StopMatcher":
        stops, is_byte = self.stops, self.stops.tokenizer.is_fallback_byte(token)
        if not stops.tokenizer.has_token(token):  # decoders skip such an id, even in a run of bytes
            return replace(self, unchecked_tokens=max(self.unchecked_tokens - 1, 0))
        data = self.unfinished + stops.tokenizer.token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        unfinished = data[used:]
        if is_invalid := is_byte and (self.in_invalid_run or text.encode() != data[:used]):
            text, unfinished = REPLACEMENT, b""
        text = self.partial_match + text
        found = not self.unchecked_tokens and any(
            text.find(string, max(len(self.partial_match) - len(string) + 1, 0)) >= 0
            for string in stops.strings
        )
        if stops.is_ascii and unfinished and not is_byte:
            # No multi-byte character can be part of a match, so there is nothing to remember.
            text, unfinished = "", b""
        return StopMatcher(
            stops, stops.partial_match(text), unfinished, max(self.unchecked_tokens - 1, 0), is_invalid, found
        )

    @property
    def ended(self) -> bool:
        return self.found

    @property
    def classifier(self) -> Callable[[int], int]:
        return self.stops.classify

    def after_class(self, token_class: int) -> "StopMatcher | None":
        if token_class == MAY_MATCH or self.unfinished or self.in_invalid_run:
            return None
        return StopMatcher(self.stops, "", b"", max(self.unchecked_tokens - 1, 0))


@dataclass(frozen=True, slots=True)
class DecodingStopMatcher(Matcher):
    """This matcher finds stop strings by decoding the last few tokens at each step.

    It works with any decoder, but it is slower than `StopMatcher` because few sequences share a state.
    """

    stops: StopStrings
    recent: tuple[int, ...]  # the last few tokens, which at first are the prompt's
    generated: int  # how many of `recent` were generated
    unchecked_tokens: int
    found: bool = False

    def after(self, token: int) -> "DecodingStopMatcher":
        stops, unchecked_tokens = self.stops, max(self.unchecked_tokens - 1, 0)
        recent = [*stops.tail(self.recent), token]
        generated = min(self.generated + 1, len(recent) - 1)
        found = not self.unchecked_tokens and stops.find(recent[:-generated], recent[-generated:]) is not None
        if not stops.tokenizer.has_token(token):  # it has no text, so it must not take a place in the tail
            return replace(self, unchecked_tokens=unchecked_tokens, found=found)
        return DecodingStopMatcher(stops, tuple(recent), generated, unchecked_tokens, found)

    @property
    def ended(self) -> bool:
        return self.found
