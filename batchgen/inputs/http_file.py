"""Reads an input at an `http://` or `https://` URL.

fsspec's own HTTP file system reports every failure as a missing file, retries nothing, and cannot go back in
a file if the server ignores `Range`.
"""

import io
import logging
import mmap
import re
import tempfile
import time
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa
import requests

from batchgen.core.errors import Refused
from batchgen.inputs.urls import redacted
from batchgen.outputs.disk import describe

T = TypeVar("T")
RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15)  # the pauses between attempts
_MAX_RETRY_AFTER = 60
_TIMEOUT_SECONDS = 30  # of silence from the server
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_MIN_FETCH, _MAX_FETCH = 64 << 10, 8 << 20
_log = logging.getLogger("batchgen")


class HttpFile:
    """One version of the file at a URL.

    It is read in ranges if the server allows that, and is otherwise downloaded once to a temporary file.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._copy: pa.Buffer | None = None
        self.size: int | None = None  # None if the server gives no ranges
        self.etag: str | None = None
        with requests.Session() as session:
            self._get(session, "0-0", self._probe)  # not HEAD, which a signed URL does not allow

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_copy": None}  # a worker downloads its own

    def open(self) -> pa.NativeFile:
        if self.size is not None:
            return pa.PythonFile(_RangeReader(self, self.size), mode="r")
        if self._copy is None:
            with requests.Session() as session:
                self._get(session, None, self._download)
        return pa.BufferReader(self._copy)

    def fetch(self, session: requests.Session, start: int, stop: int) -> bytes:
        """Return the bytes from `start` up to `stop`, or the first part of them."""

        def read(response: requests.Response) -> bytes:
            if _range_of(response) != (start, self.size) or _etag_of(response) != self.etag:
                raise Refused(f"{redacted(self._url)} changed while the job was reading it")
            return response.content

        return self._get(session, f"{start}-{stop - 1}", read)

    def _probe(self, response: requests.Response) -> None:
        if response.status_code == 200:
            self._download(response)
        elif found := _range_of(response):
            self.size, self.etag = found[1], _etag_of(response)

    def _download(self, response: requests.Response) -> None:
        # The file has no name, so even a killed job leaves nothing behind.
        with tempfile.TemporaryFile() as file:
            file.writelines(response.iter_content(1 << 20))
            file.flush()
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""
        self._copy = pa.py_buffer(content)

    def _get(self, session: requests.Session, span: str | None, read: Callable[[requests.Response], T]) -> T:
        """Request a span of bytes and return `read(response)`, trying again after a transient failure."""
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span}"} if span else {})
        for attempt, pause in enumerate((*RETRY_SECONDS, None), 1):
            asked_pause = 0
            try:
                with session.get(
                    self._url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS
                ) as response:
                    if response.ok or response.status_code == 416:  # an empty file has no first byte
                        return read(response)
                    cause = f"the server answered {response.status_code} {response.reason}"
                    is_transient = response.status_code in _TRANSIENT_STATUSES
                    if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
                        asked_pause = min(int(retry_after), _MAX_RETRY_AFTER)
            except requests.RequestException as error:
                cause = _root_cause(error)
                lasting = (requests.exceptions.SSLError, requests.TooManyRedirects, ValueError)
                is_transient = not isinstance(error, lasting)
            if pause is None or not is_transient:
                break
            if attempt == 1:
                _log.warning(f"{redacted(self._url)}: {cause}; trying up to {len(RETRY_SECONDS)} more times")
            time.sleep(max(pause, asked_pause))
        attempts = f", in {attempt} attempts" if attempt > 1 else ""
        raise Refused(redacted(f"cannot read {self._url} ({cause}{attempts})"))


def _range_of(response: requests.Response) -> tuple[int, int] | None:
    """Return the first byte's position and the file's size, if the response is a plain range of the file."""
    found = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    is_plain = response.headers.get("Content-Encoding", "identity") == "identity"
    return (int(found[1]), int(found[2])) if found and is_plain else None


def _etag_of(response: requests.Response) -> str | None:
    etag = response.headers.get("ETag", "")
    return None if etag.startswith("W/") else etag or None  # a weak tag does not identify the bytes


def _root_cause(error: BaseException) -> str:
    """Describe the innermost exception. The outer ones repeat the URL, with any secret in it."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or describe(error)


class _RangeReader(io.RawIOBase):
    """A seekable stream over an `HttpFile`. It fetches further ahead the longer it is read in order."""

    def __init__(self, file: HttpFile, size: int) -> None:
        self._file, self._size, self._session = file, size, requests.Session()
        self._position = 0
        self._start, self._held = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._position + size, self._size)
        parts = []
        while self._position < stop:
            if not 0 <= (offset := self._position - self._start) < len(self._held):
                ahead = min(2 * len(self._held), _MAX_FETCH) if offset == len(self._held) else 0
                end = min(max(stop, self._position + max(ahead, _MIN_FETCH)), self._size)
                self._start, self._held = self._position, self._file.fetch(self._session, self._position, end)
                if not self._held:
                    raise OSError("the server sent an empty range")
            parts.append(self._held[self._position - self._start : stop - self._start])
            self._position += len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        self._session.close()
        super().close()
