"""Works out which blocks a waiting group would find in the pool, and which it would have to be given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from batchgen.core.step import Limits
from batchgen.schedule.arrays import common_length
from batchgen.schedule.groups import Group, Progress
from batchgen.schedule.prefix_cache import PrefixIndex


@dataclass
class Layout:
    """Block tables for a group's lanes, in the order in which those are to be computed.

    An entry above 0 is a block in the pool, and ~k stands for the k-th new one.
    """

    samples: list[int] = field(default_factory=list)
    tables: list[list[int]] = field(default_factory=list)
    computed: list[int] = field(default_factory=list)  # tokens that the lane need not compute itself
    unfilled: int = 0  # tokens that the lanes have to compute before they decode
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


def lay_out(group: Group, prefixes: PrefixIndex, limits: Limits) -> Layout:
    """A lane always computes its last token, even if the pool has it, since that yields the logits."""
    prompt, block_size = group.request.prompt, limits.block_size
    match = partial(prefixes.match, is_long=group.is_longer_than(limits.short_length))
    if group.saved and group.saved[0].host_blocks is not None:
        return _swapped(prompt, group.saved, match, block_size)

    # A group that starts from its prompt has one sequence: the other lanes fork off after the first draw.
    sequences = _sorted_sequences(prompt, group.saved) if group.saved else [(group.samples[0], prompt)]
    layout, previous = Layout(), None
    for sample, tokens in sequences:
        known = match(tokens[:-1])
        if previous is not None:
            common = common_length(tokens[:-1], previous[:-1]) // block_size
            known = max(known, layout.tables[-1][:common], key=len)
        own = layout.new_entries(-(-len(tokens) // block_size) - len(known))
        layout.add(sample, known + own, len(known) * block_size)
        layout.unfilled += len(tokens) - bool(group.saved) - len(known) * block_size
        previous = tokens
    return layout


def _swapped(
    prompt: np.ndarray, lanes: list[Progress], match: Callable[[np.ndarray], list[int]], block_size: int
) -> Layout:
    layout, partial_blocks = Layout(), set()
    for saved in lanes:
        assert saved.host_blocks is not None
        cached = np.concatenate([prompt, saved.tokens[:-1]])
        table = match(cached)
        for home in saved.host_blocks[len(table) :].tolist():
            if home not in layout.swapped_in:
                [layout.swapped_in[home]] = layout.new_entries(1)
            table.append(layout.swapped_in[home])
        layout.add(saved.sample, table, len(cached))
        if len(cached) % block_size:
            partial_blocks.add(table[-1])
    layout.next_step = len(lanes) - len(partial_blocks)
    return layout


def _sorted_sequences(prompt: np.ndarray, lanes: list[Progress]) -> Iterator[tuple[int, np.ndarray]]:
    """In this order each has the most in common with the one before it."""
    for saved in sorted(lanes, key=lambda saved: saved.tokens.tobytes()):
        yield saved.sample, np.concatenate([prompt, saved.tokens])
