"""The records that carry an image from a row to the vision tower.

An image is opened when its row is tokenized, which reads only its header and hashes its bytes. That is enough
to know its tokens. It is decoded much later, just before the engine needs it, so rows that wait are small.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, slots=True, eq=False)
class Pixels:
    """An image that has been decoded, resized and normalized for the vision tower."""

    # The tower's arguments for each part that it can encode by itself, such as a tile. The arrays of several
    # parts are concatenated to form a batch.
    parts: list[dict[str, np.ndarray]]
    num_tokens: int


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Image:
    """An image that has been opened, but not decoded."""

    digest: bytes  # a hash of its contents and of how it is resized
    placeholder: str  # the text that stands for it in a prompt
    num_tokens: int  # the image tokens in that text, whose embeddings come from the vision tower
    load: Callable[[], Pixels]  # raises RowError; it may be called on any thread, and more than once
    held_bytes: int = 0  # the memory that it holds until then, which is none for a file on disk
    load_bytes: int = 0  # the memory that `load` takes
    # With M-RoPE, the rows and columns of its tokens. Each token then has a position in time, and one each
    # for its row and its column.
    grid: tuple[int, int] | None = None
    bidirectional: bool = False  # its tokens, which are consecutive, also attend to those after them


class PromptImage(NamedTuple):
    """An image in a prompt."""

    image: Image
    positions: np.ndarray  # [image.num_tokens], rising: the places of its tokens in the prompt


class ImageProcessor(Protocol):
    """A model's image processor, as the code that tokenizes rows sees it."""

    @property
    def marker(self) -> str:
        """The special token that the chat template writes for an image."""

    @property
    def token(self) -> int:
        """The id of an image token."""

    def open(self, source: Any, name: str, max_pixels: int | None) -> Image:
        """Open a result of `image_source`, or raise RowError. `name` is what messages call it."""
