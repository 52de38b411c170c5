"""A request's sequences, as the groups that are admitted and preempted together."""

from __future__ import annotations

from collections.abc import Sequence as Many
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.records import Request, RequestOutput, SequenceOutput


@dataclass(eq=False)
class RequestState:
    """A request from its arrival to its answer."""

    request: Request
    limit: int  # most tokens in a completion, within the model's length
    pending: int  # samples, continuations or beams that have not ended
    sequences: dict[int, SequenceOutput] = field(default_factory=dict)  # by sample number or rank
    error: RowError | None = None

    @property
    def earliest_end(self) -> int:
        """The tokens that each sequence is sure to make before it is free to end."""
        request = self.request
        may_stop = request.matcher is not None or not (request.decoding.ignore_eos or request.given)
        return min(request.decoding.min_tokens, self.limit) if may_stop else self.limit

    def output(self) -> RequestOutput:
        if self.error:
            return RequestOutput(self.request, error=self.error)
        return RequestOutput(self.request, tuple(self.sequences[key] for key in sorted(self.sequences)))


@dataclass(frozen=True)
class SavedSequence:
    """All that a preempted sequence needs to go on."""

    sample: int
    tokens: np.ndarray  # generated so far
    logprob: float
    score: float
    is_greedy: bool
    matcher: Any  # the state that `Matchers.save` gave
    entries: np.ndarray | None  # of the `LogprobStore`
    host_blocks: np.ndarray | None = None  # its table while it is swapped out


@dataclass(eq=False)
class SequenceGroup:
    """A beam set, or a wave of a request's samples. It has all of its sequences or none."""

    state: RequestState
    samples: Many[int]  # the sample numbers that it began with, or the beams' places
    saved: list[SavedSequence] = field(default_factory=list)  # empty if it is to start from the prompt
    seqs: list[int] = field(default_factory=list)  # while it runs
    filling: list[int] = field(default_factory=list)  # sequences with tokens to compute first, in order
    decoding: bool = False  # all of its tokens but the last are in the cache
    reached: int = 0  # the furthest position that was computed before a preemption
    hypotheses: list[SequenceOutput] = field(default_factory=list)  # finished beams, best first

    @property
    def request(self) -> Request:
        return self.state.request

    @property
    def is_beam(self) -> bool:
        return self.request.decoding.beam > 1

    def seq_of(self, sample: int) -> int:
        """Return a sample's sequence in a group that has just been admitted."""
        return self.seqs[self.samples.index(sample)]

    def is_longer_than(self, short_length: int) -> bool:
        """Whether a waiting group is past the point where LongRoPE changes. Given tokens count at once."""
        own = self.state.limit if self.request.given else len(self.saved[0].tokens) if self.saved else 0
        return 0 < short_length < len(self.request.prompt) + own

    def split(self, count: int) -> SequenceGroup:
        """Keep the first `count` samples of a waiting group, and return the others as a new one."""
        rest = SequenceGroup(self.state, self.samples[count:], self.saved[count:], reached=self.reached)
        self.samples, self.saved = self.samples[:count], self.saved[:count]
        return rest
