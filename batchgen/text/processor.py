"""Rows become requests, and answers become results or further requests."""

from collections.abc import Sequence

from batchgen.core.errors import RowError
from batchgen.core.records import Request, RequestOutput, Result, Row
from batchgen.text.detokenizer import CompletionDecoder
from batchgen.text.prompts import Draft, PromptEncoder
from batchgen.text.row_state import Choosing, Codec, Generation, OpenRow, Scoring
from batchgen.text.settings import JobSettings
from batchgen.text.tokenizer import Tokenizer
from batchgen.text.validation import read_continuations, read_prompt, read_turns


class Processor:
    """One thread may `begin` rows while another lets them `advance`: a row is in one's hands at a time."""

    def __init__(self, tokenizer: Tokenizer, settings: JobSettings, vocab: int, max_length: int) -> None:
        self._settings, self._vocab = settings, vocab
        encoder = PromptEncoder(tokenizer, vocab, max_length)
        self._codec = Codec(
            tokenizer, encoder, CompletionDecoder(tokenizer, settings.reasoning), settings.reasoning
        )

    def begin(self, rows: Sequence[Row]) -> list[Request | Result]:
        """For each row its first request, or the result that says why it has none."""
        outcomes: dict[int, Request | Result] = {}
        opened: dict[int, tuple[OpenRow, Draft]] = {}
        for place, row in enumerate(rows):
            try:
                opened[place] = self._open(row)
            except RowError as error:
                outcomes[place] = Result.failed(row.index, error)
        encoded = self._codec.encoder.encode([draft for _, draft in opened.values()])
        for (place, (open_row, _)), tokens in zip(opened.items(), encoded, strict=True):
            if isinstance(tokens, RowError):
                outcomes[place] = Result.failed(open_row.index, tokens)
            else:
                open_row.requests = 1
                outcomes[place] = open_row.start(tokens)
        return [outcomes[place] for place in range(len(rows))]

    def advance(self, answer: RequestOutput) -> list[Request | Result]:
        """What follows from an answer: the row's result, more requests, or for now nothing."""
        row: OpenRow = answer.request.context
        row.error = row.error or answer.error
        following = [] if row.error else row.take(answer)
        row.requests += len(following) - 1
        return [*following] if row.requests else [row.result()]

    def _open(self, row: Row) -> tuple[OpenRow, Draft]:
        if row.error:
            raise row.error
        settings, codec = self._settings.for_row(row.options), self._codec
        prompting, max_tokens = settings.prompting, settings.decoding.max_tokens
        if row.is_conversation:
            if settings.labels:
                raise RowError("bad_options", "--choice cannot be used with --turns")
            conversation = Generation(row.index, settings, codec, read_turns(row.prompt))
            return conversation, Draft(conversation.history(0, 0), prompting, max_tokens)
        prompt = read_prompt(row.prompt, self._vocab)
        if row.continuations is not None:
            continuations = read_continuations(row.continuations, self._vocab)
            given = codec.encoder.encode_continuations(continuations)
            texts = [each if isinstance(each, str) else None for each in continuations]
            room = max(map(len, given))
            return Scoring(row.index, settings, codec, texts, given), Draft(prompt, prompting, room, room)
        if labels := settings.labels:
            room = max(map(len, labels.tokens))
            if codec.reasoning and prompting.truncate:  # for a thought of one token, and for closing it
                room += 2 + len(codec.reasoning.gap)
            draft = Draft(prompt, prompting, max_tokens if codec.reasoning else room, room)
            return Choosing(row.index, settings, codec, labels), draft
        return Generation(row.index, settings, codec, None), Draft(prompt, prompting, max_tokens)
