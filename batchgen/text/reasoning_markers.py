"""This module recognizes the markers that a model writes around its reasoning, such as `<think>`.

In most models each marker is one token. In others it is ordinary text, which may be split into tokens in
several ways, and whose tokens may also hold the text around it. Both kinds are matched as bytes.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from batchgen.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Spelling:
    """How one family of models marks its reasoning."""

    start: str
    end: str
    heading: str = ""  # text after `start` that is not part of the reasoning
    separator: str = ""  # what the model usually writes between `end` and its answer


SPELLINGS = (
    Spelling("<think>", "</think>", separator="\n\n"),
    Spelling("[THINK]", "[/THINK]"),  # Mistral
    Spelling("<|channel>", "<channel|>", heading="thought\n"),  # Gemma 4
    Spelling("<seed:think>", "</seed:think>"),  # Seed-OSS
)


class Markers:
    """`Markers` finds markers that are spelled as text. `start` and `end` are the bytes to look for."""

    def __init__(self, tokenizer: Tokenizer, spelling: Spelling, vocab: int) -> None:
        self._tokenizer, self.spelling, self._vocab = tokenizer, spelling, vocab
        self.start, self.end = spelling.start.encode(), spelling.end.encode()
        self.end_tokens: list[int] = tokenizer.encode_following([spelling.end])[0].tolist()
        self.bytes_of = cache(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token)

    @cached_property
    def candidates(self) -> list[int]:
        """The tokens that may be part of `start`, or complete a marker. Only a constraint needs this."""
        texts = enumerate(map(self._bytes_of, range(self._vocab)))
        return [token for token, data in texts if data in b" " + self.start or self.end[-1:] in data]

    def last_in(self, tokens: np.ndarray) -> bytes | None:
        """Return the last marker in some tokens: `start`, `end` or None."""
        text = self._tokenizer.decode(tokens.tolist())
        start, end = text.rfind(self.spelling.start), text.rfind(self.spelling.end)
        return None if start == end else self.start if start > end else self.end


class TokenMarkers(Markers):
    """`TokenMarkers` finds markers that are one token each. The same text in other tokens is not a marker."""

    def __init__(self, tokenizer: Tokenizer, spelling: Spelling, vocab: int, start: int, end: int) -> None:
        super().__init__(tokenizer, spelling, vocab)
        self.start, self.end, self.end_tokens = b"(", b")", [end]
        self._markers = {start: self.start, end: self.end}

    def _bytes_of(self, token: int) -> bytes:
        return self._markers.get(token, b"x")

    @cached_property
    def candidates(self) -> list[int]:
        return list(self._markers)

    def last_in(self, tokens: np.ndarray) -> bytes | None:
        found = tokens[np.isin(tokens, self.candidates)]
        return self._markers[int(found[-1])] if len(found) else None


def find_markers(tokenizer: Tokenizer, vocab: int, mentioned: tuple[Spelling, ...]) -> Markers | None:
    """Return a model's markers: those that are in its vocabulary, or else those that its prompts mention."""
    known = (*mentioned, *SPELLINGS)
    if tokenizer.legacy:  # 0.1.0 knew only the token `<think>`, and its shards have no room for more
        known, mentioned = SPELLINGS[:1], ()
    for spelling in known:
        start, end = tokenizer.token_id(spelling.start), tokenizer.token_id(spelling.end)
        if start is not None and end is not None and max(start, end) < vocab:
            return TokenMarkers(tokenizer, spelling, vocab, start, end)
    return Markers(tokenizer, mentioned[0], vocab) if mentioned else None


def mentioned_in(*texts: str) -> tuple[Spelling, ...]:
    """Return the spellings that occur in some texts, such as chat templates."""
    return tuple(each for each in SPELLINGS if any(each.start in text or each.end in text for text in texts))
