"""Prefix sharing for hybrid models, whose sequences cannot start from just any cached block.

To go on from a prefix, sliding-window layers need the blocks of its last window, and recurrent layers need
the state at its end. A state is too large to keep for every block. But the waiting prompts are known, so the
first prompt with a prefix saves its state exactly where later ones diverge. Those wait for one step.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from batchgen.core.images import PromptImage
from batchgen.core.step import SchedulerConfig
from batchgen.schedule.allocation import Allocation, sequences_of
from batchgen.schedule.arrays import common_length
from batchgen.schedule.groups import SequenceGroup
from batchgen.schedule.hybrid.recurrent_states import RecurrentStates
from batchgen.schedule.hybrid.sliding_windows import SlidingWindows
from batchgen.schedule.images import chunk_end, longest_unsplit
from batchgen.schedule.prefix_cache import PrefixCache

MIN_GAIN = 2  # Fewer blocks than this are not worth saving a state for, or waiting for.


@dataclass(eq=False)
class Prefill:
    """What a sequence has to leave for others while it computes its tokens. Lengths are in blocks."""

    end: int  # in tokens: where its prefill ends
    images: tuple[PromptImage, ...] = ()
    nodes: list[int] = field(default_factory=list)  # those of its prompt in the prefix cache
    saves: dict[int, int] = field(default_factory=dict)  # the slot for the state at each of these lengths
    children: list[tuple[int, int]] = field(default_factory=list)  # (length, the sequence that forks there)


@dataclass
class HybridAllocation(Allocation):
    """An allocation with one `Prefill` for each sequence."""

    nodes: list[int] = field(default_factory=list)  # the prefix that the first KV cache group has cached
    num_resumed: int = 0  # how many of those blocks every layer can go on from
    prefills: list[Prefill] = field(default_factory=list)
    # For each sequence, the index of the earlier one that it forks from, or None if it starts from the cache.
    parents: list[int | None] = field(default_factory=list)
    state: int | None = None  # the slot of the saved state that those start from


class HybridPrefills:
    """Decides where in a shared prefix a hybrid model's prompt can start, and where it saves a state."""

    def __init__(
        self,
        config: SchedulerConfig,
        prefixes: PrefixCache,
        windows: SlidingWindows,
        states: RecurrentStates | None,
    ) -> None:
        self._config, self._prefixes, self._windows, self._states = config, prefixes, windows, states
        self._prefills: dict[int, Prefill] = {}  # of each sequence that has tokens to prefill
        self._computing: dict[int, Prefill] = {}  # for each node, a prefill that has yet to compute its block
        self._unforked: set[int] = set()  # the sequences that wait for their parent to reach their fork
        self._forked: list[int] = []  # those whose parent reaches it in the step that is being built

    def plan(self, group: SequenceGroup) -> HybridAllocation:
        """Plan a group that has to compute its tokens. A preempted group computes its common tokens once."""
        config, size, windows = self._config, self._config.block_size, self._windows
        sequences = sequences_of(group)
        common = sequences[0][1][: common_length(sequences[0][1][:-1], sequences[-1][1][:-1])]
        common = common[: min(len(tokens) for _, tokens in sequences) - 1]
        cached = self._prefixes.match(common, group.is_longer_than(config.short_length))
        plan = HybridAllocation(nodes=[self._prefixes.node_of(block) for block in cached])
        plan.num_resumed = resumed = self._resumable(plan.nodes)
        cached_windows = windows.cached_tables(plan.nodes[:resumed])

        # Image tokens that see each other need their blocks all at once.
        images = group.request.images
        first_blocks = windows.initial_blocks + (-(-longest_unsplit(images) // size) if images else 0)
        own_in_all = most_held = allocated = 0  # These count the blocks of one sliding-window group.
        for index, (sample, tokens) in enumerate(sequences):
            shared, parent = cached[:resumed], None
            forks_at = common_length(tokens[:-1], sequences[index - 1][1][:-1]) // size if index else 0
            if forks_at > resumed:
                shared = plan.tables[-config.groups][:forks_at]
                parent = max(each for each in range(index) if plan.num_computed[each] < forks_at * size)
            own = -(-len(tokens) // size) - len(shared)
            initial = min(own, first_blocks)
            tables = [shared + plan.new_entries(own)]
            tables += [
                table + plan.new_entries(initial) if parent is None else [] for table in cached_windows
            ]
            plan.add(sample, tables, len(shared) * size)
            plan.parents.append(parent)
            plan.prefills.append(Prefill(len(tokens) - bool(group.saved), images))
            plan.num_to_prefill += plan.prefills[-1].end - len(shared) * size
            own_in_all += own
            most_held += initial + (0 if parent is None else windows.reach)
            allocated += initial if parent is None else 0
        plan.num_reserved = config.window_groups * (min(own_in_all, most_held) - allocated)
        return plan

    def must_wait(self, plan: Allocation) -> bool:
        """Return whether a running sequence is about to compute more of the prefix than the cache offers."""
        if not isinstance(plan, HybridAllocation):
            return False
        for length in range(len(plan.nodes), plan.num_resumed + MIN_GAIN - 1, -1):
            if prefill := self._computing.get(plan.nodes[length - 1]):
                return not self._states or self._save_at(prefill, length)
        return False

    def allocate(
        self, group: SequenceGroup, plan: Allocation, nodes: list[int], common_lengths: Iterable[int]
    ) -> None:
        """Cache the prompt's first window blocks, and choose where its state is to be saved."""
        for cache_group in range(1, self._config.groups):
            self._windows.cache_table(cache_group, plan.tables[cache_group], nodes)
        if not isinstance(plan, HybridAllocation):
            return
        prefill, last = plan.prefills[0], plan.num_resumed
        prefill.nodes = nodes
        self._computing.update(dict.fromkeys(nodes[last : prefill.end // self._config.block_size], prefill))
        if not self._states:
            return

        plan.state = self._states.use(plan.nodes[:last])
        # A prefix that is cached without its state has now been asked for twice, so it may be again.
        lengths = {len(plan.nodes), *(length // self._config.block_size for length in common_lengths)}
        if group.request.continued or group.state.unfinished > len(group.samples):
            lengths.add(len(nodes) - 1)  # for the next turn, or the request's other samples
        for length in sorted(lengths):
            if last + MIN_GAIN <= length <= len(nodes) and self._save_at(prefill, length):
                last = length

    def assign(self, seqs: np.ndarray, plans: list[Allocation]) -> None:
        """Tie the plans to the sequences that were opened for them, and give those their states."""
        first = 0
        for plan in plans:
            own, first = seqs[first : first + len(plan.samples)], first + len(plan.samples)
            if not isinstance(plan, HybridAllocation):
                if self._states:
                    self._states.swap_in(plan.swapped_states, own)
                continue
            for seq, prefill, parent, start in zip(
                own.tolist(), plan.prefills, plan.parents, plan.num_computed, strict=True
            ):
                if start < prefill.end:
                    self._prefills[seq] = prefill
                if parent is not None:
                    plan.prefills[parent].children.append((start // self._config.block_size, seq))
                    self._unforked.add(seq)
                elif self._states and plan.state is not None:
                    self._states.copy(np.array([plan.state]), np.array([seq]))

    def prefill_slots(self, seq: int, first: int, count: int) -> int:
        """Return how many of a sequence's next `count` tokens can be computed, and prepare for them."""
        if seq in self._unforked:
            return 0
        prefill, size, states = self._prefills[seq], self._config.block_size, self._states
        end = chunk_end(prefill.images, first, self._windows.extend(seq, first + count, prefill.nodes))
        passed = range(first // size + 1, end // size + 1)  # the lengths in blocks that this chunk reaches
        self._stop_computing(prefill, prefill.nodes[first // size : end // size])
        for length, child in prefill.children:
            if length in passed:
                self._windows.share(seq, child, length)
                self._forked.append(child)
                if states:
                    states.write_at(seq, length * size, child)
        for length in [each for each in prefill.saves if each in passed]:
            assert states
            states.write_at(seq, length * size, prefill.saves[length])
            states.save(prefill.nodes[length - 1], prefill.saves.pop(length))
        if end == prefill.end:
            del self._prefills[seq]
        return end - first

    def end_step(self) -> None:
        """Let the sequences that fork in this step start in the next, when their state has been written."""
        self._unforked.difference_update(self._forked)
        self._forked = []

    def abandon(self, seq: int) -> None:
        """Give up what a preempted sequence was going to leave for others."""
        self._unforked.discard(seq)
        if prefill := self._prefills.pop(seq, None):
            self._stop_computing(prefill, prefill.nodes)
            for slot in prefill.saves.values():
                assert self._states
                self._states.release(slot)

    def _resumable(self, nodes: list[int]) -> int:
        """Return the most blocks of a cached prefix from which every kind of layer can go on."""
        length = len(nodes)
        while length:
            if self._states and not self._states.has(nodes[length - 1]):
                length -= 1
            elif (missing := self._windows.last_missing(nodes, length)) is not None:
                length = missing
            else:
                break
        return length

    def _save_at(self, prefill: Prefill, length: int) -> bool:
        """Have a prefill save its state after `length` blocks, and return whether it will."""
        assert self._states
        is_ahead = self._computing.get(prefill.nodes[length - 1]) is prefill
        if is_ahead and length not in prefill.saves and (slot := self._states.reserve()) is not None:
            prefill.saves[length] = slot
        return length in prefill.saves

    def _stop_computing(self, prefill: Prefill, nodes: list[int]) -> None:
        for node in nodes:
            if self._computing.get(node) is prefill:
                del self._computing[node]
