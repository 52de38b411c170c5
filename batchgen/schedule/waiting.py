"""The order in which waiting groups are admitted."""

import heapq
import itertools
from collections import deque

from batchgen.schedule.groups import SequenceGroup

SORTED_TOKENS = 8192  # of a prompt; rows that agree so far are as good as adjacent
LEAST_JOINERS = 1024


class WaitingQueue:
    """Groups that have begun go first. New ones go in sweeps, each sorted by prompt.

    Sorting puts rows with a common beginning side by side, so a prefix is computed once a sweep, however
    the rows lie in the file. A row that arrives ahead of the sweep joins it. A sweep takes only so many
    joiners, so it ends, and no row waits for ever. The caller bounds the number of rows that wait.

    Where rows have limits of their own, the much longer ones go first, so as not to run alone at the end.
    """

    def __init__(self, by_prefix: bool) -> None:
        self.tokens = 0  # in the prompts of the new groups
        self._sorted_tokens = SORTED_TOKENS if by_prefix else 0
        self._begun: deque[SequenceGroup] = deque()
        self._sweep: list[tuple[bytes, int, SequenceGroup]] = []
        self._next_sweep: list[tuple[bytes, int, SequenceGroup]] = []
        self._passed = b""
        self._joiners_left = 0
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._begun) + len(self._sweep) + len(self._next_sweep)

    def add(self, group: SequenceGroup) -> None:
        prompt = group.request.prompt
        self.tokens += len(prompt)
        size_class = min(group.request.decoding.max_tokens.bit_length() // 2, 255)
        key = bytes([255 - size_class]) + prompt[: self._sorted_tokens].tobytes()
        joins = bool(self._sweep) and self._joiners_left > 0 and key >= self._passed
        self._joiners_left -= joins
        heapq.heappush(self._sweep if joins else self._next_sweep, (key, next(self._arrivals), group))

    def add_first(self, group: SequenceGroup) -> None:
        self._begun.appendleft(group)

    def add_begun(self, group: SequenceGroup) -> None:
        self._begun.append(group)

    def first(self) -> SequenceGroup:
        if self._begun:
            return self._begun[0]
        if not self._sweep:
            self._sweep, self._next_sweep, self._passed = self._next_sweep, [], b""
            self._joiners_left = max(len(self._sweep), LEAST_JOINERS)
        return self._sweep[0][2]

    def pop(self) -> SequenceGroup:
        group = self.first()
        if self._begun:
            return self._begun.popleft()
        self._passed = heapq.heappop(self._sweep)[0]
        self.tokens -= len(group.request.prompt)
        return group
