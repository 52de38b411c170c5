"""Takes the tokens of unfinished requests out of the scheduler, and lets a request go on from such tokens.

A sample that has some of its tokens is admitted as if it had been preempted: the tokens are recomputed, and
its noise goes by position, so it goes on as it would have. A beam search always starts again.
"""

from collections.abc import Iterable

import numpy as np

from batchgen.core.records import Logprobs, PartialCompletion, Request, SequenceOutput
from batchgen.schedule.groups import RequestState, SavedSequence, SequenceGroup
from batchgen.schedule.logprobs import entries_from, logprobs_of
from batchgen.schedule.running import Running


def groups_of(state: RequestState, eos: Iterable[int]) -> list[SequenceGroup]:
    """Return the groups that a request with partial completions has yet to run, and record its whole ones.

    Each partial one gets a group of its own, as they differ in length and may be too many to run at once.
    """
    request, groups = state.request, []
    ends = {*(() if request.decoding.ignore_eos else eos)}
    ends.update(request.token_rules.stop_tokens.tolist() if request.token_rules else ())
    fresh = dict.fromkeys(range(state.unfinished))
    for each in request.partial:
        sample, tokens = each.sample - request.first_sample, each.tokens
        if sample not in fresh or not 0 < len(tokens) <= state.max_tokens:
            continue
        del fresh[sample]
        if each.has_stopped or len(tokens) == state.max_tokens:
            state.sequences[sample] = SequenceOutput(
                tokens.tolist(),
                each.logprob,
                "length" if not each.has_stopped else "eos" if tokens[-1] in ends else "matcher",
                details=each.details,
            )
        else:
            entries = entries_from(each.details) if each.details else None
            saved = SavedSequence(sample, tokens, each.logprob, 0.0, True, None, entries)
            groups.append(SequenceGroup(state, [sample], [saved]))
    return groups + ([SequenceGroup(state, list(fresh))] if fresh else [])


def partial_completions(
    running: Running, waiting: Iterable[SequenceGroup]
) -> dict[Request, list[PartialCompletion]]:
    """Return what each request of the running groups and of `waiting` has generated so far."""
    seqs, found = running.seqs, dict[Request, list[PartialCompletion]]()

    def add(sample: int, tokens: np.ndarray, logprob: float, stopped: bool, details: Logprobs | None) -> None:
        number = request.first_sample + sample
        found[request].append(PartialCompletion(request.turn, number, tokens, logprob, stopped, details))

    for group in (*running.groups, *waiting):
        request = group.state.submitted or group.request
        if group.is_beam or request.continuations or group.state.error:
            continue
        if request not in found:
            found[request] = []
            for sample, whole in group.state.sequences.items():
                tokens = np.array(whole.tokens, np.int32)
                add(sample, tokens, whole.logprob, whole.ended_by != "length", whole.details)
        for saved in group.saved or [seqs.save(seq, None) for seq in group.seqs if seqs.num_generated[seq]]:
            details = None if saved.entries is None else logprobs_of(saved.entries)
            add(saved.sample, saved.tokens, float(saved.logprob), False, details)
    return found
