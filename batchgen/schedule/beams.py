"""Beam search on forked blocks, by the rules of transformers' `generate`, for all sets of one width at once.

Of a set's best candidates, those that end become hypotheses if they rank among the first `width`, and the
best `width` that do not end are the next beams. A hypothesis scores its sum / length ** length_penalty.
"""

import bisect
from dataclasses import dataclass

import numpy as np

from batchgen.records import Sequence
from batchgen.schedule.groups import Group
from batchgen.schedule.logprobs import entries_of, logprobs_of
from batchgen.schedule.running import NO_TOKEN, NOT_FINITE, Running
from batchgen.step import StepResult


@dataclass(frozen=True)
class Candidates:
    """Each set's best continuations, best first. All are [sets, candidates]."""

    parent: np.ndarray  # a lane
    draw: np.ndarray
    token: np.ndarray
    logprob: np.ndarray  # of that token
    total: np.ndarray  # the parent's score plus the token's; -inf where there is no candidate


def advance_beams(running: Running, at: np.ndarray, draws: np.ndarray, result: StepResult) -> None:
    """`at` has all the live beams of some sets of one width, and `draws` their draws."""
    lanes, width = running.lanes, int(running.lanes.width[at[0]])
    leaders, first, set_of = np.unique(lanes.leader[at], return_index=True, return_inverse=True)
    groups: list[Group] = lanes.group[leaders].tolist()
    members = np.array([group.lanes for group in groups])  # [sets, width]
    age = lanes.made[at[first]]
    best = _best_candidates(running, members, set_of, at, draws, result)

    exists = best.total > -np.inf
    by_eos = running.is_eos(best.token) & lanes.heeds_eos[leaders, None]
    asked = exists & ~by_eos & lanes.watchers.watched[leaders, None]
    by_watcher, watchers = lanes.watchers.branch(best.parent, best.token, asked, width)
    at_limit = age + 1 >= lanes.limit[leaders]
    ends = by_eos | by_watcher | at_limit[:, None]
    for index, rank in np.argwhere((exists & ends)[:, :width]).tolist():
        _add_hypothesis(running, groups[index], best, (index, rank), by_eos, by_watcher, result)

    goes_on = exists & ~ends
    goes_on &= goes_on.cumsum(1) <= width
    best_live = np.where(goes_on, best.total, -np.inf).max(1).tolist()
    done = ~goes_on.any(1)
    for index, group in enumerate(groups):
        if len(group.hypotheses) == width and _cannot_improve(group, best_live[index], age[index] + 1):
            done[index] = True
    for index in np.unique(set_of[np.isnan(result.logprobs[draws])]):
        groups[index].ticket.error, done[index] = NOT_FINITE, True
    may_stop = age >= lanes.earliest_end[leaders]
    running.lengths.observe(age[may_stop], (done & ~at_limit)[may_stop])

    goes_on[done] = False
    _move_on(running, members, goes_on, best, watchers, result)
    for index in np.flatnonzero(done).tolist():
        _finish(running, groups[index])
    if done.any():
        running.release(members[done].ravel())


def _best_candidates(
    running: Running,
    members: np.ndarray,
    set_of: np.ndarray,
    at: np.ndarray,
    draws: np.ndarray,
    result: StepResult,
) -> Candidates:
    lanes, ranking = running.lanes, result.candidates
    assert ranking is not None
    wanted = int(lanes.rule["candidates"][at[0]])
    scores = ranking.scores[draws, :wanted]
    each, place = scores.shape[1], lanes.sample[at]  # fewer than wanted, if the vocabulary is smaller
    totals = np.full((*members.shape, each), -np.inf, np.float32)
    totals[set_of, place] = np.where(np.isnan(scores), -np.inf, lanes.score[at, None] + scores)
    totals = totals.reshape(len(members), -1)
    draw_of = np.zeros(members.shape, np.intp)
    draw_of[set_of, place] = draws

    rows, kept = np.arange(len(members))[:, None], min(wanted, totals.shape[1])
    chosen = np.sort(np.argpartition(-totals, kept - 1)[:, :kept])
    chosen = chosen[rows, np.argsort(-totals[rows, chosen], kind="stable")]
    beam, rank = np.divmod(chosen, each)
    draw = draw_of[rows, beam]
    return Candidates(
        members[rows, beam],
        draw,
        ranking.tokens[draw, rank],
        ranking.logprobs[draw, rank],
        totals[rows, chosen],
    )


def _add_hypothesis(
    running: Running,
    group: Group,
    best: Candidates,
    at: tuple[int, int],
    by_eos: np.ndarray,
    by_watcher: np.ndarray,
    result: StepResult,
) -> None:
    lanes, options, parent = running.lanes, group.request.decoding, best.parent[at]
    tokens = [*lanes.generated(parent).tolist(), int(best.token[at])]
    entries = None
    if lanes.logprobs.wanted[parent]:
        entries = lanes.entries(parent, entries_of(result, best.draw[at][None], best.logprob[at]))
    hypothesis = Sequence(
        tokens,
        float(lanes.logprob[parent] + best.logprob[at]),
        "eos" if by_eos[at] else "watcher" if by_watcher[at] else "length",
        score=float(best.total[at]) / len(tokens) ** options.length_penalty,
        details=None if entries is None else logprobs_of(entries),
    )
    bisect.insort(group.hypotheses, hypothesis, key=lambda each: -(each.score or 0))
    del group.hypotheses[options.beam :]


def _cannot_improve(group: Group, best_live: float, length: int) -> bool:
    """Whether a search that has a full set of hypotheses is over."""
    options = group.request.decoding
    if options.early_stopping == "true":
        return True
    if options.early_stopping == "never" and options.length_penalty > 0:
        length = group.ticket.limit
    return best_live / float(length) ** options.length_penalty <= (group.hypotheses[-1].score or 0)


def _move_on(
    running: Running,
    members: np.ndarray,
    goes_on: np.ndarray,
    best: Candidates,
    watchers: np.ndarray,
    result: StepResult,
) -> None:
    """A parent's best child keeps its lane. The others take those of the beams that died."""
    lanes, tables = running.lanes, running.tables
    chosen = np.nonzero(goes_on)
    parents = best.parent[chosen]
    eldest = np.zeros(len(parents), bool)
    eldest[np.unique(parents, return_index=True)[1]] = True

    vacant = np.ones(members.shape, bool)
    vacant[chosen[0], lanes.sample[parents]] = False
    refilled = vacant & (vacant.cumsum(1) <= np.bincount(chosen[0][~eldest], minlength=len(members))[:, None])
    targets = parents.copy()
    targets[~eldest] = members[refilled]

    if not eldest.all():
        tables.fork(parents[~eldest], targets[~eldest])
        lanes.copy(parents[~eldest], targets[~eldest])
    if len(kept := np.flatnonzero(lanes.logprobs.wanted[parents])):
        forked = kept[~eldest[kept]]
        lanes.logprobs.fork(parents[forked], targets[forked])
        entries = entries_of(result, best.draw[chosen][kept], best.logprob[chosen][kept])
        lanes.logprobs.append(targets[kept], lanes.made[targets[kept]], entries)
    lanes.append(targets, best.token[chosen])
    lanes.logprob[targets] = lanes.logprob[parents] + best.logprob[chosen]
    lanes.score[targets] = best.total[chosen]
    lanes.watchers.adopt(targets, watchers[chosen])
    lanes.decoding[targets] = True

    dead = members[vacant & ~refilled]
    tables.clear(dead)
    lanes.decoding[dead] = lanes.computed[dead] = 0


def _finish(running: Running, group: Group) -> None:
    ticket = group.ticket
    ticket.sequences = dict(enumerate(group.hypotheses[: ticket.request.decoding.n]))
    if not ticket.sequences:
        ticket.error = ticket.error or NO_TOKEN
    running.settle(ticket, len(group.samples))
