"""This module turns rows into requests for the engine, and the engine's outputs into results."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from batchgen.core.errors import RowError
from batchgen.core.records import Request, RequestOutput, Result, Row
from batchgen.text.detokenizer import Detokenizer
from batchgen.text.documents import DocumentState, encode_document, find_windows
from batchgen.text.images import FindProcessor, has_images, no_processor, open_images
from batchgen.text.prompts import PromptEncoder, PromptInput
from batchgen.text.row_state import ChoiceState, GenerationState, RowState, ScoringState, TextComponents
from batchgen.text.settings import JobSettings
from batchgen.text.tokenizer import Tokenizer
from batchgen.text.validation import read_continuations, read_prompt, read_turns


class Processor:
    """The `Processor` stands between rows of text and an engine that only knows token ids.

    A row may need several requests, as a conversation does. Its progress is kept in a `RowState`, which
    travels with each request as `Request.context`. One thread may call `process_inputs` while another calls
    `process_output`, because only one of them holds a given row at a time.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: JobSettings,
        vocab: int,
        max_length: int,
        notify: Callable[[str], None] = lambda notice: None,
        stride: int | None = None,
        image_processor: FindProcessor = no_processor,
    ) -> None:
        self._image_processor = image_processor
        self._settings, self._vocab = settings, vocab
        self._window, self._stride = max_length, stride or max_length // 2
        encoder = PromptEncoder(tokenizer, vocab, max_length, notify)
        self._components = TextComponents(
            tokenizer, encoder, Detokenizer(tokenizer, settings.reasoning), settings.reasoning, notify
        )

    def process_inputs(self, rows: Sequence[Row]) -> list[Request | Result]:
        """Return each row's first request, or a failed result if the row cannot be run."""
        outcomes: dict[int, Request | Result] = {}
        states: dict[int, tuple[RowState, PromptInput]] = {}
        for index, row in enumerate(rows):
            try:
                state, item = self._create_state(row)
                if has_images(item.prompt, row):
                    item = self._with_images(state, item, row)
                states[index] = state, item
            except RowError as error:
                outcomes[index] = Result.failed(row.index, error)
        encoded = self._components.encoder.encode([item for _, item in states.values()])
        for (index, (state, _)), tokens in zip(states.items(), encoded, strict=True):
            if isinstance(tokens, RowError):
                outcomes[index] = Result.failed(state.index, tokens)
            else:
                state.pending_requests = 1
                state.carry_over(rows[index])
                request = state.with_carried_over(state.start(tokens))
                outcomes[index] = state.images.attach(request) if state.images else request
        return [outcomes[index] for index in range(len(rows))]

    def process_output(self, output: RequestOutput) -> list[Request | Result]:
        """Handle a finished request, and return the row's result or its next requests.

        The list is empty if the row is only waiting for other requests that are still in the engine.
        """
        row: RowState = output.request.context
        row.error = row.error or output.error
        following = [] if row.error else row.process_output(output)
        if row.images:
            following = list(map(row.images.attach, following))
        if output.is_copy:
            row.note_copy(output)
        row.pending_requests += len(following) - 1
        return [*map(row.with_carried_over, following)] if row.pending_requests else [row.result()]

    def _with_images(self, state: RowState, item: PromptInput, row: Row) -> PromptInput:
        """Open a row's images, and return its first prompt with them."""
        chat, state.images = open_images(item.prompt, row, item.prompting, self._image_processor)
        if isinstance(state, GenerationState) and state.turns:  # They stay in the conversation's first turn.
            state.turns[0] = chat[0]["content"]
        return replace(item, prompt=chat, images=state.images)

    def _create_state(self, row: Row) -> tuple[RowState, PromptInput]:
        """Validate a row, and return its state and the first prompt to tokenize."""
        if row.error:
            raise row.error
        settings, components = self._settings.for_row(row), self._components
        prompting, max_tokens = settings.prompting, settings.decoding.max_tokens
        if prompting.forces_call and not prompting.tools:
            raise RowError(
                "bad_options", f"--tool-choice is {prompting.tool_choice!r:.60}, and the row has no tools"
            )
        for notice in settings.checks.notices if settings.checks else ():
            components.notify(notice)
        if row.is_document:
            tokens = encode_document(row.continuations, components.tokenizer, self._vocab)
            text = row.continuations if isinstance(row.continuations, str) else None
            windows = find_windows(len(tokens), self._window, self._stride)
            document = DocumentState(row.index, settings, components, text, tokens, windows)
            return document, PromptInput(tokens[:1], prompting, max_tokens)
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
            scoring = ScoringState(row.index, settings, components, texts, given)
            return scoring, PromptInput(prompt, prompting, room, room)
        if labels := settings.labels:
            room = max(map(len, labels.tokens))
            if components.reasoning and prompting.truncate:
                # Leave room for one token of reasoning, `</think>` and the line breaks after it.
                room += 1 + len(components.reasoning.closing)
            item = PromptInput(prompt, prompting, max_tokens if components.reasoning else room, room)
            return ChoiceState(row.index, settings, components, labels), item
        generation = GenerationState(row.index, settings, components, None)
        return generation, PromptInput(prompt, prompting, max_tokens)
