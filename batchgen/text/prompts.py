"""This module tokenizes prompts of every kind, and truncates those that do not fit the model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from batchgen.core.chats import Message, with_system
from batchgen.core.errors import RowError
from batchgen.core.options import Prompting
from batchgen.text.chat_template import ChatTemplate
from batchgen.text.images import ChatImages
from batchgen.text.tokenizer import Tokenizer
from batchgen.text.truncation import ChatTruncator, keep, overflow
from batchgen.text.validation import Prompt, checked_text


@dataclass(frozen=True)
class PromptInput:
    """A `PromptInput` is a prompt together with the options that decide how it is tokenized and truncated."""

    prompt: Prompt
    prompting: Prompting
    max_tokens: int
    reserved_tokens: int = 1  # how many tokens must fit after the prompt
    images: ChatImages | None = None  # those in the chat's image parts


@dataclass(frozen=True)
class _Chat:
    """A prompt in chat mode. The prefill is kept apart from the messages, because it is never truncated."""

    template: ChatTemplate
    messages: list[Message]
    prompting: Prompting
    images: ChatImages | None

    def render(self, messages: list[Message]) -> str:
        variables = self.prompting.chat_option
        if prefill := self.prompting.prefill:
            messages = [*messages, {"role": "assistant", "content": prefill}]
            variables = {**variables, "add_generation_prompt": False, "continue_final_message": True}
        text = self.template.render(messages, self.prompting.offered_tools, variables)
        if self.images:
            text = self.images.expand(text)
        return checked_text(text, "the chat in its template")  # a template can write any field or variable


class PromptEncoder:
    """The `PromptEncoder` turns text, chats and token ids into token ids that fit in `max_length`."""

    def __init__(
        self, tokenizer: Tokenizer, vocab: int, max_length: int, notify: Callable[[str], None]
    ) -> None:
        self._tokenizer, self._vocab, self.max_length, self._notify = tokenizer, vocab, max_length, notify

    def encode(self, inputs: Sequence[PromptInput]) -> list[np.ndarray | RowError]:
        """Return each prompt's token ids, or the error that prevents it from running.

        All the plain texts are tokenized in one batch, and the chats in one for each template.
        """
        encoded: dict[int, np.ndarray | RowError] = {}
        chats: dict[int, _Chat] = {}
        texts: dict[ChatTemplate | None, dict[int, str]] = defaultdict(dict)
        for index, item in enumerate(inputs):
            try:
                if isinstance(item.prompt, np.ndarray):
                    encoded[index] = np.concatenate([item.prompt, self._prefill_tokens(item.prompting)])
                elif isinstance(item.prompt, str) and not item.prompting.chat:
                    texts[None][index] = self._plain_text(item.prompt, item.prompting)
                else:
                    chats[index] = chat = self._chat(item.prompt, item.prompting, item.images)
                    text = chat.render(chat.messages)
                    if overflow(self._tokenizer, text, self.max_length):
                        encoded[index] = self._truncate_chat(chat, item, f"{len(text)} characters")
                    else:
                        texts[chat.template][index] = text
            except RowError as error:
                encoded[index] = error.with_traceback(None)
        for template, batch in texts.items():
            encoded.update(
                zip(batch, (template or self._tokenizer).encode(list(batch.values())), strict=True)
            )

        for index, tokens in encoded.items():
            if isinstance(tokens, np.ndarray):
                try:
                    encoded[index] = self._fit(tokens, chats.get(index), inputs[index])
                except RowError as error:
                    encoded[index] = error.with_traceback(None)
        return [encoded[index] for index in range(len(inputs))]

    def encode_continuations(self, continuations: Sequence[str | np.ndarray]) -> tuple[np.ndarray, ...]:
        """Return the token ids of continuations that are to be scored. A special token's spelling stays text.

        They are tokenized separately from their prompt, so that all of them follow the same prompt tokens.
        """
        texts = [each for each in continuations if isinstance(each, str)]
        for text in texts:
            if overflow(self._tokenizer, text, self.max_length):
                raise self._continuation_too_long(f"{len(text)} characters")
        encoded = iter(self._tokenizer.encode_following(texts, as_text=True))
        given = tuple(next(encoded) if isinstance(each, str) else each for each in continuations)
        for tokens in given:
            self._check(tokens, "a continuation")
            if len(tokens) >= self.max_length:
                raise self._continuation_too_long(f"{len(tokens)} tokens")
        return given

    def _check(self, tokens: np.ndarray, what: str) -> None:
        if not len(tokens):
            raise RowError("empty", f"{what} has no tokens")
        if tokens.max() >= self._vocab:
            raise RowError("malformed", f"the tokenizer gave the id {tokens.max()}, which the model lacks")

    def _plain_text(self, text: str, prompting: Prompting) -> str:
        """Return a prompt with its prefill. A huge one is cut or rejected without being tokenized whole."""
        if size := overflow(self._tokenizer, text, self.max_length, prompting.truncate):
            if not prompting.truncate:
                raise self._too_long(f"{len(text)} characters")
            text = keep(text, size, prompting.truncate)
        return text + self._checked_prefill(prompting)

    def _checked_prefill(self, prompting: Prompting) -> str:
        if overflow(self._tokenizer, prefill := prompting.prefill or "", self.max_length):
            raise RowError("too_long", f"the prefill has {len(prefill)} characters")
        return prefill

    def _prefill_tokens(self, prompting: Prompting) -> np.ndarray:
        if not prompting.prefill:
            return np.zeros(0, np.int32)
        return self._tokenizer.encode_following([self._checked_prefill(prompting)])[0]

    def _chat(self, prompt: str | list[Message], prompting: Prompting, images: ChatImages | None) -> _Chat:
        template = self._tokenizer.chat_templates.find(prompting, for_images=images is not None)
        if template is None:
            raise RowError("template", "the prompt is a chat, and the model has no default chat template")
        if isinstance(prompt, str):
            if template.is_rendered(prompt):
                self._notify(
                    "a prompt already begins as the chat template does, and is wrapped in it again; "
                    "pass --no-chat to send prompts as they are"
                )
            prompt = [{"role": "user", "content": prompt}]
        if len(prompt) > self.max_length:
            raise RowError(
                "too_long",
                f"the chat has {len(prompt)} messages, and the model takes {self.max_length} tokens",
            )
        is_open = prompt[-1]["role"] == "assistant" and not prompting.chat_option.get("add_generation_prompt")
        if prompting.prefill and is_open:
            raise RowError(
                "bad_options", "--prefill cannot follow a chat that ends with the assistant's message"
            )
        return _Chat(template, with_system(prompting.system, prompt), prompting, images)

    def _fit(self, tokens: np.ndarray, chat: _Chat | None, item: PromptInput) -> np.ndarray:
        """Return the tokens if they fit the model. Otherwise truncate them, or raise a `too_long` error."""
        if item.images:
            item.images.check(tokens)
        self._check(item.images.text_tokens(tokens) if item.images else tokens, "the prompt")
        if len(tokens) + item.reserved_tokens <= self.max_length:
            return tokens
        described = f"{len(tokens)} tokens"
        if chat:
            return self._truncate_chat(chat, item, described)
        size, prefill = self._truncated_size(item, described), self._prefill_tokens(item.prompting)
        if len(prefill) >= size:
            raise RowError("too_long", f"the prefill alone has {len(prefill)} tokens")
        if item.prompting.truncate == "right":
            return np.concatenate([tokens[: size - len(prefill)], prefill])
        bos_length = int(tokens[0] == self._tokenizer.bos and size > 1)
        return np.concatenate([tokens[:bos_length], tokens[bos_length - size :]])

    def _truncate_chat(self, chat: _Chat, item: PromptInput, described: str) -> np.ndarray:
        size, side = self._truncated_size(item, described), str(item.prompting.truncate)
        return ChatTruncator(self._tokenizer, chat.messages, side, chat.render).fit(
            size, chat.template.encode
        )

    def _truncated_size(self, item: PromptInput, described: str) -> int:
        """Return the size to cut a prompt to. It leaves `max_tokens`, or half the model's length if less."""
        if item.images and item.images.num_tokens + item.reserved_tokens >= self.max_length:
            reason = f"the images alone have {item.images.num_tokens} tokens, and the model takes"
            raise RowError("too_long", f"{reason} {self.max_length}; see --image-pixels")
        if not item.prompting.truncate or item.reserved_tokens >= self.max_length:
            raise self._too_long(described)
        return self.max_length - max(min(item.max_tokens, self.max_length // 2), item.reserved_tokens)

    def _too_long(self, size: str) -> RowError:
        return RowError(
            "too_long",
            f"the prompt has {size}, and must fit with its answer in {self.max_length} tokens; "
            "see --truncate",
        )

    def _continuation_too_long(self, size: str) -> RowError:
        return RowError(
            "too_long", f"a continuation has {size}, and the model takes {self.max_length} tokens"
        )
