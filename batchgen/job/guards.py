"""What ends a run early, and does so cleanly: a fault of the engine, a signal, a flood of failed rows."""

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
def model_faults(fault: type[BatchgenError]) -> Iterator[None]:
    try:
        yield
    except BatchgenError:
        raise
    except Exception as error:
        raise fault(f"{type(error).__name__}: {describe(error)}") from error


class Alarm:
    """Stops a job in which nearly every row fails.

    It judges the first rows that were read, not the first to finish: failing is quicker than generating.
    """

    FEWEST, MOST, SHARE = 100, 1000, 0.95

    def __init__(self, missing: Iterable[int], earlier_errors: int) -> None:
        first = set(islice(missing, self.MOST))
        # Whoever resumes a job with many failed rows has seen them, and wants to go on.
        is_on = len(first) >= self.FEWEST and earlier_errors < self.FEWEST * self.SHARE
        self._judged = first if is_on else set()
        self._size = len(self._judged)
        self._codes: Counter[str | None] = Counter()
        self._messages: dict[str | None, str | None] = {}

    def count(self, failed: list[Result]) -> None:
        for result in failed:
            if result.row_index in self._judged:
                self._codes[result.error_code] += 1
                self._messages.setdefault(result.error_code, result.error)
        if self._size and self._codes.total() >= self._size * self.SHARE:
            [(code, _)] = self._codes.most_common(1)
            raise Stopped(
                f"{self._codes.total():,} of the first {self._size:,} rows failed, most with {code} "
                f"({self._messages[code]}); the same command goes on regardless"
            )


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    """SIGINT and SIGTERM set the event, and take their usual effect once the finished rows are saved.

    A second signal takes effect at once, which is safe too: it only loses those rows.
    """
    stop = threading.Event()
    caught: list[int] = []
    usual: dict[int, Any] = {}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def defer(number: int, _frame: object) -> None:
        caught.append(number)
        stop.set()
        restore()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                usual[number] = signal.signal(number, defer)
    try:
        yield stop
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
