"""Counts the launches and uploads that sampling 4,096 tokens takes. It needs Triton, but no GPU.

    python -m benchmarks.launches

It runs the real runner on torch's meta device, where no kernel executes. A launch is a Triton kernel, a
download, or a torch operation that writes to device memory. Views and bare allocations do not count. An
upload is a copy to the device. The whole step also includes `forward`, in which the CUDA graph is one launch.
The host's time leaves out the cost of each launch in Triton and in the driver.
"""

import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import KernelInterface

from batchgen.core.step import SAMPLING_PARAMS, Masks, Move, SamplingBatch, SchedulerConfig, Step
from batchgen.device.cuda import CudaPlatform
from batchgen.device.runner import ModelRunner
from batchgen.device.sampler import Sampler
from batchgen.model.builder import ModelBuilder
from batchgen.model.checkpoint import read_config, read_spec
from batchgen_kernels import gpu
from benchmarks.standins import RandomWeights
from benchmarks.workloads import SHAPES

SHAPE = SHAPES["qwen3-0.6b"] | {"num_hidden_layers": 1}
DRAWS, LENGTH, META = 4096, 200, torch.device("meta")


@dataclass(frozen=True)
class Job:
    params: dict[str, float]
    masks: int = 0  # distinct ones, which three draws in four share; the fourth has a forced token


JOBS = {
    "plain": Job({}),
    "top-k and a penalty": Job({"top_k": 50, "repetition_penalty": 1.1}),
    "beams": Job({"candidates": 8, "temperature": 0}),
    "--logprobs 5": Job({"top_logprobs": 5}),
    "64 masks": Job({}, masks=64),
    "all but beams": Job({"top_k": 50, "repetition_penalty": 1.1, "top_logprobs": 5}, masks=64),
}


class Launches(TorchDispatchMode):
    """Counts the work that reaches the meta device, and the memory that is allocated there."""

    def __init__(self) -> None:
        super().__init__()
        self.names: Counter[str] = Counter()
        self.uploads = self.uploaded_bytes = self.peak_bytes = self._bytes = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        with self:  # in inference mode, `linear` or `isfinite` arrives whole
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.names["download"] += 1
            return torch.zeros_like(args[0], device="cpu")
        result = operation(*args, **kwargs)
        outputs = result if isinstance(result, tuple | list) else [result]
        outputs = [each for each in outputs if isinstance(each, Tensor) and each.is_meta]
        if operation.is_view or not outputs:
            return result
        if name in ("_to_copy", "copy_") and not (source := args[name == "copy_"]).is_meta:
            self.uploads += 1
            self.uploaded_bytes += source.nbytes
        elif "empty" not in name and name != "_unsafe_view":
            self.names[name] += 1
        for output in outputs:
            if not any(output is each for each in args):
                self._allocate(output.untyped_storage().nbytes())
                weakref.finalize(output.untyped_storage(), self._allocate, -output.untyped_storage().nbytes())
        return result

    def _allocate(self, size: int) -> None:
        self._bytes += size
        self.peak_bytes = max(self.peak_bytes, self._bytes)


def without_kernels(note: Callable[[str], object]) -> AbstractContextManager[Any]:
    """Return a context in which launching a Triton kernel only passes its name to `note`."""
    return mock.patch.object(
        KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: note(kernel.fn.__name__)
    )


def large_card() -> CudaPlatform:
    properties = mock.Mock(multi_processor_count=132, total_memory=80 * 2**30)
    with mock.patch("torch.cuda.get_device_properties", return_value=properties):
        return CudaPlatform(torch.device("cuda", 0))


def runner_on(device: torch.device, dtype: torch.dtype = torch.bfloat16, **shape: int) -> ModelRunner:
    spec, card = read_spec(read_config(SHAPE | shape)), large_card()
    card.device = device
    decoder = ModelBuilder(spec, RandomWeights(device, dtype), gpu, gpu.linear, device, dtype).decoder()
    if device != META:  # the product would really be computed
        logits = torch.zeros(1, spec.vocab, dtype=dtype)
        decoder = replace(decoder, head=lambda x: logits.expand(len(x), -1))  # type: ignore[arg-type]
    config = SchedulerConfig(64, 16, card.max_seqs, card.token_budget, 1024, (1, 2), 16, 4, 192)
    return ModelRunner(decoder, config, card, dtype)


def step_of(job: Job) -> tuple[Step, Masks | None]:
    """Return a decoding step in which sequences fork and take blocks, and each attention launch has work."""
    seqs, params = np.arange(DRAWS), np.zeros(DRAWS, SAMPLING_PARAMS)
    for name, value in ({"temperature": 1, "top_p": 0.9, "repetition_penalty": 1} | job.params).items():
        params[name] = value
    lengths, pairs, never = np.full(DRAWS, LENGTH), np.ones((DRAWS // 16, 2), int), np.zeros(DRAWS, bool)
    draws = SamplingBatch(seqs, seqs, lengths, lengths // 2, seqs, never, np.full(DRAWS, -1), params)
    spans = tuple(np.zeros((count, 8), int) for count in (16, 256, DRAWS))
    step = Step((Move("copy", pairs),), pairs, seqs, lengths, never, seqs[None], spans, draws)
    if not job.masks:
        return step, None
    bits = np.full((job.masks, SHAPE["vocab_size"] // 32), -1, np.int32)
    return step, Masks(seqs, np.where(seqs % 4, seqs % job.masks, ~seqs), bits)


def count(runner: ModelRunner, job: Job) -> tuple[Launches, Launches]:
    """Return the launches of `forward` and those of `sample`, for a runner on the meta device."""
    (step, masks), forward, sample = step_of(job), Launches(), Launches()
    replay = mock.patch.object(runner, "compute", lambda tokens: forward.names.update(["graph"]))
    with replay, without_kernels(lambda name: forward.names.update([name])), forward:
        runner.forward(step)
    with without_kernels(lambda name: sample.names.update([name])), sample:
        runner.sample(step.draws, masks)
    return forward, sample


def host_seconds(runner: ModelRunner, job: Job, rounds: int = 100) -> float:
    """Return the median CPU time of `sample` and `wait`, on the CPU but with a GPU's chunk sizes."""
    (step, masks), times = step_of(job), []
    chunk_size = Sampler._chunk_size
    as_a_card = mock.patch.object(
        Sampler, "_chunk_size", lambda self, wanted, _: chunk_size(self, wanted, META)
    )
    with as_a_card, without_kernels(lambda name: None):
        for _ in range(rounds):
            began = time.thread_time()
            runner.sample(step.draws, masks)
            runner.wait()
            times.append(time.thread_time() - began)
    return float(np.median(times))


def main() -> None:
    torch.set_num_threads(1)
    counted, timed = runner_on(META), runner_on(torch.device("cpu"), hidden_size=8)
    print("| Job | Launches | Uploads | Whole step: launches | uploads | Peak GiB | Host ms |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, job in JOBS.items():
        forward, sample = count(counted, job)
        launches = sample.names.total()
        print(
            f"| {name} | {launches} | {sample.uploads} | {launches + forward.names.total()} "
            f"| {sample.uploads + forward.uploads} | {sample.peak_bytes / 2**30:.2f} "
            f"| {1000 * host_seconds(timed, job):.2f} |"
        )


if __name__ == "__main__":
    main()
