"""What a job needs of an engine, and what it tells whoever is watching."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, Protocol

from batchgen.core.errors import RowError
from batchgen.core.options import Decoding, EngineOptions, Prompting
from batchgen.core.records import Counters, Result, Row


class Engine(Protocol):
    """Text in, text out. Making one reads the config and the tokenizer; only `load` reads weights."""

    @property
    def revision(self) -> str | None: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def max_length(self) -> int: ...
    @property
    def thinks(self) -> bool: ...
    @property
    def today(self) -> date: ...
    @property
    def weight_bytes(self) -> int: ...
    @property
    def kv_bytes_per_token(self) -> int: ...
    @property
    def counters(self) -> Counters: ...
    @property
    def kv_used(self) -> float: ...
    @property
    def kv_tokens(self) -> int: ...

    def resolve(self, prompting: Prompting, decoding: Mapping[str, Any]) -> tuple[Prompting, Decoding]:
        """The settings in force."""

    def preview(
        self, rows: list[Row], prompting: Prompting, decoding: Mapping[str, Any]
    ) -> list[list[int] | RowError]:
        """Each row's prompt tokens, or why it would fail."""

    def text_of(self, tokens: list[int]) -> str: ...

    def load(self) -> None: ...

    def stream(
        self,
        rows: Iterable[Row],
        prompting: Prompting,
        decoding: Mapping[str, Any],
        stop: threading.Event | None = None,
    ) -> Iterator[list[Result]]:
        """One result for each row, as they finish, in lists that come often and may be empty.

        `rows` may be pulled from another thread. Once `stop` is set, it yields what is finished and ends.
        """

    def close(self) -> None: ...


class EngineFactory(Protocol):
    def __call__(self, options: EngineOptions, *, today: date | None = None) -> Engine: ...


def text_engine(options: EngineOptions, *, today: date | None = None) -> Engine:
    """Importing torch takes seconds, and the hub is asked meanwhile."""
    from batchgen.model.hub import find_in_background

    files = find_in_background(options.model, options.revision)
    from batchgen.engine.text_engine import TextEngine

    return TextEngine(options, today=today, files=files.result())


@dataclass(slots=True)
class Progress:
    total: int
    rows: int  # finished, in this run or an earlier one
    errors: int
    new_rows: int = 0  # in this run, as are the rest
    tokens: int = 0
    seconds: float = 0.0
    kv_used: float = 0.0


class Observer:
    """Follows a job. This one only logs the notices."""

    def notice(self, text: str) -> None:
        """May be called from any thread."""
        logging.getLogger("batchgen").info(text)

    def begin(self, settings: Mapping[str, Any], progress: Progress) -> None:
        """The model is loaded, and rows are about to be generated."""

    def advance(self, progress: Progress) -> None:
        """Called after every step, so it must be quick."""

    def end(self) -> None:
        """Follows `begin`, however the run ends."""
