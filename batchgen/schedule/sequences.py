"""The running sequences, as NumPy columns. A step has thousands, too many to visit an object for each."""

import hashlib

import numpy as np

from batchgen.core.options import Decoding
from batchgen.core.records import Request
from batchgen.core.step import RULE, Limits
from batchgen.schedule.arrays import starts
from batchgen.schedule.block_pool import FreeList
from batchgen.schedule.groups import Group, Progress
from batchgen.schedule.logprobs import LogprobStore
from batchgen.schedule.matchers import Watchers


class Lanes:
    """A lane's sequence is its request's prompt, then `tokens[lane, :made[lane]]`."""

    def __init__(self, limits: Limits) -> None:
        def column(kind: type | np.dtype) -> np.ndarray:
            return np.zeros(limits.lanes, kind)

        self.free = FreeList(range(limits.lanes))
        self._limits = limits

        # Fixed while a lane is open.
        self.group = np.full(limits.lanes, None, object)
        self.leader = column(np.intp)  # the group's first lane
        self.sample = column(np.intp)  # the sample's number, or the beam's place
        self.width = column(np.intp)  # of the beam search; 1 if there is none
        self.prompt_length = column(np.intp)
        self.limit = column(np.intp)  # most tokens to make; 0 for a lane that is not open
        self.min_tokens = column(np.intp)
        self.earliest_end = column(np.intp)
        self.borrowed = column(np.float64)  # blocks of its first table that are on another lane's account
        self.heeds_eos = column(bool)
        self.scoring = column(bool)  # all of its tokens are given, and lie ready in `tokens`
        self.is_long = column(bool)
        self.noise = column(np.int64)
        self.rule = column(RULE)

        # What a fork inherits.
        self.tokens = np.zeros((limits.lanes, 64), np.int32)
        self.made = column(np.intp)
        self.computed = column(np.intp)  # positions in the cache, or on their way there in this step
        self.logprob = column(np.float64)
        self.score = column(np.float32)  # a beam's sum, in the precision that transformers uses
        self.is_greedy = column(bool)
        self.watchers = Watchers(limits.lanes)
        self.logprobs = LogprobStore(limits.lanes)

        self.decoding = column(bool)  # takes part in every step
        self.next_draft = column(np.intp)  # the tokens to make before guessing again
        self.origin = np.full(limits.lanes, -1)  # if others drew from the same logits as it: whose those were

    def open(self, groups: list[Group]) -> None:
        """Give each group a lane for each of its samples, at the state that was saved for it.

        Hundreds of short rows may start in one step, so each column is written once for all of them.
        """
        counts = np.array([len(group.samples) for group in groups])
        at, owner = self.free.take(counts.sum()), np.arange(len(groups)).repeat(counts)
        self.group[at] = np.array(groups, object)[owner]
        self.leader[at] = at[starts(counts)][owner]
        self.sample[at] = samples = np.array([sample for group in groups for sample in group.samples])
        self.rule[at] = np.array([self._rule(group.request.decoding) for group in groups], RULE)[owner]
        (
            self.width[at],
            self.prompt_length[at],
            self.limit[at],
            self.min_tokens[at],
            self.earliest_end[at],
            self.heeds_eos[at],
            self.scoring[at],
            self.logprobs.wanted[at],
            self.is_long[at],
            first_sample,
            noise,
        ) = np.array([self._settings(group) for group in groups], np.int64)[owner].T
        self.noise[at] = noise + ((samples + first_sample) << 32)
        self.made[at] = self.computed[at] = self.next_draft[at] = self.logprob[at] = self.score[at] = 0
        self.is_greedy[at] = True

        for group, first in zip(groups, starts(counts).tolist(), strict=True):
            lanes, request = at[first : first + len(group.samples)], group.request
            group.lanes = lanes.tolist()
            if request.watcher is not None:
                starting = lanes[:0] if group.saved else lanes[:1] if group.is_beam else lanes
                self.watchers.open(lanes, request.watcher, starting)
            for saved in group.saved:
                self._restore(group.lane_of(saved.sample), saved)
            for sample, lane in zip(group.samples, group.lanes, strict=True) if request.given else ():
                self.write(lane, request.given[sample])
                self.limit[lane] = len(request.given[sample])

    def close(self, lanes: np.ndarray) -> None:
        self.decoding[lanes] = self.limit[lanes] = self.computed[lanes] = 0
        self.group[lanes] = None
        self.logprobs.close(lanes)
        self.watchers.close(lanes)
        self.origin[lanes] = -1
        self.free.give(lanes)

    def append(self, lanes: np.ndarray, tokens: np.ndarray) -> None:
        made = self.made[lanes]
        self._reserve(made.max(initial=0) + 1)
        self.tokens[lanes, made] = tokens
        self.made[lanes] = made + 1

    def write(self, lane: int, tokens: np.ndarray, start: int = 0) -> None:
        self._reserve(start + len(tokens))
        self.tokens[lane, start : start + len(tokens)] = tokens

    def copy(self, parents: np.ndarray, children: np.ndarray) -> None:
        """Give each child its parent's tokens."""
        longest = self.made[parents].max()
        self.tokens[children, :longest] = self.tokens[parents, :longest]
        self.made[children] = self.made[parents]
        self.computed[children] = self.computed[parents]

    def generated(self, lane: int) -> np.ndarray:
        return self.tokens[lane, : self.made[lane]]

    def entries(self, lane: int, last: np.ndarray | None = None) -> np.ndarray | None:
        """Return the log-probabilities of the lane's generated tokens, if it keeps them."""
        if not self.logprobs.wanted[lane]:
            return None
        return self.logprobs.entries(lane, self.made[lane], self.rule["rivals"][lane], last)

    def sequence(self, lane: int) -> np.ndarray:
        prompt = self.group[lane].request.prompt
        return np.concatenate([prompt, self.generated(lane)]) if self.made[lane] else prompt

    def unfilled(self, lane: int) -> int:
        """Tokens to compute before it decodes: a prompt whole, a restored lane's all but the last."""
        return int(self.prompt_length[lane] + max(self.made[lane] - 1, 0) - self.computed[lane])

    def save(self, lane: int, host_blocks: np.ndarray | None) -> Progress:
        return Progress(
            int(self.sample[lane]),
            self.generated(lane).copy(),
            self.logprob[lane],
            self.score[lane],
            self.is_greedy[lane],
            self.watchers.save(lane),
            self.entries(lane),
            host_blocks,
        )

    def _restore(self, lane: int, saved: Progress) -> None:
        self.write(lane, saved.tokens)
        self.made[lane] = len(saved.tokens)
        self.logprob[lane], self.score[lane], self.is_greedy[lane] = (
            saved.logprob,
            saved.score,
            saved.is_greedy,
        )
        if saved.entries is not None:
            self.logprobs.restore(lane, saved.entries)
        self.watchers.restore(lane, saved.watcher)

    def _reserve(self, length: int) -> None:
        if length > self.tokens.shape[1]:
            self.tokens = np.pad(self.tokens, ((0, 0), (0, length)))

    def _settings(self, group: Group) -> tuple[int, ...]:
        """Return what all lanes of a group have in common, in the order of the columns in `open`."""
        ticket, request, options = group.ticket, group.request, group.request.decoding
        return (
            options.beam,
            len(request.prompt),
            ticket.limit,
            min(options.min_tokens, ticket.limit),
            ticket.earliest_end,
            not (options.ignore_eos or request.given),
            bool(request.given),
            options.logprobs is not None,
            group.is_longer_than(self._limits.short_length),
            request.first_sample,
            row_noise(request),
        )

    def _rule(self, options: Decoding) -> tuple[float, ...]:
        # Enough candidates that a full set goes on, even if every beam's best tokens are all the EOS ids.
        candidates = max(2, 1 + len(self._limits.eos)) * options.beam if options.beam > 1 else 0
        return (
            options.temperature,
            options.top_p,
            options.min_p,
            min(options.top_k, 2**31 - 1),
            options.repetition_penalty,
            options.presence_penalty,
            options.frequency_penalty,
            candidates,
            options.logprobs or 0,
        )


def row_noise(request: Request) -> int:
    """Hashed, so that neighbouring seeds and rows have nothing in common."""
    name = f"{request.decoding.seed} {request.row} {request.turn}".encode()
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little", signed=True)
