"""Keeps the engine fed: reading, tokenizing and decoding run beside it, behind bounded queues.

rows -> [read] -> [tokenize] -> engine, on the caller's thread -> [decode] -> results
                                  ^--------- next turns ------------'
"""

import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from queue import Empty, Full, Queue, SimpleQueue
from typing import Any

from batchgen.core.records import Request, RequestOutput, Result, Row
from batchgen.engine.core import EngineCore
from batchgen.text.processor import Processor

# The look-ahead within which rows are reordered.
WINDOW_ROWS, WINDOW_TOKENS = 32_768, 2**25
# A row also holds what is not its prompt's tokens: text not yet tokenized, later turns, continuations.
WINDOW_BYTES = 1 << 28
BATCH = 128  # rows that are tokenized together
BATCHES_A_STEP = 16
UNDECODED_STEPS = 64  # by which the engine may be ahead of the decoder
PATIENCE = 0.1  # seconds that anything blocks before it looks up
STALLED = 0.5  # seconds without a row, after which the engine starts with what it has


class Closed(Exception):
    """The stream is over, and its threads are to end."""


class HeldBytes:
    """About how much the rows hold that have been read and have no result yet."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._total = 0
        self._changed = threading.Condition()

    def add(self, row: Row) -> None:
        size = _size(row.prompt) + _size(row.options) + _size(row.continuations)
        with self._changed:
            self._sizes[row.index] = self._sizes.get(row.index, 0) + size
            self._total += size

    def remove(self, index: int) -> None:
        with self._changed:
            self._total -= self._sizes.pop(index, 0)
            self._changed.notify()

    def await_room(self) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._total < WINDOW_BYTES, PATIENCE)


def _size(value: Any, levels: int = 8) -> int:
    """Values are not checked yet, and may be anything: even a list that holds itself."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return size if isinstance(size := getattr(value, "nbytes", 0), int) else 0
    if not (value and levels) or isinstance(value[0], int):
        return 8 * len(value)
    return sum(8 + _size(each, levels - 1) for each in value)


class Stream:
    def __init__(
        self, engine: EngineCore, processor: Processor, stop: threading.Event, head_start: float
    ) -> None:
        """The window gets up to `head_start` seconds to fill, so that the first rows are in order too."""
        self.finished = False  # every row has its result, so the engine is empty
        self._engine, self._processor, self._stop, self._head_start = engine, processor, stop, head_start
        self._rows: Queue[Row | None] = Queue(8 * BATCH)  # None ends each of these queues
        self._begun: Queue[list[Request | Result] | None] = Queue(BATCHES_A_STEP)
        self._answers: Queue[list[RequestOutput]] = Queue(UNDECODED_STEPS)
        self._advanced: SimpleQueue[list[Request | Result]] = SimpleQueue()  # drained at every step
        self._held = HeldBytes()
        self._news = threading.Event()
        self._closed = threading.Event()
        self._failure: BaseException | None = None
        self._exhausted = False
        self._open_rows = 0
        self._results: list[Result] = []

    def run(self, rows: Iterable[Row]) -> Generator[list[Result], None, None]:
        """The results that are ready, after every step and every so often while the engine is idle."""
        threads = [
            self._start(lambda: self._read(rows)),
            self._start(self._tokenize),
            self._start(self._decode),
        ]
        try:
            self._fill_window()
            while not (self.finished or self._stop.is_set() or self._failure):
                for answers in self._engine.steps():
                    if answers:
                        self._hand_off(answers)
                    yield self._exchange()
                    if self._stop.is_set() or self._failure:
                        break
                else:
                    self.finished = self._exhausted and not self._open_rows
                    if not (self.finished or self._engine.waiting):
                        self._await_news()
            # What the engine has finished is not thrown away, whatever the reason for ending.
            while self._answers.unfinished_tasks and threads[2].is_alive():
                self._await_news()
            yield self._exchange()
            if self._failure:
                raise self._failure
        finally:
            self._closed.set()
            with suppress(Full):
                self._answers.put_nowait([])  # wakes the decoder, so that a short call ends at once
            for thread in threads:
                thread.join(1.0)  # the reader may be blocked inside the caller's iterator

    def _fill_window(self) -> None:
        began = latest = time.monotonic()
        while self._has_room() and not (self._stop.is_set() or self._failure) and len(self._results) < BATCH:
            waiting, now = self._engine.waiting, time.monotonic()
            if now - began > self._head_start or now - latest > STALLED:
                return
            self._await_news()
            self._take_rows()
            latest = time.monotonic() if self._engine.waiting > waiting else latest

    def _has_room(self) -> bool:
        engine = self._engine
        return not self._exhausted and engine.waiting < WINDOW_ROWS and engine.waiting_tokens < WINDOW_TOKENS

    def _await_news(self) -> None:
        if self._advanced.empty() and (self._begun.empty() or not self._has_room()):
            self._news.wait(PATIENCE)
        self._news.clear()

    def _exchange(self) -> list[Result]:
        self._take_rows()
        while not self._advanced.empty():
            self._take(self._advanced.get())
        results, self._results = self._results, []
        return results

    def _take_rows(self) -> None:
        for _ in range(BATCHES_A_STEP):
            if self._begun.empty() or not self._has_room():
                return
            batch = self._begun.get()
            self._exhausted = batch is None
            self._open_rows += len(batch or ())
            self._take(batch or [])

    def _take(self, batch: list[Request | Result]) -> None:
        for each in batch:
            if isinstance(each, Request):
                self._engine.submit(each)
            else:
                self._results.append(each)
                self._held.remove(each.row_index)
                self._open_rows -= 1

    def _hand_off(self, answers: list[RequestOutput]) -> None:
        while True:
            with suppress(Full):
                return self._answers.put(answers, timeout=PATIENCE)
            if self._failure:
                return

    # The three threads.

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Closed:
                pass
            except BaseException as error:  # raised again on the caller's thread
                self._failure = self._failure or error
                self._news.set()

        thread = threading.Thread(target=guarded, daemon=True, name="batchgen-stream")
        thread.start()
        return thread

    def _read(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._held.add(row)
            self._put(self._rows, row)
            while not self._held.await_room():
                if self._closed.is_set():
                    raise Closed
        self._put(self._rows, None)

    def _tokenize(self) -> None:
        """Takes whatever has been read, without waiting for a full batch: the source may be slow."""
        batch: list[Row | None] = []
        while not batch or batch[-1] is not None:
            batch = [self._get(self._rows)]
            while len(batch) < BATCH and not self._rows.empty():
                batch.append(self._rows.get())
            self._put(self._begun, self._processor.process_inputs([row for row in batch if row is not None]))
            if batch[-1] is None:
                self._put(self._begun, None)
            self._news.set()

    def _decode(self) -> None:
        while True:
            answers = self._get(self._answers)
            self._advanced.put(
                [each for answer in answers for each in self._processor.process_output(answer)]
            )
            self._answers.task_done()
            self._news.set()

    def _put(self, queue: Queue[Any], item: Any) -> None:
        while not self._closed.is_set():
            with suppress(Full):
                return queue.put(item, timeout=PATIENCE)
        raise Closed

    def _get(self, queue: Queue[Any]) -> Any:
        while not self._closed.is_set():
            with suppress(Empty):
                return queue.get(timeout=PATIENCE)
        raise Closed
