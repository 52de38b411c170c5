"""From an answer's token ids to text."""

from batchgen.records import Answer, Completion, Sequence, TokenLogprob
from batchgen.text.stops import Stops
from batchgen.text.tokenizer import Tokenizer


class CompletionDecoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pieces: dict[int, str] = {}

    def decode(self, answer: Answer, stops: Stops | None, turn: int | None) -> list[Completion]:
        """Each text comes from one decode of all its tokens, so no character is left in halves."""
        tokenizer = self._tokenizer
        context = tokenizer.context(answer.request.prompt)
        bodies = [each.tokens[:-1] if each.ended_by == "eos" else each.tokens for each in answer.sequences]
        completions = []
        for sequence, text in zip(answer.sequences, tokenizer.decode_after(context, bodies), strict=True):
            stop = None
            if stops and sequence.ended_by == "watcher" and (match := stops.find(context, sequence.tokens)):
                text, stop = match
            details = sequence.details
            completions.append(
                Completion(
                    text=tokenizer.without_controls(text, sequence.tokens),
                    token_ids=sequence.tokens,
                    logprob=sequence.logprob,
                    finish_reason="length" if sequence.ended_by == "length" else "stop",
                    stop=stop,
                    score=sequence.score,
                    token_logprobs=None if details is None else [each.logprob for each in details],
                    top_logprobs=self._rivals(sequence),
                    turn=turn,
                )
            )
        return completions

    def _rivals(self, sequence: Sequence) -> list[list[TokenLogprob]] | None:
        if sequence.details is None:
            return None
        return [
            [
                TokenLogprob(token, self._piece(token), logprob)
                for token, logprob in zip(detail.top_tokens, detail.top_logprobs, strict=True)
            ]
            for detail in sequence.details
        ]

    def _piece(self, token: int) -> str:
        """A token's text as it reads in mid-sentence."""
        if token not in self._pieces:
            [context] = self._tokenizer.encode_bare(["a"])
            [self._pieces[token]] = self._tokenizer.decode_after(context.tolist(), [[token]])
        return self._pieces[token]
