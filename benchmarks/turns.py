"""Times processes against each other by letting them run in short turns.

A shared machine's speed drifts by a third within a minute, which is more than the differences to be measured.
This needs only the standard library, since a peer runs it in an environment of its own.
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
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

TURN = 1.0  # seconds: long enough that refilling the processor's caches does not count


class Contender(NamedTuple):
    name: str
    command: list[str]  # which calls `serve`
    variables: dict[str, str]
    order: Any  # what it is to do, as JSON


def serve(work: Callable[[Any], dict[str, Any]]) -> None:
    """In a contender. `work` has one `timed` part."""
    _say(work(json.loads(input())))


@contextmanager
def timed() -> Iterator[None]:
    _say("ready")
    input()
    yield
    _say("done")
    input()


def _say(message: Any) -> None:
    """On a pipe of its own, whatever libraries print."""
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
        )
        os.close(write)
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        self._tell(contender.order)
        self._hear()
        self._process.send_signal(signal.SIGSTOP)
        self._tell("go")

    def turn(self) -> bool:
        """Whether it has finished."""
        began = time.perf_counter()
        self._process.send_signal(signal.SIGCONT)
        finished = bool(select.select([self._pipe], [], [], TURN)[0])
        self._process.send_signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - began
        return finished

    def result(self) -> dict[str, Any]:
        self._hear()
        self._process.send_signal(signal.SIGCONT)
        self._tell("go")
        return self._hear() | {"seconds": self.seconds}

    def _tell(self, message: Any) -> None:
        print(json.dumps(message), file=self._process.stdin, flush=True)

    def _hear(self) -> Any:
        if line := self._pipe.readline():
            return json.loads(line)
        self._log.seek(0)
        sys.exit(f"{self.name} failed:\n{self._log.read()}")


def take_turns(contenders: list[Contender]) -> list[dict[str, Any]]:
    """What each returned, with the `seconds` of its timed part."""
    with ExitStack() as stack:
        unfinished = everyone = [_Running(contender, stack) for contender in contenders]
        while unfinished:
            unfinished = [each for each in unfinished if not each.turn()]
        return [each.result() for each in everyone]
