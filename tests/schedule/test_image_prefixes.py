"""Prompts with images, through the fake runner: right tokens on any machine, and each image encoded once."""

from dataclasses import replace

import fake
import numpy as np
import pytest
import test_properties as properties
from hypothesis import given, settings
from hypothesis import strategies as st

from batchgen.core.images import PromptImage
from batchgen.core.options import Decoding
from batchgen.core.records import Request
from batchgen.engine.core import EngineCore

PLACEHOLDER = 7  # It is an ordinary token too.


def with_image(request, image, at, gaps=False):
    """Insert an image's tokens into a prompt, after its other images. With `gaps`, text parts them."""
    positions = at + np.arange(image.num_tokens) * (1 + gaps)
    inserted = np.full(positions[-1] + 1 - at, 3, np.int32)
    inserted[positions - at] = PLACEHOLDER
    prompt = np.insert(request.prompt, at, inserted)
    return replace(request, prompt=prompt, images=(*request.images, PromptImage(image, positions)))


def add_images(style):
    """Images of one size have the same tokens, so only their contents tell them apart."""

    def change(request, rng):
        for _ in range(rng.choice([0, 1, 1, 2])):
            content = -1 if rng.random() < 0.04 else int(rng.integers(2))
            grid = [(1, 1), (2, 2), (2, 2), (2, 3)][rng.integers(4)]
            image = fake.image(content, grid, style == "mrope", style == "bidirectional")
            first = request.images[-1].positions[-1] + 1 if request.images else 0
            at = min(first + int(rng.choice([0, 0, 3])), len(request.prompt) - 1)
            request = with_image(request, image, at, gaps=style == "tiles")
        return request

    return change


def check(answer, config):
    request, code = answer.request, answer.error and answer.error.code
    assert request.prompt.min() >= 0
    images = [each.image for each in request.images]
    if any(image.bidirectional and image.num_tokens > config.token_budget for image in images):
        assert code == "too_long"
    elif any(b"(-1," in image.digest for image in images):
        assert code in ("bad_image", "too_long")
    else:
        properties.check(answer, config)


@pytest.mark.parametrize("style", ["tiles", "mrope", "bidirectional"])
@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**32),
    config=properties.machines() | properties.hybrid_machines(),
    sharing=st.sampled_from([True, True, False]),
)
def test_any_job_with_images(style, seed, config, sharing):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchgen.schedule.forecast.CAUTION", -1000)  # so that groups are preempted
        properties.run(seed, config, sharing, change=add_images(style), check=check)


def questions(pages, per_page, text_first=False):
    """Each page is asked about several times, in rows that lie far apart and have different limits."""
    requests = []
    for row in range(pages * per_page):
        question = [2 + row // pages, 5, 6]
        request = Request(row, np.array(question, np.int32), Decoding(max_tokens=1 + row // pages))
        requests.append(with_image(request, fake.image(row % pages, (5, 8)), at=2 if text_first else 0))
    return requests


@pytest.mark.parametrize("hybrid", [{}, {"recurrent": True, "saved_states": 4}])
@pytest.mark.parametrize("text_first", [False, True])
def test_an_image_is_encoded_once_and_its_blocks_are_shared(text_first, hybrid):
    config = fake.config(blocks=80, **hybrid)
    engine = EngineCore(fake.FakeRunner(config))
    for answer in engine.run(questions(12, 6, text_first)):
        properties.check(answer, config)
    counters = engine.scheduler.counters
    assert counters.images_encoded == 12
    assert counters.prompt_tokens_computed == (72 * 43 if text_first else 12 * 40 + 72 * 3)


def test_memory_does_not_grow_with_the_number_of_images():
    loaded = []
    requests = questions(60, 1)
    for row, request in enumerate(requests):
        [(image, positions)] = request.images
        counted = replace(image, load=lambda image=image: loaded.append(image) or image.load())
        requests[row] = replace(request, images=(PromptImage(counted, positions),))
    engine = EngineCore(runner := fake.FakeRunner(fake.config(blocks=2000)))
    for request in requests:
        engine.submit(request)
    for _ in engine.steps():
        assert len(loaded) <= engine.scheduler.counters.images_encoded + 5
        assert len(runner.features) <= 3
    assert len(loaded) == 60
    assert max(step.slots.max() for step in runner.steps) < 8 * 43  # of the 60 prompts' slots
