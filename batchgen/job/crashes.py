"""Counts the runs of a job that crashed, so that a resume knows when one of its rows may be the cause."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batchgen.core.errors import BatchgenError, Stopped
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.shard_index import ShardIndex

_PREFIX = ".crashes-"  # Readers of Arrow and Parquet folders pass over hidden names.


class EngineFault(Stopped):
    """An unexpected exception while rows were running. One of them may have caused it."""


class CrashLog:
    """A file in the output with a line for each run since the last one that ended in order.

    A process that is killed can write nothing, so a run adds its line when it begins, and deletes the file
    when it ends. The line is the number of rows that were missing. Each `--part` has a file of its own.
    """

    def __init__(self, folder: Path, span: range) -> None:
        self._folder, self._span = folder, span
        self._path = folder / f"{_PREFIX}{span.start}"

    def is_stuck(self, stored: Manifest | None) -> bool:
        """Return whether the last two runs crashed, and the last one wrote no row."""
        lines = []
        with suppress(OSError):
            lines = self._path.read_bytes().split()
        if stored is None or len(lines) < 2:
            return False
        shard_index = ShardIndex(self._folder, stored)
        shard_index.read(verify=False, only=shard_index.ranges_of(self._span))
        return lines[-1] == b"%d" % shard_index.count_missing(self._span)

    @contextmanager
    def recording(self, shard_index: ShardIndex, stop: threading.Event) -> Iterator[None]:
        """Count the block as a crash, unless it returns, is interrupted, or stops for a known reason."""
        with suppress(OSError), self._path.open("a") as file:  # A full disk is reported by the first shard.
            print(shard_index.count_missing(self._span), file=file)
        try:
            yield
        except BaseException as error:
            if stop.is_set() or (isinstance(error, BatchgenError) and not isinstance(error, EngineFault)):
                self.clear()
            raise
        self.clear()

    def clear(self, of_all_parts: bool = False) -> None:
        with suppress(OSError):
            for path in list(self._folder.glob(f"{_PREFIX}*")) if of_all_parts else [self._path]:
                path.unlink()
