"""Keeps a closed or full stdout or stderr from ending the command."""

import errno
import io
import os
import sys
from typing import Any


class QuietFile(io.FileIO):
    """A file that drops what it cannot write, and keeps the error for its owner to look at."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            if (written := super().write(data)) is not None:
                return written
            self.error = BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))  # a full, non-blocking pipe
        except OSError as error:
            self.error = error
        return len(data)


def protect_standard_streams() -> QuietFile:
    """Replace `sys.stdout` and `sys.stderr` with streams that never raise, and return the file of stdout."""
    # If a standard descriptor is closed, the next file to be opened gets its number. That could be a shard,
    # into which a native library would then print its warnings.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    stdout, stderr = QuietFile(1, "w", closefd=False), QuietFile(2, "w", closefd=False)
    if sys.stdout is sys.__stdout__:  # otherwise a program that runs the command has redirected it
        sys.stdout = _text_stream(stdout, sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _text_stream(stderr, sys.stderr)
    return stdout


def _text_stream(file: QuietFile, original: Any) -> io.TextIOWrapper:
    # A model writes any character, whatever the locale.
    encoding = getattr(original, "encoding", "utf-8")
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=True)
