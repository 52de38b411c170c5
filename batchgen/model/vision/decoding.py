"""Reads image files with Pillow, to the same pixels as transformers' `load_image`."""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps

from batchgen.core.errors import RowError
from batchgen.core.image_sources import read_image_file

MAX_PIXELS = 80_000_000
# Pillow knows more formats, but it reads some of them by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_PNG_METADATA = (b"eXIf", b"exif", b"XML:com.adobe.xmp")

Image.init()


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An image whose size and hash are known. Of a file on disk, only the path is held."""

    source: Any  # bytes, a Path or a PIL image
    name: str
    digest: bytes
    width: int  # when it is upright
    height: int

    @classmethod
    def open(cls, source: Any, name: str, notify: Callable[[str], None]) -> "ImageFile":
        """Read an image's header, and refuse it if it is too large to decode."""
        name = f"the image {source}" if isinstance(source, Path) else name
        data = read_image_file(source) if isinstance(source, Path) else source
        with _row_errors(name):
            image = _read_header(data, name) if isinstance(data, bytes) else data
            if image.width * image.height > MAX_PIXELS:
                raise RowError(
                    "too_large",
                    f"{name} has {image.width} x {image.height} pixels, above the limit of {MAX_PIXELS:,}",
                )
            if not (image.width and image.height):
                raise RowError("bad_image", f"{name} has no pixels")
            for notice in _notices(image):
                notify(notice)
            if isinstance(data, bytes):
                return cls(source, name, hashlib.sha256(data).digest(), *_upright_size(image, data))
            image = _upright_rgb(image)  # This is a copy, so the caller may go on to change its own.
            digest = hashlib.sha256(str(image.size).encode() + image.tobytes()).digest()
            return cls(image, name, digest, *image.size)

    @property
    def held_bytes(self) -> int:
        if isinstance(self.source, Image.Image):
            return 4 * self.width * self.height
        return len(self.source) if isinstance(self.source, bytes) else 0

    def decode(self) -> Image.Image:
        """Return the upright image in RGB."""
        data = self.source
        if isinstance(data, Image.Image):
            return data
        if isinstance(data, Path) and hashlib.sha256(data := read_image_file(data)).digest() != self.digest:
            raise RowError("bad_image", f"{self.name} changed while the job was reading it")
        with _row_errors(self.name):
            return _upright_rgb(_read_header(data, self.name))


@contextmanager
def _row_errors(name: str) -> Iterator[None]:
    try:
        yield
    except RowError:
        raise
    except Exception as error:  # each of Pillow's decoders has exceptions of its own
        raise RowError("bad_image", f"{name} is damaged or cut off: {error!s:.200}") from None


def _read_header(data: bytes, name: str) -> Image.Image:
    """Open an image as `Image.open` does, but without the warning that it prints for a large one."""
    for kind in FORMATS:
        opener, accepts = Image.OPEN.get(kind, (None, None))
        if opener and accepts and accepts(data[:16]) is True:
            return opener(io.BytesIO(data), "")
    if data.startswith(b"%PDF"):
        raise RowError("bad_image", f"{name} is a PDF; render its pages as images first")
    if data.startswith(b"version https://git-lfs"):
        raise RowError("bad_image", f"{name} is a Git LFS pointer; run `git lfs pull`")
    cause = f"is in none of the formats {', '.join(FORMATS)}" if data else "is empty"
    raise RowError("bad_image", f"{name} {cause}")


def _upright_rgb(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image).convert("RGB")


def _upright_size(image: Image.Image, data: bytes) -> tuple[int, int]:
    # A PNG may have its metadata after its pixels, so Pillow would decode it to look there.
    if image.format == "PNG" and not any(name in data for name in _PNG_METADATA):
        return image.size
    if image.getexif().get(ExifTags.Base.Orientation) not in _SIDEWAYS:
        return image.size
    if image.format in ("JPEG", "MPO"):
        return image.height, image.width
    return ImageOps.exif_transpose(image).size  # The decoders of some formats turn the image themselves.


def _notices(image: Image.Image) -> Iterator[str]:
    if image.format != "MPO" and getattr(image, "is_animated", False):
        yield "some images have several pages or frames, and the model sees only the first"
    if image.mode.startswith(("I", "F")):
        yield (
            "some greyscale images have more than 8 bits, and every value above 255 becomes white, as in "
            "transformers; scale them to 8 bits first"
        )
