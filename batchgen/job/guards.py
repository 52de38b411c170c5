"""Ends a run cleanly when the engine raises an exception, a signal arrives, or nearly every row fails."""

import signal
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from batchgen.core.errors import BatchgenError, Stopped
from batchgen.core.records import Result
from batchgen.outputs.disk import describe


@contextmanager
def errors_as(error_type: type[BatchgenError]) -> Iterator[None]:
    """Raise any unexpected exception again as `error_type`, so that the user sees one line."""
    try:
        yield
    except BatchgenError:
        raise
    except BaseException as error:
        # A panic in a library written in Rust, such as the tokenizer, is not an Exception.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise error_type(f"{type(error).__name__}: {describe(error)}") from error


class FailureRateGuard:
    """Stops a job in which nearly every row fails, since the cause is then likely to be a wrong option.

    It looks at the first rows to be read, not the first to finish, because a row fails more quickly than it
    is answered.
    """

    MIN_ROWS, MAX_ROWS, FAILURE_RATE = 100, 1000, 0.95

    def __init__(self, missing_rows: Iterable[int], earlier_errors: int) -> None:
        first = set(islice(missing_rows, self.MAX_ROWS))
        # A user who resumes a job with many failed rows has seen them, and wants to go on.
        is_enabled = len(first) >= self.MIN_ROWS and earlier_errors < self.MIN_ROWS * self.FAILURE_RATE
        self._watched = first if is_enabled else set()
        self._counts: Counter[str | None] = Counter()  # by error code
        self._examples: dict[str | None, str | None] = {}

    def check(self, failed: list[Result]) -> None:
        """Count rows that have just failed, and raise Stopped if there are too many in all."""
        for result in failed:
            if result.row_index in self._watched:
                self._counts[result.error_code] += 1
                self._examples.setdefault(result.error_code, result.error)
        if self._watched and self._counts.total() >= len(self._watched) * self.FAILURE_RATE:
            [(code, _)] = self._counts.most_common(1)
            raise Stopped(
                f"{self._counts.total():,} of the first {len(self._watched):,} rows failed, most with {code} "
                f"({self._examples[code]}); run the same command again to go on regardless"
            )


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """Delay SIGINT and SIGTERM until the block ends, so that it can save the finished rows.

    The first signal sets the event that this yields, and has its usual effect after the block. A second
    signal takes effect at once. That is safe too, and loses only the unsaved rows.
    """
    stop = threading.Event()
    caught: list[int] = []
    previous: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def defer(number: int, _frame: object) -> None:
        caught.append(number)
        stop.set()
        restore()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                previous[number] = signal.signal(number, defer)
    try:
        yield stop
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
