"""This module keeps the spelling of a control token, such as `<|im_end|>`, as text when it occurs in data.

The data is escaped before a chat template writes its own control tokens around it. The result is then encoded
so that only the spellings that were not escaped become control tokens.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

# Unicode reserves these two noncharacters for a program's internal use. The first is inserted into the
# spelling of a control token to escape it. The second is used to build an alias for a control token.
ESCAPE_MARK, ALIAS_MARK = "\ufdd0", "\ufdd1"


class ControlTokens:
    """`ControlTokens` escapes a set of a tokenizer's added tokens, and encodes text that has such escapes."""

    def __init__(self, backend: tokenizers.Tokenizer, tokens: Mapping[int, tokenizers.AddedToken]) -> None:
        self._backend, self._tokens = backend, tokens
        spellings = sorted((each.content for each in tokens.values()), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Escape the tokens in all nested strings, since templates also write names and tool calls."""
        if isinstance(value, str):
            return self.pattern.sub(_insert_escape_mark, value.replace(ALIAS_MARK, ""))
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return [self.escape(each) for each in value] if isinstance(value, list | tuple) else value

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encode texts without adding special tokens. Escaped tokens are encoded as ordinary text."""
        plain = [text for text in texts if ESCAPE_MARK not in text]
        encoded = iter(self._backend.encode_batch_fast(plain, add_special_tokens=False))
        return [
            np.array(self._encode_escaped(text) if ESCAPE_MARK in text else next(encoded).ids, np.int32)
            for text in texts
        ]

    def _encode_escaped(self, text: str) -> list[int]:
        """Encode a text that contains escaped tokens.

        The tokens that are not escaped are replaced by their aliases. The escapes are then removed, and the
        text is encoded by a tokenizer that only recognizes the aliases.
        """
        backend, originals = self._aliased_backend
        text = self.pattern.sub(lambda match: _alias(self._backend.token_to_id(match[0])), text)
        [encoded] = backend.encode_batch_fast([text.replace(ESCAPE_MARK, "")], add_special_tokens=False)
        return [originals.get(token, token) for token in encoded.ids]

    @cached_property
    def _aliased_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy of the tokenizer that knows these tokens only by aliases, and each alias's real id."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens([each.content for each in self._tokens.values() if not each.special])
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                tokenizers.AddedToken(_alias(token), lstrip=each.lstrip, rstrip=each.rstrip, normalized=False)
                for token, each in self._tokens.items()
            ]
        )
        ids = {each.content: token for token, each in backend.get_added_tokens_decoder().items()}
        return backend, {ids[_alias(token)]: token for token in self._tokens}


def _alias(token: int | None) -> str:
    return f"{ALIAS_MARK}{token}{ALIAS_MARK}"


def _insert_escape_mark(match: re.Match[str]) -> str:
    return match[0][0] + ESCAPE_MARK + match[0][1:]
