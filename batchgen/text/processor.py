"""Rows become requests, and answers become results or further requests."""

from collections.abc import Sequence

from batchgen.core.errors import RowError
from batchgen.core.records import Request, RequestOutput, Result, Row
from batchgen.text.detokenizer import Detokenizer
from batchgen.text.prompts import PromptEncoder, PromptInput
from batchgen.text.row_state import ChoiceState, GenerationState, RowState, ScoringState, TextComponents
from batchgen.text.settings import JobSettings
from batchgen.text.tokenizer import Tokenizer
from batchgen.text.validation import read_continuations, read_prompt, read_turns


class Processor:
    """One thread may `begin` rows while another lets them `advance`: a row is in one's hands at a time."""

    def __init__(self, tokenizer: Tokenizer, settings: JobSettings, vocab: int, max_length: int) -> None:
        self._settings, self._vocab = settings, vocab
        encoder = PromptEncoder(tokenizer, vocab, max_length)
        self._components = TextComponents(
            tokenizer, encoder, Detokenizer(tokenizer, settings.reasoning), settings.reasoning
        )

    def process_inputs(self, rows: Sequence[Row]) -> list[Request | Result]:
        """For each row its first request, or the result that says why it has none."""
        outcomes: dict[int, Request | Result] = {}
        opened: dict[int, tuple[RowState, PromptInput]] = {}
        for place, row in enumerate(rows):
            try:
                opened[place] = self._open(row)
            except RowError as error:
                outcomes[place] = Result.failed(row.index, error)
        encoded = self._components.encoder.encode([item for _, item in opened.values()])
        for (place, (state, _)), tokens in zip(opened.items(), encoded, strict=True):
            if isinstance(tokens, RowError):
                outcomes[place] = Result.failed(state.index, tokens)
            else:
                state.pending_requests = 1
                outcomes[place] = state.start(tokens)
        return [outcomes[place] for place in range(len(rows))]

    def process_output(self, output: RequestOutput) -> list[Request | Result]:
        """What follows from an answer: the row's result, more requests, or for now nothing."""
        row: RowState = output.request.context
        row.error = row.error or output.error
        following = [] if row.error else row.process_output(output)
        row.pending_requests += len(following) - 1
        return [*following] if row.pending_requests else [row.result()]

    def _open(self, row: Row) -> tuple[RowState, PromptInput]:
        if row.error:
            raise row.error
        settings, components = self._settings.for_row(row.options), self._components
        prompting, max_tokens = settings.prompting, settings.decoding.max_tokens
        if row.is_conversation:
            if settings.labels:
                raise RowError("bad_options", "--choice cannot be used with --turns")
            conversation = GenerationState(row.index, settings, components, read_turns(row.prompt))
            return conversation, PromptInput(conversation.history(0, 0), prompting, max_tokens)
        prompt = read_prompt(row.prompt, self._vocab)
        if row.continuations is not None:
            continuations = read_continuations(row.continuations, self._vocab)
            given = components.encoder.encode_continuations(continuations)
            texts = [each if isinstance(each, str) else None for each in continuations]
            room = max(map(len, given))
            return ScoringState(row.index, settings, components, texts, given), PromptInput(
                prompt, prompting, room, room
            )
        if labels := settings.labels:
            room = max(map(len, labels.tokens))
            if components.reasoning and prompting.truncate:  # for a thought of one token, and for closing it
                room += 2 + len(components.reasoning.separator)
            item = PromptInput(prompt, prompting, max_tokens if components.reasoning else room, room)
            return ChoiceState(row.index, settings, components, labels), item
        return GenerationState(row.index, settings, components, None), PromptInput(
            prompt, prompting, max_tokens
        )
