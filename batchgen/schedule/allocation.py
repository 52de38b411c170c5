"""Works out which blocks a waiting group would find in the prefix cache, and how many new ones it needs."""

from dataclasses import dataclass, field

import numpy as np

from batchgen.core.step import SchedulerConfig
from batchgen.schedule.arrays import common_length
from batchgen.schedule.block_pool import BlockPool
from batchgen.schedule.groups import NOT_HELD, SequenceGroup
from batchgen.schedule.prefix_cache import PrefixCache


@dataclass
class Allocation:
    """The planned block tables of a group's sequences, in the order in which those are to be computed.

    An entry above 0 is a block of the pool, and ~k stands for the k-th new block until `place` is called.
    An entry of 0 lies before a sliding window.
    """

    samples: list[int] = field(default_factory=list)  # the sample number of each sequence
    tables: list[list[int]] = field(default_factory=list)  # for each sequence, one for each KV cache group
    num_computed: list[int] = field(default_factory=list)  # the tokens that each sequence gets for free
    num_to_prefill: int = 0  # the tokens that all of them have to compute before they decode
    num_new: int = 0
    num_reserved: int = 0  # further blocks that the group needs to get through its first decoding step
    swapped_in: dict[int, int] = field(default_factory=dict)  # the entry for each block of the swap space
    swapped_states: list[int] = field(default_factory=list)  # each sequence's slot there, if it has one
    # `count_taken` sets these two.
    num_taken: int = 0  # the new blocks, and the cached ones that no running sequence uses
    num_own: int = 0  # those of them that are in the first KV cache group

    def add(self, sample: int, tables: list[list[int]], num_computed: int) -> None:
        self.samples.append(sample)
        self.tables += tables
        self.num_computed.append(num_computed)

    def new_entries(self, count: int) -> list[int]:
        self.num_new += count
        return [~k for k in range(self.num_new - count, self.num_new)]

    def found(self) -> list[int]:
        """Return the entries that name a block of the pool. A block is listed once for each mention."""
        return [entry for table in self.tables for entry in table if entry > 0]

    def mentions_of_new(self) -> np.ndarray:
        """Return how many entries name each new block."""
        numbers = [~entry for table in self.tables for entry in table if entry < 0]
        return np.bincount(np.array(numbers, np.intp), minlength=self.num_new)

    def count_taken(self, pool: BlockPool) -> None:
        self.num_taken = self.num_own = self.num_new + pool.count_unused(self.found())
        if (groups := len(self.tables) // len(self.samples)) > 1:
            entries = {entry for table in self.tables[::groups] for entry in table}
            self.num_own = sum(entry < 0 or not pool.refs[entry] for entry in entries)

    def place(self, new: list[int]) -> None:
        """Put the ids of the new blocks into the tables."""
        self.tables = [[entry if entry >= 0 else new[~entry] for entry in table] for table in self.tables]


def sequences_of(group: SequenceGroup) -> list[tuple[int, np.ndarray]]:
    """Return the sample number and all tokens of each sequence that a waiting group starts with.

    A new group starts with one, since its other samples fork off after the prompt. Those of a preempted
    group are sorted, so that each has the most in common with the one before it.
    """
    prompt = group.request.prompt
    if not group.saved:
        return [(group.samples[0], prompt)]
    in_order = sorted(group.saved, key=lambda saved: saved.tokens.tobytes())
    return [(saved.sample, np.concatenate([prompt, saved.tokens])) for saved in in_order]


def plan_prefill(group: SequenceGroup, prefixes: PrefixCache, config: SchedulerConfig) -> Allocation:
    """Plan a group that has to compute its tokens, sharing what it can with the cache and within itself.

    A sequence always computes its last token, even if the cache has it, since that gives the logits.
    """
    size, is_long = config.block_size, group.is_longer_than(config.short_length)
    allocation, previous = Allocation(), None
    for sample, tokens in sequences_of(group):
        shared = prefixes.match(tokens[:-1], is_long)
        if previous is not None:
            common = common_length(tokens[:-1], previous[:-1]) // size
            shared = max(shared, allocation.tables[-1][:common], key=len)
        own = allocation.new_entries(-(-len(tokens) // size) - len(shared))
        allocation.add(sample, [shared + own], len(shared) * size)
        allocation.num_to_prefill += len(tokens) - bool(group.saved) - len(shared) * size
        previous = tokens
    return allocation


def plan_swap_in(group: SequenceGroup, prefixes: PrefixCache, config: SchedulerConfig) -> Allocation:
    """Plan a group that was swapped out. Blocks that are still in the prefix cache are not copied back."""
    allocation, partial_blocks = Allocation(), set()
    for saved in group.saved:
        assert saved.swapped
        computed = np.concatenate([group.request.prompt, saved.tokens[:-1]])
        tables = [prefixes.match(computed, group.is_longer_than(config.short_length))]
        tables += [[] for _ in range(config.window_groups)]
        for table, host_blocks in zip(tables, saved.swapped.tables.tolist(), strict=True):
            for block in host_blocks[len(table) :]:
                if block != NOT_HELD and block not in allocation.swapped_in:
                    [allocation.swapped_in[block]] = allocation.new_entries(1)
                table.append(allocation.swapped_in.get(block, 0))
            if len(computed) % config.block_size:
                partial_blocks.add(table[-1])
        allocation.add(saved.sample, tables, len(computed))
        if saved.swapped.state is not None:
            allocation.swapped_states.append(saved.swapped.state)
    # In its first step each table needs a new block or a copy, unless it is the one to keep a partial block.
    allocation.num_reserved = len(allocation.tables) - len(partial_blocks)
    return allocation
