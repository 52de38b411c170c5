"""The faults that a run suffers, and the bugs that show that the soak run can fail."""

import errno
import os
import signal
import threading
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from batchgen.job.reader import RowReader
from batchgen.outputs import disk
from batchgen.outputs.mirror import Mirror
from batchgen.outputs.store import Store

KILLS = ("SIGKILL", "SIGKILL in a write", "SIGKILL after a delay", "SIGTERM")
IO_FAULTS = ("one error", "error after success", "full disk", "shard deleted")
MIRROR_FAULTS = ("mirror error", "mirror outage")
_OS_OPERATIONS = ("fsync", "link", "replace", "rename", "unlink", "mkdir", "listdir")
_MIRROR_OPERATIONS = ("pipe_file", "mv", "ls", "rm_file", "cat_file")


@dataclass(frozen=True)
class Fault:
    """A fault that strikes one process at its `at`th file operation."""

    kind: str
    at: int
    fraction: float  # picks the delay, or the shard
    in_worker: bool = False  # the run's first worker suffers it, and not the command

    def arm(self, report) -> None:
        """Hook this process's file operations. `report` is called when the fault strikes."""
        numbers = count()
        if self.kind in MIRROR_FAULTS:
            targets = [(LocalFileSystem, name) for name in _MIRROR_OPERATIONS]
        elif self.kind == "SIGKILL in a write":
            targets = [(Path, "write_bytes"), (LocalFileSystem, "pipe_file")]
        elif (
            self.kind == "shard deleted"
        ):  # while rows are being written; after the last, nobody could notice
            targets = [(os, "link")]
        else:
            targets = [(Path, "write_bytes"), *((os, name) for name in _OS_OPERATIONS)]

        def hooked(name, operation):
            def call(*arguments, **keywords):
                number = next(numbers)
                if number == self.at or (number > self.at and self.kind in ("full disk", "mirror outage")):
                    if name in ("write_bytes", "pipe_file") and self._tears_writes():
                        operation(*arguments[:-1], arguments[-1][: len(arguments[-1]) // 2])
                    self._strike(lambda: operation(*arguments, **keywords), report)
                return operation(*arguments, **keywords)

            return call

        for owner, name in targets:
            setattr(owner, name, hooked(name, getattr(owner, name)))

    def _tears_writes(self):
        return self.kind in ("SIGKILL in a write", "one error", "full disk", *MIRROR_FAULTS)

    def _strike(self, operation, report):
        def kill(number=signal.SIGKILL):
            report()
            os.kill(os.getpid(), number)

        if self.kind == "SIGKILL after a delay":
            threading.Timer(0.02 * self.fraction, kill).start()
        elif self.kind in KILLS:
            kill(signal.SIGTERM if self.kind == "SIGTERM" else signal.SIGKILL)
        elif self.kind == "shard deleted":
            if found := sorted(Path("out/data").glob("*")):
                report()
                os.replace(found[int(self.fraction * len(found))], "deleted")  # the check looks at its rows
        else:
            if self.kind == "error after success":  # as when NFS loses a reply
                operation()
            report()
            code = errno.ENOSPC if self.kind == "full disk" else errno.EIO
            raise OSError(code, os.strerror(code))


def draw_fault(chance, has_mirror, has_workers):
    """Return a fault for a run. Each is drawn so that it often strikes before the job is finished."""
    kind = chance.choice([*KILLS, *KILLS[:3], *IO_FAULTS, *(MIRROR_FAULTS if has_mirror else ())])
    in_worker = has_workers and kind not in ("SIGTERM", *MIRROR_FAULTS) and chance.random() < 0.5
    # Most strike early, so that a job survives several. The rest reach the job's last operations.
    operations = {"SIGKILL in a write": 8, "shard deleted": 8}.get(kind, 20 if kind in MIRROR_FAULTS else 40)
    at = chance.randrange(operations * (4 if chance.random() < 0.2 else 1)) // (2 if in_worker else 1)
    return Fault(kind, at, chance.random(), in_worker)


def _write_shards_in_place():
    disk.publish = lambda path, content, scratch: path.write_bytes(content)


def _trust_the_count_in_memory():
    Store._recount = lambda store: None


def _let_old_writers_write():
    disk.sweep = lambda folder, own_scratch: None


def _skip_the_last_upload():
    Mirror.finish = lambda mirror: None


def _swap_prompts_on_resume():
    rows = RowReader.rows

    def shifted(reader, partitions):
        for place, row in enumerate(rows(reader, partitions)):
            yield replace(row, prompt="another") if place == 0 and row.index else row

    RowReader.rows = shifted


BUGS = {
    "torn-shards": _write_shards_in_place,
    "no-recount": _trust_the_count_in_memory,
    "no-fence": _let_old_writers_write,
    "no-last-upload": _skip_the_last_upload,
    "wrong-prompt": _swap_prompts_on_resume,
}
