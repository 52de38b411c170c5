"""A forecast of the KV cache's use, by which admission keeps the pool full and preemption rare.

The length predictor gives each running sequence a chance of still running some steps from now. If it runs, it
has grown by then, and if it has ended, its blocks are free. The sum over all sequences has a mean and a
variance, and a group is admitted if the pool is likely to last at each of these horizons.
"""

import numpy as np

from batchgen.schedule.groups import SequenceGroup
from batchgen.schedule.running import Running

HORIZONS = 20
# This many standard deviations of the forecast are left free. A smaller margin fills the pool a little more,
# but soon preempts far more.
CAUTION = 2.0
LIKELY = 0.25  # A group is checked only at the horizons that it has this chance of reaching.
Numbers = np.ndarray | float


class Forecast:
    """The blocks that will be needed at each horizon, beyond those that are in use now."""

    def __init__(self, running: Running, longest: int) -> None:
        self._lengths, self._config = running.lengths, running.config
        self._in_all_groups = running.cache.windows.blocks_in_all_groups
        self._horizons = np.unique(np.geomspace(1, longest, HORIZONS).round())  # in steps from now
        self._chances: dict[tuple[int, int, int], np.ndarray] = {}
        self._demands: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray, int]] = {}

        # Sequences of one age with the same options have the same chances, so each kind is worked out once.
        # If two kinds get one key, the forecast is only a little off.
        seqs = running.seqs
        at = np.flatnonzero(seqs.max_tokens)
        columns = age, earliest, limit, width = [
            column[at] for column in (seqs.num_generated, seqs.earliest_end, seqs.max_tokens, seqs.beam_width)
        ]
        kinds, kind = np.unique(age + (earliest << 18) + (limit << 36) + (width << 54), return_inverse=True)
        in_common = age * (1 / self._config.block_size - self._growth(width))  # with the other beams
        held = np.maximum(running.cache.tables.count[at] - seqs.shared_blocks[at] - in_common, 0)
        example = np.empty(len(kinds), np.intp)
        example[kind] = np.arange(len(at))
        age, earliest, limit, width = (column[example, None] for column in columns)
        moments = (np.bincount(kind, held**power, len(kinds))[:, None] for power in range(3))
        mean, variance = self._demand(self._alive(age, earliest, limit), width, *moments)
        self._mean, self._variance = mean.sum(0), variance.sum(0)

    def peak(self, group: SequenceGroup) -> float:
        """Return the most blocks that one of the group's sequences is expected to add to its table."""
        return 1 + (self._chance(group) * self._horizons).max() / self._config.block_size

    def add(self, group: SequenceGroup, taken: int, spare: float) -> bool:
        """Add a group that takes `taken` blocks now, if the `spare` blocks are likely to last with it."""
        count, width = len(group.samples), group.request.decoding.beam
        if (key := (*_kind(group), taken, count, width)) not in self._demands:
            alive, copies = self._chance(group), count - 1  # Each fork copies the prompt's last block.
            mean, variance = self._demand(alive, width, count, taken + copies, (taken + copies) ** 2 / count)
            relevant = max(int(np.count_nonzero(alive >= LIKELY)), 1)
            self._demands[key] = mean + copies * self._config.groups, variance, relevant
        mean, variance, relevant = self._demands[key]
        mean, variance = self._mean + mean, self._variance + variance
        if (mean + CAUTION * np.sqrt(variance))[:relevant].max() > spare:
            return False
        self._mean, self._variance = mean, variance
        return True

    def _demand(
        self, alive: np.ndarray, width: Numbers, count: Numbers, held: Numbers, squares: Numbers
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance, at each horizon, of the blocks that `count` sequences of a kind add.

        A sequence that ends frees its blocks. `held` is their sum, and `squares` the sum of their squares.
        The `width` sequences of a beam search end together, which makes their sum that much less certain.
        """
        added = self._growth(width) * self._horizons
        spread = squares + added * (2 * held + count * added)  # the sum of each sequence's blocks, squared
        now, later = held, held + count * added
        if self._config.window_groups:  # The other KV cache groups grow too, until their windows are full.
            scale = count * self._in_all_groups(later / count) / later
            now, later, spread = count * self._in_all_groups(now / count), later * scale, spread * scale**2
        return alive * later - now, alive * (1 - alive) * spread * width

    def _growth(self, width: Numbers) -> np.ndarray:
        """Return the blocks that a sequence adds in a step. Beams die, so a search grows like two samples."""
        return np.minimum(1, 2 / width) / self._config.block_size

    def _chance(self, group: SequenceGroup) -> np.ndarray:
        """Return the chance that one of a waiting group's sequences still runs at each horizon."""
        if (key := _kind(group)) not in self._chances:
            self._chances[key] = self._alive(*np.array(key))
        return self._chances[key]

    def _alive(self, age: np.ndarray, earliest: np.ndarray, limit: np.ndarray) -> np.ndarray:
        later = age + self._horizons
        return self._lengths.survival(np.maximum(age, earliest), later) * (later <= limit)


def _kind(group: SequenceGroup) -> tuple[int, int, int]:
    """Return what a waiting group's chances depend on: its age, its earliest end and its `max_tokens`."""
    return len(group.saved[0].tokens) if group.saved else 0, group.state.earliest_end, group.state.max_tokens
