"""This module tokenizes prompts of every kind, and truncates those that do not fit the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.options import Prompting
from batchgen.text.tokenizer import Message, Tokenizer
from batchgen.text.validation import Prompt, checked_text

CHARACTERS_PER_TOKEN = 16  # far above the average of real text


@dataclass(frozen=True)
class PromptInput:
    """A `PromptInput` is a prompt together with the options that decide how it is tokenized and truncated."""

    prompt: Prompt
    prompting: Prompting
    max_tokens: int
    reserved_tokens: int = 1  # how many tokens must fit after the prompt


class PromptEncoder:
    """The `PromptEncoder` turns text, chats and token ids into token ids that fit in `max_length`."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, max_length: int) -> None:
        self._tokenizer, self._vocab, self.max_length = tokenizer, vocab, max_length

    def encode(self, inputs: Sequence[PromptInput]) -> list[np.ndarray | RowError]:
        """Return each prompt's token ids, or the error that prevents it from running.

        All the plain texts are tokenized in one batch, and all the chats in another.
        """
        encoded: dict[int, np.ndarray | RowError] = {}
        prompts: dict[int, Prompt] = {}
        plain: dict[int, str] = {}
        rendered: dict[int, str] = {}
        for index, item in enumerate(inputs):
            try:
                prompts[index] = prompt = self._prepare(item)
                if isinstance(prompt, np.ndarray):
                    encoded[index] = prompt
                elif isinstance(prompt, str):
                    plain[index] = prompt
                else:
                    # Check the rendered text too: a template can write any field or variable.
                    text = self._tokenizer.render_chat(prompt, item.prompting.chat_option)
                    rendered[index] = checked_text(text, "the chat in its template")
            except RowError as error:
                encoded[index] = error.with_traceback(None)
        encoded.update(zip(plain, self._tokenizer.encode(list(plain.values())), strict=True))
        encoded.update(zip(rendered, self._tokenizer.encode_rendered(list(rendered.values())), strict=True))

        for index, tokens in encoded.items():
            if isinstance(tokens, np.ndarray):
                try:
                    encoded[index] = self._fit(tokens, prompts[index], inputs[index])
                except RowError as error:
                    encoded[index] = error.with_traceback(None)
        return [encoded[index] for index in range(len(inputs))]

    def encode_continuations(self, continuations: Sequence[str | np.ndarray]) -> tuple[np.ndarray, ...]:
        """Return the token ids of continuations that are to be scored.

        They are tokenized separately from their prompt, so that all of them follow the same prompt tokens.
        """
        encoded = iter(self._tokenizer.encode_following([c for c in continuations if isinstance(c, str)]))
        given = tuple(next(encoded) if isinstance(each, str) else each for each in continuations)
        for tokens in given:
            self._check(tokens, "a continuation")
            if len(tokens) >= self.max_length:
                reason = f"a continuation has {len(tokens)} tokens, and the model takes {self.max_length}"
                raise RowError("too_long", reason)
        return given

    def _check(self, tokens: np.ndarray, what: str) -> None:
        if not len(tokens):
            raise RowError("empty", f"{what} has no tokens")
        if tokens.max() >= self._vocab:
            raise RowError("malformed", f"the tokenizer gave the id {tokens.max()}, which the model lacks")

    def _prepare(self, item: PromptInput) -> Prompt:
        """Return the prompt as it will be tokenized: in chat mode, as messages with the system prompt."""
        prompt, prompting = item.prompt, item.prompting
        if isinstance(prompt, np.ndarray):
            return prompt
        if isinstance(prompt, str):
            if not prompting.chat:
                return self._clip_huge_text(prompt, prompting)
            prompt = [{"role": "user", "content": prompt}]
        if not self._tokenizer.has_chat_template:
            raise RowError("template", "the prompt is a chat, and the model has no chat template")
        if prompting.system is not None and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": prompting.system}, *prompt]
        return [
            each | {"content": self._clip_huge_text(each["content"], prompting)}
            if "content" in each
            else each
            for each in prompt
        ]

    def _clip_huge_text(self, text: str, prompting: Prompting) -> str:
        """Cut or reject a huge text without tokenizing all of it, if a part of it is already too long."""
        size = CHARACTERS_PER_TOKEN * self.max_length
        if len(text) <= size:
            return text
        part = text[-size:] if prompting.truncate == "left" else text[:size]
        if len(self._tokenizer.encode_bare([part])[0]) <= self.max_length:
            return text
        if not prompting.truncate:
            raise self._too_long(f"{len(text)} characters")
        return part

    def _fit(self, tokens: np.ndarray, prompt: Prompt, item: PromptInput) -> np.ndarray:
        """Return the tokens if they fit the model. Otherwise truncate them, or raise a `too_long` error."""
        side = item.prompting.truncate
        self._check(tokens, "the prompt")
        if len(tokens) + item.reserved_tokens <= self.max_length:
            return tokens
        if not side or item.reserved_tokens >= self.max_length:
            raise self._too_long(f"{len(tokens)} tokens")
        # A truncated prompt leaves room for `max_tokens`, but for no more than half the model's length.
        size = self.max_length - max(min(item.max_tokens, self.max_length // 2), item.reserved_tokens)
        if isinstance(prompt, list):
            return self._truncate_chat(tokens, prompt, size, item.prompting)
        if side == "right":
            return tokens[:size]
        bos_length = int(tokens[0] == self._tokenizer.bos and size > 1)
        return np.concatenate([tokens[:bos_length], tokens[bos_length - size :]])

    def _truncate_chat(
        self, tokens: np.ndarray, messages: list[Message], size: int, prompting: Prompting
    ) -> np.ndarray:
        """Shorten the longest message until the chat has at most `size` tokens. The template stays whole."""
        messages = [dict(each) for each in messages]
        while len(tokens) > size:
            longest = max(messages, key=lambda each: len(each.get("content", "")))
            text = longest.get("content", "")
            starts = self._tokenizer.token_offsets(text)
            if len(starts) < 2 or len(text) < 2:
                raise RowError("too_long", f"the chat has more than {size} tokens even without its text")
            cut = min(len(tokens) - size, len(starts) // 2)
            # Remove at least one character, since some tokenizers' offsets leave out leading spaces.
            if prompting.truncate == "left":
                longest["content"] = text[max(starts[cut], 1) :]
            else:
                longest["content"] = text[: min(starts[-cut], len(text) - 1)]
            [tokens] = self._tokenizer.encode_rendered(
                [self._tokenizer.render_chat(messages, prompting.chat_option)]
            )
        return tokens

    def _too_long(self, size: str) -> RowError:
        return RowError(
            "too_long",
            f"the prompt has {size}, and must fit with its answer in {self.max_length} tokens; "
            "see --truncate",
        )
