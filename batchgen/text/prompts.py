"""From prompts of any kind to token ids that fit the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.options import Prompting
from batchgen.text.tokenizer import Message, Tokenizer
from batchgen.text.validation import Prompt, checked_text

CHARACTERS_PER_TOKEN = 16  # far more than real text has


@dataclass(frozen=True)
class PromptInput:
    """A prompt with the options that say how to tokenize it."""

    prompt: Prompt
    prompting: Prompting
    max_tokens: int
    reserved_tokens: int = 1  # for the tokens that are sure to follow it


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, vocab: int, max_length: int) -> None:
        self._tokenizer, self._vocab, self.max_length = tokenizer, vocab, max_length

    def encode(self, inputs: Sequence[PromptInput]) -> list[np.ndarray | RowError]:
        """Each prompt's tokens, or why it has none."""
        found: dict[int, np.ndarray | RowError] = {}
        prompts: dict[int, Prompt] = {}
        plain: dict[int, str] = {}
        rendered: dict[int, str] = {}
        for place, item in enumerate(inputs):
            try:
                prompts[place] = prompt = self._prepared(item)
                if isinstance(prompt, np.ndarray):
                    found[place] = prompt
                elif isinstance(prompt, str):
                    plain[place] = prompt
                else:
                    # The template may write any field of a message, and its own variables.
                    text = self._tokenizer.render(prompt, item.prompting.chat_option)
                    rendered[place] = checked_text(text, "the chat in its template")
            except RowError as error:
                found[place] = error.with_traceback(None)
        found.update(zip(plain, self._tokenizer.encode(list(plain.values())), strict=True))
        found.update(zip(rendered, self._tokenizer.encode_rendered(list(rendered.values())), strict=True))

        for place, tokens in found.items():
            if isinstance(tokens, np.ndarray):
                try:
                    found[place] = self._fitted(tokens, prompts[place], inputs[place])
                except RowError as error:
                    found[place] = error.with_traceback(None)
        return [found[place] for place in range(len(inputs))]

    def encode_continuations(self, continuations: Sequence[str | np.ndarray]) -> tuple[np.ndarray, ...]:
        """Each is tokenized apart from its prompt, so that all of them follow the same tokens."""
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

    def _prepared(self, item: PromptInput) -> Prompt:
        prompt, prompting = item.prompt, item.prompting
        if isinstance(prompt, np.ndarray):
            return prompt
        if isinstance(prompt, str):
            if not prompting.chat:
                return self._clipped(prompt, prompting)
            prompt = [{"role": "user", "content": prompt}]
        if not self._tokenizer.has_chat_template:
            raise RowError("template", "the prompt is a chat, and the model has no chat template")
        if prompting.system is not None and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": prompting.system}, *prompt]
        return [
            each | {"content": self._clipped(each["content"], prompting)} if "content" in each else each
            for each in prompt
        ]

    def _clipped(self, text: str, prompting: Prompting) -> str:
        """Spares the tokenizer a huge text, when a part of it is already too long."""
        size = CHARACTERS_PER_TOKEN * self.max_length
        if len(text) <= size:
            return text
        part = text[-size:] if prompting.truncate == "left" else text[:size]
        if len(self._tokenizer.encode_bare([part])[0]) <= self.max_length:
            return text
        if not prompting.truncate:
            raise self._too_long(f"{len(text)} characters")
        return part

    def _fitted(self, tokens: np.ndarray, prompt: Prompt, item: PromptInput) -> np.ndarray:
        side = item.prompting.truncate
        self._check(tokens, "the prompt")
        if len(tokens) + item.reserved_tokens <= self.max_length:
            return tokens
        if not side or item.reserved_tokens >= self.max_length:
            raise self._too_long(f"{len(tokens)} tokens")
        # What is cut is cut far enough to leave room for an answer.
        size = self.max_length - max(min(item.max_tokens, self.max_length // 2), item.reserved_tokens)
        if isinstance(prompt, list):
            return self._cut_chat(tokens, prompt, size, item.prompting)
        if side == "right":
            return tokens[:size]
        kept = int(tokens[0] == self._tokenizer.bos and size > 1)
        return np.concatenate([tokens[:kept], tokens[kept - size :]])

    def _cut_chat(
        self, tokens: np.ndarray, messages: list[Message], size: int, prompting: Prompting
    ) -> np.ndarray:
        """Shorten the longest message, so that the template's own markers survive."""
        messages = [dict(each) for each in messages]
        while len(tokens) > size:
            longest = max(messages, key=lambda each: len(each.get("content", "")))
            text = longest.get("content", "")
            starts = self._tokenizer.boundaries(text)
            if len(starts) < 2 or len(text) < 2:
                raise RowError("too_long", f"the chat has more than {size} tokens even without its text")
            cut = min(len(tokens) - size, len(starts) // 2)
            # A character goes at least: some tokenizers place a space's token after the space.
            if prompting.truncate == "left":
                longest["content"] = text[max(starts[cut], 1) :]
            else:
                longest["content"] = text[: min(starts[-cut], len(text) - 1)]
            [tokens] = self._tokenizer.encode_rendered(
                [self._tokenizer.render(messages, prompting.chat_option)]
            )
        return tokens

    def _too_long(self, size: str) -> RowError:
        return RowError(
            "too_long",
            f"the prompt has {size}, and must fit with its answer in {self.max_length} tokens; "
            "see --truncate",
        )
