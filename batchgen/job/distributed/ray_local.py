"""Starts a private Ray for one job. It listens on loopback and contacts nothing outside the machine.

Ray is started by a child process, which runs this module as a script. That keeps its settings out of the
user's process, and a Ctrl-C for the command does not end the workers before they have saved their rows.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from batchgen.core.errors import Refused
from batchgen.core.resources import usable_cores

SETTINGS = {
    # Despite its name, this applies on Linux too. Without it, Ray finds its own address by opening a socket
    # to 8.8.8.8, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",  # At the default of 15, any other program starves the engines.
}
_ADDRESS_PREFIX = "address="


@contextmanager
def private_ray() -> Iterator[str]:
    """Start Ray and yield its address. Ray ends when a pipe from this process closes, even by a kill."""
    environment = {**os.environ, **SETTINGS, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command, pipe = [sys.executable, "-Pm", __name__], subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True, start_new_session=True
        ) as child,
    ):
        assert child.stdin and child.stdout
        try:
            line = next((each for each in child.stdout if each.startswith(_ADDRESS_PREFIX)), None)
            if line is None:
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2] or f"status {child.wait()}"
                raise Refused(f"cannot start Ray: {cause:.300}")
            yield line.removeprefix(_ADDRESS_PREFIX).strip()
        finally:
            child.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                child.wait(30)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)


@contextmanager
def joining_on_loopback() -> Iterator[None]:
    """Keep Ray in this process from replacing a loopback address with the machine's outward one.

    The public setting for this is read when Ray is imported, which the user's program may have done already.
    """
    from ray._private import ray_constants

    usual, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = usual


def disable_api_server() -> None:
    """Keep Ray from starting its API server, or exit if this version of Ray has no way to.

    Even with the dashboard and usage reports off, that server queries the metadata addresses of three clouds.
    Ray has no setting against it.
    """
    import ray
    from ray._private import node, ray_constants

    if not (hasattr(node.Node, "start_api_server") and hasattr(ray_constants, "ENABLE_RAY_CLUSTER")):
        sys.exit(f"Ray {ray.__version__} cannot be kept from contacting other machines; use --ray-address")
    node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def _serve() -> None:
    """Run Ray until standard input is closed."""
    import ray

    disable_api_server()
    context = ray.init(
        "local",
        num_cpus=usable_cores(),  # Ray's own count ignores the cores that Slurm or taskset allows.
        include_dashboard=False,
        resources={"TPU": 0},  # If Ray found a TPU, it would ask Google's metadata server about it.
        object_store_memory=80 << 20,  # This is about the least allowed. No rows pass through it.
        log_to_driver=False,
    )
    with context:
        print(f"\n{_ADDRESS_PREFIX}{ray.get_runtime_context().gcs_address}", flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _serve()
