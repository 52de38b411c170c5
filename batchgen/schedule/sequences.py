"""The running sequences, as NumPy columns. A step has thousands, too many to visit an object for each."""

import hashlib

import numpy as np

from batchgen.core.options import Decoding
from batchgen.core.records import Request
from batchgen.core.step import SAMPLING_PARAMS, SchedulerConfig
from batchgen.schedule.arrays import starts
from batchgen.schedule.block_pool import FreeList
from batchgen.schedule.groups import SavedSequence, SequenceGroup
from batchgen.schedule.logprobs import LogprobStore
from batchgen.schedule.matchers import Matchers


class Sequences:
    """A sequence's sequence is its request's prompt, then `tokens[seq, :made[seq]]`."""

    def __init__(self, config: SchedulerConfig) -> None:
        def column(kind: type | np.dtype) -> np.ndarray:
            return np.zeros(config.max_seqs, kind)

        self.free = FreeList(range(config.max_seqs))
        self._config = config

        # Fixed while a sequence is open.
        self.group = np.full(config.max_seqs, None, object)
        self.leader = column(np.intp)  # the group's first sequence
        self.sample = column(np.intp)  # the sample's number, or the beam's place
        self.width = column(np.intp)  # of the beam search; 1 if there is none
        self.prompt_length = column(np.intp)
        self.limit = column(np.intp)  # most tokens to make; 0 for a sequence that is not open
        self.min_tokens = column(np.intp)
        self.earliest_end = column(np.intp)
        self.borrowed = column(np.float64)  # blocks of its first table that are on another sequence's account
        self.heeds_eos = column(bool)
        self.scoring = column(bool)  # all of its tokens are given, and lie ready in `tokens`
        self.is_long = column(bool)
        self.noise = column(np.int64)
        self.params = column(SAMPLING_PARAMS)

        # What a fork inherits.
        self.tokens = np.zeros((config.max_seqs, 64), np.int32)
        self.made = column(np.intp)
        self.computed = column(np.intp)  # positions in the cache, or on their way there in this step
        self.logprob = column(np.float64)
        self.score = column(np.float32)  # a beam's sum, in the precision that transformers uses
        self.is_greedy = column(bool)
        self.matchers = Matchers(config.max_seqs)
        self.logprobs = LogprobStore(config.max_seqs)

        self.decoding = column(bool)  # takes part in every step
        self.next_draft = column(np.intp)  # the tokens to make before guessing again
        self.origin = np.full(
            config.max_seqs, -1
        )  # if others drew from the same logits as it: whose those were

    def open(self, groups: list[SequenceGroup]) -> None:
        """Give each group a sequence for each of its samples, at the state that was saved for it.

        Hundreds of short rows may start in one step, so each column is written once for all of them.
        """
        counts = np.array([len(group.samples) for group in groups])
        at, owner = self.free.take(counts.sum()), np.arange(len(groups)).repeat(counts)
        self.group[at] = np.array(groups, object)[owner]
        self.leader[at] = at[starts(counts)][owner]
        self.sample[at] = samples = np.array([sample for group in groups for sample in group.samples])
        self.params[at] = np.array(
            [self._params(group.request.decoding) for group in groups], SAMPLING_PARAMS
        )[owner]
        (
            self.width[at],
            self.prompt_length[at],
            self.limit[at],
            self.min_tokens[at],
            self.earliest_end[at],
            self.heeds_eos[at],
            self.scoring[at],
            self.logprobs.wanted[at],
            self.is_long[at],
            first_sample,
            noise,
        ) = np.array([self._settings(group) for group in groups], np.int64)[owner].T
        self.noise[at] = noise + ((samples + first_sample) << 32)
        self.made[at] = self.computed[at] = self.next_draft[at] = self.logprob[at] = self.score[at] = 0
        self.is_greedy[at] = True

        for group, first in zip(groups, starts(counts).tolist(), strict=True):
            seqs, request = at[first : first + len(group.samples)], group.request
            group.seqs = seqs.tolist()
            if request.matcher is not None:
                starting = seqs[:0] if group.saved else seqs[:1] if group.is_beam else seqs
                self.matchers.open(seqs, request.matcher, starting)
            for saved in group.saved:
                self._restore(group.seq_of(saved.sample), saved)
            for sample, seq in zip(group.samples, group.seqs, strict=True) if request.given else ():
                self.write(seq, request.given[sample])
                self.limit[seq] = len(request.given[sample])

    def close(self, seqs: np.ndarray) -> None:
        self.decoding[seqs] = self.limit[seqs] = self.computed[seqs] = 0
        self.group[seqs] = None
        self.logprobs.close(seqs)
        self.matchers.close(seqs)
        self.origin[seqs] = -1
        self.free.give(seqs)

    def append(self, seqs: np.ndarray, tokens: np.ndarray) -> None:
        made = self.made[seqs]
        self._reserve(made.max(initial=0) + 1)
        self.tokens[seqs, made] = tokens
        self.made[seqs] = made + 1

    def write(self, seq: int, tokens: np.ndarray, start: int = 0) -> None:
        self._reserve(start + len(tokens))
        self.tokens[seq, start : start + len(tokens)] = tokens

    def copy(self, parents: np.ndarray, children: np.ndarray) -> None:
        """Give each child its parent's tokens."""
        longest = self.made[parents].max()
        self.tokens[children, :longest] = self.tokens[parents, :longest]
        self.made[children] = self.made[parents]
        self.computed[children] = self.computed[parents]

    def generated(self, seq: int) -> np.ndarray:
        return self.tokens[seq, : self.made[seq]]

    def entries(self, seq: int, last: np.ndarray | None = None) -> np.ndarray | None:
        """Return the log-probabilities of the sequence's generated tokens, if it keeps them."""
        if not self.logprobs.wanted[seq]:
            return None
        return self.logprobs.entries(seq, self.made[seq], self.params["top_logprobs"][seq], last)

    def sequence(self, seq: int) -> np.ndarray:
        prompt = self.group[seq].request.prompt
        return np.concatenate([prompt, self.generated(seq)]) if self.made[seq] else prompt

    def unfilled(self, seq: int) -> int:
        """Tokens to compute before it decodes: a prompt whole, a restored sequence's all but the last."""
        return int(self.prompt_length[seq] + max(self.made[seq] - 1, 0) - self.computed[seq])

    def save(self, seq: int, host_blocks: np.ndarray | None) -> SavedSequence:
        return SavedSequence(
            int(self.sample[seq]),
            self.generated(seq).copy(),
            self.logprob[seq],
            self.score[seq],
            self.is_greedy[seq],
            self.matchers.save(seq),
            self.entries(seq),
            host_blocks,
        )

    def _restore(self, seq: int, saved: SavedSequence) -> None:
        self.write(seq, saved.tokens)
        self.made[seq] = len(saved.tokens)
        self.logprob[seq], self.score[seq], self.is_greedy[seq] = (
            saved.logprob,
            saved.score,
            saved.is_greedy,
        )
        if saved.entries is not None:
            self.logprobs.restore(seq, saved.entries)
        self.matchers.restore(seq, saved.matcher)

    def _reserve(self, length: int) -> None:
        if length > self.tokens.shape[1]:
            self.tokens = np.pad(self.tokens, ((0, 0), (0, length)))

    def _settings(self, group: SequenceGroup) -> tuple[int, ...]:
        """Return what all sequences of a group have in common, in the order of the columns in `open`."""
        state, request, options = group.state, group.request, group.request.decoding
        return (
            options.beam,
            len(request.prompt),
            state.limit,
            min(options.min_tokens, state.limit),
            state.earliest_end,
            not (options.ignore_eos or request.given),
            bool(request.given),
            options.logprobs is not None,
            group.is_longer_than(self._config.short_length),
            request.first_sample,
            row_noise(request),
        )

    def _params(self, options: Decoding) -> tuple[float, ...]:
        # Enough candidates that a full set goes on, even if every beam's best tokens are all the EOS ids.
        candidates = max(2, 1 + len(self._config.eos)) * options.beam if options.beam > 1 else 0
        return (
            options.temperature,
            options.top_p,
            options.min_p,
            min(options.top_k, 2**31 - 1),
            options.repetition_penalty,
            options.presence_penalty,
            options.frequency_penalty,
            candidates,
            options.logprobs or 0,
        )


def row_noise(request: Request) -> int:
    """Hashed, so that neighbouring seeds and rows have nothing in common."""
    name = f"{request.decoding.seed} {request.row} {request.turn}".encode()
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little", signed=True)
