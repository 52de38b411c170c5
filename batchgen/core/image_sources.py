"""Recognizes the ways in which a row can hold an image. Nothing here decodes one, or fetches anything."""

import base64
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

from batchgen.core.errors import RowError

MAX_FILE_BYTES = 256 << 20
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
_LOCAL_FILE = re.compile(r"file://(localhost)?(?=/)", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/\s]{40}")  # JPEG, PNG, GIF and WebP


def is_pil_image(value: Any) -> bool:
    """Return whether a value is one of Pillow's images, without importing Pillow."""
    return hasattr(value, "getbands")


def image_source(value: Any, folder: str | None, name: str) -> Any:
    """Return a row's value as the bytes of an image file, as a `Path`, or as a PIL image.

    A relative path is taken to be in `folder`, or else in the working directory. `name` is for errors.
    """
    if isinstance(value, Mapping) and value.keys() & {"bytes", "path"}:  # the Image feature of `datasets`
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if is_pil_image(value):
        return value
    if isinstance(value, os.PathLike):
        return Path(value)
    if not isinstance(value, str) or not value.strip():
        raise RowError("bad_image", f"{name} is {value!r:.40}, which is not a path, bytes or a data: URL")
    if value[:5].lower() == "data:":
        header, _, data = value.partition(",")
        return from_base64(data, name) if header.lower().endswith(";base64") else unquote_to_bytes(data)
    if _BARE_BASE64.match(value):
        return from_base64(value, name)
    return _path(value, folder or "", name)


def _path(text: str, folder: str, name: str) -> Path:
    if local := _LOCAL_FILE.match(text):
        return Path(unquote(text[local.end() :]))
    if scheme := _SCHEME.match(text):  # The rest of the address may hold a secret, so it is not shown.
        raise RowError(
            "unsupported",
            f"{name} is an address ({scheme[1]}://), and addresses in rows are never fetched; "
            "download it, and give its path or its bytes",
        )
    path = os.path.expanduser(text)
    if _SCHEME.match(folder) and not os.path.isabs(path):
        raise RowError(
            "unsupported",
            f"{name}, {text!r:.80}, lies beside a remote input, and addresses in rows are never fetched; "
            "download the input together with its images",
        )
    return Path(folder, path)


def from_base64(text: str, name: str) -> bytes:
    """Decode base64 in either alphabet, with or without padding and line breaks."""
    letters = "".join(unquote(text).split()).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise RowError("bad_image", f"{name} is not valid base64") from None


def read_image_file(path: Path) -> bytes:
    """Return a file's contents, or raise a RowError that names it."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe or a device might never end.
            raise RowError("bad_image", f"the image {path} is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise RowError("too_large", f"the image {path} is above the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except FileNotFoundError:
        raise RowError("bad_image", f"the image {path!s:.400} does not exist") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RowError("bad_image", f"the image {str(path)!r:.200} cannot be read: {cause}") from None
