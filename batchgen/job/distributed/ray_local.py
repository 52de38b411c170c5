"""A Ray instance for one job, which listens on loopback and contacts nothing outside the machine.

It is held by a process of its own, this module run as a script. So what it changes in Ray stays out of the
user's process, and a signal for the command does not end the workers before they have saved their rows.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from batchgen.core.errors import Refused

# Despite the name, it holds on Linux too. Without it Ray finds its address by opening a socket to 8.8.8.8,
# and listens on every interface.
ONE_MACHINE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_ADDRESS = "address="


@contextmanager
def private_ray() -> Iterator[str]:
    """Gives its address. It ends when its standard input does, so also if this process is killed."""
    variables = {
        **os.environ,
        ONE_MACHINE: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_worker_niceness": "0",  # at the default of 15, any other program starves the engines
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    line, pipe = [sys.executable, "-Pm", __name__], subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            line, stdin=pipe, stdout=pipe, stderr=log, env=variables, text=True, start_new_session=True
        ) as holder,
    ):
        assert holder.stdin and holder.stdout
        try:
            said = next((each for each in holder.stdout if each.startswith(_ADDRESS)), None)
            if said is None:
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2] or f"status {holder.wait()}"
                raise Refused(f"cannot start Ray: {cause:.300}")
            yield said.removeprefix(_ADDRESS).strip()
        finally:
            holder.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                holder.wait(30)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(holder.pid, signal.SIGKILL)


def _hold() -> None:
    import ray
    from ray._private.node import Node
    from ray._private.utils import get_num_cpus

    # Even with the dashboard and usage reports off, Ray starts this server, which asks the metadata
    # addresses of three clouds where it is. There is no option against that.
    if not hasattr(Node, "start_api_server"):
        sys.exit(f"Ray {ray.__version__} cannot be kept from contacting other machines; use --ray-address")
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    cores = get_num_cpus()  # this heeds a container's quota, but not the cores that Slurm or taskset allows
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    ray.init(
        "local",
        num_cpus=int(cores),
        include_dashboard=False,
        resources={"TPU": 0},  # on finding one, Ray would ask Google's metadata server about it
        object_store_memory=80 << 20,  # about the least allowed: no rows pass through it
        log_to_driver=False,
        _system_config={"enable_metrics_collection": False},
    )
    try:
        print(f"\n{_ADDRESS}{ray.get_runtime_context().gcs_address}", flush=True)
        sys.stdin.read()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    _hold()
