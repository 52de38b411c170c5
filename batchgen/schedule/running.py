"""The groups that hold sequences and blocks, and the ways in which they give them up."""

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.records import RequestOutput
from batchgen.core.step import SchedulerConfig
from batchgen.schedule.block_pool import BlockPool
from batchgen.schedule.block_tables import BlockTables
from batchgen.schedule.groups import RequestState, SequenceGroup
from batchgen.schedule.length_predictor import LengthPredictor
from batchgen.schedule.sequences import Sequences

NOT_FINITE = RowError("not_finite", "the model's logits are not finite; in float16, try another --dtype")
NO_TOKEN = RowError("no_token", "the constraint and the other options left no token to go on with")


class Running:
    """The state that admission, preemption and the two kinds of decoding all work on."""

    def __init__(self, config: SchedulerConfig, prefix_sharing: bool) -> None:
        self.config = config
        self.pool = BlockPool(config.blocks, config.block_size, prefix_sharing)
        self.tables = BlockTables(config, self.pool)
        self.seqs = Sequences(config)
        self.lengths = LengthPredictor(config.max_length)
        self.groups: dict[SequenceGroup, None] = {}  # an ordered set, oldest first
        self.filling: dict[SequenceGroup, None] = {}  # those that do not decode yet, oldest first
        self.outputs: list[RequestOutput] = []

    def is_eos(self, tokens: np.ndarray) -> np.ndarray:
        return (tokens[..., None] == np.array(self.config.eos, np.intp)).any(-1)

    def keep_for_later(self, seq: int) -> None:
        """List a sequence's computed blocks in the prefix index, where they stay until the space is needed."""
        computed = self.seqs.sequence(seq)[: self.seqs.computed[seq]]
        self.pool.prefixes.add(computed, self.tables.of(seq).tolist(), self.seqs.is_long[seq])

    def copy_partial_block(self, seq: int) -> None:
        """Common beginnings seldom end with a block. A copy of another's next block has the rest."""
        seqs, table = self.seqs, self.tables.of(seq)
        place, offset = divmod(int(seqs.computed[seq]), self.config.block_size)
        if offset or seqs.made[seq] or seqs.unfilled(seq) < 2:
            return
        rest = seqs.sequence(seq)[seqs.computed[seq] : -1]  # the last token has to yield logits
        block, count = self.pool.prefixes.nearest(table[:place], rest, seqs.is_long[seq])
        if count:
            self.tables.move("copy", np.array([block]), table[place : place + 1], np.array([count]))
            seqs.computed[seq] += count

    def note_computed(self, seq: int, first: int) -> None:
        """The sequence's tokens from `first` on are in a step, so later steps can copy them."""
        size = self.config.block_size
        self.pool.prefixes.note_computed(self.tables.of(seq)[first // size : self.seqs.computed[seq] // size])

    def release(self, seqs: np.ndarray) -> None:
        """Free sequences and their blocks. A group that has none left no longer runs."""
        for seq, group in zip(seqs.tolist(), self.seqs.group[seqs], strict=True):
            group.seqs.remove(seq)
            if not group.seqs:
                del self.groups[group]
                self.filling.pop(group, None)
        self.tables.clear(seqs)
        self.seqs.close(seqs)

    def settle(self, state: RequestState, count: int = 1) -> None:
        """So many of a request's sequences have ended. After the last, it is answered."""
        state.pending -= count
        if not state.pending:
            self.outputs.append(state.output())
