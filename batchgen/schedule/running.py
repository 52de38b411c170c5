"""The running sequence groups, and the two ways in which they stop: by finishing or by preemption."""

import numpy as np

from batchgen.core.errors import RowError
from batchgen.core.records import Counters, RequestOutput
from batchgen.core.step import SchedulerConfig
from batchgen.schedule.groups import RequestState, SequenceGroup
from batchgen.schedule.images import ImageScheduler
from batchgen.schedule.kv_cache_manager import KVCacheManager
from batchgen.schedule.length_predictor import LengthPredictor
from batchgen.schedule.sequences import Sequences

NOT_FINITE = RowError(
    "not_finite", "the model's logits are not finite; in float16 or int16, try another --dtype"
)
NO_TOKEN = RowError("no_token", "the constraint and the other options left no token to go on with")


class Running:
    """The state that the scheduler, admission, sampling and beam search all work on."""

    def __init__(self, config: SchedulerConfig, prefix_sharing: bool, counters: Counters) -> None:
        self.config = config
        self.cache = KVCacheManager(config, prefix_sharing)
        self.seqs = Sequences(config)
        self.lengths = LengthPredictor(config.max_length)
        self.groups: dict[SequenceGroup, None] = {}  # an ordered set, oldest first
        self.prefilling: dict[SequenceGroup, None] = {}  # those of them that do not decode yet
        self.outputs: list[RequestOutput] = []
        self.images: ImageScheduler | None = None  # from the first request with an image on
        self._counters = counters

    def number_images(self, state: RequestState) -> None:
        """Put the numbers of a new request's images into its prompt."""
        self.images = self.images or ImageScheduler(self.config, self._counters)
        state.submitted, state.request = state.request, self.images.numbered(state.request)

    def is_end(self, seqs: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return whether each token ends its sequence, as an EOS or a stop token. `seqs` is broadcast."""
        is_eos = (tokens[..., None] == np.array(self.config.eos, np.intp)).any(-1)
        return is_eos & self.seqs.stops_at_eos[seqs] | self.seqs.rules.is_stop_token(seqs, tokens)

    def live(self, group: SequenceGroup) -> list[int]:
        """Return the group's sequences that hold blocks. The others are dead beams, or have yet to fork."""
        return [seq for seq in group.seqs if self.cache.tables.count[seq]]

    def cache_blocks(self, seq: int) -> None:
        """Add a sequence's computed blocks to the prefix cache, where they stay until the space is needed."""
        seqs = self.seqs
        self.cache.cache_blocks(seq, seqs.all_tokens(seq)[: seqs.num_computed[seq]], seqs.is_long[seq])

    def copy_partial_block(self, seq: int) -> None:
        """Skip those of a prompt's next tokens with which a cached block begins, by copying their slots."""
        seqs, first = self.seqs, int(self.seqs.num_computed[seq])
        if not (first % self.config.block_size or seqs.num_generated[seq] or seqs.num_to_prefill(seq) < 2):
            rest = seqs.all_tokens(seq)[first:-1]  # The last token has to be computed, for its logits.
            seqs.num_computed[seq] += self.cache.copy_partial_block(seq, first, rest, seqs.is_long[seq])

    def finish(self, state: RequestState, count: int = 1) -> None:
        """Record that `count` of a request's sequences have ended. After the last, its output is ready."""
        state.unfinished -= count
        if not state.unfinished:
            self.outputs.append(state.output())

    def free(self, seqs: np.ndarray) -> None:
        """Free some sequences and their blocks. A group stops running when it has none left."""
        for seq, group in zip(seqs.tolist(), self.seqs.group[seqs], strict=True):
            group.seqs.remove(seq)
            if not group.seqs:
                del self.groups[group]
                self.prefilling.pop(group, None)
        self.cache.free(seqs)
        self.seqs.close(seqs)

    def preempt(self, group: SequenceGroup, may_swap: bool) -> None:
        """Free a group's sequences and blocks, and save what it needs to be swapped in or recomputed later.

        The group must be decoding or be the youngest, so that no other waits for blocks that it computes.
        """
        seqs, cache, live = self.seqs, self.cache, self.live(group)
        swapped = {}
        # A group that overflows the pool by itself is about to be split, and would be swapped in vain.
        if group.decoding and may_swap and len(self.groups) > 1:
            swapped = cache.swap_space.swap_out(live, seqs.num_computed[live], self._counters)
        for seq in live:
            if group.decoding:
                self.cache_blocks(seq)
            else:
                cache.abandon_prefill(seq, int(seqs.num_computed[seq]))

        group.saved = [seqs.save(seq, swapped.get(seq)) for seq in live if seqs.num_generated[seq]]
        if not group.is_beam:
            group.samples = seqs.sample[group.seqs].tolist()
        group.computed_before = max(group.computed_before, int(seqs.num_computed[live].max()))
        group.decoding, group.prefilling = False, []
        self.free(np.array(group.seqs))
        self._counters.preemptions += 1
