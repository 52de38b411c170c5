"""All that knows of Ray: joining a cluster, sharing out its devices, and calling actors."""

import logging
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import ray
from ray._private import ray_constants
from ray.exceptions import RayTaskError
from ray.job_config import JobConfig

from batchgen.core.errors import BatchgenError, Refused, Stopped
from batchgen.core.options import EngineOptions
from batchgen.job.distributed.actor import Actor, Assignment
from batchgen.job.distributed.coordinator import Died
from batchgen.job.distributed.ray_local import private_ray
from batchgen.outputs.disk import describe

_CONNECT_SECONDS = 20
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"  # how gRPC begins
_HTTP2_SETTINGS = b"\0\0\0\4\0\0\0\0\0"
_CORES_PER_GPU = 4  # for the engine's loop, reading, tokenizing and writing


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A connection that the caller's program has made is used, and left open."""
    if ray.is_initialized():
        if address is None:
            raise Refused("this process is already connected to Ray: pass ray_address='auto' to use that")
        yield
        return
    with ExitStack() as stack:
        if address is None:
            address = stack.enter_context(private_ray())
            # Or Ray swaps the loopback address for an outward one; see `private_ray.ONE_MACHINE`.
            _set_for_now(stack, ray_constants, "ENABLE_RAY_CLUSTER", False)
        else:
            _set_for_now(stack, ray_constants, "NUM_REDIS_GET_RETRIES", 1)  # each try takes 40 s
            if address != "auto":
                _knock(address)
        # Or each death is also told on stdout, in a paragraph of identifiers.
        _set_for_now(stack, ray._private.worker, "_worker_logs_enabled", False)
        # Or SIGTERM while joining exits with status 15, and without a word.
        _set_for_now(stack, ray._private.utils, "set_sigterm_handler", lambda handler: None)
        stack.callback(_disconnect)
        try:
            with _own_signals():
                # The workers' output would garble the display. Their faults come back as answers.
                ray.init(address, job_config=_SameImports(), log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise Refused(f"cannot join the Ray cluster at {address}: {describe(error)}") from error
        yield


class _SameImports(JobConfig):
    """Ray has workers import from the current folder first, where any script may be named like a library."""

    def _serialize(self) -> Any:
        ours = set(map(os.path.realpath, sys.path))
        self._py_driver_sys_path = [
            each for each in self._py_driver_sys_path if os.path.realpath(each) in ours
        ]
        return super()._serialize()


def _set_for_now(stack: ExitStack, module: ModuleType, name: str, value: object) -> None:
    stack.callback(setattr, module, name, getattr(module, name, None))
    setattr(module, name, value)


def _knock(address: str) -> None:
    """Given an address where no cluster listens, Ray would wait long, and be deaf to Ctrl-C meanwhile."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as line:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            line.sendall(_HTTP2_PREFACE + _HTTP2_SETTINGS)
            if line.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS[3:4]:  # the type of the first frame
                raise OSError("something else listens there; give the --port of `ray start --head`")
    except OSError as error:
        raise Refused(f"cannot reach a Ray cluster at {address}: {error.strerror or error}") from None


def _disconnect() -> None:
    with _own_signals():
        ray.shutdown()


@contextmanager
def _own_signals() -> Iterator[None]:
    """Ray's core puts in a handler for SIGTERM too, which would exit with rows unsaved."""
    usual = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if usual is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, usual)


@dataclass(frozen=True)
class Share:
    """What one worker gets. Ray shows it only its own GPUs, and sets its threads to its cores."""

    cores: float
    gpus: int
    kv_cache: int | None


def share_of(nodes: list[dict[str, float]], workers: int, options: EngineOptions, may_grow: bool) -> Share:
    """From the resources of each node. A worker's devices are all on one node."""
    with_gpus, degree = [node for node in nodes if node.get("GPU")], options.tensor_parallel
    if options.device == "cuda" or (options.device == "auto" and with_gpus):
        room = sum(int(node["GPU"]) // degree for node in with_gpus)
        if room < workers and not may_grow:
            raise Refused(
                f"--workers {workers} needs {workers * degree} GPUs, "
                f"and Ray finds {sum(node['GPU'] for node in with_gpus):.0f}"
            )
        cores = min([_CORES_PER_GPU, *(node.get("CPU", 0) / node["GPU"] for node in with_gpus)]) * degree
        return Share(_schedulable(cores), degree, options.kv_cache)
    nodes = [node for node in nodes if node.get("CPU")]
    if not nodes:
        return Share(degree, 0, options.kv_cache)
    # The largest equal share of which the nodes hold enough.
    splits = sorted(node["CPU"] / count for node in nodes for count in range(1, workers + 1))
    cores = _schedulable(splits[-workers])
    # An engine takes a quarter of the memory that it sees, and these would all see the same.
    kv_cache = int(min(node["memory"] / node["CPU"] for node in nodes) * cores / 4)
    return Share(cores, 0, options.kv_cache or kv_cache)


def _schedulable(cores: float) -> float:
    """Ray has fractions only below 1."""
    return math.floor(cores) if cores >= 1 else math.floor(cores * 10_000) / 10_000


class Spawner:
    """Makes actors, each with its share of the cluster."""

    def __init__(self, assignment: Assignment) -> None:
        job = assignment.job
        options = job.options
        by_id = {node["NodeID"]: node for node in ray.nodes()}
        here = by_id[ray.get_runtime_context().get_node_id()]
        self._raylet = here["NodeManagerAddress"], here["NodeManagerPort"]
        nodes = [node["Resources"] for node in by_id.values() if node["Alive"]]
        share = share_of(nodes, assignment.workers, options.engine, options.scale.ray_address is not None)
        engine = replace(options.engine, kv_cache=share.kv_cache, device="cuda" if share.gpus else "cpu")
        self._assignment = replace(assignment, job=replace(job, options=replace(options, engine=engine)))
        self._actors = ray.remote(num_cpus=share.cores, num_gpus=share.gpus, max_restarts=0)(_RayActor)

    def __call__(self) -> "_Remote":
        # Every actor dies with its owner's node, and Ray would leave their replacements waiting for ever.
        try:
            socket.create_connection(self._raylet, _CONNECT_SECONDS).close()
        except OSError as error:
            raise Stopped(f"Ray has ended on this machine: {describe(error)}") from None
        try:
            return _Remote(self._actors.remote(self._assignment))
        except TypeError as error:
            raise Refused(f"this job cannot be sent to workers: {describe(error)}") from error


class _RayActor(Actor):
    def __init__(self, assignment: Assignment) -> None:
        # Ray limits torch's threads, but not the tokenizer's.
        os.environ.setdefault("RAYON_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "0"))
        super().__init__(assignment)


class _Remote:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Waiting on a plain future leaves signals to Python, where `ray.get` would swallow some."""
        answer: Future[Any] = Future()

        def pass_on(done: Future[Any]) -> None:
            error = done.exception()
            if error is None:
                answer.set_result(done.result())
            elif not isinstance(error, RayTaskError):
                answer.set_exception(Died(_cause_of_death(error)))
            else:
                fault = error.cause
                if not isinstance(fault, BatchgenError):
                    fault = Stopped(f"{type(fault).__name__}: {describe(fault)}")
                fault.__cause__ = Exception(str(error))  # the worker's own traceback
                answer.set_exception(fault)

        getattr(self._handle, method).remote(*arguments).future().add_done_callback(pass_on)
        return answer

    def kill(self) -> None:
        ray.kill(self._handle)


def _cause_of_death(error: BaseException) -> str:
    """The first sentence of Ray's last line, which follows many lines of identifiers."""
    return str(error).strip().rpartition("\n")[2].partition(". ")[0][:200] or type(error).__name__
