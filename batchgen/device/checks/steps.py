"""Runs one short prompt through a runner without a scheduler, for the checks of a whole forward pass."""

import numpy as np
from torch import Tensor

from batchgen.core.step import SAMPLING_PARAMS, ZERO_STATE, SamplingBatch, SchedulerConfig, Step
from batchgen.device.runner import ModelRunner


def prompt_length(config: SchedulerConfig, most: int) -> int:
    """Return the length of the longest prompt, up to `most`, that fits one step and the KV cache."""
    room = config.blocks // config.groups * config.block_size
    return min(most, config.token_budget, config.max_length, room)


def hidden_states(runner: ModelRunner, positions: range, spans: tuple[np.ndarray, ...]) -> Tensor:
    """Compute these positions of the prompt as sequence 0, and return their last hidden states.

    Under tensor parallelism every rank must call this at once, since a step sums over the ranks.
    """
    config, size, count = runner.config, runner.config.block_size, len(positions)
    at, zeros = np.array(positions), np.zeros(count, np.int64)
    groups, indices = np.arange(config.groups)[:, None], np.arange(-(-positions.stop // size))
    places = groups * config.max_seqs * config.table_width + indices
    blocks = 1 + indices * config.groups + groups
    params = np.zeros(count, SAMPLING_PARAMS)
    step = Step(
        moves=(),
        table_changes=np.stack([places.ravel(), blocks.ravel()], axis=1),
        tokens=(7 * at + 11) % runner.decoder.spec.vocab,
        positions=at,
        is_long=zeros > 0,
        slots=blocks[:, at // size] * size + at % size,
        spans=spans,
        draws=SamplingBatch(np.arange(count), zeros, at + 1, zeros, zeros, zeros > 0, zeros - 1, params),
        state_runs=np.array([[0, count, 0 if positions.start else ZERO_STATE, 0]])
        if config.recurrent
        else None,
    )
    ModelRunner.forward(runner, step)  # A leading rank's own method would send the step to the others.
    hidden = runner.hidden[:count].to("cpu", copy=True)
    runner.cache.tables.zero_()
    return hidden


def spans_of(positions: range, size: int) -> np.ndarray:
    """Return spans of at most `size` tokens, in which these positions read all their keys."""
    cuts = [(first, min(size, len(positions) - first)) for first in range(0, len(positions), size)]
    return np.array([[first, count, 0, 0, positions[first] + count, -1, -1, 0] for first, count in cuts])
