"""The processes of a tensor-parallel model's other ranks, and the all-reduce between the ranks."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from batchgen.core.errors import Refused, Stopped

# A dead rank is noticed at once. These timeouts are for a rank that hangs.
RENDEZVOUS_TIMEOUT, ALL_REDUCE_TIMEOUT = timedelta(minutes=2), timedelta(minutes=10)
INTERFACE = "GLOO_SOCKET_IFNAME"


class AllReduce:
    """Sums a tensor over the ranks, with NCCL on GPUs and gloo on CPUs. torch's default group is unused."""

    def __init__(self, rendezvous: Path, rank: int, ranks: int, device: torch.device) -> None:
        store = distributed.FileStore(str(rendezvous), ranks)
        store.set_timeout(RENDEZVOUS_TIMEOUT)
        backends: Any = distributed
        if device.type == "cuda":
            self._group = backends.ProcessGroupNCCL(store, rank, ranks)
        else:
            self._group = _gloo_on_loopback(backends.ProcessGroupGloo, store, rank, ranks)

    def __call__(self, x: Tensor) -> Tensor:
        try:
            self._group.allreduce([x]).wait()
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise Stopped(
                f"a rank of --tensor-parallel has died or cannot be reached: {cause:.300}"
            ) from None
        return x

    def abort(self) -> None:
        """End any all-reduce in progress. A GPU would otherwise wait for a dead rank for ever."""

        def abort() -> None:
            with suppress(RuntimeError):
                self._group.abort()

        # NCCL does not return while graphs that hold its sums are alive.
        thread = threading.Thread(target=abort, daemon=True)
        thread.start()
        thread.join(10)


def _gloo_on_loopback(gloo: Any, store: distributed.Store, rank: int, ranks: int) -> Any:
    """Return a gloo group that listens only on loopback. By default it would use the host's address."""
    try:
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = ALL_REDUCE_TIMEOUT
    except (AttributeError, TypeError):
        # The options are private to torch. The public route is a variable, which other threads see meanwhile.
        before = os.environ.get(INTERFACE)
        os.environ[INTERFACE] = "lo0" if sys.platform == "darwin" else "lo"
        try:
            return gloo(store, rank, ranks, ALL_REDUCE_TIMEOUT)
        finally:
            del os.environ[INTERFACE]
            if before is not None:
                os.environ[INTERFACE] = before
    return gloo(store, rank, ranks, options)


class FollowerProcess:
    """The leader's handle on another rank. That process ends with its connection, and ignores signals."""

    def __init__(self, rank: int, threads: int) -> None:
        self.rank = rank
        self._closing = False
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-Pm", "batchgen.device.follower", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())

    def send(self, message: Any) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise self.death_error() from None

    def receive(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            raise self.death_error() from None
        if isinstance(message, Refused):
            raise message
        return message

    def death_error(self) -> Stopped:
        return Stopped(f"rank {self.rank} of --tensor-parallel has died")

    def abort_on_death(self, all_reduce: AllReduce) -> None:
        def watch() -> None:
            self.process.wait()
            if not self._closing:
                all_reduce.abort()

        threading.Thread(target=watch, daemon=True).start()

    def close(self) -> None:
        self._closing = True
        self._connection.close()
        self.process.kill()
        self.process.wait()
