"""Says what a slow start is waiting for: importing, downloading, loading or compiling.

The lines go to a logger of their own, since they come from every layer. The command, and Python at a terminal
or in a notebook, show them.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_log = logging.getLogger("batchgen.status")


def announce(text: str) -> None:
    """Say that a step which may take seconds is about to begin."""
    _log.info(text)


@contextmanager
def shown_by(show: Callable[[str], None]) -> Iterator[None]:
    """Pass each line to `show`, and to no other handler, while the block runs."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record.getMessage())

    level, propagates, handlers = _log.level, _log.propagate, _log.handlers
    _log.setLevel(logging.INFO)
    _log.propagate, _log.handlers = False, [Handler()]
    try:
        yield
    finally:
        _log.setLevel(level)
        _log.propagate, _log.handlers = propagates, handlers
