"""This module wraps a checkpoint's tokenizer.

Most methods take many texts at once, because the batch calls of `tokenizers` release the GIL and the single
calls do not.
"""

import json
import re
from collections.abc import Callable, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from batchgen.core.errors import Refused
from batchgen.text.chat_template import ChatTemplates
from batchgen.text.control_tokens import ControlTokens
from batchgen.text.tokenizer_loader import load_tokenizer

REPLACEMENT = "\ufffd"  # what an incomplete character decodes to
CONTEXT_TOKENS = 8  # how many of a prompt's last tokens are decoded along with its completion
FALLBACK_BYTE = re.compile("<0x[0-9A-Fa-f]{2}>")
# A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others as U+0100 and onward.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = [*range(0x100), *_INVISIBLE]
# Under these decoders a token's text does not depend on its neighbours. Each is a list of step types.
_CONCATENATING_DECODERS = (
    ["ByteLevel"],
    ["Metaspace"],
    ["Replace", "ByteFallback", "Fuse"],
    ["Replace", "ByteFallback", "Fuse", "Strip"],
)


class Tokenizer:
    """A `Tokenizer` converts between text and token ids. It also holds the model's `chat_templates`."""

    def __init__(
        self, folder: Path, today: date, config: Callable[[], Any] = lambda: None, legacy: bool = False
    ) -> None:
        self.legacy = legacy  # whether to read the checkpoint as batchgen 0.1.0 did
        self._hf_tokenizer = load_tokenizer(folder, config, legacy)
        self._backend: tokenizers.Tokenizer = self._hf_tokenizer.backend_tokenizer
        added = self._backend.get_added_tokens_decoder()
        self._special = {token: content for token, content in added.items() if content.special}
        self._control_tokens = ControlTokens(self._backend, self._special)
        self.chat_templates = ChatTemplates(folder, self._hf_tokenizer, self._backend, today, legacy)
        self.bos: int | None = self._hf_tokenizer.bos_token_id
        self.eos: int | None = self._hf_tokenizer.eos_token_id
        self.special_tokens = self._special.keys()
        self._added = added.keys()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encode plain prompts, adding the special tokens that the model expects but never a second BOS."""
        encoded = [np.array(each.ids, np.int32) for each in self._backend.encode_batch_fast(texts)]
        return [ids[1:] if len(ids) > 1 and ids[0] == ids[1] == self._added_bos else ids for ids in encoded]

    def encode_bare(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encode texts without adding special tokens."""
        encoded = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, np.int32) for each in encoded]

    def encode_following(self, texts: Sequence[str], as_text: bool = False) -> list[np.ndarray]:
        """Encode texts that will follow other text. With `as_text`, none of it becomes a special token.

        SentencePiece tokenizers put a space at the start of whatever they encode. To avoid it, each text is
        encoded after a newline, whose tokens are then dropped.
        """
        encode = self._control_tokens.encode if as_text else self.encode_bare
        texts = self._control_tokens.escape(texts) if as_text else texts
        if self.decode_after(self._letter, [self._letter]) == ["a"]:
            return encode(texts)
        start, *joint = encode(["\n", *(f"\n{text}" for text in texts)])
        return [
            ids[len(start) :] if np.array_equal(ids[: len(start)], start) else encode([text])[0]
            for text, ids in zip(texts, joint, strict=True)
        ]

    def response_parser(self, tools: list[Any]) -> Any:
        """Return transformers' parser for one answer, or None if the tokenizer has no response template."""
        if getattr(self._hf_tokenizer, "response_template", None) is None:
            return None
        return self._hf_tokenizer.get_response_parser(prefix="", tools=tools)

    def special_spelling(self, name: str | None, token: int) -> str:
        """Return the special token that has this name, such as `boi_token`, or else the one with this id."""
        spelling = (name and getattr(self._hf_tokenizer, name, None)) or self._backend.id_to_token(token)
        if spelling is None:
            raise Refused(f"the model's tokenizer lacks the token {token}, which its config names for images")
        return spelling

    def token_id(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling)

    @property
    def size(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    def as_json(self) -> str:
        return self._backend.to_str()

    def token_offsets(self, text: str) -> list[int]:
        """Return the character offset at which each token of the text begins."""
        return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]

    def encode_with_offsets(self, text: str) -> np.ndarray:
        """Return [tokens, 2]: what `encode` gives, and the character at which each token begins."""
        encoded = self._backend.encode(text)
        pairs = np.array([encoded.ids, [start for start, _ in encoded.offsets]], np.int64).T
        return pairs[1:] if len(pairs) > 1 and pairs[0, 0] == pairs[1, 0] == self._added_bos else pairs

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of the tokens, including special tokens."""
        return self._backend.decode(tokens, skip_special_tokens=False)

    def decode_after(self, context: list[int], continuations: Sequence[Sequence[int]]) -> list[str]:
        """Return the text that each continuation adds to `context`, including special tokens.

        A continuation that was decoded on its own could lose its leading space.
        """
        before, *joint = self._backend.decode_batch(
            [context, *([*context, *tokens] for tokens in continuations)], skip_special_tokens=False
        )
        # If the context ends inside a character, that character counts as part of the continuation.
        return [
            text[len(before if text.startswith(before) else before.rstrip(REPLACEMENT)) :] for text in joint
        ]

    def has_token(self, token: int) -> bool:
        """Return whether the id has a token. A model's vocabulary may be larger than its tokenizer's."""
        return self._backend.id_to_token(token) is not None

    @cached_property
    def concatenates_bytes(self) -> bool:
        """Whether decoding, after the start of a text, just concatenates each token's `token_bytes`."""
        strips_end = any(step.get("stop") for step in self._decoder_steps)
        return self._decoder_types in _CONCATENATING_DECODERS and not strips_end and bool(self._letter)

    def token_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds in the middle of a text. They may be part of a character."""
        spelling = self._backend.id_to_token(token) or ""
        if "ByteLevel" in self._decoder_types and token not in self._added:
            letters = spelling.translate(_BYTE_OF_LETTER)
            if len(data := letters.encode("latin-1", "ignore")) == len(letters):
                return data
        if self.is_fallback_byte(token):
            return bytes.fromhex(spelling[3:5])
        return self.decode([*self._letter, token]).removeprefix(self.decode(self._letter)).encode()

    def is_fallback_byte(self, token: int) -> bool:
        """Return whether this is a token like `<0xE2>`, which SentencePiece uses for unknown characters."""
        return "ByteFallback" in self._decoder_types and bool(
            FALLBACK_BYTE.fullmatch(self._backend.id_to_token(token) or "")
        )

    def context(self, prompt: np.ndarray) -> list[int]:
        """Return the last few tokens of a prompt, as the context for `decode_after`."""
        return self.skip_partial_character(prompt[-CONTEXT_TOKENS:].tolist())

    def skip_partial_character(self, tokens: list[int]) -> list[int]:
        """Return the tokens without any leading ones that hold the remainder of a character.

        Some decoders replace a whole run of byte tokens with U+FFFD if it begins inside a character.
        """
        for start in range(min(4, len(tokens))):
            if not self.decode(tokens[start:]).startswith(REPLACEMENT):
                return tokens[start:]
        return tokens

    def strip_special_tokens(self, text: str, tokens: Sequence[int]) -> str:
        """Return the text without the spellings of the special tokens that occur in `tokens`."""
        for token in self._special.keys() & tokens:
            text = text.replace(self._special[token].content, "")
        return text

    @cached_property
    def _decoder_steps(self) -> list[dict[str, Any]]:
        decoder = (
            json.loads(self._backend.decoder.__getstate__()) if self._backend.decoder else {"decoders": []}
        )
        return list(decoder.get("decoders", [decoder]))

    @cached_property
    def _decoder_types(self) -> list[str]:
        """The type of each step of the decoder."""
        return [step["type"] for step in self._decoder_steps]

    @cached_property
    def _letter(self) -> list[int]:
        return self.encode_bare(["a"])[0].tolist()

    @cached_property
    def _added_bos(self) -> int | None:
        """The BOS token if the tokenizer adds one by itself, and otherwise None."""
        return self.bos if self._backend.encode("a").ids[0] == self.bos else None
