"""The few file operations that durability rests on. A file appears whole and synced, or not at all."""

import errno
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batchgen.core.errors import Refused

LOCK = ".lock"
_UNFINISHED = ".unfinished-"  # readers of Arrow and Parquet folders pass over hidden names
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
_NO_LINKS = (errno.EPERM, *_UNSUPPORTED)


def describe(error: BaseException) -> str:
    """An exception's cause, on one line."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return " ".join(str(error).split())[:300] or type(error).__name__


def _hidden(folder: Path) -> Path:
    return folder / f"{_UNFINISHED}{uuid.uuid4().hex}"


@contextmanager
def unfinished(folder: Path) -> Iterator[Path]:
    """A hidden name to write under, which is gone afterwards."""
    path = _hidden(folder)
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
            if error.errno not in _NO_LINKS:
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


def nearest(folder: Path) -> Path:
    """The folder itself, or where it will be made."""
    folder = folder.resolve()
    return next(each for each in (folder, *folder.parents) if each.exists())


def has_links(folder: Path) -> bool:
    """Whether `publish` can keep several writers apart here."""
    with unfinished(folder) as one, unfinished(folder) as other:
        one.touch()
        try:
            os.link(one, other)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            return False
    return True


def make_scratch(folder: Path) -> Path:
    """A hidden folder for one writer's drafts. Once it is revoked, that writer can publish nothing."""
    scratch = _hidden(folder)
    scratch.mkdir()
    return scratch


def revoke(scratch: Path) -> None:
    # Renaming is one step, where deleting would race with a writer that is still alive.
    shutil.rmtree(scratch.rename(_hidden(scratch.parent)), ignore_errors=True)


def sweep(folder: Path) -> None:
    """Delete what killed writers left, and shut out any that live on. Only for the lock's one holder."""
    for path in list(folder.glob(f"{_UNFINISHED}*")):
        revoke(path) if path.is_dir() else os.unlink(path)


@contextmanager
def locked(folder: Path, shared: bool = False) -> Iterator[None]:
    """Hold a job's lock. The kernel owns it, so it ends with the process however that dies."""
    with open(folder / LOCK, "a+b") as file:
        patience = time.monotonic() + 0.3  # `is_locked` takes it for an instant
        while not _try_lock(file.fileno(), fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
            if time.monotonic() > patience:
                raise Refused(f"another process is running the job in {folder}")
            time.sleep(0.02)
        yield


def is_locked(folder: Path) -> bool:
    # Only an exclusive lock meets the shared one of parts, and NFS grants it only to a file's writers.
    for mode, kind in (("r+b", fcntl.LOCK_EX), ("rb", fcntl.LOCK_SH)):
        with suppress(OSError), open(folder / LOCK, mode) as file:
            return not _try_lock(file.fileno(), kind)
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
