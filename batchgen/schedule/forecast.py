"""How full the pool is going to be, if the sequences that run now go on as others did."""

import numpy as np

from batchgen.schedule.groups import SequenceGroup
from batchgen.schedule.running import Running

HORIZONS = 20
# Standard deviations of the forecast that are left free. Less fills the pool a little more, and soon
# preempts far more.
CAUTION = 2.0
LIKELY = 0.25  # a group answers only for the horizons that it has this chance of reaching
Numbers = np.ndarray | float


class Forecast:
    """The blocks that will be needed at some numbers of steps from now, above those in use."""

    def __init__(self, running: Running, longest: int) -> None:
        self._lengths, self._block_size = running.lengths, running.config.block_size
        self._horizons = np.unique(np.geomspace(1, longest, HORIZONS).round())
        self._chances: dict[tuple[int, int, int], np.ndarray] = {}
        self._demands: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray, int]] = {}

        # Sequences of one age with the same options have the same chances, so each kind is worked out once.
        # Should two kinds get one key, the forecast is only a little off.
        seqs = running.seqs
        at = np.flatnonzero(seqs.limit)
        columns = made, earliest, limit, width = [
            column[at] for column in (seqs.made, seqs.earliest_end, seqs.limit, seqs.width)
        ]
        kinds, kind = np.unique(made + (earliest << 18) + (limit << 36) + (width << 54), return_inverse=True)
        in_common = made * (1 / self._block_size - self._growth(width))
        held = np.maximum(running.tables.count[at] - seqs.borrowed[at] - in_common, 0)
        example = np.empty(len(kinds), np.intp)
        example[kind] = np.arange(len(at))
        made, earliest, limit, width = (column[example, None] for column in columns)
        moments = (np.bincount(kind, held**power, len(kinds))[:, None] for power in range(3))
        mean, variance = self._demand(self._alive(made, earliest, limit), width, *moments)
        self._mean, self._variance = mean.sum(0), variance.sum(0)

    def peak(self, group: SequenceGroup) -> float:
        """The most blocks that one of the group's sequences is expected to add."""
        return 1 + (self._chance(group) * self._horizons).max() / self._block_size

    def add(self, group: SequenceGroup, taken: int, spare: float) -> bool:
        """Count in a group that takes so many blocks now, if the `spare` ones are likely to last."""
        count, width = len(group.samples), group.request.decoding.beam
        if (key := (*_kind(group), taken, count, width)) not in self._demands:
            alive, copies = self._chance(group), count - 1  # of the prompt's last block
            mean, variance = self._demand(alive, width, count, taken + copies, (taken + copies) ** 2 / count)
            self._demands[key] = mean + copies, variance, max(int(np.count_nonzero(alive >= LIKELY)), 1)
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

        A sequence that ends frees its blocks. `held` is the sum of those, and `squares` that of their squares.
        The `width` sequences of a beam set end together, which makes their sum that much less certain.
        """
        added = self._growth(width) * self._horizons
        spread = squares + added * (2 * held + count * added)  # the sum of each sequence's blocks, squared
        return alive * (held + count * added) - held, alive * (1 - alive) * spread * width

    def _growth(self, width: Numbers) -> np.ndarray:
        """Blocks a step for each sequence. Beams die and fork, so a set grows about as two sequences would."""
        return np.minimum(1, 2 / width) / self._block_size

    def _chance(self, group: SequenceGroup) -> np.ndarray:
        """[horizons]: that one of a waiting group's sequences runs so long."""
        if (key := _kind(group)) not in self._chances:
            self._chances[key] = self._alive(*np.array(key))
        return self._chances[key]

    def _alive(self, age: np.ndarray, earliest: np.ndarray, limit: np.ndarray) -> np.ndarray:
        later = age + self._horizons
        return self._lengths.survival(np.maximum(age, earliest), later) * (later <= limit)


def _kind(group: SequenceGroup) -> tuple[int, int, int]:
    """Return what a waiting group's chances depend on: its age, its earliest end and its limit."""
    return len(group.saved[0].tokens) if group.saved else 0, group.state.earliest_end, group.state.limit
