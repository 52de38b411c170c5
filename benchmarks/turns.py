"""Compares the speed of processes by running them in short, alternating turns.

A shared machine's speed drifts by a third within a minute, which is more than the differences to be measured.
This module uses only the standard library, because other engines import it in their own environments.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

TURN = 1.0  # seconds: long enough that refilling the processor's caches does not count


class Contender(NamedTuple):
    name: str
    command: list[str]  # It must call `serve`.
    variables: dict[str, str]
    task: Any  # the argument of its `work`, which is sent as JSON


def serve(work: Callable[[Any], dict[str, Any]]) -> None:
    """Run `work` in a contender's process, and send back its result. It must use `timed` exactly once."""
    _send_to_parent(work(json.loads(input())))


@contextmanager
def timed() -> Iterator[None]:
    _send_to_parent("ready")
    input()
    yield
    _send_to_parent("done")
    input()


def _send_to_parent(message: Any) -> None:
    """Send a message to the parent. It has a pipe of its own, because libraries print to stdout."""
    with open(int(os.environ["TURNS_PIPE"]), "w", closefd=False) as pipe:
        print(json.dumps(message), file=pipe)


class _Running:
    def __init__(self, contender: Contender, stack: ExitStack) -> None:
        self.name, self.seconds = contender.name, 0.0
        read, write = os.pipe()
        self._pipe = stack.enter_context(open(read))  # noqa: SIM115
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = subprocess.Popen(
            contender.command,
            cwd=Path(__file__).parents[1],
            env=os.environ | contender.variables | {"TURNS_PIPE": str(write)},
            pass_fds=[write],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            text=True,
            process_group=0,  # A server that it starts takes the same turns.
        )
        os.close(write)
        stack.enter_context(self._process)
        stack.callback(self._signal, signal.SIGKILL)
        self._send(contender.task)
        self._receive()
        self._signal(signal.SIGSTOP)
        self._send("go")

    def turn(self) -> bool:
        """Let the process run for one turn, and return whether it has finished."""
        began = time.perf_counter()
        self._signal(signal.SIGCONT)
        finished = bool(select.select([self._pipe], [], [], TURN)[0])
        self._signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - began
        return finished

    def result(self) -> dict[str, Any]:
        self._receive()
        self._signal(signal.SIGCONT)
        self._send("go")
        return self._receive() | {"seconds": self.seconds}

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _send(self, message: Any) -> None:
        print(json.dumps(message), file=self._process.stdin, flush=True)

    def _receive(self) -> Any:
        if line := self._pipe.readline():
            return json.loads(line)
        self._log.seek(0)
        sys.exit(f"{self.name} failed:\n{self._log.read()}")


def take_turns(contenders: list[Contender]) -> list[dict[str, Any]]:
    """Run the contenders in turns, and return each one's result with the `seconds` of its timed part."""
    with ExitStack() as stack:
        unfinished = everyone = [_Running(contender, stack) for contender in contenders]
        while unfinished:
            unfinished = [each for each in unfinished if not each.turn()]
        return [each.result() for each in everyone]
