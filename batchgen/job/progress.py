"""How a running job reports its progress, and the display that shows it on stderr."""

import logging
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from batchgen.core.records import Result
from batchgen.job.formatting import format_duration, format_settings, has_speed_in_rows

# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_REDRAWS = 0.2
_SECONDS_BEFORE_FIRST_LINE = 2.0
_WRITE_ERRORS = (OSError, ValueError)  # of a stderr that is full, a broken pipe or closed; the job goes on


@dataclass(slots=True)
class Progress:
    """The work done since the previous report, by one engine or by all of a job's workers."""

    rows: int = 0  # finished, including those that failed; negative if rows were lost with a worker
    tokens: int = 0  # generated
    failed: list[Result] = field(default_factory=list)
    kv_used: float = 0.0  # the fraction of the KV cache that is in use now

    def add(self, later: "Progress") -> None:
        """Extend this report to cover a later one."""
        self.rows += later.rows
        self.tokens += later.tokens
        self.failed += later.failed
        self.kv_used = later.kv_used


class Observer:
    """Receives a job's notices and progress. This base class logs the notices and ignores the rest."""

    def notice(self, text: str) -> None:
        """Pass on a message for the user. This may be called from any thread."""
        logging.getLogger("batchgen").info(text)

    def begin(self, settings: Mapping[str, Any], total: int, finished: int, failed: int) -> None:
        """Called once the model is loaded. `finished` and `failed` count the rows of earlier runs."""

    def advance(self, progress: Progress) -> None:
        """Called after every step of the engine, so it must be quick."""

    def end(self) -> None:
        """Called after `begin`, however the run ends."""


class _Bar(tqdm):
    """A bar that ignores a failed write. tqdm would raise it, and keep a lock that all bars share."""

    def display(self, *arguments: Any, **keywords: Any) -> Any:
        with suppress(*_WRITE_ERRORS):
            return super().display(*arguments, **keywords)

    def close(self) -> None:
        with suppress(*_WRITE_ERRORS):
            super().close()


class ProgressDisplay(Observer):
    """Shows a job on stderr, either as a tqdm bar or as occasional lines that suit a log file."""

    def __init__(self, bar: bool) -> None:
        self._wants_bar = bar
        self._bar: tqdm | None = None

    def notice(self, text: str) -> None:
        with suppress(*_WRITE_ERRORS):
            tqdm.write(printable(text), sys.stderr)

    def begin(self, settings: Mapping[str, Any], total: int, finished: int, failed: int) -> None:
        self.notice(f"settings: {format_settings(settings)}")
        self._total, self._finished_before, self._finished, self._failed = total, finished, finished, failed
        self._tokens, self._kv_used = 0, 0.0
        self._speed_in_rows = has_speed_in_rows(settings)
        self._began = time.monotonic()
        self._next_update = 0.0 if self._wants_bar else _SECONDS_BEFORE_FIRST_LINE
        if self._wants_bar:
            # A terminal may report a size of zero, as in some containers. tqdm then hides the bar unless it
            # is given `nrows`, and drops the line's last character.
            layout, status = "|{bar:20}| {desc} ", self._status(0)
            with suppress(*_WRITE_ERRORS):
                self._bar = _Bar(desc=status, total=total, initial=finished, bar_format=layout, nrows=20)

    def advance(self, progress: Progress) -> None:
        self._finished += progress.rows
        self._failed += len(progress.failed)
        self._tokens += progress.tokens
        self._kv_used = progress.kv_used
        seconds = time.monotonic() - self._began
        if seconds < self._next_update:
            return
        if self._bar is not None:
            self._redraw(self._bar, seconds)
            self._next_update = seconds + _SECONDS_BETWEEN_REDRAWS
        else:
            self.notice(self._status(seconds))
            # Lines get rarer as the job goes on, so that a long job leaves a short log.
            self._next_update = seconds + min(max(5.0, seconds / 10), 60.0)

    def end(self) -> None:
        if self._bar is not None:
            self._redraw(self._bar, time.monotonic() - self._began)
            self._bar.close()

    def _redraw(self, bar: tqdm, seconds: float) -> None:
        bar.n = self._finished
        bar.set_description_str(self._status(seconds))

    def _status(self, seconds: float) -> str:
        parts = [f"{self._finished:,}/{self._total:,} rows"]
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        new_rows = self._finished - self._finished_before
        if seconds and self._speed_in_rows:
            parts.append(f"{max(new_rows, 0) / seconds:,.1f} rows/s")
        elif seconds:
            parts.append(f"{self._tokens / seconds:,.0f} tokens/s")
        if new_rows > 0:
            # Rows finish in bursts, so only the mean over the whole run predicts the time left.
            parts.append(f"{format_duration((self._total - self._finished) * seconds / new_rows)} left")
        return ", ".join([*parts, f"KV {self._kv_used:.0%}"])


def is_interactive() -> bool:
    """Return whether a person is likely to be watching: stderr is a terminal, or this is a notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


def printable(text: str) -> str:
    """Return text from a file or a model as one line, with everything escaped that a terminal acts on."""
    return _UNPRINTABLE.sub(lambda found: found.group().encode("unicode_escape").decode(), text)
