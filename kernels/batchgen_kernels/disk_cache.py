"""Keeps what takes long to compute in the user's cache folder. Losing a file there only costs time."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

DIGEST_SIZE = hashlib.sha256().digest_size


def folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "batchgen", kind)


def read(path: Path) -> bytes | None:
    """Return what was written, or None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, content = stored[:DIGEST_SIZE], stored[DIGEST_SIZE:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(path: Path, content: bytes) -> None:
    """Keep the content if the folder can be written. Otherwise the next process computes it again."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
