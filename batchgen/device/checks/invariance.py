"""Checks `--deterministic`: a prompt must give the same bits in one step as in several small ones."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from batchgen.device.checks.inputs import Comparison
from batchgen.device.checks.results import CheckResult, run_check
from batchgen.device.checks.steps import hidden_states, prompt_length, spans_of
from batchgen.device.runner import ModelRunner

INVARIANCE = "batch_invariance"  # the name of this check
INVARIANCE_TOKENS = 72  # more than a tile of keys on any device


def check_invariance(runner: ModelRunner) -> CheckResult:
    return run_check(lambda: _comparisons(runner), runner.device)


def _comparisons(runner: ModelRunner) -> Iterator[Comparison]:
    length = prompt_length(runner.config, INVARIANCE_TOKENS)

    def computed_in(cuts: list[int]) -> Tensor:
        parts = []
        for first, end in pairwise(sorted(set(cuts))):
            spans = spans_of(range(first, end), runner.config.wide_span)
            parts.append(hidden_states(runner, range(first, end), (spans[:0], spans, spans[:0])))
        return torch.cat(parts)

    whole = computed_in([0, length])
    yield Comparison("a prompt in several steps", computed_in([0, 1, length // 4, length - 1, length]), whole)
