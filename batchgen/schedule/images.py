"""Schedules the images of prompts: which are decoded ahead, encoded in a step, and kept afterwards.

Each distinct image gets a number. Inside the scheduler, a prompt holds that number, negated, in place of each
of the image's tokens. So the prefix cache and the waiting queue tell images apart as they do any tokens, and
rows that ask about one image share its blocks.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.images import Image, Pixels, PromptImage
from batchgen.core.records import Counters, Request
from batchgen.core.resources import usable_cores
from batchgen.core.step import ImageBatch, ImagePlace, SchedulerConfig, Step
from batchgen.schedule.groups import SequenceGroup
from batchgen.schedule.in_flight import InFlightStep

REMEMBERED = 1 << 17  # An image that comes again after this many others gets a new number.
# Images are decoded ahead of admission: this many steps' worth of tokens, or two images if that is more, as
# far as they fit in these bytes.
AHEAD_STEPS, AHEAD_BYTES = 2, 1 << 30
THREADS = 16


class ImageScheduler:
    """Tracks the images on their way from a file to the device's encoder cache."""

    def __init__(self, config: SchedulerConfig, counters: Counters) -> None:
        self._config, self._counters = config, counters
        self._numbers: OrderedDict[bytes, int] = OrderedDict()
        self._new_numbers = itertools.count(2)  # The waiting queue relies on no token being -1.
        self._threads = ThreadPoolExecutor(min(usable_cores(), THREADS), "batchgen-images")
        self._pixels: dict[int, Future[Pixels]] = {}  # of the images that are about to be encoded
        self._encoded: OrderedDict[int, int] = OrderedDict()  # each one's tokens; least recently used first
        # With M-RoPE an image takes fewer positions than tokens, which shifts all that follows it.
        self._rope_shift = np.zeros(config.max_seqs, np.intp)
        self.longest_prompt = 0

    def numbered(self, request: Request) -> Request:
        """Return the request with each image's number in place of its tokens."""
        prompt = request.prompt.copy()
        for image, positions in request.images:
            number = self._numbers.pop(image.digest, None) or next(self._new_numbers)
            self._numbers[image.digest], prompt[positions] = number, -number
        while len(self._numbers) > REMEMBERED:
            self._numbers.popitem(last=False)
        self.longest_prompt = max(self.longest_prompt, len(prompt))
        return replace(request, prompt=prompt)

    # Admission

    def prefetch(self, prefilling: Iterable[SequenceGroup], upcoming: Iterable[SequenceGroup]) -> None:
        """Start decoding the images of the groups that are next, and drop the pixels that nobody needs."""
        wanted = _numbers_of(prefilling)
        tokens = memory = count = 0
        for number, image, _ in (each for group in upcoming for each in _images_of(group.request)):
            if number in wanted or number in self._encoded:
                continue
            memory, count = memory + image.load_bytes, count + 1
            is_far = count > 2 and tokens > AHEAD_STEPS * self._config.token_budget
            if is_far or (count > 1 and memory > AHEAD_BYTES):
                break
            wanted.add(number)
            tokens += image.num_tokens
            self._decode(number, image)
        for number in self._pixels.keys() - wanted:
            self._pixels.pop(number).cancel()

    def wait_for(self, request: Request, num_computed: int) -> RowError | None:
        """Wait until the images after a prompt's first tokens are decoded, and return why one cannot be."""
        futures = [
            self._decode(number, image)
            for number, image, positions in _images_of(request)
            if positions[-1] >= num_computed and number not in self._encoded
        ]
        try:
            for future in futures:
                future.result()
        except RowError as error:
            return RowError(error.code, error.message)  # without the traceback, which holds the image
        return None

    def start(self, groups: Iterable[SequenceGroup]) -> None:
        """Set up the sequences of groups that have been admitted, whether or not they have images."""
        for group in groups:
            self._rope_shift[group.seqs] = sum(_rope_shift(image) for image, _ in group.request.images)

    def _decode(self, number: int, image: Image) -> Future[Pixels]:
        if number not in self._pixels:
            self._pixels[number] = self._threads.submit(image.load)
        return self._pixels[number]

    # Each step

    def add_to(
        self,
        step: Step,
        in_flight: InFlightStep,
        chunks: Sequence[tuple[Request, int]],
        prefilling: Iterable[SequenceGroup],
    ) -> Step:
        """Return a step with its `images`. `chunks` has the request and the size of each prefill chunk."""
        rope_positions, last_keys = np.tile(step.positions, (3, 1)), step.positions.copy()
        rope_positions[:, in_flight.source] += self._rope_shift[in_flight.table]
        places, query = [], len(step.tokens) - sum(size for _, size in chunks)
        for request, size in chunks:
            first, own = int(step.positions[query]), slice(query, query + size)
            if request.images:
                rope_positions[:, own] = _rope_positions(request.images, first + size)[:, first:]
            for number, image, positions in _images_of(request):
                start, end = np.searchsorted(positions, (first, first + size)).tolist()
                if start < end:
                    places.append(ImagePlace(number, start, positions[start:end] - first + query))
                    if image.bidirectional:
                        last_keys[places[-1].queries] = positions[-1]
            query += size

        for spans in step.spans:  # A span must reach as far as its last token sees.
            last = spans[:, 0] + spans[:, 1] - 1
            sees_ahead = (last_keys[last] > step.positions[last]) & (spans[:, 6] < 0)
            spans[sees_ahead, 4] = last_keys[last[sees_ahead]] + 1
        new = self._encode([place.image for place in places], prefilling)
        images = ImageBatch(new, frozenset(self._encoded) if new else None, places, rope_positions, last_keys)
        return replace(step, tokens=np.maximum(step.tokens, 0), images=images)

    def _encode(self, numbers: list[int], prefilling: Iterable[SequenceGroup]) -> dict[int, Pixels]:
        """Return the images that the encoder cache lacks, and make room for them there."""
        new = {}
        for number in numbers:
            if number not in self._encoded:
                new[number] = self._pixels.pop(number).result()
                self._encoded[number] = new[number].num_tokens
            self._encoded.move_to_end(number)
        if new:
            self._counters.images_encoded += len(new)
            excess, needed = sum(self._encoded.values()) - self._config.image_tokens, _numbers_of(prefilling)
            for number in [each for each in self._encoded if each not in needed]:
                if excess > 0:
                    excess -= self._encoded.pop(number)
        return new


def _images_of(request: Request) -> list[tuple[int, Image, np.ndarray]]:
    """Return the number, the image and the positions of each image in a numbered request."""
    return [(-int(request.prompt[positions[0]]), image, positions) for image, positions in request.images]


def _numbers_of(groups: Iterable[SequenceGroup]) -> set[int]:
    return {number for group in groups for number, *_ in _images_of(group.request)}


def _rope_shift(image: Image) -> int:
    return max(image.grid) - image.num_tokens if image.grid else 0


def _rope_positions(images: Sequence[PromptImage], length: int) -> np.ndarray:
    """Return the M-RoPE positions of a sequence's first tokens, [3, length].

    A text token has one position three times. An image's tokens count their rows and columns from where the
    image begins, and the text after it goes on from the largest of those.
    """
    result = np.tile(np.arange(max(length, images[-1].positions[-1] + 1)), (3, 1))
    for image, positions in images:
        if image.grid:
            result[:, positions] = result[0, positions[0]] + np.indices((1, *image.grid)).reshape(3, -1)
            result[:, positions[-1] + 1 :] += _rope_shift(image)
    return result[:, :length]


def chunk_end(images: Sequence[PromptImage], first: int, end: int) -> int:
    """Return where a prefill chunk may end, at `end` or before. Tokens that see each other stay together."""
    for image, positions in images:
        if image.bidirectional and positions[0] < end <= positions[-1]:
            return max(int(positions[0]), first)
    return end


def longest_unsplit(images: Sequence[PromptImage]) -> int:
    """Return the most tokens of a prompt that have to be computed in one step."""
    return max((image.num_tokens for image, _ in images if image.bidirectional), default=0)
