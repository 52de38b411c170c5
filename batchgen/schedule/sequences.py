"""The running sequences, as NumPy columns. A step has thousands, which is too many for an object each."""

import hashlib
from functools import reduce

import numpy as np

from batchgen.core.records import Request
from batchgen.core.step import SAMPLING_PARAMS, SchedulerConfig
from batchgen.schedule.arrays import starts
from batchgen.schedule.block_pool import FreeList
from batchgen.schedule.groups import SavedSequence, SequenceGroup, SwappedSequence
from batchgen.schedule.logprobs import LogprobStore
from batchgen.schedule.matchers import Matchers
from batchgen.schedule.token_rules import RuleSets


class Sequences:
    """A table with one row for each running sequence. A sequence's id, `seq`, is the number of its row.

    Its tokens are its request's prompt, and then `tokens[seq, :num_generated[seq]]`.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        def column(kind: type | np.dtype) -> np.ndarray:
            return np.zeros(config.max_seqs, kind)

        self.free = FreeList(range(config.max_seqs))
        self._config = config

        # These are fixed while a sequence is open.
        self.group = np.full(config.max_seqs, None, object)
        self.leader = column(np.intp)  # the first sequence of its group
        self.sample = column(np.intp)  # the number of the sample, or of the beam
        self.beam_width = column(np.intp)  # 1 without beam search
        self.prompt_length = column(np.intp)
        self.max_tokens = column(np.intp)  # 0 for a row that is not open
        self.min_tokens = column(np.intp)
        self.earliest_end = column(np.intp)  # see `RequestState.earliest_end`
        self.shared_blocks = column(np.float64)  # its first blocks that the forecast counts for another one
        self.stops_at_eos = column(bool)
        self.scoring = column(bool)  # it scores a continuation, which is already in `tokens`
        self.is_long = column(bool)  # it is past LongRoPE's threshold
        self.noise = column(np.int64)  # the seed of its first draw; each later one adds 1
        self.params = column(SAMPLING_PARAMS)
        self.rules = RuleSets(config.max_seqs)

        # A forked beam inherits these from its parent.
        self.tokens = np.zeros((config.max_seqs, 64), np.int32)
        self.num_generated = column(np.intp)
        self.num_computed = column(np.intp)  # the tokens that are in the KV cache or in a scheduled step
        self.logprob = column(np.float64)  # the sum over its generated tokens
        self.score = column(np.float32)  # a beam's sum of scores, in the precision that transformers uses
        self.is_greedy = column(bool)  # each scored token so far was the likeliest
        self.matchers = Matchers(config.max_seqs)
        self.logprobs = LogprobStore(config.max_seqs)

        self.decoding = column(bool)  # its prefill is done, so it takes part in every step
        self.next_draft = column(np.intp)  # the `num_generated` from which to look for a draft again
        # For the samples that drew their last token from the same logits, this is the sequence that computed
        # those logits. It is -1 for all others.
        self.forked_from = np.full(config.max_seqs, -1)

    def open(self, groups: list[SequenceGroup]) -> None:
        """Give each group a sequence for each of its samples, and restore those that were preempted.

        Hundreds of short rows may start in one step, so each column is written once for all of them.
        """
        counts = np.array([len(group.samples) for group in groups])
        at, owner = self.free.take(counts.sum()), np.arange(len(groups)).repeat(counts)
        self.group[at] = np.array(groups, object)[owner]
        self.leader[at] = at[starts(counts)][owner]
        self.sample[at] = samples = np.array([sample for group in groups for sample in group.samples])
        self.params[at] = np.array([self._params(group.request) for group in groups], SAMPLING_PARAMS)[owner]
        self.rules.open(at, [group.request.token_rules for group in groups], owner)
        (
            self.beam_width[at],
            self.prompt_length[at],
            self.max_tokens[at],
            self.min_tokens[at],
            self.earliest_end[at],
            self.stops_at_eos[at],
            self.scoring[at],
            self.logprobs.wanted[at],
            self.is_long[at],
            first_sample,
            noise,
        ) = np.array([self._settings(group) for group in groups], np.int64)[owner].T
        self.noise[at] = noise + ((samples + first_sample) << 32)
        self.num_generated[at] = self.num_computed[at] = self.next_draft[at] = self.logprob[at] = self.score[
            at
        ] = 0
        self.is_greedy[at] = True

        for group, first in zip(groups, starts(counts).tolist(), strict=True):
            seqs, request = at[first : first + len(group.samples)], group.request
            group.seqs = seqs.tolist()
            if request.matcher is not None:
                starting = seqs[:0] if group.saved else seqs[:1] if group.is_beam else seqs
                self.matchers.open(seqs, request.matcher, starting)
            for saved in group.saved:
                self._restore(group.seq_of(saved.sample), saved)
            for sample, seq in zip(group.samples, group.seqs, strict=True) if request.continuations else ():
                self.write(seq, request.continuations[sample])
                self.max_tokens[seq] = len(request.continuations[sample])

    def close(self, seqs: np.ndarray) -> None:
        self.decoding[seqs] = self.max_tokens[seqs] = self.num_computed[seqs] = 0
        self.group[seqs] = None
        self.logprobs.close(seqs)
        self.matchers.close(seqs)
        self.rules.close(seqs)
        self.forked_from[seqs] = -1
        self.free.give(seqs)

    def append(self, seqs: np.ndarray, tokens: np.ndarray) -> None:
        """Give each sequence one more token."""
        count = self.num_generated[seqs]
        self._reserve(count.max(initial=0) + 1)
        self.tokens[seqs, count] = tokens
        self.num_generated[seqs] = count + 1

    def write(self, seq: int, tokens: np.ndarray, start: int = 0) -> None:
        """Store tokens from index `start` on, without counting them as generated."""
        self._reserve(start + len(tokens))
        self.tokens[seq, start : start + len(tokens)] = tokens

    def copy(self, parents: np.ndarray, children: np.ndarray) -> None:
        """Give each child its parent's tokens."""
        longest = self.num_generated[parents].max()
        self.tokens[children, :longest] = self.tokens[parents, :longest]
        self.num_generated[children] = self.num_generated[parents]
        self.num_computed[children] = self.num_computed[parents]

    def generated(self, seq: int) -> np.ndarray:
        return self.tokens[seq, : self.num_generated[seq]]

    def entries(self, seq: int, last: np.ndarray | None = None) -> np.ndarray | None:
        """Return the log-probabilities of the sequence's generated tokens, if it keeps them."""
        if not self.logprobs.wanted[seq]:
            return None
        return self.logprobs.entries(seq, self.num_generated[seq], self.params["top_logprobs"][seq], last)

    def all_tokens(self, seq: int) -> np.ndarray:
        """Return the sequence's prompt and its generated tokens."""
        prompt = self.group[seq].request.prompt
        return np.concatenate([prompt, self.generated(seq)]) if self.num_generated[seq] else prompt

    def num_to_prefill(self, seq: int) -> int:
        """Return how many tokens the sequence has to compute before it can decode.

        That is the rest of its prompt, and after a preemption also its generated tokens but the last.
        """
        return int(self.prompt_length[seq] + max(self.num_generated[seq] - 1, 0) - self.num_computed[seq])

    def save(self, seq: int, swapped: SwappedSequence | None) -> SavedSequence:
        """Return what a preempted sequence needs to go on."""
        return SavedSequence(
            int(self.sample[seq]),
            self.generated(seq).copy(),
            self.logprob[seq],
            self.score[seq],
            self.is_greedy[seq],
            self.matchers.save(seq),
            self.entries(seq),
            swapped,
        )

    def _restore(self, seq: int, saved: SavedSequence) -> None:
        self.write(seq, saved.tokens)
        self.num_generated[seq] = len(saved.tokens)
        self.logprob[seq], self.score[seq], self.is_greedy[seq] = (
            saved.logprob,
            saved.score,
            saved.is_greedy,
        )
        if saved.entries is not None:
            self.logprobs.restore(seq, saved.entries)
        matcher, first = saved.matcher, self.group[seq].request.matcher
        if matcher is None and first is not None:
            matcher = reduce(lambda state, token: state.after(token), saved.tokens.tolist(), first)
        self.matchers.restore(seq, matcher)

    def _reserve(self, length: int) -> None:
        if length > self.tokens.shape[1]:
            self.tokens = np.pad(self.tokens, ((0, 0), (0, length)))

    def _settings(self, group: SequenceGroup) -> tuple[int, ...]:
        """Return what all sequences of a group have in common, in the order of the columns in `open`."""
        state, request, options = group.state, group.request, group.request.decoding
        return (
            options.beam,
            len(request.prompt),
            state.max_tokens,
            min(options.min_tokens, state.max_tokens),
            state.earliest_end,
            not (options.ignore_eos or request.continuations),
            bool(request.continuations),
            options.logprobs is not None,
            group.is_longer_than(self._config.short_length),
            request.first_sample,
            row_noise(request),
        )

    def _params(self, request: Request) -> tuple[float, ...]:
        options, rules, candidates = request.decoding, request.token_rules, 0
        if options.beam > 1:
            # With this many candidates, enough beams go on even if every beam's best tokens end it.
            endings = {*self._config.eos, *(rules.stop_tokens.tolist() if rules else ())}
            candidates = max(2, 1 + len(endings)) * options.beam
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
    """Return the seed of a request's draws. It is a hash, so neighbouring seeds and rows are unrelated."""
    name = f"{request.decoding.seed} {request.row} {request.turn}".encode()
    return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little", signed=True)
