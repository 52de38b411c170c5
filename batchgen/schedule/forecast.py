"""How full the pool is going to be, if the lanes that run now go on as others did."""

import numpy as np

from batchgen.schedule.groups import Group
from batchgen.schedule.running import Running

HORIZONS = 20
# Standard deviations of the forecast that are left free. Less fills the pool a little more, and soon
# preempts far more.
CAUTION = 2.0
LIKELY = 0.25  # a group answers only for the horizons that it has this chance of reaching


class Forecast:
    """The blocks that will be needed at some numbers of steps from now, above those in use."""

    def __init__(self, running: Running, longest: int) -> None:
        self._lengths, self._block_size = running.lengths, running.limits.block_size
        self._horizons = np.unique(np.geomspace(1, longest, HORIZONS).round())
        self._chances: dict[tuple[int, int, int], np.ndarray] = {}

        lanes = running.lanes
        at = np.flatnonzero(lanes.limit)
        width, made = lanes.width[at, None], lanes.made[at, None]
        in_common = made * (1 / self._block_size - self._growth(width))
        held = np.maximum((running.tables.count[at] - lanes.borrowed[at])[:, None] - in_common, 0)
        alive = self._alive(made, lanes.earliest_end[at, None], lanes.limit[at, None])
        mean, variance = self._demand(alive, held, width)
        self._mean, self._variance = mean.sum(0), variance.sum(0)

    def peak(self, group: Group) -> float:
        """The most blocks that one of the group's lanes is expected to add."""
        return 1 + (self._chance(group) * self._horizons).max() / self._block_size

    def add(self, group: Group, taken: int, spare: float) -> bool:
        """Count in a group that takes so many blocks now, if the `spare` ones are likely to last."""
        alive, count = self._chance(group), len(group.samples)
        copies = count - 1  # of the prompt's last block
        mean, variance = self._demand(alive, (taken + copies) / count, group.request.decoding.beam)
        mean, variance = self._mean + count * mean + copies, self._variance + count * variance
        relevant = max(np.count_nonzero(alive >= LIKELY), 1)
        if (mean + CAUTION * np.sqrt(variance))[:relevant].max() > spare:
            return False
        self._mean, self._variance = mean, variance
        return True

    def _demand(
        self, alive: np.ndarray, held: np.ndarray | float, width: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance for each lane and horizon. A lane that ends frees the `held` blocks.

        The `width` lanes of a beam set end together, which makes their sum that much less certain.
        """
        blocks = held + self._growth(width) * self._horizons
        expected = alive * blocks
        return expected - held, expected * (blocks - expected) * width

    def _growth(self, width: np.ndarray | int) -> np.ndarray:
        """Blocks a step for each lane. Beams die and fork, so a set grows about as two lanes would."""
        return np.minimum(1, 2 / width) / self._block_size

    def _chance(self, group: Group) -> np.ndarray:
        """[horizons]: that one of a waiting group's lanes runs so long."""
        ticket = group.ticket
        key = len(group.saved[0].tokens) if group.saved else 0, ticket.earliest_end, ticket.limit
        if key not in self._chances:
            self._chances[key] = self._alive(*np.array(key))
        return self._chances[key]

    def _alive(self, age: np.ndarray, earliest: np.ndarray, limit: np.ndarray) -> np.ndarray:
        later = age + self._horizons
        return self._lengths.survival(np.maximum(age, earliest), later) * (later <= limit)
