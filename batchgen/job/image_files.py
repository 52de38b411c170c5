"""Finds the image files that a job's rows name, so that a job whose images changed is a changed job.

The files are hashed when the job begins. A later run hashes them again only if their stamp has changed.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

from batchgen.core.chats import image_parts, is_chat, read_messages
from batchgen.core.errors import JobChanged, RowError
from batchgen.core.image_sources import image_source, read_image_file
from batchgen.core.records import Row
from batchgen.inputs.files import InputFile
from batchgen.inputs.prompt_formats import PromptFormat
from batchgen.inputs.source import Source
from batchgen.inputs.urls import is_url
from batchgen.job.identity import ADVICE
from batchgen.outputs.manifest import ImageFiles, Manifest

_THREADS, _AT_ONCE = 4, 1024
_SLOW_HASH_BYTES = 1 << 30
_IMAGE_KEY = re.compile(rb'(?:image|image_url|nline_?[dD]ata|ile_?[dD]ata)\\*"')


@dataclass(frozen=True)
class ImageScan:
    """What the rows of a job have in the way of images."""

    has_images: bool | None  # None if the rows were not read
    in_every_row: bool = False
    files: ImageFiles | None = None  # the manifest's record


def scan_images(
    source: Source,
    prompt_format: PromptFormat,
    rows: int,
    stored: Manifest | None,
    notify: Callable[[str], None],
) -> ImageScan:
    """Look through a job's first `rows` rows. Raise JobChanged if the files of a stored job have changed."""
    was, by_option = stored and stored.images, bool(prompt_format.images.columns)
    if was and was.files:
        scan = _Scan(source, prompt_format, was.rows)
        if scan.stamp != was.stamp and scan.sha256(notify) != was.sha256:
            raise JobChanged(f"the job's image files have changed since it began; {ADVICE}")
        was = replace(was, stamp=scan.stamp)
    if all(is_url(file.path) for file in source.files):  # Reading its rows would download it twice.
        return ImageScan(True if by_option else None if prompt_format.may_have_image_parts else False)
    if stored and rows <= (was.rows if was else stored.rows):
        return ImageScan(by_option or bool(was), files=was or None)
    in_parts = prompt_format.may_have_image_parts and (
        prompt_format.kind == "template" or any(map(_may_mention_images, source.files))
    )
    if not (in_parts or prompt_format.may_have_image_paths):
        return ImageScan(by_option)
    scan = _Scan(source, prompt_format, rows)
    if not scan.rows_with_images:
        return ImageScan(by_option)
    record = ImageFiles(rows, scan.files, scan.stamp, scan.sha256(notify) if scan.files else "")
    return ImageScan(True, not stored and scan.rows_with_images == rows, record)


def _may_mention_images(file: InputFile) -> bool:
    """Search a text file for an image part's key, which is far quicker than parsing its rows."""
    if file.kind not in ("json", "jsonl", "csv", "tsv"):
        return True
    with file.open() as stream:
        tail = b""
        while block := stream.read(1 << 20):
            text = tail + block
            # A zero byte means UTF-16 or UTF-32.
            if b"\0" in block[:64] or ((b"image" in text or b"ata" in text) and _IMAGE_KEY.search(text)):
                return True
            tail = block[-32:]
    return False


class _Scan:
    """The images of a job's first rows. Making it reads the rows and the files' metadata."""

    def __init__(self, source: Source, prompt_format: PromptFormat, rows: int) -> None:
        self._source, self._format, self._rows = source, prompt_format, rows
        self.rows_with_images = self.files = self._bytes = 0
        stamp = hashlib.sha256()
        for sources in self._sources():
            self.rows_with_images += bool(sources)
            for path in (each for each in sources if isinstance(each, Path)):
                self.files += 1
                stamp.update(b"\n")
                with suppress(OSError, ValueError):
                    at = os.stat(path)
                    stamp.update(f"{at.st_ino} {at.st_size} {at.st_mtime_ns} {at.st_ctime_ns}".encode())
                    self._bytes += at.st_size
        self.stamp = stamp.hexdigest()[:32]

    def sha256(self, notify: Callable[[str], None]) -> str:
        """Return a hash of the contents of the files, in the order of the rows."""
        if self._bytes > _SLOW_HASH_BYTES:
            notify(f"hashing {self.files:,} image files, so that a resumed job can tell if they have changed")
        paths = (each for sources in self._sources() for each in sources if isinstance(each, Path))
        digest, hash_file = hashlib.sha256(), lru_cache(_AT_ONCE)(_hash_file)
        with ThreadPoolExecutor(_THREADS) as threads:
            while some := list(islice(paths, _AT_ONCE)):
                digest.update(b"".join(threads.map(hash_file, some)))
        return digest.hexdigest()

    def _sources(self) -> Iterator[list[object]]:
        """Yield the images of each row, without those that will fail it."""
        for start, chunk in self._source.chunks(self._format.columns, 0, self._rows):
            for row in self._format.rows(start, chunk, range(min(len(chunk), self._rows - start))):
                yield _sources_of(row)


def _sources_of(row: Row) -> list[object]:
    values, sources = list(row.images), []
    with suppress(RowError):
        if is_chat(row.prompt):
            values += [part.get("image") for part in image_parts(read_messages(row.prompt))]
    for value in values:
        with suppress(RowError):
            sources.append(image_source(value, row.folder, ""))
    return sources


def file_hashes(row: Row) -> list[bytes]:
    """Return a hash of each image file that a row names."""
    return [_hash_file(each) for each in _sources_of(row) if isinstance(each, Path)]


def _hash_file(path: Path) -> bytes:
    try:
        return hashlib.sha256(read_image_file(path)).digest()
    except RowError:
        return bytes(32)
