"""This module turns the token ids of finished sequences into completions."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from batchgen.core.records import Completion, SequenceOutput, TopLogprobs
from batchgen.text.reasoning import ReasoningParser, Split
from batchgen.text.stops import StopStrings
from batchgen.text.tokenizer import CONTEXT_TOKENS, Tokenizer
from batchgen.text.tool_calls import ToolCallParser


class Detokenizer:
    """The `Detokenizer` decodes sequences, cuts them at stop strings, and separates reasoning and calls."""

    def __init__(self, tokenizer: Tokenizer, reasoning: ReasoningParser | None) -> None:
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
        tokenizer = self._tokenizer
        context = tokenizer.context(prompt)
        bodies = [each.tokens[:-1] if each.ended_by == "eos" else each.tokens for each in sequences]
        if self._reasoning:
            phase = self._reasoning.phase_after(prompt)
            splits = [self._reasoning.split(phase, body) for body in bodies]
        else:
            splits = [Split()] * len(bodies)
        without_reasoning = [
            body for body, split in zip(bodies, splits, strict=True) if split.reasoning is None
        ]
        texts = iter(tokenizer.decode_after(context, without_reasoning))

        completions = []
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
            completions.append(
                Completion(
                    text,
                    sequence.tokens,
                    sequence.logprob,
                    "length" if is_cut_off else "stop",
                    stop=stop,
                    score=sequence.score,
                    token_logprobs=_token_logprobs(sequence),
                    top_logprobs=self._top_logprobs(sequence),
                    turn=turn,
                    reasoning=split.reasoning,
                    tool_calls=tool_calls,
                )
            )
        return completions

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


def _token_logprobs(sequence: SequenceOutput) -> list[float] | None:
    return None if sequence.details is None else sequence.details.own.tolist()
