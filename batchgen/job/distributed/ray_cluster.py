"""Runs workers on Ray: joins a cluster, divides its devices among the workers, and calls their actors."""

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
from typing import Any

from batchgen.core.errors import BatchgenError, Refused, Stopped
from batchgen.core.options import EngineOptions
from batchgen.job.distributed.actor import Actor, ActorConfig
from batchgen.job.distributed.coordinator import WorkerDied
from batchgen.job.distributed.ray_local import joining_on_loopback, private_ray
from batchgen.outputs.disk import describe

# Ray reads these settings when it is imported. They are then removed, so that no child inherits them.
_DRIVER_SETTINGS = {
    "RAY_NUM_REDIS_GET_RETRIES": "1",  # Each attempt to reach a cluster that is down takes 40 seconds.
    "RAY_DEDUP_LOGS_SKIP_REGEX": "^A worker died",  # The coordinator reports that in one line.
}
with ExitStack() as _settings:
    for _name in _DRIVER_SETTINGS.keys() - os.environ.keys():
        os.environ[_name] = _DRIVER_SETTINGS[_name]
        _settings.callback(os.environ.pop, _name)
    import ray
    from ray.exceptions import AuthenticationError, RayTaskError
    from ray.job_config import JobConfig

_CONNECT_SECONDS = 20
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"  # how every gRPC connection begins
_HTTP2_SETTINGS = b"\0\0\0\4\0\0\0\0\0"
_TOKEN_ADVICE = (
    "put the output of the head's `ray get-auth-token` in ~/.ray/auth_token, "
    "and set RAY_AUTH_MODE as it is set there"
)
_CORES_PER_GPU = 4  # for the engine's loop, reading, tokenizing and writing


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connect to the cluster at `address`, or to a private Ray if that is None.

    If the user's program is connected already, its connection is used and left open.
    """
    if ray.is_initialized():
        if address is None:
            raise Refused("this process is already connected to Ray: pass ray_address='auto' to use that")
        yield
        return
    with ExitStack() as stack:
        if address is None:
            address = stack.enter_context(private_ray())
            stack.enter_context(joining_on_loopback())
        elif address != "auto":
            _check_address(address)
        stack.callback(_disconnect)
        try:
            with _keeping_sigterm_handler():
                # The workers' output would garble the progress display. Their errors come back with calls.
                ray.init(address, job_config=_SameImports(), log_to_driver=False, logging_level=logging.ERROR)
        except AuthenticationError as error:
            raise Refused(
                f"cannot authenticate with the Ray cluster at {address}: {_TOKEN_ADVICE}"
            ) from error
        except Exception as error:
            # Earlier versions of Ray report a wrong token as a failure to connect.
            advice = f"; if it is running, {_TOKEN_ADVICE}" if isinstance(error, ConnectionError) else ""
            raise Refused(f"cannot join the Ray cluster at {address}: {describe(error)}{advice}") from error
        yield


class _SameImports(JobConfig):
    """Keeps the current folder off the workers' import path, unless it is on this process's.

    Ray puts it first, so a user's `random.py` would be run in place of the library. There is no setting for
    this. If Ray renames the method, it is no longer called, and workers import as Ray's usually do.
    """

    def _serialize(self) -> Any:
        ours = set(map(os.path.realpath, sys.path))
        self._py_driver_sys_path = [
            each for each in self._py_driver_sys_path if os.path.realpath(each) in ours
        ]
        return super()._serialize()


def _check_address(address: str) -> None:
    """Refuse an address where no gRPC server listens. Ray would wait long, and ignore Ctrl-C meanwhile."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            connection.sendall(_HTTP2_PREFACE + _HTTP2_SETTINGS)
            if connection.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS[3:4]:  # the first frame's type
                raise OSError("something else listens there; give the --port of `ray start --head`")
    except OSError as error:
        raise Refused(f"cannot reach a Ray cluster at {address}: {error.strerror or error}") from None


def _disconnect() -> None:
    with _keeping_sigterm_handler():
        ray.shutdown()


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Restore the handler of SIGTERM afterwards. Ray installs one that exits without saving any rows."""
    usual = signal.getsignal(signal.SIGTERM)
    if usual is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, usual)
    except SystemExit as ending:
        if ending.code == signal.SIGTERM:  # Ray's handler got the signal, so pass it on to the usual one.
            signal.raise_signal(signal.SIGTERM)
        raise


@dataclass(frozen=True)
class WorkerResources:
    """The resources of one worker. Ray shows it only its own GPUs, and sets its threads to its cores."""

    cores: float
    gpus: int
    kv_cache: int | None  # in bytes; None leaves it to the engine


def resources_per_worker(
    nodes: list[dict[str, float]], workers: int, options: EngineOptions, may_grow: bool
) -> WorkerResources:
    """Divide the nodes' resources equally among the workers. A worker's devices are all on one node.

    A cluster that `may_grow` is not refused for having too few GPUs, since an autoscaler may add more.
    """
    with_gpus, ranks = [node for node in nodes if node.get("GPU")], options.tensor_parallel
    if options.device == "cuda" or (options.device == "auto" and with_gpus):
        room = sum(int(node["GPU"]) // ranks for node in with_gpus)
        if room < workers and not may_grow:
            raise Refused(
                f"--workers {workers} needs {workers * ranks} GPUs, "
                f"and Ray finds {sum(node['GPU'] for node in with_gpus):.0f}"
            )
        cores = min([_CORES_PER_GPU, *(node.get("CPU", 0) / node["GPU"] for node in with_gpus)]) * ranks
        return WorkerResources(_round_cores(cores), ranks, options.kv_cache)
    nodes = [node for node in nodes if node.get("CPU")]
    if not nodes:
        return WorkerResources(ranks, 0, options.kv_cache)
    # Take the largest number of cores at which the nodes have room for every worker.
    splits = sorted(node["CPU"] / count for node in nodes for count in range(1, workers + 1))
    cores = _round_cores(splits[-workers])
    # An engine would take a quarter of its node's free memory, however many others share that node.
    kv_cache = int(min(node["memory"] / node["CPU"] for node in nodes) * cores / 4)
    return WorkerResources(cores, 0, options.kv_cache or kv_cache)


def _round_cores(cores: float) -> float:
    """Round down to an amount that Ray can schedule. It allows fractions only below 1."""
    return math.floor(cores) if cores >= 1 else math.floor(cores * 10_000) / 10_000


class Spawner:
    """Starts a Ray actor for each call, with one worker's resources."""

    def __init__(self, config: ActorConfig) -> None:
        job = config.job
        options = job.options
        by_id = {node["NodeID"]: node for node in ray.nodes()}
        here = by_id[ray.get_runtime_context().get_node_id()]
        self._raylet = here["NodeManagerAddress"], here["NodeManagerPort"]
        nodes = [node["Resources"] for node in by_id.values() if node["Alive"]]
        may_grow = options.scale.ray_address is not None
        each = resources_per_worker(nodes, config.workers, options.engine, may_grow)
        engine = replace(options.engine, kv_cache=each.kv_cache, device="cuda" if each.gpus else "cpu")
        self._config = replace(config, job=replace(job, options=replace(options, engine=engine)))
        self._actor_class = ray.remote(num_cpus=each.cores, num_gpus=each.gpus, max_restarts=0)(_RayActor)

    def __call__(self) -> "_RayHandle":
        # If Ray has ended on this node, every actor is dead, and a replacement would wait for ever.
        try:
            socket.create_connection(self._raylet, _CONNECT_SECONDS).close()
        except OSError as error:
            raise Stopped(f"Ray has ended on this machine: {describe(error)}") from None
        try:
            return _RayHandle(self._actor_class.remote(self._config))
        except TypeError as error:
            raise Refused(f"this job cannot be sent to workers: {describe(error)}") from error


class _RayActor(Actor):
    def __init__(self, config: ActorConfig) -> None:
        # Ray limits torch's threads, but not the tokenizer's.
        os.environ.setdefault("RAYON_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "0"))
        super().__init__(config)


class _RayHandle:
    """An `ActorHandle` for a Ray actor."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        # Python handles signals while it waits on a plain future, whereas `ray.get` would swallow some.
        answer: Future[Any] = Future()

        def pass_on(done: Future[Any]) -> None:
            error = done.exception()
            if error is None:
                answer.set_result(done.result())
            elif not isinstance(error, RayTaskError):
                answer.set_exception(WorkerDied(_cause_of_death(error)))
            else:
                fault = error.cause
                if not isinstance(fault, BatchgenError):
                    fault = Stopped(f"{type(fault).__name__}: {describe(fault)}")
                fault.__cause__ = Exception(str(error))  # the worker's own traceback
                answer.set_exception(fault)

        getattr(self._actor, method).remote(*arguments).future().add_done_callback(pass_on)
        return answer

    def kill(self) -> None:
        ray.kill(self._actor)


def _cause_of_death(error: BaseException) -> str:
    """Return the first sentence of the last line of Ray's message. The lines before it are identifiers."""
    return str(error).strip().rpartition("\n")[2].partition(". ")[0][:200] or type(error).__name__
