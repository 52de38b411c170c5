"""How much work the host hands to a large card for one step of 4,096 draws, and the memory that takes."""

import pytest
import torch

from batchgen.device.sampler import BYTES_PER_LOGIT

launches = pytest.importorskip("benchmarks.launches", reason="it counts Triton's kernels")


@pytest.fixture(scope="module")
def runner():
    return launches.runner_on(launches.META)


@pytest.mark.parametrize(
    ("job", "most"),
    [("plain", 5), ("top-k and a penalty", 18), ("beams", 9), ("--logprobs 5", 11), ("64 masks", 12)],
)
def test_a_step_takes_few_launches_and_uploads(runner, job, most):
    forward, sample = launches.count(runner, launches.JOBS[job])
    assert sample.names.total() <= most
    assert (sample.uploads, sample.names["download"]) == (1, 1)
    assert forward.names == {"copy_kernel": 2, "index_copy_": 1, "graph": 1}
    assert forward.uploads <= 6


def test_only_the_distinct_masks_are_uploaded(runner):
    _, sample = launches.count(runner, launches.JOBS["64 masks"])
    bits = 64 * runner.decoder.spec.vocab // 8
    assert bits < sample.uploaded_bytes < bits + 100 * launches.DRAWS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_sampling_stays_within_the_memory_that_is_set_aside(dtype):
    runner, room = (
        launches.runner_on(launches.META, dtype),
        launches.large_card().max_logits * BYTES_PER_LOGIT,
    )
    large = [{"top_k": 300}, {"top_k": 150_000}, {"top_k": 300, "top_logprobs": 300, "presence_penalty": 1}]
    for job in [*launches.JOBS.values(), *map(launches.Job, large)]:
        assert room / 4 < launches.count(runner, job)[1].peak_bytes < room, job
