"""Requests as the scheduler holds them, and the groups of sequences that are admitted together."""

from __future__ import annotations

from collections.abc import Sequence as Many
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.records import Request, RequestOutput, SequenceOutput

NOT_HELD = -1


@dataclass(eq=False)
class RequestState:
    """A request, from its arrival until its output is ready."""

    request: Request
    max_tokens: int  # the request's own, cut down to what the model's length leaves
    unfinished: int  # the samples, continuations or beams that have not ended
    sequences: dict[int, SequenceOutput] = field(default_factory=dict)  # by sample number or rank
    error: RowError | None = None
    submitted: Request | None = None  # the caller's own, if `request` has image numbers in its prompt

    @property
    def earliest_end(self) -> int:
        """The number of tokens that each sequence is sure to generate before it can end."""
        request, options = self.request, self.request.decoding
        stops_at_eos = not (options.ignore_eos or request.continuations)
        may_stop = stops_at_eos or options.stop_token_id or request.matcher is not None
        return min(options.min_tokens, self.max_tokens) if may_stop else self.max_tokens

    def output(self) -> RequestOutput:
        request = self.submitted or self.request
        if self.error:
            return RequestOutput(request, error=self.error)
        return RequestOutput(request, tuple(self.sequences[key] for key in sorted(self.sequences)))


@dataclass(frozen=True)
class SwappedSequence:
    """Where a sequence is in the swap space."""

    tables: np.ndarray  # [groups, blocks]; the entries before a sliding window are NOT_HELD
    state: int | None  # the slot of its recurrent state


@dataclass(frozen=True)
class SavedSequence:
    """All that a preempted sequence needs to go on."""

    sample: int
    tokens: np.ndarray  # those that it has generated
    logprob: float
    score: float
    is_greedy: bool
    matcher: Any  # the state that `Matchers.save` gave, or None if it has to be found from the tokens
    entries: np.ndarray | None  # its log-probabilities, as the `LogprobStore` keeps them
    swapped: SwappedSequence | None = None  # None if it has to be recomputed


@dataclass(eq=False)
class SequenceGroup:
    """The sequences of a request that run together: its beams, or its samples, or as many of those as fit."""

    state: RequestState
    samples: Many[int]  # the numbers of its samples or beams
    saved: list[SavedSequence] = field(default_factory=list)  # empty if it is to start from the prompt
    seqs: list[int] = field(default_factory=list)  # while it runs
    prefilling: list[int] = field(default_factory=list)  # those of `seqs` that have a prefill, in order
    decoding: bool = False  # all of its tokens but the last are in the cache
    computed_before: int = 0  # the most tokens that one of its sequences had computed when it was preempted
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
        """Return whether a waiting group is past LongRoPE's threshold. Tokens to score count at once."""
        generated = len(self.saved[0].tokens) if self.saved else 0
        own = self.state.max_tokens if self.request.continuations else generated
        return 0 < short_length < len(self.request.prompt) + own

    def split(self, count: int) -> SequenceGroup:
        """Keep the first `count` samples of a waiting group, and return the others as a new one."""
        rest = SequenceGroup(self.state, self.samples[count:], self.saved[count:])
        rest.computed_before = self.computed_before
        self.samples, self.saved = self.samples[:count], self.saved[:count]
        return rest
