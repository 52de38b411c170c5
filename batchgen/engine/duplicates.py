"""Runs equal requests once, if nothing in them is sampled."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from batchgen.core.images import Image
from batchgen.core.records import Request, RequestOutput

# Without sampling, the other fields alone decide a request's output.
_COMPARED = [
    each.name
    for each in fields(Request)
    if each.name not in ("row", "turn", "first_sample", "partial", "context")
]


class Duplicates:
    """Holds back a request while an equal one is in the engine, and then gives it a copy of the output."""

    def __init__(self) -> None:
        self.waiting = 0
        self.waiting_tokens = 0
        self._originals: dict[int, Request] = {}  # those in the engine, by the hash of their prompt
        self._held: dict[Request, list[Request]] = {}

    def hold(self, request: Request) -> bool:
        """Return whether the request is a duplicate. If not, the caller must submit it."""
        if request.decoding.temperature:
            return False
        original = self._originals.setdefault(_key(request), request)
        if original is request or not all(
            _is_equal(getattr(original, name), getattr(request, name)) for name in _COMPARED
        ):
            return False
        self._held.setdefault(original, []).append(request)
        self.waiting += 1
        self.waiting_tokens += len(request.prompt)
        return True

    def copies_of(self, output: RequestOutput) -> list[RequestOutput]:
        """Return an output for each request that was waiting for this one."""
        original = output.request
        if not original.decoding.temperature and self._originals.get(key := _key(original)) is original:
            del self._originals[key]
        held = self._held.pop(original, [])
        self.waiting -= len(held)
        self.waiting_tokens -= len(held) * len(original.prompt)
        return [
            RequestOutput(
                request,
                tuple(replace(each, tokens=each.tokens.copy()) for each in output.sequences),
                output.error,
                is_copy=True,
            )
            for request in held
        ]


def _key(request: Request) -> int:
    """Return a hash of what commonly tells requests apart. Of two others that share it, both just run."""
    options = request.decoding
    given = [each.tobytes() for each in request.continuations] + [
        each.image.digest for each in request.images
    ]
    return hash((request.prompt.tobytes(), options.beam, options.max_tokens, *given))


def _is_equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, Image):
        return bool(one.digest == other.digest)
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    return bool(one == other)
