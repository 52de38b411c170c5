"""Checks a CUDA graph or a CPU graph, by replaying one step and then running it eagerly."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from batchgen.core.step import SAMPLING_PARAMS, ZERO_STATE, SamplingBatch, Step
from batchgen.device.checks.inputs import Comparison
from batchgen.device.runner import ModelRunner

TOKENS = 8  # the smallest graph's, so that both runs have the same shapes
# Both run the same kernels on the same numbers. But cuBLAS and NCCL may add in another order inside a
# graph, and many layers magnify that. A replay that reads stale inputs is off by more than 1.
TOLERANCE = 0.25


def replay(runner: ModelRunner) -> Iterator[Comparison]:
    """The replay comes first, so that it cannot pass on what the eager run has left in memory.

    Under tensor parallelism every rank must call this at once, since the steps sum over the ranks.
    """
    step, recorded = _prompt(runner), (runner.graphs, runner.cpu_graphs)
    replayed = _hidden_states(runner, step)
    runner.graphs = runner.cpu_graphs = None
    try:
        eager = _hidden_states(runner, step)
    finally:
        runner.graphs, runner.cpu_graphs = recorded
    runner.cache.tables.zero_()
    yield Comparison("a replayed step", replayed, eager, TOLERANCE)


def _hidden_states(runner: ModelRunner, step: Step) -> Tensor:
    ModelRunner.forward(runner, step)  # a leading rank's own method would send the step to the others
    return runner.hidden[: len(step.tokens)].to("cpu", copy=True)


def _prompt(runner: ModelRunner) -> Step:
    """Return a step with one short prompt. Its tokens alternate between the last two launches."""
    config = runner.config
    size, groups = config.block_size, np.arange(config.groups)[:, None]
    count = min(TOKENS, config.token_budget, config.max_length, config.blocks // config.groups * size)
    positions, indices = np.arange(count), np.arange(-(-count // size))
    places = groups * config.max_seqs * config.table_width + indices
    blocks = 1 + groups * len(indices) + indices
    spans = np.array([[at, 1, 0, 0, at + 1, -1, -1, 0] for at in positions])
    zeros = np.zeros(count, np.int64)
    return Step(
        moves=(),
        table_changes=np.stack([places.ravel(), blocks.ravel()], axis=1),
        tokens=(7 * positions + 11) % runner.decoder.spec.vocab,
        positions=positions,
        is_long=zeros > 0,
        slots=blocks[:, :1] * size + positions,
        spans=(spans[:0], spans[::2], spans[1::2]),
        draws=SamplingBatch(
            positions,
            zeros,
            positions + 1,
            zeros,
            zeros,
            zeros > 0,
            zeros - 1,
            np.zeros(count, SAMPLING_PARAMS),
        ),
        state_runs=np.array([[0, count, ZERO_STATE, 0]]) if config.recurrent else None,
    )
