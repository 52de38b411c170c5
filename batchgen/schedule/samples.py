"""Appends a step's tokens to the sequences that are not beams: greedy, sampled and scoring ones."""

from typing import Literal

import numpy as np

from batchgen.core.records import SequenceOutput
from batchgen.core.step import StepResult
from batchgen.schedule.logprobs import entries_of, logprobs_of
from batchgen.schedule.running import NO_TOKEN, NOT_FINITE, Running
from batchgen.schedule.sequences import Sequences


def find_duplicates(seqs: Sequences, at: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sequences of `at` that have to be computed, the duplicates, and the original of each.

    Samples that drew the same token from the same logits are still equal, so only one of them is computed.
    """
    related = np.flatnonzero(seqs.forked_from[at] >= 0)
    if not len(related):
        return at, at[:0], at[:0]
    siblings = at[related]
    history = seqs.forked_from[siblings] << 32 | seqs.tokens[siblings, seqs.num_generated[siblings] - 1]
    _, first, kind = np.unique(history, return_index=True, return_inverse=True)
    originals = siblings[first[kind]]
    is_duplicate = originals != siblings
    return np.delete(at, related[is_duplicate]), siblings[is_duplicate], originals[is_duplicate]


def advance_samples(running: Running, at: np.ndarray, draws: np.ndarray, result: StepResult) -> None:
    """Give sequence `at[i]` the token of draw `draws[i]`, and free the sequences that end with it."""
    seqs = running.seqs
    tokens, logprobs, length = result.tokens[draws], result.logprobs[draws], seqs.num_generated[at]
    scoring = np.flatnonzero(seqs.scoring[at])
    if len(scoring):
        expected = seqs.tokens[at[scoring], length[scoring]]
        seqs.is_greedy[at[scoring]] &= tokens[scoring] == expected
        tokens[scoring] = expected
    seqs.append(at, tokens)
    seqs.logprob[at] += logprobs

    failed = np.isnan(logprobs) | result.stuck[draws]
    by_eos = running.is_end(at, tokens)
    by_matcher = np.zeros(len(at), bool)
    if len(matched := np.flatnonzero(seqs.matchers.active[at] & ~by_eos & ~failed)):
        by_matcher[matched] = seqs.matchers.push(at[matched], tokens[matched])
    if len(kept := np.flatnonzero(seqs.logprobs.wanted[at])):
        seqs.logprobs.append(at[kept], length[kept], entries_of(result, draws[kept], logprobs[kept]))

    may_stop = length >= seqs.earliest_end[at]
    running.lengths.observe(length[may_stop], (by_eos | by_matcher)[may_stop])

    ended = np.flatnonzero(failed | by_eos | by_matcher | (length + 1 >= seqs.max_tokens[at]))
    for place, seq in zip(ended.tolist(), at[ended].tolist(), strict=True):
        state = seqs.group[seq].state
        if failed[place]:
            state.error = NOT_FINITE if np.isnan(logprobs[place]) else NO_TOKEN
        else:
            _finish(running, seq, "eos" if by_eos[place] else "matcher" if by_matcher[place] else "length")
        running.finish(state)
    if len(ended):
        running.free(at[ended])


def _finish(running: Running, seq: int, ended_by: Literal["eos", "matcher", "length"]) -> None:
    """Record a sequence's output with its request."""
    seqs = running.seqs
    state = seqs.group[seq].state
    state.sequences[int(seqs.sample[seq])] = SequenceOutput(
        seqs.generated(seq).tolist(),
        float(seqs.logprob[seq]),
        ended_by,
        details=None if (entries := seqs.entries(seq)) is None else logprobs_of(entries),
        is_greedy=bool(seqs.is_greedy[seq]) if seqs.scoring[seq] else None,
    )
    if state.request.continued:
        running.cache_blocks(seq)
