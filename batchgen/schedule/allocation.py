"""Works out which blocks a waiting group would find in the pool, and which it would have to be given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from batchgen.core.step import SchedulerConfig
from batchgen.schedule.arrays import common_length
from batchgen.schedule.groups import SavedSequence, SequenceGroup
from batchgen.schedule.prefix_cache import PrefixCache


@dataclass
class Allocation:
    """Block tables for a group's sequences, in the order in which those are to be computed.

    An entry above 0 is a block in the pool, and ~k stands for the k-th new one.
    """

    samples: list[int] = field(default_factory=list)
    tables: list[list[int]] = field(default_factory=list)
    computed: list[int] = field(default_factory=list)  # tokens that the sequence need not compute itself
    unfilled: int = 0  # tokens that the sequences have to compute before they decode
    new: int = 0
    taken: int = 0  # the new blocks, and the idle ones that it finds
    next_step: int = 0  # more blocks that the first step will take
    swapped_in: dict[int, int] = field(default_factory=dict)  # host block -> entry

    def add(self, sample: int, table: list[int], computed: int) -> None:
        self.samples.append(sample)
        self.tables.append(table)
        self.computed.append(computed)

    def found(self) -> list[int]:
        """Return each mention of a block that is in the pool already."""
        return [entry for table in self.tables for entry in table if entry > 0]

    def new_entries(self, count: int) -> list[int]:
        self.new += count
        return [~k for k in range(self.new - count, self.new)]


def plan_allocation(group: SequenceGroup, prefixes: PrefixCache, config: SchedulerConfig) -> Allocation:
    """A sequence always computes its last token, even if the pool has it, since that yields the logits."""
    prompt, block_size = group.request.prompt, config.block_size
    match = partial(prefixes.match, is_long=group.is_longer_than(config.short_length))
    if group.saved and group.saved[0].host_blocks is not None:
        return _swapped(prompt, group.saved, match, block_size)

    # A group that starts from its prompt has one sequence: the other sequences fork off after the first draw.
    sequences = _sorted_sequences(prompt, group.saved) if group.saved else [(group.samples[0], prompt)]
    allocation, previous = Allocation(), None
    for sample, tokens in sequences:
        known = match(tokens[:-1])
        if previous is not None:
            common = common_length(tokens[:-1], previous[:-1]) // block_size
            known = max(known, allocation.tables[-1][:common], key=len)
        own = allocation.new_entries(-(-len(tokens) // block_size) - len(known))
        allocation.add(sample, known + own, len(known) * block_size)
        allocation.unfilled += len(tokens) - bool(group.saved) - len(known) * block_size
        previous = tokens
    return allocation


def _swapped(
    prompt: np.ndarray, seqs: list[SavedSequence], match: Callable[[np.ndarray], list[int]], block_size: int
) -> Allocation:
    allocation, partial_blocks = Allocation(), set()
    for saved in seqs:
        assert saved.host_blocks is not None
        cached = np.concatenate([prompt, saved.tokens[:-1]])
        table = match(cached)
        for home in saved.host_blocks[len(table) :].tolist():
            if home not in allocation.swapped_in:
                [allocation.swapped_in[home]] = allocation.new_entries(1)
            table.append(allocation.swapped_in[home])
        allocation.add(saved.sample, table, len(cached))
        if len(cached) % block_size:
            partial_blocks.add(table[-1])
    allocation.next_step = len(seqs) - len(partial_blocks)
    return allocation


def _sorted_sequences(prompt: np.ndarray, seqs: list[SavedSequence]) -> Iterator[tuple[int, np.ndarray]]:
    """In this order each has the most in common with the one before it."""
    for saved in sorted(seqs, key=lambda saved: saved.tokens.tobytes()):
        yield saved.sample, np.concatenate([prompt, saved.tokens])
