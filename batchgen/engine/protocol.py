"""The interface through which a job uses an engine.

This module does not import torch, so a job that is refused or already finished ends quickly. `TextEngine`
is the real implementation. Tests and benchmarks supply engines that have no model.
"""

import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date
from typing import Protocol

from batchgen.core.errors import RowError
from batchgen.core.options import Decoding, EngineOptions, Options, Prompting
from batchgen.core.records import Counters, PartialCompletion, Result, Row
from batchgen.core.status import announce


@dataclass(frozen=True)
class ModelInfo:
    """What a job knows of its model. All of it is known before the weights are loaded."""

    revision: str | None  # the commit on the hub, or None for a local folder
    fingerprint: str  # identifies the contents of the model's files
    dtype: str
    device: str
    max_length: int
    has_reasoning: bool  # whether the model writes out its reasoning before its answer
    today: date  # the date that the chat template is given
    weight_bytes: int
    kv_bytes_per_token: int
    # The job's options, with the model's defaults filled in.
    prompting: Prompting
    decoding: Decoding
    state_bytes: int = 0  # what recurrent layers keep for each sequence
    closing_tokens: int = 0  # how many tokens end the reasoning when `--choice` has to cut it short
    uses_date: bool = False  # whether the chat template reads `today`


class Engine(Protocol):
    """A model that takes rows of text and gives results.

    Constructing an engine reads the model's config and tokenizer. Only `load` reads the weights. The methods
    that take `Options` use only its `prompting` and `decoding`, which may differ from call to call.
    """

    @property
    def counters(self) -> Counters:
        """The work done since the engine was constructed."""

    @property
    def kv_used(self) -> float:
        """The fraction of the KV cache that is in use."""

    def resolve(self, options: Options) -> ModelInfo:
        """Describe the model as it would run with these options. Raises Refused if it cannot."""

    def preview(self, rows: list[Row], options: Options) -> list[list[int] | RowError]:
        """Return each row's prompt as token ids, or the reason why the row would fail."""

    def text_of(self, tokens: list[int]) -> str:
        """Decode token ids, keeping special tokens."""

    def bytes_of(self, token: int) -> bytes:
        """Return the bytes that a token adds in the middle of a text. A special token adds none."""

    def load(self) -> None:
        """Load the weights and allocate the KV cache, unless that is already done."""

    def stream(
        self, rows: Iterable[Row], options: Options, stop: threading.Event | None = None
    ) -> Iterator[list[Result]]:
        """Yield one result for each row, in order of finishing, in lists that come often and may be empty.

        `rows` may be read from another thread. Once `stop` is set, it yields what is finished and ends.
        """

    def partial_rows(self) -> dict[int, tuple[PartialCompletion, ...]]:
        """Return what the latest stream has generated for its unfinished rows, by their index.

        It may be called between two steps, or after the stream has ended. See `Row.partial`.
        """

    def take_notices(self) -> list[str]:
        """Return the notices for the user that rows have caused since the last call. None is given twice."""

    def close(self) -> None:
        """Free the weights and the KV cache."""


class EngineFactory(Protocol):
    """Constructs an engine.

    A resumed job passes the date on which it began as `today`. It passes `legacy` if batchgen 0.1.0 began it,
    and the checkpoint is then read as that version read it (see `Manifest.checkpoint_rules`).
    """

    def __call__(
        self, options: EngineOptions, *, today: date | None = None, legacy: bool = False
    ) -> Engine: ...


def text_engine(options: EngineOptions, *, today: date | None = None, legacy: bool = False) -> Engine:
    """Construct the real engine. The model's files are looked up while torch imports, which takes seconds."""
    if "torch" not in sys.modules:
        announce(f"importing torch, and finding {options.model}")
    from batchgen.model.hub import find_in_background

    files = find_in_background(options.model, options.revision)
    from batchgen.engine.text_engine import TextEngine

    return TextEngine(options, today=today, legacy=legacy, files=files.result())
