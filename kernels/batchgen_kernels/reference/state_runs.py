from collections.abc import Callable

import torch
from torch import Tensor

from batchgen_kernels.interface import CONTINUED, ZERO_STATE, StateRuns


def follow_runs(batch: StateRuns, states: Tensor, advance: Callable[[Tensor, slice], Tensor]) -> None:
    """Write each run's target, given a function that returns a state after some tokens of the step."""
    for query, count, source, target in batch.runs[: int(batch.count)].tolist():
        if source != CONTINUED:
            state = torch.zeros_like(states[0]) if source == ZERO_STATE else states[source].clone()
        if count:
            state = advance(state, slice(query, query + count))
        states[target] = state
