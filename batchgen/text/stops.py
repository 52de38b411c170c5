"""Stop strings. They are matched on text, so they may begin and end inside a token."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from batchgen.core.matcher import Matcher
from batchgen.text.tokenizer import BROKEN, CONTEXT, Tokenizer

SUSPECT, HARMLESS = range(2)  # classes of tokens
LONGEST_RUNS = 256  # fallback bytes that are decoded again at each step, at most


class Stops:
    """Some stop strings, shared by all the sequences that use them."""

    def __init__(self, tokenizer: Tokenizer, strings: tuple[str, ...]) -> None:
        self.tokenizer, self.strings = tokenizer, strings
        self._firsts = {string[0] for string in strings}
        self._edges = {BROKEN, *self._firsts, *(string[-1] for string in strings)}
        self._joined = "".join(strings)
        self._longest = max(map(len, strings))
        self.is_ascii = self._joined.isascii()
        self._reach = max(len(string.encode()) for string in strings)  # a token has a byte at least

    def matcher(self, prompt: np.ndarray, min_tokens: int) -> Matcher:
        """Return the matcher of an answer. It follows bytes, unless only the decoder can tell the text."""
        tokenizer, muted = self.tokenizer, max(min_tokens - 1, 0)
        context = tokenizer.context(prompt)
        if not tokenizer.joins_bytes or BROKEN in self._joined or tokenizer.decode(context).endswith(BROKEN):
            return DecodingStopMatcher(self, tuple(filter(tokenizer.knows, context)), 0, muted)
        return StopMatcher(self, "", b"", muted)

    def classify(self, token: int) -> int:
        """Return HARMLESS for a token that can neither begin, continue nor complete a stop string."""
        text = self.tokenizer.token_bytes(token).decode(errors="replace")
        is_harmless = self._edges.isdisjoint(text) and text not in self._joined
        return HARMLESS if is_harmless else SUSPECT

    def beginning(self, text: str) -> str:
        """Return the longest end of `text` that more text could make into a stop string."""
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[start] in self._firsts:
                end = text[start:]
                if any(string.startswith(end) and string != end for string in self.strings):
                    return end
        return ""

    def find(self, context: list[int], tokens: list[int]) -> tuple[str, str] | None:
        """The text before the earliest stop string that the last token completes, and that string."""
        text, before = self.tokenizer.decode_after(context, [tokens, tokens[:-1]])
        settled = len(before.rstrip(BROKEN))
        matches = [(text.find(string, max(settled - len(string) + 1, 0)), string) for string in self.strings]
        start, string = min((match for match in matches if match[0] >= 0), default=(-1, ""))
        return (text[:start], string) if start >= 0 else None

    def tail(self, tokens: tuple[int, ...]) -> tuple[int, ...]:
        """Return the last tokens, which are enough to tell whether the next one completes a stop string.

        A run of fallback bytes is kept whole, since any of them may change how the others are decoded.
        """
        start, first = len(tokens), max(len(tokens) - self._reach - LONGEST_RUNS, 0)
        for skipped in (1, self._reach + CONTEXT):
            start = max(start - skipped, first)
            while start > first and self.tokenizer.is_fallback_byte(tokens[start]):
                start -= 1
        return tokens[start:]


@dataclass(frozen=True, slots=True)
class StopMatcher(Matcher):
    """It keeps only text that may become a stop string, so nearly all sequences are in one state."""

    stops: Stops
    begun: str
    unfinished: bytes  # the first bytes of a character
    muted: int  # how many more tokens cannot end the sequence, because of --min-tokens
    # SentencePiece decodes a whole run of byte tokens as broken if any of it is not UTF-8.
    in_broken_run: bool = False
    found: bool = False

    def after(self, token: int) -> "StopMatcher":
        stops, is_byte = self.stops, self.stops.tokenizer.is_fallback_byte(token)
        if not stops.tokenizer.knows(token):  # decoding skips it, even in a run of bytes
            return replace(self, muted=max(self.muted - 1, 0))
        data = self.unfinished + stops.tokenizer.token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        unfinished = data[used:]
        if is_broken := is_byte and (self.in_broken_run or text.encode() != data[:used]):
            text, unfinished = BROKEN, b""
        text = self.begun + text
        found = not self.muted and any(
            text.find(string, max(len(self.begun) - len(string) + 1, 0)) >= 0 for string in stops.strings
        )
        if stops.is_ascii and unfinished and not is_byte:  # it does not matter which character this is
            text, unfinished = "", b""
        return StopMatcher(stops, stops.beginning(text), unfinished, max(self.muted - 1, 0), is_broken, found)

    @property
    def ended(self) -> bool:
        return self.found

    @property
    def classifier(self) -> Callable[[int], int]:
        return self.stops.classify

    def after_class(self, token_class: int) -> "StopMatcher | None":
        if token_class == SUSPECT or self.unfinished or self.in_broken_run:
            return None
        return StopMatcher(self.stops, "", b"", max(self.muted - 1, 0))


@dataclass(frozen=True, slots=True)
class DecodingStopMatcher(Matcher):
    """It decodes a bounded tail of tokens at each step. That suits any decoder, but few states are shared."""

    stops: Stops
    recent: tuple[int, ...]  # at first, the end of the prompt
    generated: int  # how many of them are not the prompt's
    muted: int
    found: bool = False

    def after(self, token: int) -> "DecodingStopMatcher":
        stops, muted = self.stops, max(self.muted - 1, 0)
        recent = [*stops.tail(self.recent), token]
        generated = min(self.generated + 1, len(recent) - 1)
        found = not self.muted and stops.find(recent[:-generated], recent[-generated:]) is not None
        if not stops.tokenizer.knows(token):  # it has no text, so it must not push any out of the tail
            return replace(self, muted=muted, found=found)
        return DecodingStopMatcher(stops, tuple(recent), generated, muted, found)

    @property
    def ended(self) -> bool:
        return self.found
