"""Gives greedy, sampled and scoring lanes their next token."""

from typing import Literal

import numpy as np

from batchgen.core.records import Sequence
from batchgen.core.step import StepResult
from batchgen.schedule.logprobs import entries_of, logprobs_of
from batchgen.schedule.running import NO_TOKEN, NOT_FINITE, Running
from batchgen.schedule.sequences import Lanes


def find_twins(lanes: Lanes, at: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Samples that drew the same token from the same logits are still one sequence, to be computed once.

    Returns the lanes that compute, those that need not, and the lane that computes for each of the latter.
    """
    related = np.flatnonzero(lanes.origin[at] >= 0)
    if not len(related):
        return at, at[:0], at[:0]
    kin = at[related]
    history = lanes.origin[kin] << 32 | lanes.tokens[kin, lanes.made[kin] - 1]
    _, first, kind = np.unique(history, return_index=True, return_inverse=True)
    eldest = kin[first[kind]]
    is_twin = eldest != kin
    return np.delete(at, related[is_twin]), kin[is_twin], eldest[is_twin]


def advance_samples(running: Running, at: np.ndarray, draws: np.ndarray, result: StepResult) -> None:
    """Lane `at[i]` takes the token of draw `draws[i]`. Those that end with it are freed."""
    lanes = running.lanes
    tokens, logprobs, age = result.tokens[draws], result.logprobs[draws], lanes.made[at]
    scoring = np.flatnonzero(lanes.scoring[at])
    if len(scoring):
        given = lanes.tokens[at[scoring], age[scoring]]
        lanes.is_greedy[at[scoring]] &= tokens[scoring] == given
        tokens[scoring] = given
    lanes.append(at, tokens)
    lanes.logprob[at] += logprobs

    failed = np.isnan(logprobs) | result.stuck[draws]
    by_eos = running.is_eos(tokens) & lanes.heeds_eos[at]
    by_watcher = np.zeros(len(at), bool)
    if len(watched := np.flatnonzero(lanes.watchers.watched[at] & ~by_eos & ~failed)):
        by_watcher[watched] = lanes.watchers.push(at[watched], tokens[watched])
    if len(kept := np.flatnonzero(lanes.logprobs.wanted[at])):
        lanes.logprobs.append(at[kept], age[kept], entries_of(result, draws[kept], logprobs[kept]))

    may_stop = age >= lanes.earliest_end[at]
    running.lengths.observe(age[may_stop], (by_eos | by_watcher)[may_stop])

    ended = np.flatnonzero(failed | by_eos | by_watcher | (age + 1 >= lanes.limit[at]))
    for place, lane in zip(ended.tolist(), at[ended].tolist(), strict=True):
        ticket = lanes.group[lane].ticket
        if failed[place]:
            ticket.error = NOT_FINITE if np.isnan(logprobs[place]) else NO_TOKEN
        else:
            _finish(running, lane, "eos" if by_eos[place] else "watcher" if by_watcher[place] else "length")
        running.settle(ticket)
    if len(ended):
        running.release(at[ended])


def _finish(running: Running, lane: int, ended_by: Literal["eos", "watcher", "length"]) -> None:
    lanes = running.lanes
    ticket = lanes.group[lane].ticket
    ticket.sequences[int(lanes.sample[lane])] = Sequence(
        lanes.generated(lane).tolist(),
        float(lanes.logprob[lane]),
        ended_by,
        details=None if (entries := lanes.entries(lane)) is None else logprobs_of(entries),
        is_greedy=bool(lanes.is_greedy[lane]) if lanes.scoring[lane] else None,
    )
    if ticket.request.continued:
        running.keep_for_later(lane)
