"""Checks a CUDA graph or a CPU graph, by replaying one step and then running it eagerly."""

from collections.abc import Iterator

from batchgen.device.checks.inputs import Comparison
from batchgen.device.checks.steps import hidden_states, prompt_length, spans_of
from batchgen.device.runner import ModelRunner
from batchgen_kernels.interface import SPAN_FIELDS

TOKENS = 8  # the smallest graph's, so that both runs have the same shapes
# Both run the same kernels on the same numbers. But cuBLAS and NCCL may add in another order inside a
# graph, and many layers magnify that. A replay that reads stale inputs is off by more than 1.
TOLERANCE = 0.25


def replay(runner: ModelRunner) -> Iterator[Comparison]:
    """The replay comes first, so that it cannot pass on what the eager run has left in memory.

    Under tensor parallelism every rank must call this at once, since the steps sum over the ranks.
    """
    positions, recorded = range(prompt_length(runner.config, TOKENS)), (runner.graphs, runner.cpu_graphs)
    singles = spans_of(positions, 1)
    spans = singles[:0], singles[::2], singles[1::2]  # The tokens alternate between the last two launches.
    if (
        runner.cpu_graphs
    ):  # It may run the first few steps of a size. In these, tokens see only the first key.
        from batchgen_kernels.cpu.graphs import UNRECORDED_RUNS

        blind = singles.copy()
        blind[:, SPAN_FIELDS.index("end")] = 1
        for _ in range(UNRECORDED_RUNS + 1):
            hidden_states(runner, positions, (blind[:0], blind[:0], blind))
    replayed = hidden_states(runner, positions, spans)
    runner.graphs = runner.cpu_graphs = None
    try:
        eager = hidden_states(runner, positions, spans)
    finally:
        runner.graphs, runner.cpu_graphs = recorded
    yield Comparison("a replayed step", replayed, eager, TOLERANCE)
