"""This module turns the token ids of finished sequences into completions."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from batchgen.core.records import Completion, SequenceOutput, ToolCall, TopLogprobs
from batchgen.text.harmony import Harmony
from batchgen.text.reasoning import ReasoningParser, Split
from batchgen.text.stops import StopStrings
from batchgen.text.tokenizer import CONTEXT_TOKENS, Tokenizer
from batchgen.text.tool_calls import ToolCallParser


class _Parts(NamedTuple):
    """What a generated sequence says."""

    reasoning: str | None
    text: str
    stop: str | None  # the stop string that ended it
    tool_calls: list[ToolCall] | None


class Detokenizer:
    """The `Detokenizer` decodes sequences, cuts them at stop strings, and separates reasoning and calls."""

    def __init__(self, tokenizer: Tokenizer, reasoning: ReasoningParser | Harmony | None) -> None:
        self._tokenizer, self._reasoning = tokenizer, reasoning
        # A cache of each token's text, indexed by token id and filled on demand.
        self._texts = np.zeros(0, object)
        self._is_cached = np.zeros(0, bool)

    def decode(
        self,
        prompt: np.ndarray,
        sequences: Sequence[SequenceOutput],
        stops: StopStrings | None,
        turn: int | None,
        calls: ToolCallParser | None = None,
    ) -> list[Completion]:
        """Return a completion for each generated sequence.

        Nothing is streamed, so each answer is decoded in one call and no character is ever split.
        """
        if isinstance(self._reasoning, Harmony):
            found = [self._from_messages(self._reasoning, prompt, each, stops, calls) for each in sequences]
        else:
            found = self._from_text(self._reasoning, prompt, sequences, stops, calls)
        return [
            Completion(
                parts.text,
                sequence.tokens,
                sequence.logprob,
                "length" if sequence.ended_by == "length" else "stop",
                stop=parts.stop,
                score=sequence.score,
                token_logprobs=_token_logprobs(sequence),
                top_logprobs=self._top_logprobs(sequence),
                turn=turn,
                reasoning=parts.reasoning,
                tool_calls=parts.tool_calls,
            )
            for sequence, parts in zip(sequences, found, strict=True)
        ]

    def _from_text(
        self,
        reasoning: ReasoningParser | None,
        prompt: np.ndarray,
        sequences: Sequence[SequenceOutput],
        stops: StopStrings | None,
        calls: ToolCallParser | None,
    ) -> list[_Parts]:
        tokenizer = self._tokenizer
        context = tokenizer.context(prompt)
        bodies = [_without_eos(each) for each in sequences]
        if reasoning:
            phase = reasoning.phase_after(prompt)
            splits = [reasoning.split(phase, body) for body in bodies]
        else:
            splits = [Split()] * len(bodies)
        without_reasoning = [
            body for body, split in zip(bodies, splits, strict=True) if split.reasoning is None
        ]
        texts = iter(tokenizer.decode_after(context, without_reasoning))

        found = []
        for sequence, body, split in zip(sequences, bodies, splits, strict=True):
            before, answer, stop = context, body[split.answer_start :], None
            if split.reasoning is None:
                text = next(texts)
            else:
                before = tokenizer.skip_partial_character(body[: split.answer_start][-CONTEXT_TOKENS:])
                [text] = tokenizer.decode_after(before, [answer])
            if stops and sequence.ended_by == "matcher" and (match := stops.find(before, answer)):
                text, stop = match
            text, clean = split.answer_head + text, partial(tokenizer.strip_special_tokens, tokens=answer)
            is_cut_off = sequence.ended_by == "length"
            text, tool_calls = calls.split(text, is_cut_off, clean) if calls else (clean(text), None)
            found.append(_Parts(split.reasoning, text, stop, tool_calls))
        return found

    def _from_messages(
        self,
        harmony: Harmony,
        prompt: np.ndarray,
        sequence: SequenceOutput,
        stops: StopStrings | None,
        calls: ToolCallParser | None,
    ) -> _Parts:
        """Sort a turn in harmony by channel. A call that cannot be read stays in the text."""
        tokenizer, tokens = self._tokenizer, _without_eos(sequence)
        messages = harmony.read(prompt, tokens, is_cut_off=sequence.ended_by == "length")
        thoughts, texts, stop = [], [], None
        tool_calls: list[ToolCall] = []
        for message in messages:
            # The first body may go on from the middle of a character in the prompt.
            is_continued = message is messages[0] and message.body == tokens[: len(message.body)]
            before = tokenizer.context(prompt) if is_continued else [harmony.markers["message"]]
            [text] = tokenizer.decode_after(before, [message.body])
            if stops and sequence.ended_by == "matcher" and message is messages[-1]:
                text, stop = stops.find(before, message.body) or (text, None)
            text = tokenizer.strip_special_tokens(text, message.body)
            if message.is_reasoning:
                thoughts.append(text.strip())
            elif message.recipient is None:
                texts.append(text)
            elif calls and (call := calls.addressed(message.recipient, text)):
                tool_calls.append(call)
            else:
                texts.append(f"to={message.recipient} {text}")
        reasoning = "\n".join(thoughts) if thoughts else None
        return _Parts(
            reasoning, "\n".join(filter(None, texts)), stop, calls.kept(tool_calls) if calls else None
        )

    def decode_scored(self, prompt: np.ndarray, sequence: SequenceOutput, text: str | None) -> Completion:
        """Return the completion for a scored continuation. `text` is None if it was given as token ids."""
        if text is None:
            [text] = self._tokenizer.decode_after(self._tokenizer.context(prompt), [sequence.tokens])
            text = self._tokenizer.strip_special_tokens(text, sequence.tokens)
        return Completion(
            text,
            sequence.tokens,
            sequence.logprob,
            "stop",
            token_logprobs=_token_logprobs(sequence),
            top_logprobs=self._top_logprobs(sequence),
            is_greedy=sequence.is_greedy,
        )

    def _top_logprobs(self, sequence: SequenceOutput) -> TopLogprobs | None:
        if (details := sequence.details) is None:
            return None
        return TopLogprobs(details.top_tokens, self._token_texts(details.top_tokens), details.top_logprobs)

    def _token_texts(self, tokens: np.ndarray) -> np.ndarray:
        """Return each token's text as it reads in the middle of a sentence, in the shape of `tokens`."""
        if (missing := tokens.max(initial=-1) + 1 - len(self._texts)) > 0:
            self._texts, self._is_cached = (
                np.pad(each, (0, missing)) for each in (self._texts, self._is_cached)
            )
        if len(new := np.unique(tokens[~self._is_cached[tokens]])):
            [context] = self._tokenizer.encode_bare(["a"])
            self._texts[new] = self._tokenizer.decode_after(context.tolist(), new[:, None].tolist())
            self._is_cached[new] = True
        return self._texts[tokens]


def _without_eos(sequence: SequenceOutput) -> list[int]:
    return sequence.tokens[:-1] if sequence.ended_by == "eos" else sequence.tokens


def _token_logprobs(sequence: SequenceOutput) -> list[float] | None:
    return None if sequence.details is None else sequence.details.own.tolist()
