"""This module validates a row's prompt, turns and continuations. A bad value raises a `RowError`."""

from typing import Any

import numpy as np

from batchgen.core.chats import Message, image_parts, is_chat, read_messages, texts_of
from batchgen.core.errors import RowError

Prompt = str | list[Message] | np.ndarray


def read_prompt(value: Any, vocab: int) -> Prompt:
    """Return a row's value as one of the three kinds of prompt: text, chat messages or token ids."""
    if value is None:
        raise RowError("empty", "the prompt is null")
    if isinstance(value, str):
        if not value.strip():
            raise RowError("empty", "the prompt is empty")
        return checked_text(value, "the prompt")
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise RowError("malformed", f"the prompt is {value!r:.40}, not text, chat messages or token ids")
    if not value:
        raise RowError("empty", "the prompt is an empty list")
    if is_chat(value):
        return _checked_chat(read_messages(value))
    return token_ids(value, vocab, "the prompt")


def read_turns(value: Any) -> list[str]:
    """Return the user's messages of a conversation."""
    turns = [value] if isinstance(value, str) else value.tolist() if hasattr(value, "tolist") else value
    if _is_empty(turns):
        raise RowError("empty", "the row has no turns")
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, str) for turn in turns):
        raise RowError("malformed", f"the turns are {turns!r:.40}, not a list of texts")
    for number, turn in enumerate(turns):
        if not turn.strip():
            raise RowError("empty", f"turn {number} is empty")
    return [checked_text(turn, f"turn {number}") for number, turn in enumerate(turns)]


def read_continuations(value: Any, vocab: int) -> list[str | np.ndarray]:
    """Return the continuations to score. The value is text or token ids, or a list of either."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_many = isinstance(value, list | tuple) and value and not isinstance(value[0], int | np.integer)
    continuations: list[str | np.ndarray] = []
    for number, each in enumerate(value if is_many else [value]):
        what = f"continuation {number}" if is_many else "the continuation"
        each = each.tolist() if hasattr(each, "tolist") else each
        if _is_empty(each):
            raise RowError("empty", f"{what} is empty")
        if isinstance(each, str):
            continuations.append(checked_text(each, what))
        elif isinstance(each, list | tuple):
            continuations.append(token_ids(each, vocab, what))
        else:
            raise RowError("malformed", f"{what} is {each!r:.40}, not text or token ids")
    return continuations


def checked_text(text: str, what: str) -> str:
    """Return the text if it can be encoded as UTF-8. `what` names it in the error."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError(
                "malformed", f"{what} has half of a surrogate pair at character {error.start}"
            ) from None
    return text


def token_ids(value: list[Any] | tuple[Any, ...], vocab: int, what: str) -> np.ndarray:
    kinds = set(map(type, value))
    if not all(issubclass(kind, int | np.integer) and kind is not bool for kind in kinds):
        raise RowError("malformed", f"{what} is {value!r:.40}: a list must hold chat messages or token ids")
    for extreme in (min(value), max(value)):
        if not 0 <= extreme < vocab:
            raise RowError(
                "malformed", f"{what} has the token id {extreme}, and the model's ids end at {vocab - 1}"
            )
    return np.array(value, np.int32)


def _is_empty(value: Any) -> bool:
    """Return whether a value is null or empty. It avoids `==`, which gives no boolean for `pandas.NA`."""
    return value is None or (isinstance(value, str | list | tuple) and not value)


def _checked_chat(messages: list[Message]) -> list[Message]:
    texts = [
        checked_text(text, f"message {number}")
        for number, message in enumerate(messages, 1)
        for text in texts_of(message)
    ]
    if not any(text.strip() for text in texts) and all(map(texts_of, messages)) and not image_parts(messages):
        raise RowError("empty", "the prompt's messages are empty")
    return messages
