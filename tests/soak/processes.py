"""Runs the command and its workers in forks of this process, which has already imported everything.

A fork starts in milliseconds, where a new Python takes seconds to import torch. The workers are the real
`Actor`s under the real `Coordinator`; only Ray, which would start them, is replaced.
"""

import errno
import fcntl
import mmap
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, Pipe

from tqdm import tqdm

from batchgen.cli import commands
from batchgen.core.errors import BatchgenError, Stopped
from batchgen.job.distributed import child, ray_cluster
from batchgen.job.distributed.actor import Actor
from batchgen.job.distributed.coordinator import WorkerDied
from batchgen.job.guards import errors_as

LOG = "log.txt"
CRASHED = 70  # the status of a fork that ended in a traceback
_HUNG_SECONDS = 600
_ORPHAN_SECONDS = 2.0  # that a worker goes on after its command has died, as it may on a cluster


class Processes:
    """The processes of one job."""

    def __init__(self, make_engine, has_locks):
        self._make_engine, self._has_locks = make_engine, has_locks
        self._children = []

    def run(self, arguments, fault):
        """Run the command, and return its status and whether the fault struck."""
        struck = mmap.mmap(-1, 1)  # shared with the forks
        requests, theirs = socket.socketpair()

        def arm(is_worker):
            if fault and fault.in_worker == is_worker:
                fault.arm(lambda: struck.__setitem__(0, 1))

        def command():
            self._replace_ray(theirs)
            arm(is_worker=False)
            return commands.execute(arguments, self._make_engine)

        pid, workers = self._fork(command), 0
        theirs.close()
        # The command asks for its workers here, since it has threads and so cannot fork them safely itself.
        while select.select([requests], [], [], _HUNG_SECONDS)[0]:
            _, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
            if not descriptors:
                requests.close()
                self._children.remove(pid)
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), bool(struck[0])
            with Connection(descriptors[0]) as connection:
                self._fork(lambda: (workers or arm(is_worker=True), _serve(connection))[1])  # noqa: B023
            workers += 1
        raise AssertionError("the command hangs")

    def _fork(self, main):
        sys.stdout.flush()
        if pid := os.fork():
            self._children.append(pid)
            return pid
        status = CRASHED
        try:
            os.dup2(os.open(LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            tqdm.set_lock(threading.RLock())  # All forks share tqdm's own, which a killed one would keep.
            if not self._has_locks:
                fcntl.flock = _no_locks
            status = main()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    @staticmethod
    def _replace_ray(requests):
        ray_cluster.connected = lambda address: nullcontext()
        ray_cluster.Spawner = lambda config: lambda: _ForkHandle(config, requests)
        child.ChildHandle = lambda config: _ForkHandle(config, requests)

    def close(self):
        """End the workers that are left."""
        for pid in self._children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _no_locks(descriptor, operation):
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


class _ForkHandle:
    """An `ActorHandle` for a forked worker."""

    def __init__(self, config, requests):
        self._connection, theirs = Pipe()
        with theirs:
            socket.send_fds(requests, [b"w"], [theirs.fileno()])
        self._pid = self._connection.recv()  # it is not reaped before the job ends, so it stays this worker's
        self._connection.send(config)
        self._calls = ThreadPoolExecutor(1)

    def call(self, method, *arguments):
        return self._calls.submit(self._call, method, arguments)

    def _call(self, method, arguments):
        try:
            self._connection.send((method, arguments))
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerDied("it was killed") from None
        if isinstance(answer, BatchgenError):
            raise answer
        return answer

    def kill(self):
        os.kill(self._pid, signal.SIGKILL)


def _serve(connection):
    with suppress(EOFError, ConnectionError):
        connection.send(os.getpid())
        actor = Actor(connection.recv())
        while True:
            method, arguments = connection.recv()
            try:
                with errors_as(Stopped):
                    answer = getattr(actor, method)(*arguments)
            except BatchgenError as error:
                answer = error
            connection.send(answer)
    time.sleep(_ORPHAN_SECONDS)
    return 0
