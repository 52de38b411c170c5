"""Reads image files as a table that has a row for each, with its path in the column `image`."""

import hashlib
import os
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, Self

import pyarrow as pa

from batchgen.core.errors import RowError
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.urls import is_http, is_url, redacted
from batchgen.outputs.disk import describe

KIND, COLUMN = "images", "image"
# HEIC cannot be read. It is listed so that such a photo fails its row, and is not passed over in silence.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif"),
)
_LOCAL_ROWS, _REMOTE_ROWS = 1024, 32  # in one batch


class RemoteImage(str):
    """The URL of an image that the user named as an input, together with its contents."""

    data: bytes

    @classmethod
    def of(cls, url: str, data: bytes) -> Self:
        image = cls(url)
        image.data = data
        return image


def is_image_file(path: str) -> bool:
    name = path.partition("::")[0] if is_url(path) else path
    return name.lower().endswith(SUFFIXES) and not is_http(path) and not os.path.isdir(path)


def list_images(fs: Any, folder: str) -> list[str]:
    """Return the image files below a folder, without hidden ones."""
    paths = (each for each in fs.find(folder) if each.lower().endswith(SUFFIXES))
    return sorted(each for each in paths if "/." not in f"/{each[len(folder) :]}")


def fingerprint(paths: Sequence[str], checksum_keys: Sequence[str]) -> str:
    """Return a hash of the files' names, wherever their folder is, and of a remote store's checksums.

    The contents of local files are hashed with those of all the images that a job's rows name.
    """
    names = [
        posixpath.normpath("/" + each.partition("::")[0]) if is_url(each) else os.path.abspath(each)
        for each in paths
    ]
    shared = len(posixpath.commonpath(map(posixpath.dirname, names)))
    digest = hashlib.sha256()
    for path, name in zip(paths, names, strict=True):
        details = {}
        if is_url(path):
            fs, inner = _remote(path)
            details = fs.info(inner)
        marks = [details.get(key) for key in ("size", "CRC", *checksum_keys) if details.get(key)]
        digest.update(ascii((name[shared:], marks)).encode())
    return digest.hexdigest()[:32]


def batches(paths: Sequence[str], schema: pa.Schema, skip: int) -> Iterator[RowBatch]:
    """Yield the rows from `skip` on. Remote files are downloaded here, since a row's address never is."""
    size = _REMOTE_ROWS if is_url(paths[0]) else _LOCAL_ROWS
    for start in range(skip, len(paths), size):
        own, errors = list(paths[start : start + size]), {}
        # A file's name need not be valid Unicode, but Arrow's text must.
        shown = [os.fsencode(redacted(each)).decode(errors="replace") for each in own]
        for offset, path in enumerate(own) if COLUMN in schema.names else ():
            if is_url(path):
                fs, inner = _remote(path)
                try:
                    own[offset] = RemoteImage.of(shown[offset], fs.cat_file(inner))
                except FileNotFoundError as error:
                    errors[offset] = RowError("bad_image", f"cannot read {shown[offset]}: {describe(error)}")
        batch = pa.record_batch({COLUMN: pa.array(shown, pa.string())}).select(schema.names)
        yield RowBatch(batch, errors, [{COLUMN: each} for each in own])


def _remote(url: str) -> tuple[Any, str]:
    import fsspec

    return fsspec.core.url_to_fs(url)
