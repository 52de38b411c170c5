"""Stand-ins for the things that a benchmark does not measure: the weights, the EOS token or the device."""

import time
from dataclasses import replace

import numpy as np
import torch

from batchgen.core.step import Masks, Ranking, Runner, SamplingBatch, SchedulerConfig, Step, StepResult
from batchgen.device.checks.random_packed import is_packed, random_packed
from batchgen.model.spec import Spec
from batchgen.model.weights import Shape
from batchgen.schedule.sequences import row_noise
from batchgen_kernels.packed import Matrix
from benchmarks.workloads import Workload

EOS = 2**30  # outside any vocabulary, so that no model generates it


class RandomWeights:
    def __init__(self, device: torch.device, dtype: torch.dtype, spec: Spec | None = None) -> None:
        """Matrices are packed as `spec` says, if it is given."""
        self._device, self._dtype, self._spec = device, dtype, spec

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, shape: Shape) -> Matrix:
        if (spec := self._spec) and spec.packing and is_packed(name, shape, spec):
            return random_packed(spec.packing.formats[0], shape[0] or 0, shape[1] or 0, 0.02)
        tensor = torch.empty([size or 0 for size in shape], device=self._device, dtype=self._dtype)
        return tensor.normal_(1.0 if "norm" in name else 0.0, 0.02)

    def refuse_unused(self, harmless: str) -> None:
        pass


class NoDevice:
    """A runner that answers every step at once with random tokens, so that only the scheduler is timed."""

    def __init__(self, pool_tokens: int, block_size: int = 16, **changes: int) -> None:
        config = SchedulerConfig(pool_tokens // block_size, block_size, 4096, 8192, 8192, (), 16, 4, 192)
        self.config = replace(config, **changes)
        self._rng = np.random.default_rng(0)

    def forward(self, step: Step) -> None:
        pass

    def sample(self, draws: SamplingBatch, masks: Masks | None) -> None:
        count, k = len(draws.source), draws.params["candidates"].max(initial=0)
        scores = -self._rng.exponential(size=(count, k)).cumsum(1).astype(np.float32)
        candidates = Ranking(self._rng.integers(10, 30_000, (count, k)), scores, scores) if k else None
        tokens = self._rng.integers(10, 30_000, count)
        self._result = StepResult(tokens, np.zeros(count, np.float32), np.zeros(count, bool), candidates)

    def wait(self) -> StepResult:
        return self._result


class ScriptedEnds:
    """Wraps a runner, and puts an EOS where the workload says that a row ends."""

    def __init__(self, runner: Runner, work: Workload) -> None:
        self.config = replace(runner.config, eos=(EOS,))
        self.exposed = 0.0  # seconds between a step's result and the next step, in which a device is idle
        self._runner, self._woken = runner, 0.0
        # A SamplingBatch names no rows, but an entry's noise is its row's plus a small offset.
        noise = np.array([row_noise(request) for request in work.requests()])
        self._noise, self._lengths = np.sort(noise), work.lengths[noise.argsort()]

    def forward(self, step: Step) -> None:
        self.exposed += time.perf_counter() - self._woken if self._woken else 0
        step.tokens[step.tokens == EOS] = 0  # a step that was planned early is fed it
        self._runner.forward(step)

    def sample(self, draws: SamplingBatch, masks: Masks | None) -> None:
        self._runner.sample(draws, masks)
        row = np.searchsorted(self._noise, draws.noise, side="right") - 1
        self._ends = draws.length - draws.prompt_length + 1 >= self._lengths[row]

    def wait(self) -> StepResult:
        result = self._runner.wait()
        result.tokens[self._ends] = EOS
        self._woken = time.perf_counter()
        return result
