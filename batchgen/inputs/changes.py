"""Detects that an input file has changed, between two runs of a job or during one.

A file's fingerprint covers all of a small file, but only samples of a large one. A large file is therefore
also hashed whole when a job begins, and again whenever its stamp says that it may have been written to.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace

from batchgen.core.errors import Stopped
from batchgen.inputs import files
from batchgen.inputs.files import InputFile
from batchgen.inputs.urls import is_url
from batchgen.outputs.manifest import ScannedFile

_SLOW_HASH_BYTES = 1 << 30


def with_hash(scanned: ScannedFile, file: InputFile, notify: Callable[[str], None]) -> ScannedFile:
    """Return the record of an unchanged file, with all that is needed to see any later change."""
    if not file.is_sampled:
        return scanned
    # A remote table can be far larger than the columns and rows that are read, so its store is trusted.
    trusts_stamp = is_url(file.path) and file.stamp and file.kind in ("parquet", "arrow")
    if not (scanned.sha256 or trusts_stamp):
        if file.size > _SLOW_HASH_BYTES:
            notify(f"hashing {file.path}, so that a resumed job can tell if it has changed")
        scanned = replace(scanned, sha256=_sha256(file))
    return replace(scanned, stamp=file.stamp)


def is_unchanged(file: InputFile, was: ScannedFile) -> bool:
    """Return whether a file has the contents that were recorded, wherever it is now."""
    if (file.size, file.fingerprint) != (was.size, was.fingerprint):
        return False
    # A store's stamp only tells apart the versions of the file at one URL.
    same_place = file.path == was.path or not (is_url(file.path) or is_url(was.path))
    stamps_compare = same_place and file.stamp and was.stamp
    if stamps_compare and file.stamp == was.stamp:
        return True
    return _sha256(file) == was.sha256 if was.sha256 else not stamps_compare


def _sha256(file: InputFile) -> str:
    digest = hashlib.sha256()
    with files.reading(file.path), replace(file, codec=None).open() as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


class ChangeDetector:
    """Stops a job whose input file is modified while it runs."""

    def __init__(self, file: InputFile, scanned: ScannedFile) -> None:
        self._file, self._scanned = file, scanned
        self._stamp = file.stamp if is_url(file.path) else None  # at the last check

    def check(self, rows_agree: bool, is_first: bool = False) -> None:
        """Raise Stopped if the row count is off, or if the file was touched and its contents changed.

        A remote file is only looked at for the first batch after it is opened, as that takes a request.
        """
        file = self._file
        is_due = rows_agree and file.kind not in ("job", "images") and (is_first or not is_url(file.path))
        if is_due and (stamp := file.current_stamp()) != self._stamp:
            now = files.inspect(file.location)
            if rows_agree := is_unchanged(now, self._scanned):
                self._stamp = stamp
                if self._scanned.stamp:
                    self._scanned = replace(self._scanned, stamp=now.stamp)
        if not rows_agree:
            raise Stopped(f"{file.path} changed while the job was reading it")
