"""Runs an `Actor` in a child process, without Ray, so that the command outlives a crash of its engine.

The child runs this module as a script, and answers pickled calls on a socket.
"""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from batchgen.core.errors import BatchgenError, Stopped
from batchgen.engine.protocol import EngineFactory
from batchgen.job.distributed.actor import Actor, ActorConfig
from batchgen.job.distributed.coordinator import WorkerDied
from batchgen.job.guards import errors_as


def is_importable(make_engine: EngineFactory) -> bool:
    """Return whether a child can import the factory by name, as it can the real engine's."""
    name = getattr(make_engine, "__qualname__", "")
    module = sys.modules.get(make_engine.__module__)
    return module is not sys.modules["__main__"] and getattr(module, name, None) is make_engine


class ChildHandle:
    """An `ActorHandle` for a child process. The child ends with this process, even if that is killed."""

    def __init__(self, config: ActorConfig) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # so that `kill` also ends the ranks of --tensor-parallel
            )
        self._calls = ThreadPoolExecutor(1, "child")
        self._calls.submit(self._connection.send, config)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._calls.submit(self._call, method, arguments)

    def kill(self) -> None:
        """Kill the child and wait for it, since its replacement needs the device's memory."""
        assert self._process.stdin
        if not self._process.stdin.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.stdin.close()
            self._process.wait()
            self._calls.submit(self._connection.close)

    def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            self._connection.send((method, arguments))
            answer = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            raise WorkerDied(signal.strsignal(-status) if status < 0 else f"exit status {status}") from None
        if isinstance(answer, BatchgenError):
            raise answer
        return answer


def _serve(connection: Connection) -> None:
    """Answer calls until the parent has gone."""

    def exit_with_parent() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)  # this child's own group

    threading.Thread(target=exit_with_parent, daemon=True).start()
    # A batch system signals every process of a job. The parent then asks for the finished rows to be saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    with suppress(EOFError, ConnectionError):
        actor = Actor(connection.recv())
        while True:
            method, arguments = connection.recv()
            try:
                with errors_as(Stopped):
                    answer = getattr(actor, method)(*arguments)
            except BatchgenError as error:
                answer = error
            connection.send(answer)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
