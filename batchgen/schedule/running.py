"""The groups that hold lanes and blocks, and the ways in which they give them up."""

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.records import Answer
from batchgen.core.step import Limits
from batchgen.schedule.block_pool import BlockPool
from batchgen.schedule.block_tables import BlockTables
from batchgen.schedule.groups import Group, Ticket
from batchgen.schedule.length_predictor import Lengths
from batchgen.schedule.sequences import Lanes

NOT_FINITE = RowError("not_finite", "the model's logits are not finite; in float16, try another --dtype")
NO_TOKEN = RowError("no_token", "the constraint and the other options left no token to go on with")


class Running:
    """The state that admission, preemption and the two kinds of decoding all work on."""

    def __init__(self, limits: Limits, prefix_sharing: bool) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.blocks, limits.block_size, prefix_sharing)
        self.tables = BlockTables(limits, self.pool)
        self.lanes = Lanes(limits)
        self.lengths = Lengths(limits.max_length)
        self.groups: dict[Group, None] = {}  # an ordered set, oldest first
        self.filling: dict[Group, None] = {}  # those that do not decode yet, oldest first
        self.answers: list[Answer] = []

    def is_eos(self, tokens: np.ndarray) -> np.ndarray:
        return (tokens[..., None] == np.array(self.limits.eos, np.intp)).any(-1)

    def keep_for_later(self, lane: int) -> None:
        """List a lane's computed blocks in the prefix index, where they stay until the space is needed."""
        computed = self.lanes.sequence(lane)[: self.lanes.computed[lane]]
        self.pool.prefixes.add(computed, self.tables.of(lane).tolist(), self.lanes.is_long[lane])

    def copy_beginning(self, lane: int) -> None:
        """Common beginnings seldom end with a block. A copy of another's next block has the rest."""
        lanes, table = self.lanes, self.tables.of(lane)
        place, offset = divmod(int(lanes.computed[lane]), self.limits.block_size)
        if offset or lanes.made[lane] or lanes.unfilled(lane) < 2:
            return
        rest = lanes.sequence(lane)[lanes.computed[lane] : -1]  # the last token has to yield logits
        block, count = self.pool.prefixes.nearest(table[:place], rest, lanes.is_long[lane])
        if count:
            self.tables.move("copy", np.array([block]), table[place : place + 1], np.array([count]))
            lanes.computed[lane] += count

    def note_computed(self, lane: int, first: int) -> None:
        """The lane's tokens from `first` on are in a step, so later steps can copy them."""
        size = self.limits.block_size
        self.pool.prefixes.note_computed(
            self.tables.of(lane)[first // size : self.lanes.computed[lane] // size]
        )

    def release(self, lanes: np.ndarray) -> None:
        """Free lanes and their blocks. A group that has none left no longer runs."""
        for lane, group in zip(lanes.tolist(), self.lanes.group[lanes], strict=True):
            group.lanes.remove(lane)
            if not group.lanes:
                del self.groups[group]
                self.filling.pop(group, None)
        self.tables.clear(lanes)
        self.lanes.close(lanes)

    def settle(self, ticket: Ticket, count: int = 1) -> None:
        """So many of a request's sequences have ended. After the last, it is answered."""
        ticket.pending -= count
        if not ticket.pending:
            self.answers.append(ticket.answer())
