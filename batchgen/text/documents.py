"""Scores a whole text of any length (`--text`), in windows that the model can take.

The windows are those of transformers' guide to the perplexity of fixed-length models. Each begins `stride`
tokens after the one before it, and scores only the tokens that no earlier window reached.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.records import Logprobs, Request, RequestOutput, Result, SequenceOutput
from batchgen.text.row_state import RowState
from batchgen.text.tokenizer import Tokenizer
from batchgen.text.validation import checked_text, token_ids

_WINDOWS_AT_ONCE = 64  # of one text; the engine holds a copy of each window that it was given
_PIECE, _OVERLAP = 1 << 18, 1 << 12  # in characters


class Window(NamedTuple):
    """Positions in a text's tokens. The model sees `start` to `stop`, and those from `scored` on count."""

    start: int
    scored: int
    stop: int


def find_windows(length: int, size: int, stride: int) -> list[Window]:
    """Return the windows over `length` tokens. A window's first token has no context, so it is not scored."""
    windows, reached = [], 0
    for start in range(0, length, stride):
        stop = min(start + size, length)
        if (scored := max(reached, start + 1)) < stop:
            windows.append(Window(start, scored, stop))
        if (reached := stop) == length:
            break
    return windows


def encode_document(value: Any, tokenizer: Tokenizer, vocab: int) -> np.ndarray:
    """Return the token ids of a text as the tokenizer gives them, with its BOS if it adds one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, str | list | tuple):
        raise RowError("malformed", f"the text is {value!r:.40}, not text or token ids")
    if not value:
        raise RowError("empty", "the text is empty")
    if isinstance(value, str):
        tokens = encode_in_pieces(checked_text(value, "the text"), tokenizer)
    else:
        tokens = token_ids(value, vocab, "the text")
    if len(tokens) < 2:
        raise RowError("empty", "the text has no second token, and a first token cannot be scored")
    if tokens.max() >= vocab:
        raise RowError("malformed", f"the tokenizer gave the id {tokens.max()}, which the model lacks")
    return tokens


def encode_in_pieces(text: str, tokenizer: Tokenizer) -> np.ndarray:
    """Return `tokenizer.encode` of a text, for which the tokenizer would take over 100 bytes a character.

    Pieces overlap, and two are joined only if they agree on all the tokens in the middle of their overlap.
    If they do not, as can happen within a very long word, the first is made longer.
    """
    if len(text) <= _PIECE:
        return tokenizer.encode([text])[0]

    def encode(start: int, stop: int) -> np.ndarray:
        return tokenizer.encode_with_offsets(text[start:stop]) + np.array([0, start])

    parts, start, stop, taken = [], 0, _PIECE, 0  # `taken` of the piece's tokens are in `parts` already
    piece = encode(start, stop)
    while stop < len(text):
        following = encode(stop - _OVERLAP, stop + _PIECE)
        ours, theirs = (
            np.flatnonzero(abs(each[:, 1] - (stop - _OVERLAP // 2)) < _OVERLAP // 4)
            for each in (piece, following)
        )
        if len(ours) and np.array_equal(piece[ours], following[theirs]):
            parts.append(piece[taken : ours[0], 0].astype(np.int32))
            piece, start, stop, taken = following, stop - _OVERLAP, stop + _PIECE, int(theirs[0])
        else:
            stop += stop - start
            piece = encode(start, stop)
    return np.concatenate([*parts, piece[taken:, 0]], dtype=np.int32)


@dataclass
class DocumentState(RowState):
    """This row scores one text, with a request for each window. A request's `turn` is its window's number."""

    text: str | None  # None if the text was given as token ids
    tokens: np.ndarray
    windows: list[Window]
    outputs: dict[int, SequenceOutput] = field(default_factory=dict, init=False)
    requested: int = field(default=0, init=False)

    def start(self, prompt: np.ndarray) -> Request:
        self.prompt_tokens = len(self.tokens)
        return self._next_request()

    def process_output(self, output: RequestOutput) -> list[Request]:
        self.outputs[output.request.turn] = output.sequences[0]
        last = min(len(self.windows), len(self.outputs) + _WINDOWS_AT_ONCE)
        return [self._next_request() for _ in range(self.requested, last)]

    def _next_request(self) -> Request:
        number, self.requested = self.requested, self.requested + 1
        start, scored, stop = self.windows[number]
        request = self._scoring_request(self.tokens[start:scored], (self.tokens[scored:stop],))
        return replace(request, turn=number)

    def result(self) -> Result:
        if self.error:
            return super().result()
        parts = [self.outputs[number] for number in range(len(self.windows))]
        details = [each.details for each in parts if each.details]
        whole = SequenceOutput(
            [token for each in parts for token in each.tokens],
            sum(each.logprob for each in parts),
            "matcher",
            details=Logprobs.joined(details) if details else None,
            is_greedy=all(each.is_greedy for each in parts),
        )
        # The text is left out, or the output would hold two more copies of each document.
        completion = self.components.detokenizer.decode_scored(self.tokens[:1], whole, "")
        return Result(
            self.index,
            self.prompt_tokens,
            (completion,),
            logprob=whole.logprob,
            tokens=len(whole.tokens),
            bytes=self._scored_bytes(),
            reused_tokens=sum(self._reused((at, 0), len(each.tokens)) for at, each in enumerate(parts)),
        )

    def _scored_bytes(self) -> int:
        """Return the text's length in UTF-8, less that of the tokens that no window scores."""
        tokenizer, is_scored = self.components.tokenizer, np.zeros(len(self.tokens), bool)
        for window in self.windows:
            is_scored[window.scored : window.stop] = True
        if (text := self.text) is None:
            ids = self.tokens.tolist()
            text = tokenizer.strip_special_tokens(tokenizer.decode(ids), ids)
        unscored = (each for each in self.tokens[~is_scored].tolist() if each not in tokenizer.special_tokens)
        return max(0, len(text.encode()) - sum(len(tokenizer.token_bytes(each)) for each in unscored))
