"""Stop strings. They are matched on text, so they may begin and end inside a token."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batchgen.text.tokenizer import BROKEN, Tokenizer
from batchgen.watcher import Watcher

SUSPECT, HARMLESS = range(2)  # classes of tokens


class Stops:
    """Some stop strings, shared by all the lanes that use them."""

    def __init__(self, tokenizer: Tokenizer, strings: tuple[str, ...]) -> None:
        self.tokenizer, self.strings = tokenizer, strings
        self._firsts = {string[0] for string in strings}
        self._edges = {BROKEN, *self._firsts, *(string[-1] for string in strings)}
        self._joined = "".join(strings)
        self._longest = max(map(len, strings))
        self.is_ascii = self._joined.isascii()

    def watcher(self, prompt: np.ndarray, min_tokens: int) -> "StopWatcher":
        """Return the watcher of an answer, which may finish a character that the prompt begins."""
        data = b"".join(map(self.tokenizer.token_bytes, prompt[-3:].tolist()))
        unfinished = data[codecs.utf_8_decode(data, "replace", False)[1] :]
        return StopWatcher(self, "", unfinished, max(min_tokens - 1, 0))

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


@dataclass(frozen=True, slots=True)
class StopWatcher(Watcher):
    """It keeps only text that may become a stop string, so nearly all sequences are in one state."""

    stops: Stops
    begun: str
    unfinished: bytes  # the first bytes of a character
    muted: int  # how many more tokens cannot end the sequence, because of --min-tokens
    # SentencePiece decodes a whole run of byte tokens as broken if any of it is not UTF-8.
    in_broken_run: bool = False
    found: bool = False

    def after(self, token: int) -> "StopWatcher":
        stops, is_byte = self.stops, self.stops.tokenizer.is_fallback_byte(token)
        data = self.unfinished + stops.tokenizer.token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        unfinished = data[used:]
        if is_broken := is_byte and (self.in_broken_run or text.encode() != data[:used]):
            text, unfinished = BROKEN, b""
        text = self.begun + text
        shown = text + BROKEN * bool(unfinished)
        found = not self.muted and any(
            shown.find(string, max(len(self.begun) - len(string) + 1, 0)) >= 0 for string in stops.strings
        )
        if stops.is_ascii and unfinished and not is_byte:  # it does not matter which character this is
            text, unfinished = "", b""
        return StopWatcher(stops, stops.beginning(text), unfinished, max(self.muted - 1, 0), is_broken, found)

    @property
    def ended(self) -> bool:
        return self.found

    @property
    def classifier(self) -> Callable[[int], int]:
        return self.stops.classify

    def after_class(self, token_class: int) -> "StopWatcher | None":
        if token_class == SUSPECT or self.unfinished or self.in_broken_run:
            return None
        return StopWatcher(self.stops, "", b"", max(self.muted - 1, 0))
