"""This module opens the images of a row's chat, and finds their tokens in the tokenized prompt."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from batchgen.core.chats import Message, image_parts, with_images
from batchgen.core.errors import Refused, RowError
from batchgen.core.image_sources import image_source
from batchgen.core.images import Image, ImageProcessor, PromptImage
from batchgen.core.options import Prompting
from batchgen.core.plurals import counted
from batchgen.core.records import Request, Row
from batchgen.text.validation import Prompt

# Returns the model's image processor, which is loaded at the first image, or raises Refused.
FindProcessor = Callable[[], ImageProcessor]


def no_processor() -> ImageProcessor:
    raise Refused("the model takes only text")


@dataclass(frozen=True)
class ChatImages:
    """`ChatImages` holds the images of one chat, in the order of its image parts."""

    processor: ImageProcessor
    images: list[Image]

    @property
    def num_tokens(self) -> int:
        return sum(image.num_tokens for image in self.images)

    def expand(self, text: str) -> str:
        """Replace the marker that the chat template wrote for each image with that image's placeholder.

        A marker that a user typed has been escaped, so it is not found here.
        """
        first, *rest = text.split(self.processor.marker)
        if len(rest) != len(self.images):
            reason = f"the chat has {counted(len(self.images), 'image')}, and its template marks {len(rest)}"
            raise RowError("template", f"{reason}; see --chat-template")
        pieces = (image.placeholder + after for image, after in zip(self.images, rest, strict=True))
        return first + "".join(pieces)

    def check(self, tokens: np.ndarray) -> None:
        """Raise RowError unless a prompt has exactly the image tokens that its images need."""
        if (found := np.count_nonzero(tokens == self.processor.token)) != self.num_tokens:
            raise RowError(
                "template",
                f"the prompt has {found} image tokens, and its images need {self.num_tokens}; "
                "the model's tokenizer must have that token as a special one",
            )

    def text_tokens(self, tokens: np.ndarray) -> np.ndarray:
        """Return a prompt without its image tokens, whose id may lie beyond the model's vocabulary."""
        return tokens[tokens != self.processor.token]

    def attach(self, request: Request) -> Request:
        """Return the request with its images. Generated tokens may follow those that `check` has seen."""
        positions = np.flatnonzero(request.prompt == self.processor.token)[: self.num_tokens]
        ends = np.cumsum([image.num_tokens for image in self.images])
        parts = np.split(positions.astype(np.int32), ends[:-1])
        return replace(request, images=tuple(map(PromptImage, self.images, parts)))


def has_images(prompt: Prompt, row: Row) -> bool:
    return bool(row.images or (type(prompt) is list and image_parts(prompt)))


def open_images(
    prompt: Prompt, row: Row, prompting: Prompting, find_processor: FindProcessor
) -> tuple[list[Message], ChatImages]:
    """Return a row's prompt as a chat in which a bare part marks each image, and those images."""
    try:
        processor = find_processor()
    except Refused as refusal:
        raise RowError("unsupported", f"the row has an image, but {refusal}") from None
    if isinstance(prompt, np.ndarray) or (isinstance(prompt, str) and not prompting.chat):
        raise RowError("bad_options", "images need a chat template, and this prompt is sent without one")
    chat = with_images(
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, row.images
    )
    images = []
    for number, part in enumerate(image_parts(chat), 1):
        name = f"image {number} of the row"
        source = image_source(part.pop("image"), row.folder, name)
        images.append(processor.open(source, name, prompting.image_pixels))
    return chat, ChatImages(processor, images)
