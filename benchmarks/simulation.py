"""Runs a workload through the real scheduler without a device, and reports how it used the KV cache."""

from dataclasses import dataclass

import numpy as np

from batchgen.core.records import Counters, kv_figures
from batchgen.engine.core import EngineCore
from benchmarks.standins import NoDevice, ScriptedEnds
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Outcome:
    counters: Counters
    peak_tokens: int  # the most slots that were allocated at once
    # Means over the steps in which rows were waiting:
    fullness: float  # the share of the pool that is allocated
    useful: float  # and that holds tokens
    seqs: float
    twice: float  # the share of all tokens that were computed a second time

    @property
    def utilization(self) -> float:
        return kv_figures(self.counters.as_dict())["kv_utilization"]

    @property
    def saved(self) -> float:
        return kv_figures(self.counters.as_dict())["kv_saved_by_sharing"]


def simulate(work: Workload, device: NoDevice, prefix_sharing: bool = True) -> Outcome:
    engine = EngineCore(ScriptedEnds(device, work), prefix_sharing=prefix_sharing)
    counters, size = engine.scheduler.counters, device.config.blocks * device.config.block_size
    for request in work.requests():
        engine.submit(request)
    made, log = 0, [(0, 0, 0, 0)]
    for answers in engine.steps():
        made += sum(len(sequence.tokens) for answer in answers for sequence in answer.sequences)
        log.append(
            (counters.slots_allocated, counters.slots_filled, counters.tokens_generated, engine.waiting)
        )
    assert made == work.decoding.n * work.lengths.sum()

    sums = np.array(log)
    steps, waiting = np.diff(sums[:, :3], axis=0), sums[1:, 3] > 0
    allocated, filled, seqs = steps[waiting].mean(0) if waiting.any() else steps.mean(0)
    twice = counters.tokens_recomputed / (work.distinct_prompt_tokens + work.output_tokens)
    return Outcome(counters, int(steps[:, 0].max()), allocated / size, filled / size, seqs, twice)
