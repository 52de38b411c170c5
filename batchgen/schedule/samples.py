"""Gives greedy, sampled and scoring sequences their next token."""

from typing import Literal

import numpy as np

from batchgen.core.records import SequenceOutput
from batchgen.core.step import StepResult
from batchgen.schedule.logprobs import entries_of, logprobs_of
from batchgen.schedule.running import NO_TOKEN, NOT_FINITE, Running
from batchgen.schedule.sequences import Sequences


def find_duplicates(seqs: Sequences, at: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Samples that drew the same token from the same logits are still one sequence, to be computed once.

    Returns the sequences that compute, those that need not, and the sequence that computes for each of the latter.
    """
    related = np.flatnonzero(seqs.origin[at] >= 0)
    if not len(related):
        return at, at[:0], at[:0]
    kin = at[related]
    history = seqs.origin[kin] << 32 | seqs.tokens[kin, seqs.made[kin] - 1]
    _, first, kind = np.unique(history, return_index=True, return_inverse=True)
    eldest = kin[first[kind]]
    is_duplicate = eldest != kin
    return np.delete(at, related[is_duplicate]), kin[is_duplicate], eldest[is_duplicate]


def advance_samples(running: Running, at: np.ndarray, draws: np.ndarray, result: StepResult) -> None:
    """Sequence `at[i]` takes the token of draw `draws[i]`. Those that end with it are freed."""
    seqs = running.seqs
    tokens, logprobs, age = result.tokens[draws], result.logprobs[draws], seqs.made[at]
    scoring = np.flatnonzero(seqs.scoring[at])
    if len(scoring):
        given = seqs.tokens[at[scoring], age[scoring]]
        seqs.is_greedy[at[scoring]] &= tokens[scoring] == given
        tokens[scoring] = given
    seqs.append(at, tokens)
    seqs.logprob[at] += logprobs

    failed = np.isnan(logprobs) | result.stuck[draws]
    by_eos = running.is_eos(tokens) & seqs.heeds_eos[at]
    by_matcher = np.zeros(len(at), bool)
    if len(watched := np.flatnonzero(seqs.matchers.watched[at] & ~by_eos & ~failed)):
        by_matcher[watched] = seqs.matchers.push(at[watched], tokens[watched])
    if len(kept := np.flatnonzero(seqs.logprobs.wanted[at])):
        seqs.logprobs.append(at[kept], age[kept], entries_of(result, draws[kept], logprobs[kept]))

    may_stop = age >= seqs.earliest_end[at]
    running.lengths.observe(age[may_stop], (by_eos | by_matcher)[may_stop])

    ended = np.flatnonzero(failed | by_eos | by_matcher | (age + 1 >= seqs.limit[at]))
    for place, seq in zip(ended.tolist(), at[ended].tolist(), strict=True):
        state = seqs.group[seq].state
        if failed[place]:
            state.error = NOT_FINITE if np.isnan(logprobs[place]) else NO_TOKEN
        else:
            _finish(running, seq, "eos" if by_eos[place] else "matcher" if by_matcher[place] else "length")
        running.settle(state)
    if len(ended):
        running.release(at[ended])


def _finish(running: Running, seq: int, ended_by: Literal["eos", "matcher", "length"]) -> None:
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
        running.keep_for_later(seq)
