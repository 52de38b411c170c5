"""Beam search on forked block tables, by the rules of transformers' `generate`.

A beam set is the `width` sequences of one search, where `width` is transformers' `num_beams`. Its first
sequence, the leader, stands for the set in look-ups. All sets of one width are handled at once.

A candidate is a beam with one more token, and each step ranks a set's candidates by score. A candidate that
ends becomes a hypothesis if it is among the best `width`. The best `width` that do not end are the next
beams. The score of a hypothesis is the sum of its tokens' scores, divided by length ** length_penalty.

A step has two halves. `select_beams` does only what the next forward pass depends on, since the device waits
for it. `advance_beams` does the rest, and can run once that pass has been launched.
"""

import bisect
from dataclasses import dataclass

import numpy as np

from batchgen.core.records import SequenceOutput
from batchgen.core.step import StepResult
from batchgen.schedule.arrays import falling_order
from batchgen.schedule.groups import SequenceGroup
from batchgen.schedule.in_flight import InFlightStep
from batchgen.schedule.logprobs import entries_of, logprobs_of
from batchgen.schedule.running import NO_TOKEN, NOT_FINITE, Running
from batchgen.schedule.sequences import Sequences


@dataclass(frozen=True)
class BeamSets:
    """The beam searches of one width that draw in a step. Both arrays are [sets, width]."""

    seqs: np.ndarray
    draws: np.ndarray  # -1 for a sequence that holds no beam, as in a search's first step


@dataclass(frozen=True)
class Selection:
    """The outcome of one step for some beam sets."""

    sets: BeamSets
    # Each set's best candidates, best first. These are [sets, candidates].
    beam: np.ndarray  # the place in its set of the beam that it continues
    choice: np.ndarray  # its index in the step's flattened `candidates`
    token: np.ndarray
    total: np.ndarray  # the beam's score plus the token's; -inf where there is no candidate
    by_eos: np.ndarray  # it ends with an EOS or a stop token
    by_matcher: np.ndarray  # it ends at a stop string, or at the end of its constraint
    matchers: np.ndarray  # the state of its matcher
    # The next beams. These are [beams].
    chosen: np.ndarray  # its index in the flattened arrays above
    parents: np.ndarray  # the sequence that it continues
    targets: np.ndarray  # the sequence that will hold it, which differs from its parent after a fork


def beam_sets(seqs: Sequences, in_flight: InFlightStep) -> list[BeamSets]:
    """Return the beam searches that have draws in a step, gathered by width and number of candidates."""
    draws = np.flatnonzero((in_flight.offset == 0) & (seqs.beam_width[in_flight.seq] > 1))
    if not len(draws):
        return []
    leaders, draw_of = (
        np.unique(seqs.leader[in_flight.seq[draws]]),
        in_flight.next_draws(len(seqs.beam_width)),
    )
    found, kinds = [], seqs.beam_width[leaders] << 32 | seqs.params["candidates"][leaders]
    for kind in np.unique(kinds):
        members = np.array([group.seqs for group in seqs.group[leaders[kinds == kind]]])
        found.append(BeamSets(members, draw_of[members]))
    return found


def select_beams(running: Running, sets: BeamSets, result: StepResult) -> Selection:
    """Choose the next beams.

    A beam's best child goes on in the beam's own sequence, which needs no fork. Its other children take the
    sequences of beams that have no child.
    """
    seqs, members = running.seqs, sets.seqs
    leaders, width = members[:, 0], members.shape[1]
    beam, choice, total = _best_candidates(seqs, sets, result)
    assert result.candidates is not None
    token, offsets = result.candidates.tokens.take(choice), np.arange(0, members.size, width)[:, None]

    by_eos = running.is_end(leaders[:, None], token)
    goes_on = (total > -np.inf) & ~by_eos
    asked = goes_on & seqs.matchers.active[leaders, None]
    by_matcher, matchers = seqs.matchers.branch(members.take(offsets + beam), token, asked, width)
    goes_on &= ~by_matcher & (_length(seqs, sets) + 1 < seqs.max_tokens[leaders])[:, None]
    chosen = np.flatnonzero(goes_on & (goes_on.cumsum(1) <= width))

    # `origins` has the beam that each chosen candidate continues, as an index into the flattened `members`.
    origins, best_child = (offsets + beam).take(chosen), np.full(members.size, total.size)
    np.minimum.at(best_child, origins, chosen)
    is_forked, is_vacant = best_child[origins] != chosen, (best_child == total.size).reshape(members.shape)
    forks = np.bincount(origins[is_forked] // width, minlength=len(members))
    parents = members.take(origins)
    targets = parents.copy()
    targets[is_forked] = members[is_vacant & (is_vacant.cumsum(1) <= forks[:, None])]
    return Selection(sets, beam, choice, token, total, by_eos, by_matcher, matchers, chosen, parents, targets)


def _length(seqs: Sequences, sets: BeamSets) -> np.ndarray:
    """Return how many tokens each set has generated. A sequence that holds no beam may have fewer."""
    return seqs.num_generated[sets.seqs].max(1)


def _best_candidates(seqs: Sequences, sets: BeamSets, result: StepResult) -> tuple[np.ndarray, ...]:
    """Return each set's best candidates, as the `beam`, `choice` and `total` of a Selection."""
    assert result.candidates is not None
    wanted, scores = int(seqs.params["candidates"][sets.seqs[0, 0]]), result.candidates.scores
    each = min(wanted, scores.shape[1])  # fewer than wanted, if the vocabulary is smaller
    so_far = np.where(sets.draws >= 0, seqs.score[sets.seqs], np.float32(-np.inf))
    totals = so_far[:, :, None] + scores[:, :each].take(sets.draws, axis=0)
    totals = np.fmax(totals, -np.inf).reshape(len(totals), -1)  # `fmax` turns NaN into -inf

    best = falling_order(totals)[:, :wanted]
    rows, beam = np.arange(len(totals))[:, None], best // each
    draw = sets.draws.take(rows * sets.draws.shape[1] + beam).clip(min=0)
    return beam, draw * scores.shape[1] + best - beam * each, totals.take(rows * totals.shape[1] + best)


def advance_beams(running: Running, selection: Selection, result: StepResult) -> None:
    """Record the hypotheses, give the next beams their tokens, and end the searches that are over.

    The caller has forked the block tables.
    """
    seqs, sets, total = running.seqs, selection.sets, selection.total
    leaders, width = sets.seqs[:, 0], sets.seqs.shape[1]
    groups: list[SequenceGroup] = seqs.group[leaders].tolist()
    length = _length(seqs, sets)
    at_limit = length + 1 >= seqs.max_tokens[leaders]
    ends = selection.by_eos | selection.by_matcher | at_limit[:, None]
    for index, rank in np.argwhere(((total > -np.inf) & ends)[:, :width]).tolist():
        _add_hypothesis(seqs, groups[index], selection, (index, rank), result)

    best_live = np.full(len(groups), -np.inf)
    np.maximum.at(best_live, selection.chosen // total.shape[1], total.take(selection.chosen).astype(float))
    done = best_live == -np.inf
    for index, group in enumerate(groups):
        if len(group.hypotheses) == width and _cannot_improve(group, best_live[index], length[index] + 1):
            done[index] = True
    not_finite = np.isnan(result.logprobs[sets.draws]) & (sets.draws >= 0)
    for index in np.flatnonzero(not_finite.any(1)).tolist():
        groups[index].state.error, done[index] = NOT_FINITE, True
    may_stop = length >= seqs.earliest_end[leaders]
    running.lengths.observe(length[may_stop], (done & ~at_limit)[may_stop])

    _extend_beams(running, selection, result)
    for index in np.flatnonzero(done).tolist():
        _finish(running, groups[index])
    if done.any():
        running.free(sets.seqs[done].ravel())


def _add_hypothesis(
    seqs: Sequences, group: SequenceGroup, selection: Selection, at: tuple[int, int], result: StepResult
) -> None:
    """Add a candidate that ends to its search's hypotheses, of which the best `width` are kept."""
    assert result.candidates is not None
    options, origin = group.request.decoding, (at[0], selection.beam[at])
    parent, logprob = selection.sets.seqs[origin], result.candidates.logprobs.flat[selection.choice[at]]
    tokens, entries = [*seqs.generated(parent).tolist(), int(selection.token[at])], None
    if seqs.logprobs.wanted[parent]:
        entries = seqs.entries(parent, entries_of(result, selection.sets.draws[origin][None], logprob))
    hypothesis = SequenceOutput(
        tokens,
        float(seqs.logprob[parent] + logprob),
        "eos" if selection.by_eos[at] else "matcher" if selection.by_matcher[at] else "length",
        score=float(selection.total[at]) / len(tokens) ** options.length_penalty,
        details=None if entries is None else logprobs_of(entries),
    )
    bisect.insort(group.hypotheses, hypothesis, key=lambda each: -(each.score or 0))
    del group.hypotheses[options.beam :]


def _cannot_improve(group: SequenceGroup, best_live: float, length: int) -> bool:
    """Return whether a search that has `width` hypotheses is over, by the rule of `early_stopping`."""
    options = group.request.decoding
    if options.early_stopping == "true":
        return True
    if options.early_stopping == "never" and options.length_penalty > 0:
        length = group.state.max_tokens
    return best_live / float(length) ** options.length_penalty <= (group.hypotheses[-1].score or 0)


def _extend_beams(running: Running, selection: Selection, result: StepResult) -> None:
    """Give each next beam its parent's tokens and one more, and free the blocks of the dead beams."""
    assert result.candidates is not None
    seqs, members = running.seqs, selection.sets.seqs
    chosen, parents, targets = selection.chosen, selection.parents, selection.targets
    choice, is_forked = selection.choice.take(chosen), parents != targets
    logprobs = result.candidates.logprobs.take(choice)
    if is_forked.any():
        seqs.copy(parents[is_forked], targets[is_forked])
    if len(kept := np.flatnonzero(seqs.logprobs.wanted[parents])):
        forked, draws = kept[is_forked[kept]], choice[kept] // result.candidates.tokens.shape[1]
        seqs.logprobs.fork(parents[forked], targets[forked])
        entries = entries_of(result, draws, logprobs[kept])
        seqs.logprobs.append(targets[kept], seqs.num_generated[targets[kept]], entries)
    seqs.append(targets, selection.token.take(chosen))
    seqs.logprob[targets] = seqs.logprob[parents] + logprobs
    seqs.score[targets] = selection.total.take(chosen)
    seqs.matchers.adopt(targets, selection.matchers.take(chosen))

    seqs.decoding[members] = False
    seqs.decoding[targets] = True
    if len(dead := members[~seqs.decoding[members]]):
        running.cache.free(dead)
        seqs.num_computed[dead] = 0


def _finish(running: Running, group: SequenceGroup) -> None:
    """End a search, and make its best `n` hypotheses the request's output."""
    state = group.state
    state.sequences = dict(enumerate(group.hypotheses[: state.request.decoding.n]))
    if not state.sequences:
        state.error = state.error or NO_TOKEN
    running.finish(state, len(group.samples))
