"""The slots for the states of recurrent layers: one for each sequence, and a few for shared prefixes."""

import numpy as np

from batchgen.core.step import CONTINUED, ZERO_STATE, SchedulerConfig
from batchgen.schedule.arrays import columns, starts
from batchgen.schedule.moves import Moves


class RecurrentStates:
    """Sequence i updates its state in slot i, so a fork is a copy from one slot to another.

    A saved state belongs to a node of the prefix cache, and is the state after that node's block. When the
    slots run out, the least recently used saved state gives up its slot.
    """

    def __init__(self, config: SchedulerConfig, moves: Moves) -> None:
        self._size, self._moves = config.saved_states, moves
        self._free = list(range(config.max_seqs, config.max_seqs + config.saved_states))[::-1]
        self._saved: dict[int, int] = {}  # the slot of each node, least recently used first
        self._writes: dict[int, list[tuple[int, int]]] = {}  # for the next step; see `write_at`

    @property
    def num_saved(self) -> int:
        """The slots that hold the state of a prefix, or are reserved for one."""
        return self._size - len(self._free)

    @property
    def is_crowded(self) -> bool:
        """Whether so many slots are reserved that more could evict a state before anything has used it."""
        return 2 * (self.num_saved - len(self._saved)) >= self._size

    def has(self, node: int) -> bool:
        return node in self._saved

    def use(self, nodes: list[int]) -> int | None:
        """Mark the saved states along a prefix as used, and return the slot of the last one."""
        slot = None
        for node in filter(self.has, nodes):
            self._saved[node] = slot = self._saved.pop(node)
        return slot

    def reserve(self) -> int | None:
        """Return a slot for a state that is yet to be computed, or None if all are reserved."""
        if self._free:
            return self._free.pop()
        return self._saved.pop(next(iter(self._saved))) if self._saved else None

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def save(self, node: int, slot: int) -> None:
        """Record that a reserved slot holds a node's state from the next step on."""
        if self.has(node):
            self.release(self._saved.pop(node))
        self._saved[node] = slot

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self._moves.add("copy", sources, targets, of_states=True)

    def swap_in(self, host_slots: list[int], seqs: np.ndarray) -> None:
        self._moves.add("in", np.array(host_slots), seqs, of_states=True)

    def write_at(self, seq: int, position: int, slot: int) -> None:
        """Have the next step also write a sequence's state to `slot`, when it has taken `position` tokens."""
        self._writes.setdefault(seq, []).append((position, slot))

    def runs(self, seqs: np.ndarray, first: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return `Step.state_runs` for sequences that compute `counts` tokens from position `first` on."""
        runs = columns(starts(counts), counts, np.where(first > 0, seqs, ZERO_STATE), seqs)
        if not self._writes:
            return runs
        is_cut, chains = np.isin(seqs, list(self._writes)), []
        for (query, count, source, seq), start in zip(
            runs[is_cut].tolist(), first[is_cut].tolist(), strict=True
        ):
            done = 0
            for position, slot in [*sorted(self._writes.pop(seq)), (start + count, seq)]:
                chains.append((query + done, position - start - done, source, slot))
                done, source = position - start, CONTINUED
        return np.concatenate([np.array(chains, np.int32), runs[~is_cut]])
