"""The few file operations that durability rests on. A file appears whole and synced, or not at all."""

import errno
import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batchgen.errors import Refused

LOCK = ".lock"
_UNFINISHED = ".unfinished-"  # readers of Arrow and Parquet folders pass over hidden names
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


def describe(error: BaseException) -> str:
    """An exception's cause, on one line."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextmanager
def unfinished(folder: Path) -> Iterator[Path]:
    """A hidden name to write under, which is gone afterwards."""
    path = folder / f"{_UNFINISHED}{uuid.uuid4().hex}"
    try:
        yield path
    finally:
        with suppress(OSError):
            os.unlink(path)


def publish(path: Path, content: bytes, scratch: Path) -> None:
    """Create a file, or raise FileExistsError: of two writers with one name, exactly one succeeds."""
    with unfinished(scratch) as draft:
        _write(draft, content)
        try:
            os.link(draft, path)
        except OSError as error:
            if error.errno not in (errno.EPERM, *_UNSUPPORTED):
                raise
            # Without hard links (exFAT, mounted buckets), only the job's lock keeps writers apart.
            if path.exists():
                raise FileExistsError(path) from None
            os.replace(draft, path)
    sync(path.parent)


def replace(path: Path, content: bytes) -> None:
    with unfinished(path.parent) as draft:
        _write(draft, content)
        os.replace(draft, path)
    sync(path.parent)


def _write(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    sync(path)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def sweep(folder: Path) -> None:
    """Delete what killed writers left. Only for the holder of the lock."""
    for path in folder.glob(f"{_UNFINISHED}*"):
        os.unlink(path)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a job's lock. The kernel owns it, so it ends with the process however that dies."""
    with open(folder / LOCK, "ab") as file:
        patience = time.monotonic() + 0.3  # `is_locked` takes it for an instant
        while not _try_lock(file.fileno(), fcntl.LOCK_EX):
            if time.monotonic() > patience:
                raise Refused(f"another process is running the job in {folder}")
            time.sleep(0.02)
        yield


def is_locked(folder: Path) -> bool:
    try:
        with open(folder / LOCK, "rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Some cluster file systems have no locks. `publish` still keeps a row from being written twice.
        if error.errno not in (errno.ENOLCK, *_UNSUPPORTED):
            raise
    return True
