"""Runs one model on several devices, as in the PagedAttention paper.

There is one scheduler and one set of block tables. Every rank receives every step, and holds its own heads'
part of every KV block. Rank 0, the leader, is the job's own process, and it alone computes logits. Each other
rank is a follower, in a process that runs follower.py.
"""

import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from batchgen.core.errors import Stopped
from batchgen.core.step import SchedulerConfig, Step, StepResult
from batchgen.device.config import DeviceConfig
from batchgen.device.cuda import CudaPlatform
from batchgen.device.process_group import AllReduce, FollowerProcess
from batchgen.device.runner import ModelRunner
from batchgen.model.decoder import Decoder
from batchgen.model.sharding import with_all_reduce


class LeaderRunner(ModelRunner):
    """The runner of rank 0. It sends each step to the followers before it runs the step itself."""

    followers: list[FollowerProcess]
    shut_down: weakref.finalize
    _in_step = False

    def forward(self, step: Step) -> None:
        if self._in_step:  # The followers are still waiting in an all-reduce of the interrupted step.
            raise Stopped("an interrupted step has left the ranks out of step; load the model again")
        self._in_step = True
        for follower in self.followers:
            follower.send(step)
        super().forward(step)
        self._in_step = False

    def wait(self) -> StepResult:
        while True:
            finished = self._sampler.is_done()
            for follower in self.followers:
                if follower.process.returncode is not None:
                    raise follower.death_error()
            if finished:
                return super().wait()
            time.sleep(50e-6)  # A blocking wait would never return if a follower died.

    def close(self) -> None:
        super().close()
        self.shut_down()


class Rank:
    """The points at which loading involves the other ranks. This base class is for a model on one device."""

    index = 0
    runner_type = ModelRunner

    def connect(self, decoder: Decoder) -> Decoder:
        """Wait until every rank has its weights, and return the decoder with its all-reduces."""
        return decoder

    def agree_on(self, own: SchedulerConfig) -> SchedulerConfig:
        """Return the scheduler's limits that every rank can meet."""
        return own


class LeaderRank(Rank):
    """Rank 0, which starts the followers. Closing `cleanup` ends them, until `hand_over` is called."""

    runner_type = LeaderRunner

    def __init__(self, config: DeviceConfig, revision: str | None, cleanup: ExitStack) -> None:
        self._config, self._cleanup = config, cleanup
        ranks, device = config.options.tensor_parallel, config.platform.device
        config.platform.kernels()  # This settles torch's number of threads, which the ranks then divide.
        threads = max(torch.get_num_threads() // ranks, 1)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        self._rendezvous = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "ranks"
        self._followers: list[FollowerProcess] = []
        for index in range(1, ranks):
            self._followers.append(follower := FollowerProcess(index, threads))
            cleanup.callback(follower.close)
            name = f"cuda:{device.index + index}" if device.type == "cuda" else "cpu"
            options = replace(config.options, device=name, revision=revision)
            follower.send((index, options, config.precision, self._rendezvous))

    def connect(self, decoder: Decoder) -> Decoder:
        # The rendezvous has a timeout, so no rank enters it before all have reported their weights loaded.
        for follower in self._followers:
            follower.receive()
        for follower in self._followers:
            follower.send(None)
        all_reduce = _join_process_group(0, self._rendezvous, self._config)
        self._cleanup.callback(all_reduce.abort)
        for follower in self._followers:
            follower.abort_on_death(all_reduce)
        return with_all_reduce(decoder, self._config.options.tensor_parallel, all_reduce)

    def agree_on(self, own: SchedulerConfig) -> SchedulerConfig:
        agreed = common_config([own, *(follower.receive() for follower in self._followers)])
        for follower in self._followers:
            follower.send(agreed)
        return agreed

    def hand_over(self, runner: ModelRunner) -> LeaderRunner:
        """Give the followers to the loaded runner. They end when it is closed or collected."""
        assert isinstance(runner, LeaderRunner)
        runner.followers = self._followers
        runner.shut_down = weakref.finalize(runner, self._cleanup.pop_all().close)
        return runner


class FollowerRank(Rank):
    """A rank other than 0. `send` and `receive` exchange messages with the leader."""

    def __init__(
        self,
        index: int,
        config: DeviceConfig,
        rendezvous: Path,
        send: Callable[[Any], None],
        receive: Callable[[], Any],
    ) -> None:
        self.index, self._config, self._rendezvous = index, config, rendezvous
        self._send, self._receive = send, receive

    def connect(self, decoder: Decoder) -> Decoder:
        self._send(None)
        self._receive()
        all_reduce = _join_process_group(self.index, self._rendezvous, self._config)
        return with_all_reduce(decoder, self._config.options.tensor_parallel, all_reduce)

    def agree_on(self, own: SchedulerConfig) -> SchedulerConfig:
        self._send(own)
        return self._receive()


def common_config(configs: list[SchedulerConfig]) -> SchedulerConfig:
    """Return the leader's config, lowered to what every rank can do.

    Ranks may differ in free memory, and in their spans if a self-check has replaced the attention kernel.
    """
    names = "blocks", "wide_span", "narrow_span"
    return replace(configs[0], **{name: min(getattr(each, name) for each in configs) for name in names})


def all_ranks(all_reduce: AllReduce, device: torch.device, is_true: bool) -> bool:
    """Return whether `is_true` holds on every rank. All ranks must call this together."""
    return not all_reduce(torch.tensor([float(not is_true)], dtype=torch.float32, device=device)).item()


def _join_process_group(index: int, rendezvous: Path, config: DeviceConfig) -> AllReduce:
    platform = config.platform
    all_reduce = AllReduce(rendezvous, index, config.options.tensor_parallel, platform.device)
    # NCCL allocates its buffers at the first use, which must come before the KV cache takes the free memory.
    all_reduce(torch.zeros(1, dtype=torch.float32, device=platform.device))
    if isinstance(platform, CudaPlatform):
        platform.all_ranks = partial(all_ranks, all_reduce, platform.device)
    return all_reduce
