"""Atomic file writes and the job's lock.

A file is written under a hidden temporary name, synced, and only then given its real name. After a crash it
is therefore either complete or absent.

Each writer makes every change through a scratch folder of its own. Taking that folder away fences the writer
off: whatever it tries afterwards fails, even on a file system that has no locks.
"""

import errno
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batchgen.core.errors import Refused, Stopped

LOCK = ".lock"
_UNFINISHED = ".unfinished-"  # hidden, so that readers of Arrow and Parquet folders skip these files
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
_NO_LINKS = (errno.EPERM, *_UNSUPPORTED)


class Revoked(Stopped):
    """A writer's scratch folder is gone, so it can no longer change the output."""


def describe(error: BaseException) -> str:
    """Return the cause of an exception as one line for the user."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return " ".join(str(error).split())[:300] or type(error).__name__


def _temporary_name(folder: Path) -> Path:
    return folder / f"{_UNFINISHED}{uuid.uuid4().hex}"


@contextmanager
def unfinished(folder: Path) -> Iterator[Path]:
    """Yield a hidden temporary path in `folder`, and delete the file afterwards if it still exists."""
    path = _temporary_name(folder)
    try:
        yield path
    finally:
        with suppress(OSError):
            os.unlink(path)


@contextmanager
def _fenced(scratch: Path) -> Iterator[None]:
    """Raise Revoked in place of an OSError, if the scratch folder is gone."""
    try:
        yield
    except OSError:
        if os.path.isdir(scratch):
            raise
        raise Revoked("another command has taken over the output folder, or it has been deleted") from None


def publish(path: Path, content: bytes, scratch: Path) -> None:
    """Create a file atomically, or raise FileExistsError if it exists.

    If two writers publish the same name, exactly one succeeds. The temporary file is written in the folder
    `scratch`, which must be on the same file system.
    """
    with _fenced(scratch), unfinished(scratch) as temporary:
        _write(temporary, content)
        try:
            os.link(temporary, path)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            # Without hard links (exFAT, mounted buckets), a job has one writer, so nothing races here.
            if path.exists():
                raise FileExistsError(path) from None
            os.replace(temporary, path)
    sync(path.parent)


def replace(path: Path, content: bytes, scratch: Path) -> None:
    """Create or overwrite a file atomically."""
    with _fenced(scratch), unfinished(scratch) as temporary:
        _write(temporary, content)
        os.replace(temporary, path)
    sync(path.parent)


def delete(path: Path, scratch: Path) -> None:
    """Delete a file if it exists. It is moved into `scratch` first, which a revoked writer cannot do."""
    with suppress(FileNotFoundError), _fenced(scratch), unfinished(scratch) as temporary:
        os.replace(path, temporary)


def _write(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    sync(path)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def nearest(folder: Path) -> Path:
    """Return the folder if it exists, and otherwise its nearest ancestor that does."""
    folder = folder.resolve()
    return next(each for each in (folder, *folder.parents) if each.exists())


def has_links(folder: Path) -> bool:
    """Return whether the folder supports hard links, which `publish` needs when there are several writers."""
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
    """Create a scratch folder for one writer. Inside another scratch folder, it is revoked with that one."""
    scratch = _temporary_name(folder)
    with _fenced(folder):
        scratch.mkdir()
    return scratch


def revoke(scratch: Path) -> None:
    """Delete a writer's scratch folder, after which that writer can no longer change anything."""
    # The rename is atomic. Deleting the folder in place races with a writer that is still running.
    try:
        renamed = scratch.rename(_temporary_name(scratch.parent))
    except FileNotFoundError:
        return
    except OSError:  # a mounted bucket may not rename folders, and a full disk has no room for the new name
        shutil.rmtree(scratch)
    else:
        shutil.rmtree(renamed, ignore_errors=True)


def sweep(folder: Path, own_scratch: Path) -> None:
    """Revoke every other writer of a folder, and delete the temporary files that they left."""
    for name in os.listdir(folder):
        if name.startswith(_UNFINISHED) and name != own_scratch.name:
            path = folder / name
            revoke(path) if path.is_dir() else path.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, shared: bool = False) -> Iterator[None]:
    """Hold the job's lock, or refuse if another process has it.

    The kernel releases the lock when the process ends, even if it is killed. Runs with `--part` share it.
    """
    with open(folder / LOCK, "a+b") as file:
        deadline = time.monotonic() + 0.3  # `is_locked` in another process holds the lock briefly
        while not _try_lock(file.fileno(), fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise Refused(f"another process is running the job in {folder}")
            time.sleep(0.02)
        yield


def is_locked(folder: Path) -> bool:
    """Return whether a process is running the job in this folder."""
    # Only an exclusive lock conflicts with the shared lock of --part runs, but NFS grants it only on a file
    # that is open for writing. Without write access, a shared lock still detects an ordinary run.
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
        # Some cluster file systems have no locks. There, `sweep` stops the earlier of two runs.
        if error.errno not in (errno.ENOLCK, *_UNSUPPORTED):
            raise
    return True
