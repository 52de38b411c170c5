"""One model over several devices, as in the PagedAttention paper.

There is one scheduler and one set of block tables. Each step goes to every rank, which holds its own heads'
part of every block. The first rank is this process, and it alone makes logits.
"""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from batchgen.core.errors import Refused, Stopped
from batchgen.core.options import EngineOptions
from batchgen.core.step import SchedulerConfig, Step, StepResult
from batchgen.device.checks.self_check import Faulted
from batchgen.device.cuda import CudaPlatform
from batchgen.device.loader import (
    find_platform,
    load_decoder,
    make_runner,
    scheduler_config_for,
    start_runner,
)
from batchgen.device.platform import Platform
from batchgen.device.precision import Precision
from batchgen.device.process_group import AllReduce, Follower
from batchgen.device.runner import ModelRunner
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.decoder import Decoder
from batchgen.model.sharding import SplitWeights, joined, share_of
from batchgen.model.spec import Spec


class LeadingRunner(ModelRunner):
    followers: list[Follower]
    shut_down: weakref.finalize
    _in_step = False

    def forward(self, step: Step) -> None:
        if self._in_step:  # the others are still in the middle of that step's sums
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
                    raise follower.death()
            if finished:
                return super().wait()
            time.sleep(50e-6)  # a blocking wait could not notice a death

    def close(self) -> None:
        super().close()
        self.shut_down()


def check_degree(spec: Spec, platform: Platform, options: EngineOptions) -> None:
    ranks = options.tensor_parallel
    share_of(spec, ranks)
    if platform.device.type == "cuda" and (have := torch.cuda.device_count() - platform.device.index) < ranks:
        raise Refused(
            f"--tensor-parallel {ranks} needs as many GPUs, and from {platform.device} on there are {have}"
        )


def load_runner(
    checkpoint: Checkpoint,
    eos: Iterable[int],
    platform: Platform,
    precision: Precision,
    options: EngineOptions,
) -> ModelRunner:
    ranks, device = options.tensor_parallel, platform.device
    if ranks == 1:
        return start_runner(checkpoint.spec, checkpoint.weights, eos, platform, precision, options)

    with ExitStack() as stack:
        platform.kernels()  # which settles the number of threads
        threads = max(torch.get_num_threads() // ranks, 1)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        meeting_place = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ranks"
        followers = []
        for rank in range(1, ranks):
            followers.append(follower := Follower(rank, threads))
            stack.callback(follower.close)
            name = f"cuda:{device.index + rank}" if device.type == "cuda" else "cpu"
            own = replace(options, device=name, revision=checkpoint.revision)
            follower.send((rank, own, precision, meeting_place))

        decoder = _load_share(checkpoint, 0, eos, platform, precision, options)
        for follower in followers:
            follower.receive()  # it has its weights, so it is about to meet us
        for follower in followers:
            follower.send(None)
        decoder, config, sums = _meet(decoder, 0, meeting_place, eos, platform, precision, options)
        stack.callback(sums.abort)
        for follower in followers:
            follower.abort_on_death(sums)
        config = common_config([config, *(follower.receive() for follower in followers)])
        for follower in followers:
            follower.send(config)
        runner = make_runner(LeadingRunner, decoder, config, platform, precision, options)
        runner.followers, runner.shut_down = followers, weakref.finalize(runner, stack.pop_all().close)
        return runner


def common_config(every: list[SchedulerConfig]) -> SchedulerConfig:
    """The first rank's limits, cut down to what all can do: a self-check may have replaced a kernel."""
    names = "blocks", "wide_span", "narrow_span"
    return replace(every[0], **{name: min(getattr(each, name) for each in every) for name in names})


def all_ranks(sums: AllReduce, device: torch.device, is_true: bool) -> bool:
    """Whether something is true on every rank. All of them must ask at once."""
    return not sums(torch.tensor([float(not is_true)], dtype=torch.float32, device=device)).item()


def _load_share(
    checkpoint: Checkpoint,
    rank: int,
    eos: Iterable[int],
    platform: Platform,
    precision: Precision,
    options: EngineOptions,
) -> Decoder:
    spec, ranks = checkpoint.spec, options.tensor_parallel
    return load_decoder(
        share_of(spec, ranks),
        lambda: SplitWeights(checkpoint.weights(), spec, rank, ranks),
        eos,
        platform,
        precision,
        options,
        with_head=rank == 0,
    )


def _meet(
    decoder: Decoder,
    rank: int,
    place: Path,
    eos: Iterable[int],
    platform: Platform,
    precision: Precision,
    options: EngineOptions,
) -> tuple[Decoder, SchedulerConfig, AllReduce]:
    sums = AllReduce(place, rank, options.tensor_parallel, platform.device)
    # NCCL takes its memory now, before the pool is sized.
    sums(torch.zeros(1, dtype=torch.float32, device=platform.device))
    if isinstance(platform, CudaPlatform):
        platform.all_ranks = partial(all_ranks, sums, platform.device)
    return (
        joined(decoder, options.tensor_parallel, sums),
        scheduler_config_for(decoder, eos, platform, precision, options),
        sums,
    )


def _follow(connection: Connection) -> None:
    inbox: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        """On a thread of its own, so that the rank ends with its leader even in the middle of a sum."""
        try:
            while True:
                inbox.put(connection.recv())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    rank, options, precision, meeting_place = inbox.get()
    try:
        platform = find_platform(options.device)
        decoder = _load_share(
            Checkpoint(options.model, options.revision, options.max_length),
            rank,
            (),
            platform,
            precision,
            options,
        )
        connection.send(None)
        inbox.get()
        decoder, config, _ = _meet(decoder, rank, meeting_place, (), platform, precision, options)
        connection.send(config)
        runner = make_runner(ModelRunner, decoder, inbox.get(), platform, precision, options)
        while True:
            runner.forward(inbox.get())
    except Refused as refusal:
        connection.send(refusal)
    except Faulted as fault:  # the leader may be in a sum, where it reads no message
        logging.getLogger("batchgen").error(fault)
    except Stopped:
        pass  # another rank has died, and the leader says so


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # the leader first saves its rows
        signal.signal(number, signal.SIG_IGN)
    _follow(Connection(int(sys.argv[1])))
