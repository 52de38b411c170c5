"""This module tracks a row while its requests are in the engine.

There is one subclass of `RowState` for each thing that a row can ask for: generating text, scoring
continuations, or choosing among labels.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from batchgen.core.chats import Message, read_messages
from batchgen.core.errors import RowError
from batchgen.core.matcher import Matcher
from batchgen.core.options import Decoding
from batchgen.core.records import (
    Choice,
    Completion,
    Logprobs,
    PartialCompletion,
    Request,
    RequestOutput,
    Result,
    Row,
    SequenceOutput,
    TopLogprobs,
)
from batchgen.text.detokenizer import Detokenizer
from batchgen.text.harmony import Harmony
from batchgen.text.images import ChatImages
from batchgen.text.labels import Labels
from batchgen.text.prompts import PromptEncoder, PromptInput
from batchgen.text.reasoning import ReasoningParser
from batchgen.text.settings import RowSettings
from batchgen.text.tokenizer import Tokenizer
from batchgen.text.trie import TrieMatcher


@dataclass(frozen=True)
class TextComponents:
    """These are the objects for encoding and decoding that all the rows of a job share."""

    tokenizer: Tokenizer
    encoder: PromptEncoder
    detokenizer: Detokenizer
    reasoning: ReasoningParser | Harmony | None
    notify: Callable[[str], None]  # is called for every row that a notice applies to


@dataclass
class RowState(ABC):
    """A `RowState` creates one row's requests, and collects their outputs into a result."""

    index: int
    settings: RowSettings
    components: TextComponents
    pending_requests: int = field(default=0, init=False)  # how many are still in the engine
    prompt_tokens: int = field(default=0, init=False)
    # The keys are (turn, sample).
    completions: dict[tuple[int, int], Completion] = field(default_factory=dict, init=False)
    choices: tuple[Choice, ...] | None = field(default=None, init=False)
    error: RowError | None = field(default=None, init=False)
    images: ChatImages | None = field(default=None, init=False)  # those of every prompt of the row
    key: int | None = field(default=None, init=False)
    earlier: tuple[PartialCompletion, ...] = field(default=(), init=False)  # from an earlier run
    # For each completion that has any, the number of tokens that this job did not generate for this row.
    reused: dict[tuple[int, int], int] = field(default_factory=dict, init=False)

    @abstractmethod
    def start(self, prompt: np.ndarray) -> Request:
        """Return the row's first request, given the token ids of its prompt."""

    @abstractmethod
    def process_output(self, output: RequestOutput) -> list[Request]:
        """Record the output of a finished request, and return any requests that follow from it."""

    def result(self) -> Result:
        """Return the row's result. It is called once no request is pending."""
        if self.error:
            return Result.failed(self.index, self.error, self.prompt_tokens)
        completions = tuple(self.completions[key] for key in sorted(self.completions))
        reused = sum(self._reused(key, len(each.token_ids)) for key, each in self.completions.items())
        return Result(self.index, self.prompt_tokens, completions, choices=self.choices, reused_tokens=reused)

    def carry_over(self, row: Row) -> None:
        """Take on a row's key, and what an earlier run has generated for it."""
        self.key, self.earlier = row.key, row.partial
        self.reused.update(((each.turn, each.sample), each.reused_tokens) for each in row.partial)

    def with_carried_over(self, request: Request) -> Request:
        """Return one of the row's requests with the row's key, and with the tokens to go on from."""
        if self.key is None and not self.earlier:
            return request
        samples = range(request.first_sample, request.first_sample + request.decoding.n)
        partial = tuple(each for each in self.earlier if each.turn == request.turn and each.sample in samples)
        return replace(request, row=self.index if self.key is None else self.key, partial=partial)

    def note_copy(self, output: RequestOutput) -> None:
        """Record that a request's tokens all come from an equal one."""
        turn, first = output.request.turn, output.request.first_sample
        self.reused.update(((turn, first + at), sys.maxsize) for at in range(len(output.sequences)))

    def partial(self, running: list[PartialCompletion]) -> tuple[PartialCompletion, ...]:
        """Return all that the row has generated, given what its requests in the engine have."""
        # Another thread may be adding a completion, so the dictionary is copied first.
        whole = [_as_partial(*key, each) for key, each in self.completions.copy().items()]
        latest = {(each.turn, each.sample): each for each in (*self.earlier, *whole, *running)}
        return tuple(
            replace(each, reused_tokens=self._reused(key, len(each.tokens))) for key, each in latest.items()
        )

    def _reused(self, key: tuple[int, int], tokens: int) -> int:
        return min(self.reused.get(key, 0), tokens)

    @property
    def _may_reason(self) -> bool:
        """After a prefill, it is too late to start thinking."""
        return not self.settings.prompting.prefill

    def _scoring_request(self, prompt: np.ndarray, given: tuple[np.ndarray, ...]) -> Request:
        plain = Decoding(logprobs=self.settings.decoding.logprobs)
        return Request(self.index, prompt, plain, continuations=given, context=self)


def partial_rows(
    requests: Mapping[Request, list[PartialCompletion]],
) -> dict[int, tuple[PartialCompletion, ...]]:
    """Return all that some rows have generated, given the tokens of their requests in the engine."""
    rows: dict[int, tuple[RowState, list[PartialCompletion]]] = {}
    for request, running in requests.items():
        rows.setdefault(request.context.index, (request.context, []))[1].extend(running)
    return {index: found for index, (row, running) in rows.items() if (found := row.partial(running))}


def _as_partial(turn: int, sample: int, completion: Completion) -> PartialCompletion:
    top, details = completion.top_logprobs, None
    if isinstance(top, TopLogprobs):
        details = Logprobs(np.array(completion.token_logprobs, np.float32), top.token_id, top.logprob)
    tokens, has_stopped = np.array(completion.token_ids, np.int32), completion.finish_reason == "stop"
    return PartialCompletion(turn, sample, tokens, completion.logprob, has_stopped, details)


@dataclass
class GenerationState(RowState):
    """This row generates completions for a prompt, or for each turn of a conversation.

    After a conversation's first turn, each sample has its own history and so its own requests.
    """

    turns: list[Any] | None  # the contents of the user's messages, or None for a single prompt

    def history(self, turn: int, sample: int) -> list[Message]:
        """Return one sample's messages, up to and including the user's message of `turn`."""
        assert self.turns is not None
        messages = [{"role": "user", "content": self.turns[0]}]
        for earlier in range(turn):
            answer = (self.settings.prompting.prefill or "") + self.completions[earlier, sample].text
            calls = [asdict(each) for each in self.completions[earlier, sample].tool_calls or ()]
            messages += read_messages([{"role": "assistant", "content": answer, "tool_calls": calls}])
            messages.append({"role": "user", "content": self.turns[earlier + 1]})
        return messages

    def start(self, prompt: np.ndarray, turn: int = 0, sample: int = 0) -> Request:
        decoding = self.settings.decoding
        self.prompt_tokens += len(prompt)
        return Request(
            self.index,
            prompt,
            replace(decoding, n=1) if turn else decoding,
            matcher=self._matcher(prompt),
            turn=turn,
            first_sample=sample,
            continued=turn + 1 < len(self.turns or ()),
            token_rules=self.settings.token_rules,
            context=self,
        )

    def process_output(self, output: RequestOutput) -> list[Request]:
        request, turn = output.request, output.request.turn
        completions = self.components.detokenizer.decode(
            request.prompt,
            output.sequences,
            self.settings.stops,
            turn if self.turns else None,
            self.settings.calls,
        )
        if isinstance(constraint := self.settings.constraint, TrieMatcher):
            originals = constraint.trie.originals
            completions = [replace(each, text=originals.get(each.text, each.text)) for each in completions]
        if self._beam_searches_choices:
            # If the template opens a reasoning block, several beams may reach one entry. Keep the best.
            best: dict[str, Completion] = {}
            completions = [each for each in completions if best.setdefault(each.text, each) is each]
        if checks := self.settings.checks:
            self.error = checks.first_error(completions)
        samples = range(request.first_sample, request.first_sample + len(completions))
        for sample, completion in zip(samples, completions, strict=True):
            self.completions[turn, sample] = completion
        return self._next_turn(turn + 1, samples) if request.continued and not self.error else []

    @property
    def _beam_searches_choices(self) -> bool:
        return self.settings.decoding.choices_file is not None and self.settings.decoding.beam > 1

    def _matcher(self, prompt: np.ndarray) -> Matcher | None:
        """Return the matcher for the row's constraint or stop strings, which applies after any reasoning."""
        settings, reasoning = self.settings, self.components.reasoning
        matcher = settings.constraint
        if settings.stops:
            matcher = settings.stops.matcher(prompt, settings.decoding.min_tokens)
        if matcher is None or reasoning is None:
            return matcher
        # A beam search over --choices-file skips reasoning if it can. Otherwise the beams would differ in
        # their reasoning, when they should differ in their entries.
        may_reason = self._may_reason and not self._beam_searches_choices
        return reasoning.before_answer(prompt, matcher, settings.constraint is not None, may_reason)

    def _next_turn(self, turn: int, samples: range) -> list[Request]:
        prompting, max_tokens = self.settings.prompting, self.settings.decoding.max_tokens
        inputs = [
            PromptInput(self.history(turn, sample), prompting, max_tokens, images=self.images)
            for sample in samples
        ]
        requests = []
        for sample, tokens in zip(samples, self.components.encoder.encode(inputs), strict=True):
            if isinstance(tokens, RowError):
                self.error = RowError(tokens.code, f"in turn {turn}, {tokens.message}")
            else:
                requests.append(self.start(tokens, turn, sample))
        return requests


@dataclass
class ScoringState(RowState):
    """This row computes the log-probabilities of given continuations."""

    texts: list[str | None]  # None for a continuation that was given as token ids
    given: tuple[np.ndarray, ...]  # the token ids of each continuation

    def start(self, prompt: np.ndarray) -> Request:
        self.prompt_tokens = len(prompt)
        return self._scoring_request(prompt, self.given)

    def process_output(self, output: RequestOutput) -> list[Request]:
        for index, (sequence, text) in enumerate(zip(output.sequences, self.texts, strict=True)):
            self.completions[0, index] = self.components.detokenizer.decode_scored(
                output.request.prompt, sequence, text
            )
        return []


@dataclass
class ChoiceState(RowState):
    """This row picks the likeliest of some labels (`--choice`) by scoring all of them.

    A reasoning model needs two requests. The first generates its reasoning, and the second scores the labels
    after it.
    """

    labels: Labels
    reasoning_output: SequenceOutput | None = field(default=None, init=False)

    def start(self, prompt: np.ndarray) -> Request:
        self.prompt_tokens, reasoning = len(prompt), self.components.reasoning
        if reasoning is None or (matcher := reasoning.until_answer(prompt, self._may_reason)) is None:
            return self._scoring_request(prompt, self.labels.tokens)
        decoding = self.settings.decoding
        # The reasoning must leave room for `</think>`, the line breaks after it and the longest label.
        room = self.components.encoder.max_length - len(prompt) - max(map(len, self.labels.tokens))
        decoding = replace(
            decoding, max_tokens=max(1, min(decoding.max_tokens, room - len(reasoning.closing)))
        )
        rules = self.settings.token_rules
        return Request(self.index, prompt, decoding, matcher, continued=True, token_rules=rules, context=self)

    def process_output(self, output: RequestOutput) -> list[Request]:
        if not output.request.continuations:
            # Later turns are scheduled ahead of new rows, so this one runs while its blocks are still cached.
            return [replace(self._score_after_reasoning(output.request.prompt, output.sequences[0]), turn=1)]
        logprobs = [each.logprob for each in output.sequences]
        self.choices = choices = self.labels.probabilities(logprobs)
        was_cut_off = self.reasoning_output and self.reasoning_output.ended_by != "matcher"
        if self.labels.total_probability(logprobs) < 0.1 and not was_cut_off:
            self.components.notify(
                "in some rows the labels of --choice together get under a tenth of the probability, so the "
                "model would rather answer otherwise; name the labels in the prompt, check their case and "
                "leading space, or lead up to them with --prefill"
            )
        best = max(range(len(choices)), key=lambda index: choices[index].probability)
        label, reasoning_output = output.sequences[best], self.reasoning_output
        whole = replace(label, ended_by="matcher")
        if reasoning_output:
            details = reasoning_output.details and label.details and reasoning_output.details + label.details
            tokens, logprob = reasoning_output.tokens + label.tokens, reasoning_output.logprob + label.logprob
            whole = SequenceOutput(tokens, logprob, reasoning_output.ended_by, details=details)
        prompt = output.request.prompt[: self.prompt_tokens]
        [completion] = self.components.detokenizer.decode(prompt, [whole], None, None)
        self.completions[0, 0] = replace(completion, text=choices[best].label)
        return []

    def _score_after_reasoning(self, prompt: np.ndarray, generated: SequenceOutput) -> Request:
        """Return the request that scores the labels, closing the reasoning first if it was cut off."""
        reasoning = self.components.reasoning
        assert reasoning is not None
        has_reasoned, closing = reasoning.closing_after(prompt, generated.tokens)
        if has_reasoned:
            self.reasoning_output = generated
            prompt = np.concatenate([prompt, generated.tokens], dtype=np.int32)
        given = tuple(np.array([*closing, *each], np.int32) for each in self.labels.tokens)
        return self._scoring_request(prompt, given)
