"""The records that the packages hand each other.

A Row is tokenized into a Request. The engine returns a RequestOutput, which is decoded into a Result.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from collections.abc import Sequence as Many
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from batchgen.core.display import as_html, result_lines
from batchgen.core.errors import RowError
from batchgen.core.matcher import Matcher
from batchgen.core.options import Decoding

if TYPE_CHECKING:
    import numpy as np

    from batchgen.core.images import PromptImage
    from batchgen.core.token_rules import TokenRules

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Row:
    """One row of input. Its values are as the user gave them, and are checked when it is tokenized."""

    index: int
    prompt: Any = None  # text, a list of chat messages or a list of token ids
    options: Any = None  # a mapping that overrides the job's decoding options, and those in ROW_PROMPTING
    is_conversation: bool = False  # `prompt` is a list of user turns, to answer one after another
    error: RowError | None = None  # the row could not be read
    continuations: Any = None  # to score in place of generating: text or token ids, or a list of either
    tools: Any = None  # the row's own, as a list or as JSON text
    prefill: str | None = None  # --prefill, filled from the row's columns
    is_document: bool = False  # `continuations` is one whole text, which is scored without a prompt
    images: tuple[Any, ...] = ()  # the values of --image; a chat may have more in its messages
    folder: str | None = None  # where the relative paths of images begin, if not in the working directory
    key: int | None = None  # what its noise comes from, if that is not its index
    partial: tuple[PartialCompletion, ...] = ()  # what an earlier run has generated for it


def own_options(given: Any) -> dict[str, Any]:
    """Return the options that `Row.options` sets, unchecked. If they are malformed, the engine says so."""
    with suppress(ValueError, RecursionError):
        given = json.loads(given) if isinstance(given, str) else given
    pairs = given.items() if isinstance(given, Mapping) else ()
    return {str(name).replace("-", "_"): value for name, value in pairs if value is not None}


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """One of the likeliest tokens at a position, with its log-probability."""

    token_id: int
    text: str
    logprob: float


@dataclass(frozen=True, slots=True, eq=False)
class TopLogprobs(Many[list[TokenLogprob]]):
    """A completion's `top_logprobs` as arrays of shape [tokens, k].

    A job writes them to Arrow as they are, since an object for each would take longer than a GPU's step.
    """

    token_id: np.ndarray
    text: np.ndarray  # of str
    logprob: np.ndarray

    def __len__(self) -> int:
        return len(self.token_id)

    def __getitem__(self, place: Any) -> Any:
        columns = self.token_id[place], self.text[place], self.logprob[place]
        if isinstance(place, slice):
            return TopLogprobs(*columns)
        return list(map(TokenLogprob, *(each.tolist() for each in columns)))


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model made in its answer."""

    name: str
    arguments: str  # a JSON object, as text


@dataclass(frozen=True, slots=True)
class Completion:
    """One generated text. A field that the job did not ask for is None."""

    text: str
    token_ids: list[int]
    logprob: float
    finish_reason: FinishReason
    stop: str | None = None
    score: float | None = None
    token_logprobs: list[float] | None = None
    top_logprobs: Many[list[TokenLogprob]] | None = None
    turn: int | None = None
    reasoning: str | None = None
    is_greedy: bool | None = None
    tool_calls: list[ToolCall] | None = None


@dataclass(frozen=True, slots=True)
class Choice:
    """A label of `--choice`, with its probability."""

    label: str
    probability: float


@dataclass(frozen=True, slots=True)
class Result:
    """A row's completions, or the reason why it has none."""

    row_index: int
    prompt_tokens: int = 0
    completions: tuple[Completion, ...] = ()
    error: str | None = None
    error_code: str | None = None
    choices: tuple[Choice, ...] | None = None
    parsed: Any = None  # only a `Generator` sets this; a job's column is made from the completion
    # With `--text`: the log-probability of the tokens that were scored, their number and their size in UTF-8.
    logprob: float | None = None
    tokens: int | None = None
    bytes: int | None = None
    # How many of its completions' tokens were taken from an equal row or from another job.
    reused_tokens: int = field(default=0, repr=False, compare=False)

    @property
    def completion(self) -> str | None:
        """The first completion's text; in a conversation, the first sample's last answer."""
        main = main_completion(self.completions)
        return None if main is None else main.text

    @classmethod
    def failed(cls, row_index: int, error: RowError, prompt_tokens: int = 0) -> Result:
        return cls(row_index, prompt_tokens, error=error.message, error_code=error.code)

    def _lines(self) -> list[str]:
        values = asdict(replace(self, parsed=None)) | {"parsed": self.parsed}
        return [f"row {self.row_index}", *result_lines(values)]

    def _repr_html_(self) -> str:
        """IPython calls this for a result by itself, and `_repr_pretty_` for one in a list."""
        return as_html(self._lines())

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text("\n".join(self._lines()))


def main_completion(completions: Many[Completion]) -> Completion | None:
    """Return the first completion; in a conversation, the first sample's last answer."""
    return next((each for each in completions if each.turn == completions[-1].turn), None)


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """A prompt in token ids, and how to continue it."""

    row: int  # the row's key or index, from which its noise comes
    prompt: np.ndarray  # [tokens] int32
    decoding: Decoding
    matcher: Matcher | None = None
    turn: int = 0  # of a conversation
    first_sample: int = 0  # the number of its first sample; a conversation's samples go on separately
    continued: bool = False  # a later request will start with this one's prompt and answer
    continuations: tuple[np.ndarray, ...] = ()  # token ids to score, in place of generating
    token_rules: TokenRules | None = None
    partial: tuple[PartialCompletion, ...] = ()  # tokens that its samples go on from
    context: Any = None  # the caller's own, which the engine hands back untouched
    images: tuple[PromptImage, ...] = ()  # in the order in which they stand in the prompt


@dataclass(frozen=True, slots=True, eq=False)
class Logprobs:
    """The log-probability of each token of a completion, and those of the likeliest tokens in its place."""

    own: np.ndarray  # [tokens]
    top_tokens: np.ndarray  # [tokens, k], best first
    top_logprobs: np.ndarray  # [tokens, k]

    def __add__(self, later: Logprobs) -> Logprobs:
        return Logprobs.joined([self, later])

    @classmethod
    def joined(cls, parts: Many[Logprobs]) -> Logprobs:
        import numpy as np

        return cls(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)))


@dataclass(frozen=True, slots=True, eq=False)
class PartialCompletion:
    """The tokens that one completion of an unfinished row has so far, which may be all of them."""

    turn: int
    sample: int
    tokens: np.ndarray  # [tokens] int32
    logprob: float
    has_stopped: bool  # whether it has ended for another reason than its length
    details: Logprobs | None = None
    reused_tokens: int = 0  # how many of the tokens were taken from an equal row or from another job


@dataclass(frozen=True, slots=True)
class SequenceOutput:
    """One completion in token ids."""

    tokens: list[int]
    logprob: float
    ended_by: Literal["eos", "matcher", "length"]
    score: float | None = None
    details: Logprobs | None = None
    is_greedy: bool | None = None  # for a scored continuation, whether each of its tokens was the likeliest


@dataclass(frozen=True, slots=True)
class RequestOutput:
    """All of a request's sequences (samples in order, beams best first), or an error."""

    request: Request
    sequences: tuple[SequenceOutput, ...] = ()
    error: RowError | None = None
    is_copy: bool = False  # it was generated for an equal request


@dataclass(slots=True)
class Counters:
    """The engine's work so far. Every field but the last is a sum, so the figures of two runs add up."""

    steps: int = 0
    prompt_tokens_computed: int = 0
    tokens_generated: int = 0  # on every sequence, so dead beams count too
    tokens_recomputed: int = 0  # computed again after a preemption
    drafts: int = 0  # the draft tokens of speculative decoding
    drafts_accepted: int = 0
    preemptions: int = 0
    blocks_swapped: int = 0
    images_encoded: int = 0  # the times that an image went through the vision tower
    # Summed over steps:
    slots_filled: int = 0  # slots that hold a token
    slots_allocated: int = 0
    blocks_allocated: int = 0
    blocks_unshared: int = 0  # what the same sequences would need with no sharing

    kv_peak_bytes: int = 0  # the most memory that blocks and recurrent states held at once

    def as_dict(self) -> dict[str, int]:
        return {each.name: getattr(self, each.name) for each in fields(self)}


def kv_figures(counters: Mapping[str, float]) -> dict[str, float]:
    """Return the two ratios that describe the KV cache, from the sums in `Counters`."""
    slots, unshared = counters.get("slots_allocated"), counters.get("blocks_unshared")
    return {
        "kv_utilization": counters["slots_filled"] / slots if slots else 0.0,
        "kv_saved_by_sharing": 1 - counters["blocks_allocated"] / unshared if unshared else 0.0,
    }
