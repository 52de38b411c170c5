"""Turns an image into its placeholder text, and later into the vision tower's inputs."""

import hashlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

from PIL.Image import Resampling

from batchgen.core.errors import RowError
from batchgen.core.images import Image, Pixels
from batchgen.model.vision.decoding import ImageFile
from batchgen.model.vision.families import Family, Layout, Spelling


class ModelImageProcessor:
    """Implements `ImageProcessor` with transformers' image processor. Any thread may call it."""

    def __init__(
        self, family: Family, processor: Any, spell: Spelling, notify: Callable[[str], None]
    ) -> None:
        self._family, self._processor, self._notify = family, processor, notify
        self._layout = lru_cache(256)(partial(family.layout, processor, spell))
        self._has_grid, self._bidirectional = bool(family.rope_axes(1)), any(family.bidirectional_layers)
        self._open: WeakValueDictionary[tuple[bytes, str], Image] = WeakValueDictionary()  # for rows to share
        self.token: int = family.config.image_token_id
        self.marker = spell(family.marker_name, family.marker_id)

    def open(self, source: Any, name: str, max_pixels: int | None) -> Image:
        file = ImageFile.open(source, name, self._notify)
        try:
            layout = self._layout(file.height, file.width, max_pixels)
        except ValueError as error:  # such as an extreme aspect ratio
            raise _unusable(file, error) from None
        family = self._family
        resized = layout.num_tokens * family.patches_per_token * family.vision.patch_size**2
        digest = hashlib.sha256(file.digest + repr((layout.options, layout.scale_to)).encode()).digest()
        image = Image(
            digest,
            layout.placeholder,
            layout.num_tokens,
            partial(self._load, file, layout),
            held_bytes=file.held_bytes,
            # A decoded pixel is held three times while it is converted, and a resized one is floats, twice.
            load_bytes=12 * file.height * file.width + 24 * resized,
            grid=layout.grid if self._has_grid else None,
            bidirectional=self._bidirectional,
        )
        # The name is part of the key, so that an error names the row's own file.
        return self._open.setdefault((digest, file.name), image)

    def _load(self, file: ImageFile, layout: Layout) -> Pixels:
        image = file.decode()
        if layout.scale_to:
            image = image.resize(layout.scale_to, Resampling.LANCZOS)
        try:
            parts = self._family.parts(self._processor([image], **layout.options), layout)
        except ValueError as error:
            raise _unusable(file, error) from None
        if parts is None:
            raise _unusable(file, "the result does not have the tokens that its header implies")
        return Pixels(parts, layout.num_tokens)


def _unusable(file: ImageFile, cause: object) -> RowError:
    size = f"{file.width} x {file.height} pixels"
    return RowError("bad_image", f"{file.name}, of {size}, cannot be resized for this model: {cause}")
