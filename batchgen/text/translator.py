"""Rows become requests, and answers become results or the next turn's requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from batchgen.errors import RowError
from batchgen.records import Answer, Completion, Request, Result, Row
from batchgen.text.completions import CompletionDecoder
from batchgen.text.prompts import Draft, PromptEncoder
from batchgen.text.settings import JobSettings, Settings
from batchgen.text.shapes import read_prompt, read_turns
from batchgen.text.stops import StopWatcher
from batchgen.text.tokenizer import Message, Tokenizer


@dataclass
class OpenRow:
    """A row that has requests in the engine. Each sample of a conversation has a history of its own."""

    index: int
    settings: Settings
    turns: list[str] | None
    requests: int = 0  # not answered yet
    prompt_tokens: int = 0
    completions: dict[tuple[int, int], Completion] = field(default_factory=dict)  # by turn and sample
    error: RowError | None = None

    def history(self, turn: int, sample: int) -> list[Message]:
        assert self.turns is not None
        messages = [{"role": "user", "content": self.turns[0]}]
        for earlier in range(turn):
            messages.append({"role": "assistant", "content": self.completions[earlier, sample].text})
            messages.append({"role": "user", "content": self.turns[earlier + 1]})
        return messages

    def result(self) -> Result:
        if self.error:
            return Result.failed(self.index, self.error, self.prompt_tokens)
        return Result(
            self.index, self.prompt_tokens, tuple(self.completions[key] for key in sorted(self.completions))
        )


class Translator:
    """One thread may `begin` rows while another lets them `advance`: a row is in one's hands at a time."""

    def __init__(self, tokenizer: Tokenizer, settings: JobSettings, vocab: int, max_length: int) -> None:
        self._tokenizer, self._settings, self._vocab = tokenizer, settings, vocab
        self._encoder = PromptEncoder(tokenizer, vocab, max_length)
        self._decoder = CompletionDecoder(tokenizer)

    def begin(self, rows: Sequence[Row]) -> list[Request | Result]:
        """For each row its first request, or the result that says why it has none."""
        outcomes: dict[int, Request | Result] = {}
        opened: dict[int, tuple[OpenRow, Draft]] = {}
        for place, row in enumerate(rows):
            try:
                opened[place] = self._open(row)
            except RowError as error:
                outcomes[place] = Result.failed(row.index, error)
        encoded = self._encoder.encode([draft for _, draft in opened.values()])
        for (place, (open_row, _)), tokens in zip(opened.items(), encoded, strict=True):
            if isinstance(tokens, RowError):
                outcomes[place] = Result.failed(open_row.index, tokens)
            else:
                outcomes[place] = self._request(open_row, tokens, turn=0, sample=0)
        return [outcomes[place] for place in range(len(rows))]

    def advance(self, answer: Answer) -> list[Request | Result]:
        """What follows from an answer: the row's result, the next turns, or for now nothing."""
        request = answer.request
        row: OpenRow = request.context
        row.requests -= 1
        row.error = row.error or answer.error
        following: list[Request | Result] = []
        if not row.error:
            completions = self._decoder.decode(
                answer, row.settings.stops, request.turn if row.turns else None
            )
            for sample, completion in enumerate(completions, request.first_sample):
                row.completions[request.turn, sample] = completion
            if request.continued:
                following += self._next_turn(row, request.turn + 1, request.first_sample, len(completions))
        return following if row.requests else [row.result()]

    def _open(self, row: Row) -> tuple[OpenRow, Draft]:
        if row.error:
            raise row.error
        settings = self._settings.for_row(row.options)
        opened = OpenRow(row.index, settings, read_turns(row.prompt) if row.is_conversation else None)
        prompt = opened.history(0, 0) if opened.turns else read_prompt(row.prompt, self._vocab)
        return opened, Draft(prompt, settings.prompting, settings.decoding.max_tokens)

    def _next_turn(self, row: OpenRow, turn: int, first: int, count: int) -> list[Request]:
        settings, samples = row.settings, range(first, first + count)
        drafts = [
            Draft(row.history(turn, sample), settings.prompting, settings.decoding.max_tokens)
            for sample in samples
        ]
        requests = []
        for sample, tokens in zip(samples, self._encoder.encode(drafts), strict=True):
            if isinstance(tokens, RowError):
                row.error = RowError(tokens.code, f"in turn {turn}, {tokens.message}")
            else:
                requests.append(self._request(row, tokens, turn, sample))
        return requests

    def _request(self, row: OpenRow, tokens: np.ndarray, turn: int, sample: int) -> Request:
        decoding, stops = row.settings.decoding, row.settings.stops
        row.requests += 1
        row.prompt_tokens += len(tokens)
        return Request(
            row.index,
            tokens,
            replace(decoding, n=1) if turn else decoding,
            watcher=StopWatcher(stops, tuple(self._tokenizer.context(tokens)), decoding.min_tokens)
            if stops
            else None,
            turn=turn,
            first_sample=sample,
            continued=turn + 1 < len(row.turns or ()),
            context=row,
        )
