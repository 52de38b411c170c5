"""This module shortens prompts that do not fit the model, in time that is linear in their size."""

from collections.abc import Callable, Sequence

import numpy as np

from batchgen.core.chats import Message, texts_of, with_texts
from batchgen.core.errors import RowError
from batchgen.text.tokenizer import Tokenizer

CHARACTERS_PER_TOKEN = 16  # far above the average of real text


def overflow(tokenizer: Tokenizer, text: str, max_length: int, side: str | None = None) -> int | None:
    """Return how many characters of a huge text are already more than `max_length` tokens.

    They are counted from the end that truncating `side` would keep. The result is None if the text is small
    enough to be tokenized whole. Tokenizing takes about a hundred bytes of memory for each character, so a
    huge text is tokenized in pieces, and only as far as needed.
    """
    size, count = CHARACTERS_PER_TOKEN * max_length, 0
    for end in range(size, len(text), size):
        piece = text[-end:][:size] if side == "left" else text[end - size : end]
        count += len(tokenizer.encode_bare([piece])[0])
        if count > max_length:
            return end
    return None


def keep(text: str, size: int, side: str | None) -> str:
    """Return at most `size` characters of a text, removing the others from `side`."""
    return text[-size:] if side == "left" else text[:size]


class ChatTruncator:
    """A `ChatTruncator` cuts the longest texts of one chat to a common length. The template stays whole."""

    def __init__(
        self, tokenizer: Tokenizer, messages: list[Message], side: str, render: Callable[[list[Message]], str]
    ) -> None:
        self._tokenizer, self._messages, self._side, self._render = tokenizer, messages, side, render
        self._texts = [text for message in messages for text in texts_of(message)]

    def fit(self, size: int, encode: Callable[[list[str]], list[np.ndarray]]) -> np.ndarray:
        """Return the token ids of the chat, cut to at most `size` tokens."""
        too_long = RowError("too_long", f"the chat has more than {size} tokens even without its text")
        if overflow(self._tokenizer, self._rendered([text[:1] for text in self._texts]), size):
            raise too_long
        texts = self._clipped(size)
        starts = [self._tokenizer.token_offsets(text) for text in texts]
        counts = np.array([len(each) for each in starts], np.int64)
        kept, cut, rounds = counts, texts, 0
        while (excess := len(tokens := encode([self._rendered(cut)])[0]) - size) > 0:
            if kept.max(initial=0) <= 1:
                raise too_long
            # One round is usually enough. If the template hides some of the text, the cuts grow.
            rounds += 1
            kept = _capped(kept, int(kept.sum()) - (excess << max(rounds - 4, 0)))
            cut = [self._cut(*each) for each in zip(texts, starts, kept.tolist(), strict=True)]
        return tokens

    def _clipped(self, size: int) -> list[str]:
        """Return the texts without the characters that are surely beyond `size` tokens."""
        lengths = np.array([len(text) for text in self._texts], np.int64)
        budget = CHARACTERS_PER_TOKEN * size
        while budget < lengths.sum():
            sizes = _capped(lengths, budget).tolist()
            texts = [keep(text, each, self._side) for text, each in zip(self._texts, sizes, strict=True)]
            if sum(map(len, self._tokenizer.encode_bare(texts))) > size:
                return texts
            budget *= 2
        return self._texts

    def _cut(self, text: str, starts: Sequence[int], count: int) -> str:
        """Return `count` tokens of a text whose tokens begin at `starts`."""
        if count == len(starts):
            return text
        return text[starts[-count] :] if self._side == "left" else text[: max(starts[count], 1)]

    def _rendered(self, texts: list[str]) -> str:
        """Render the chat with these texts in place of its own."""
        remaining = iter(texts)
        return self._render([with_texts(each, lambda _: next(remaining)) for each in self._messages])


def _capped(lengths: np.ndarray, total: int) -> np.ndarray:
    """Return the lengths with the largest ones lowered alike until their sum is `total`, but none below 1."""
    low, high = 1, int(lengths.max())
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if np.minimum(lengths, middle).sum() <= total else (low, middle - 1)
    capped = np.minimum(lengths, low)
    if (spare := total - int(capped.sum())) > 0:
        capped[np.flatnonzero(lengths > low)[-spare:]] += 1
    return capped
