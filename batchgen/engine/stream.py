"""Runs rows through the engine, with a thread each for reading, tokenizing and detokenizing.

The queues between them are bounded, so memory does not grow with the size of the input.

rows -> [read] -> [tokenize] -> engine, on the caller's thread -> [detokenize] -> results
                                  ^---------- next turns -------------'
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from queue import Empty, Full, Queue, SimpleQueue
from typing import Any

from batchgen.core.image_sources import is_pil_image
from batchgen.core.images import Image
from batchgen.core.records import PartialCompletion, Request, RequestOutput, Result, Row
from batchgen.engine.core import EngineCore
from batchgen.engine.duplicates import Duplicates
from batchgen.text.processor import Processor
from batchgen.text.row_state import partial_rows

# The engine may reorder the rows that have been read ahead. These are the limits of that window.
WINDOW_ROWS, WINDOW_TOKENS = 32_768, 2**25
# A limit in bytes also covers text that is not tokenized yet, later turns and continuations.
WINDOW_BYTES = 1 << 28
BATCH = 128  # the rows that are tokenized together
BATCHES_PER_STEP = 16  # the most batches that are submitted during one step
UNDECODED_STEPS = 64  # the most steps by which the engine may be ahead of the detokenizing thread
POLL_SECONDS = 0.1  # how long a thread blocks before it checks whether the stream has ended
STALL_SECONDS = 0.5  # if no row comes for this long, the engine starts with those that it has


class Closed(Exception):
    """Raised in a thread of the stream to end it."""


class HeldBytes:
    """Tracks the approximate memory of the rows that have been read and have no result yet."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sizes: dict[int, int] = {}
        self._images: dict[int, list[Image]] = {}
        self._holders: Counter[Image] = Counter()  # the number of rows that have each image
        self._total = 0
        self._changed = threading.Condition()

    def add(self, row: Row) -> None:
        size = _size(row.prompt) + _size(row.options) + _size(row.continuations)
        if row.images:
            size += _size(row.images)
        if row.partial:
            size += sum(each.tokens.nbytes for each in row.partial)
        with self._changed:
            self._sizes[row.index] = self._sizes.get(row.index, 0) + size
            self._total += size

    def note_images(self, request: Request) -> None:
        """Count a tokenized row's opened images in place of its values. Equal images are held only once."""
        index = request.context.index  # `request.row` is the row's key, if it has one.
        with self._changed:
            self._total += request.prompt.nbytes - self._sizes.get(index, 0)
            self._sizes[index] = request.prompt.nbytes
            for image, _ in request.images:
                self._total += 0 if self._holders[image] else image.held_bytes
                self._holders[image] += 1
                self._images.setdefault(index, []).append(image)
            self._changed.notify()

    def remove(self, index: int) -> None:
        with self._changed:
            self._total -= self._sizes.pop(index, 0)
            for image in self._images.pop(index, ()):
                self._holders[image] -= 1
                if not self._holders[image]:
                    self._total -= image.held_bytes
                    del self._holders[image]
            self._changed.notify()

    def wait_for_room(self) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._total < self._limit, POLL_SECONDS)


def _size(value: Any, levels: int = 8) -> int:
    """Return the approximate bytes of a value. It is not validated yet, and may even contain itself."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        if value is not None and is_pil_image(value):
            return 4 * value.width * value.height
        return size if isinstance(size := getattr(value, "nbytes", 0), int) else 0
    if not (value and levels) or isinstance(value[0], int):
        return 8 * len(value)
    return sum(8 + _size(each, levels - 1) for each in value)


class Stream:
    """Feeds one iterable of rows to an `EngineCore`, and yields the results as they finish."""

    def __init__(
        self,
        engine: EngineCore,
        processor: Processor,
        stop: threading.Event,
        fill_seconds: float,
        window_bytes: int | None = None,
    ) -> None:
        """The engine waits up to `fill_seconds` for the window to fill, so it can sort the first rows too."""
        self.finished = False  # every row has its result, so the engine is empty
        self._engine, self._processor, self._stop, self._fill_seconds = engine, processor, stop, fill_seconds
        self._rows: Queue[Row | None] = Queue(8 * BATCH)  # None ends each of these queues
        self._tokenized: Queue[list[Request | Result] | None] = Queue(BATCHES_PER_STEP)
        self._outputs: Queue[list[RequestOutput]] = Queue(UNDECODED_STEPS)
        self._decoded: SimpleQueue[list[Request | Result]] = SimpleQueue()  # drained at every step
        self._held = HeldBytes(window_bytes or WINDOW_BYTES)
        self._duplicates = Duplicates()
        self._wake = threading.Event()
        self._closed = threading.Event()
        self._failure: BaseException | None = None
        self._exhausted = self._is_tokenizing = False
        self._open_rows = 0
        self._results: list[Result] = []

    def run(self, rows: Iterable[Row]) -> Generator[list[Result], None, None]:
        """Yield the results that are ready, after every step and regularly while the engine is idle."""
        threads = [
            self._start(lambda: self._read(rows)),
            self._start(self._tokenize),
            self._start(self._decode),
        ]
        try:
            self._fill_window()
            while not (self.finished or self._stop.is_set() or self._failure):
                for outputs in self._engine.steps():
                    if outputs:
                        copies = [copy for each in outputs for copy in self._duplicates.copies_of(each)]
                        self._hand_off(outputs + copies)
                    yield self._exchange()
                    if self._stop.is_set() or self._failure:
                        break
                else:
                    self.finished = self._exhausted and not self._open_rows
                    if not (self.finished or self._engine.waiting):
                        self._wait_for_threads()
            # Whatever ended the loop, the requests that have finished are still detokenized and yielded.
            while self._outputs.unfinished_tasks and threads[2].is_alive():
                self._wait_for_threads()
            yield self._exchange()
            if self._failure:
                raise self._failure
        finally:
            self._closed.set()
            with suppress(Full):
                self._outputs.put_nowait([])  # wakes the detokenizer, so a short call ends at once
            for thread in threads:
                thread.join(1.0)  # the reader may be blocked inside the caller's iterator

    def partial_rows(self) -> dict[int, tuple[PartialCompletion, ...]]:
        """Return what has been generated for the unfinished rows, by their index."""
        return partial_rows(self._engine.partial_completions())

    def _fill_window(self) -> None:
        """Submit rows until the window is full, the time is up or the input stalls."""
        began = latest = time.monotonic()
        while self._has_room() and not (self._stop.is_set() or self._failure) and len(self._results) < BATCH:
            open_rows, now = self._open_rows, time.monotonic()
            if now - began > self._fill_seconds or now - latest > STALL_SECONDS:
                return
            self._wait_for_threads()
            self._take_rows()
            if self._open_rows > open_rows or self._is_tokenizing:  # Only the input can stall.
                latest = time.monotonic()

    def _has_room(self) -> bool:
        rows = self._engine.waiting + self._duplicates.waiting
        tokens = self._engine.waiting_tokens + self._duplicates.waiting_tokens
        return not self._exhausted and rows < WINDOW_ROWS and tokens < WINDOW_TOKENS

    def _wait_for_threads(self) -> None:
        if self._decoded.empty() and (self._tokenized.empty() or not self._has_room()):
            self._wake.wait(POLL_SECONDS)
        self._wake.clear()

    def _exchange(self) -> list[Result]:
        """Submit the requests that the threads have prepared, and return the finished rows."""
        self._take_rows()
        while not self._decoded.empty():
            self._take(self._decoded.get())
        results, self._results = self._results, []
        return results

    def _take_rows(self) -> None:
        for _ in range(BATCHES_PER_STEP):
            if self._tokenized.empty() or not self._has_room():
                return
            batch = self._tokenized.get()
            self._exhausted = batch is None
            self._open_rows += len(batch or ())
            self._take(batch or [])

    def _take(self, batch: list[Request | Result]) -> None:
        for each in batch:
            if isinstance(each, Request):
                if not (self._engine.shares_prefixes and self._duplicates.hold(each)):
                    self._engine.submit(each)
            else:
                self._results.append(each)
                self._held.remove(each.row_index)
                self._open_rows -= 1

    def _hand_off(self, outputs: list[RequestOutput]) -> None:
        while True:
            with suppress(Full):
                return self._outputs.put(outputs, timeout=POLL_SECONDS)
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
                self._wake.set()

        thread = threading.Thread(target=guarded, daemon=True, name="batchgen-stream")
        thread.start()
        return thread

    def _read(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._held.add(row)
            self._put(self._rows, row)
            while not self._held.wait_for_room():
                if self._closed.is_set():
                    raise Closed
        self._put(self._rows, None)

    def _tokenize(self) -> None:
        """Tokenize whatever has been read. The source may be slow, so this never waits for a full batch."""
        batch: list[Row | None] = []
        while not batch or batch[-1] is not None:
            batch = [self._get(self._rows)]
            while len(batch) < BATCH and not self._rows.empty():
                batch.append(self._rows.get())
            self._is_tokenizing = True
            requests = self._processor.process_inputs([row for row in batch if row is not None])
            self._is_tokenizing = False
            for each in requests:
                if isinstance(each, Request) and each.images:
                    self._held.note_images(each)
            self._put(self._tokenized, requests)
            if batch[-1] is None:
                self._put(self._tokenized, None)
            self._wake.set()

    def _decode(self) -> None:
        while True:
            outputs = self._get(self._outputs)
            self._decoded.put([each for output in outputs for each in self._processor.process_output(output)])
            self._outputs.task_done()
            self._wake.set()

    def _put(self, queue: Queue[Any], item: Any) -> None:
        while not self._closed.is_set():
            with suppress(Full):
                return queue.put(item, timeout=POLL_SECONDS)
        raise Closed

    def _get(self, queue: Queue[Any]) -> Any:
        while not self._closed.is_set():
            with suppress(Empty):
                return queue.get(timeout=POLL_SECONDS)
        raise Closed
