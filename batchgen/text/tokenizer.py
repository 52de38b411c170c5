"""A checkpoint's tokenizer, used in batches: those release the GIL, and single calls do not."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from batchgen.core.errors import Refused, RowError

Message = dict[str, Any]
REPLACEMENT = "\ufffd"  # what a part of a character decodes to
CONTEXT_TOKENS = 8  # tokens of a prompt that are decoded along with its completion
# Unicode keeps these two for a program's own use. One marks a control token in a row's text, and the
# other one that the chat template wrote.
ROW_MARK, TEMPLATE_MARK = "\ufdd0", "\ufdd1"
FALLBACK_BYTE = re.compile("<0x[0-9A-Fa-f]{2}>")
# A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others as U+0100 and onward.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = [*range(0x100), *_INVISIBLE]
# The decoders that treat each token alike, whatever its neighbours, as the types of their steps.
_JOINING_DECODERS = (
    ["ByteLevel"],
    ["Metaspace"],
    ["Replace", "ByteFallback", "Fuse"],
    ["Replace", "ByteFallback", "Fuse", "Strip"],
)


class Tokenizer:
    def __init__(self, folder: Path, today: date, config: Any = None) -> None:
        from transformers import AutoTokenizer

        try:
            self._wrapper = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            self._backend: tokenizers.Tokenizer = self._wrapper.backend_tokenizer
        except Exception as error:  # each format's loader has exceptions of its own
            raise Refused(
                f"the tokenizer in {folder} cannot be loaded: {' '.join(str(error).split())}"
            ) from None
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        if self._backend.get_vocab_size() <= len(added) + 1:  # transformers makes up an empty one
            raise Refused(f"{folder} has no tokenizer files")
        self._controls = {token: content for token, content in added.items() if content.special}
        spellings = sorted((each.content for each in self._controls.values()), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._template = (
            _dated(self._wrapper.get_chat_template(), today) if self._wrapper.chat_template else None
        )
        self.bos: int | None = self._wrapper.bos_token_id
        self.eos: int | None = self._wrapper.eos_token_id
        self.has_chat_template = self._template is not None
        self.controls = self._controls.keys()
        self._added = added.keys()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Plain text, with the tokens that the model expects around it, but never a second BOS."""
        encoded = [np.array(each.ids, np.int32) for each in self._backend.encode_batch_fast(texts)]
        return [ids[1:] if len(ids) > 1 and ids[0] == ids[1] == self._added_bos else ids for ids in encoded]

    def encode_bare(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, np.int32) for each in encoded]

    def encode_following(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Texts that come after other text, without the space that some tokenizers put at a beginning."""
        [letter] = self.encode_bare(["a"])
        if self.decode_after(letter.tolist(), [letter.tolist()]) == ["a"]:
            return self.encode_bare(texts)
        start, *joint = self.encode_bare(["\n", *(f"\n{text}" for text in texts)])
        return [
            ids[len(start) :] if np.array_equal(ids[: len(start)], start) else self.encode_bare([text])[0]
            for text, ids in zip(texts, joint, strict=True)
        ]

    def encode_rendered(self, texts: Sequence[str]) -> list[np.ndarray]:
        """What `render` made. A control token that came from a row's text stays text."""
        encoded = self.encode_bare(texts)
        return [
            self._encode_quoted(text) if ROW_MARK in text else ids
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """The chat, up to where the answer begins; or, if its last message is the assistant's, goes on."""
        continues = messages[-1]["role"] == "assistant"
        try:
            return self._wrapper.apply_chat_template(
                self._quoted(messages),
                tokenize=False,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                **{"chat_template": self._template, **variables},
            )
        except Exception as error:  # templates raise whatever they like
            raise RowError("template", f"the chat template failed: {' '.join(str(error).split())}") from None

    def end_of_turn_tokens(self) -> list[int]:
        """The tokens with which the chat template closes the assistant's turn."""
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": TEMPLATE_MARK}]
        try:
            text = self._wrapper.apply_chat_template(chat, tokenize=False, chat_template=self._template)
        except Exception:  # each row will say what is wrong with the template
            return []
        return self.encode_bare([text.partition(TEMPLATE_MARK)[2]])[0].tolist()

    def token_id(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling)

    @property
    def size(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    def as_json(self) -> str:
        return self._backend.to_str()

    def boundaries(self, text: str) -> list[int]:
        """Where each token of the text begins."""
        return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]

    def decode(self, tokens: Sequence[int]) -> str:
        """With the special tokens."""
        return self._backend.decode(tokens, skip_special_tokens=False)

    def decode_after(self, context: list[int], continuations: Sequence[Sequence[int]]) -> list[str]:
        """The text that each adds to `context`, special tokens and all. Alone, it might lose a space."""
        before, *joint = self._backend.decode_batch(
            [context, *([*context, *tokens] for tokens in continuations)], skip_special_tokens=False
        )
        # A context that ends inside a character leaves that character to the continuation.
        return [
            text[len(before if text.startswith(before) else before.rstrip(REPLACEMENT)) :] for text in joint
        ]

    def knows(self, token: int) -> bool:
        """Return whether the id has a token. A model's vocabulary may be padded beyond its tokenizer's."""
        return self._backend.id_to_token(token) is not None

    @cached_property
    def joins_bytes(self) -> bool:
        """Whether a text in mid-sentence is just the `token_bytes` of its tokens, one after another."""
        strips_end = any(step.get("stop") for step in self._decoder_steps)
        return self._decoders in _JOINING_DECODERS and not strips_end and bool(self._letter)

    def token_bytes(self, token: int) -> bytes:
        """Return what a token adds to a text in mid-sentence, which may be a part of a character."""
        spelling = self._backend.id_to_token(token) or ""
        if "ByteLevel" in self._decoders and token not in self._added:
            letters = spelling.translate(_BYTE_OF_LETTER)
            if len(data := letters.encode("latin-1", "ignore")) == len(letters):
                return data
        if self.is_fallback_byte(token):
            return bytes.fromhex(spelling[3:5])
        return self.decode([*self._letter, token]).removeprefix(self.decode(self._letter)).encode()

    def is_fallback_byte(self, token: int) -> bool:
        """Return whether it is one of the tokens in which SentencePiece spells unknown characters."""
        return "ByteFallback" in self._decoders and bool(
            FALLBACK_BYTE.fullmatch(self._backend.id_to_token(token) or "")
        )

    def context(self, prompt: np.ndarray) -> list[int]:
        return self.from_whole_character(prompt[-CONTEXT_TOKENS:].tolist())

    def from_whole_character(self, tokens: list[int]) -> list[int]:
        """Some decoders spoil a whole run of bytes if it begins inside a character."""
        for start in range(min(4, len(tokens))):
            if not self.decode(tokens[start:]).startswith(REPLACEMENT):
                return tokens[start:]
        return tokens

    def without_controls(self, text: str, tokens: Sequence[int]) -> str:
        for token in self._controls.keys() & tokens:
            text = text.replace(self._controls[token].content, "")
        return text

    @cached_property
    def _decoder_steps(self) -> list[dict[str, Any]]:
        decoder = (
            json.loads(self._backend.decoder.__getstate__()) if self._backend.decoder else {"decoders": []}
        )
        return list(decoder.get("decoders", [decoder]))

    @cached_property
    def _decoders(self) -> list[str]:
        """The types of the decoder's steps."""
        return [step["type"] for step in self._decoder_steps]

    @cached_property
    def _letter(self) -> list[int]:
        return self.encode_bare(["a"])[0].tolist()

    @cached_property
    def _added_bos(self) -> int | None:
        return self.bos if self._backend.encode("a").ids[0] == self.bos else None

    def _quoted(self, value: Any) -> Any:
        """All of a row's text, since templates write names and tool calls too."""
        if isinstance(value, str):
            return self._control.sub(_quote, value.replace(TEMPLATE_MARK, ""))
        if isinstance(value, Mapping):
            return {self._quoted(key): self._quoted(each) for key, each in value.items()}
        return [self._quoted(each) for each in value] if isinstance(value, list | tuple) else value

    def _encode_quoted(self, text: str) -> np.ndarray:
        backend, originals = self._renamed
        text = self._control.sub(
            lambda match: f"{TEMPLATE_MARK}{self._backend.token_to_id(match[0])}{TEMPLATE_MARK}", text
        )
        ids = backend.encode(text.replace(ROW_MARK, ""), add_special_tokens=False).ids
        return np.array([originals.get(token, token) for token in ids], np.int32)

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy that knows the control tokens by other spellings only, and their ids there -> here."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    f"{TEMPLATE_MARK}{token}{TEMPLATE_MARK}",
                    lstrip=each.lstrip,
                    rstrip=each.rstrip,
                    normalized=False,
                )
                for token, each in self._controls.items()
            ]
        )
        ids = {each.content: token for token, each in backend.get_added_tokens_decoder().items()}
        return backend, {ids[f"{TEMPLATE_MARK}{token}{TEMPLATE_MARK}"]: token for token in self._controls}


def _dated(template: str, today: date) -> str:
    """Some templates write the date into the prompt, and a job must not change at midnight."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: json.dumps(today.strftime(match[2])), template)


def _quote(match: re.Match[str]) -> str:
    return match[0][0] + ROW_MARK + match[0][1:]
