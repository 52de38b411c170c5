"""Time limits for requests to a store, whose client can otherwise retry in silence for many minutes."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from batchgen.core.errors import Refused
from batchgen.outputs.disk import describe

T = TypeVar("T")
SLOW_SECONDS = 3.0  # a request that takes longer is reported
TIMEOUT_SECONDS = 60.0
_SLOW_RATE, _TIMEOUT_RATE = 1e6, 1e5  # a transfer gets extra time at these bytes per second


class RemoteError(Refused):
    """A request to a store failed or timed out. `cause` is the reason, without the URL."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


class Requests:
    """Makes the requests to one URL. The first slow one is reported to `notify`, or else logged."""

    def __init__(self, url: str, notify: Callable[[str], None] | None = None) -> None:
        self._url, self._notify = url, notify or logging.getLogger("batchgen").warning
        self._has_reported_wait = False

    def run(self, call: Callable[[], T], size: int = 0, passes: tuple[type[OSError], ...] = ()) -> T:
        """Return `call()`, which moves about `size` bytes. Raise RemoteError for any error but `passes`.

        The call runs on a daemon thread, since a blocked client can only be abandoned and not interrupted.
        """
        future: Future[T] = Future()

        def answer() -> None:
            try:
                future.set_result(call())
            except Exception as error:  # each fsspec back end has exceptions of its own
                future.set_exception(error)

        threading.Thread(target=answer, name="store request", daemon=True).start()
        slow, limit = SLOW_SECONDS + size / _SLOW_RATE, TIMEOUT_SECONDS + size / _TIMEOUT_RATE
        if wait([future], slow).not_done and not self._has_reported_wait:
            self._has_reported_wait = True
            self._notify(f"{self._url} is slow or failing; waiting up to {limit:.0f} s for its answer")
        if wait([future], limit - slow).not_done:
            raise self.error(f"a request did not succeed within {limit:.0f} s")
        error = future.exception()
        if error is None or isinstance(error, passes):
            return future.result()
        # s3fs keeps the server's message in `strerror`, beside an errno that only resembles it.
        raise self.error(getattr(error, "strerror", None) or describe(error)) from error

    def error(self, cause: str) -> RemoteError:
        return RemoteError(f"cannot use {self._url}: {cause}", cause)
