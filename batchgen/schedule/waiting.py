"""The waiting queue, which decides the order in which groups are admitted."""

import bisect
import itertools
from collections import deque
from collections.abc import Iterator

from batchgen.schedule.arrays import common_length
from batchgen.schedule.groups import SequenceGroup

SORTED_TOKENS = 8192  # Prompts are sorted by this many leading tokens.
MIN_JOINERS = 1024  # At least this many groups may join a sweep that has begun.
MAX_UPCOMING = 1024  # `upcoming` looks at most this far.
MAX_SKIPPED = 128  # Admission looks past at most this many groups in one step.


class WaitingQueue:
    """The groups that wait to be admitted. Preempted groups and later turns go first, and then new groups.

    New groups go in sweeps. A sweep is one pass, in order of prompt, over the groups that are waiting.
    Sorting puts prompts with a common prefix side by side, so a prefix is computed once in a sweep, however
    the rows lie in the file. A group that arrives during a sweep joins it, if the sweep has not passed its
    place. A sweep takes only so many of those, so it ends, and no group waits for ever.

    Groups with a much larger `max_tokens` go before the others, so that they do not run alone at the end.
    Groups with images go before those, and are sorted by their first image, so that it is encoded once.
    The caller limits the number of groups that wait.
    """

    def __init__(self, by_prefix: bool) -> None:
        self.tokens = 0  # the number of tokens in the prompts of the new groups
        self._sorted_tokens = SORTED_TOKENS if by_prefix else 0
        self._started: deque[SequenceGroup] = deque()
        self._sweep: list[tuple[bytes, int, SequenceGroup]] = []  # sorted
        self._next_sweep: list[tuple[bytes, int, SequenceGroup]] = []
        self._last_key = b""
        self._joiners_left = 0
        self._skipped = 0
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._started) + len(self._sweep) + len(self._next_sweep)

    @property
    def started(self) -> list[SequenceGroup]:
        """The groups of the requests that have run before: preempted ones, split ones and later turns."""
        return list(self._started)

    def add(self, group: SequenceGroup) -> None:
        """Add a new group."""
        self.tokens += len(group.request.prompt)
        entry = self._key(group), next(self._arrivals), group
        if self._sweep and self._joiners_left and entry[0] >= self._last_key:
            self._joiners_left -= 1
            bisect.insort(self._sweep, entry)
        else:
            self._next_sweep.append(entry)

    def add_first(self, group: SequenceGroup) -> None:
        """Add a group ahead of all others."""
        self._started.appendleft(group)

    def add_started(self, group: SequenceGroup) -> None:
        """Add a group ahead of all new ones."""
        self._started.append(group)

    def first(self) -> SequenceGroup | None:
        """Return the next group that has not been skipped, if there is one."""
        if self._started:
            return self._started[0]
        if not self._sweep:
            self._sweep, self._next_sweep, self._last_key = sorted(self._next_sweep), [], b""
            self._joiners_left = max(len(self._sweep), MIN_JOINERS)
        return self._sweep[self._skipped][2] if self._skipped < len(self._sweep) else None

    def upcoming(self) -> Iterator[SequenceGroup]:
        """Return the first groups, in the order in which they are going to be admitted."""
        self.first()  # This begins the next sweep, if it is due.
        in_order = itertools.chain(self._started, (group for *_, group in self._sweep))
        return itertools.islice(in_order, MAX_UPCOMING)

    def pop(self) -> SequenceGroup:
        """Remove and return the group that `first` returns."""
        if self._started:
            return self._started.popleft()
        self.first()
        self._last_key, _, group = self._sweep.pop(self._skipped)
        self.tokens -= len(group.request.prompt)
        return group

    def skip(self) -> bool:
        """Look past the first group until `rewind` is called, and return whether that was possible."""
        can_skip = not self._started and self._skipped < MAX_SKIPPED
        self._skipped += can_skip
        return can_skip

    def rewind(self) -> None:
        self._skipped = 0

    def common_lengths(self, group: SequenceGroup) -> Iterator[int]:
        """Yield the lengths of the prefixes that a group shares with later ones, longest first."""
        prompt, key, place = group.request.prompt, self._key(group), self._skipped
        while self._sorted_tokens and place < len(self._sweep):
            other = self._sweep[place][2].request.prompt
            if not (length := common_length(prompt, other[:-1])):
                return
            yield length
            if (images := group.request.images) and length <= images[0].positions[0]:
                return  # The later groups have other images, and are not in the order of their prompts.
            # No token id is all ones, so this sorts after every prompt that has so much in common.
            bound = key[: (5 if images else 1) + length * prompt.itemsize] + b"\xff" * prompt.itemsize
            prompt, place = prompt[: length - 1], bisect.bisect(self._sweep, (bound,), place + 1)

    def _key(self, group: SequenceGroup) -> bytes:
        prompt = group.request.prompt
        if images := group.request.images:
            number = -int(prompt[images[0].positions[0]])
            return b"\0" + number.to_bytes(4) + prompt[: self._sorted_tokens].tobytes()
        size_class = min(group.request.decoding.max_tokens.bit_length() // 2, 255)
        return bytes([255 - size_class]) + prompt[: self._sorted_tokens].tobytes()
