"""This module compiles each new grammar in a child process first, under limits on time, memory and stack.

llguidance is native code that cannot be interrupted, and a schema's size does not tell what it will cost.
A chain of 1,000 `$ref`s overflows the stack, and a large `multipleOf` takes time and memory in proportion to
its value. Such a grammar kills only the child, which runs this module as a script and needs no vocabulary.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection, Pipe

from llguidance import LLMatcher, LLTokenizer

MAX_CPU_SECONDS = 5
MAX_MEMORY_MIB = 512
_TOO_DEEP = "it is nested too deeply, counting each $ref that is followed"
_CAUSES: dict[int, str] = {
    signal.SIGPROF: f"it takes more than {MAX_CPU_SECONDS} s to compile",
    signal.SIGABRT: f"it takes more than {MAX_MEMORY_MIB} MiB to compile",  # how Rust ends without memory
    signal.SIGSEGV: _TOO_DEEP,
    signal.SIGBUS: _TOO_DEEP,  # on macOS
}


class GrammarTrials:
    """`GrammarTrials` owns the child. It is started on first use, and again after each death."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._parent_pid = 0
        self._lock = threading.Lock()
        self.problem = lru_cache(256)(self._problem)  # Many rows may have the same costly schema.

    def _problem(self, grammar: str) -> str | None:
        """Return the limit that a grammar exceeds, or None if it is safe to compile (valid or not)."""
        with self._lock:
            # A forked process, such as a worker of `datasets.map`, must not share its parent's child.
            if self._child is None or self._parent_pid != os.getpid() or self._child.poll() is not None:
                self._child = self._start()
            child, self._child = self._child, None  # If the wait is interrupted, its answer is never read.
            try:
                self._connection.send(grammar)
                self._connection.recv()
            except (EOFError, ConnectionError):
                if cause := _CAUSES.get(-child.wait()):
                    return cause
                raise RuntimeError(f"the process that checks grammars ended with {child.wait()}") from None
            self._child = child
            return None

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        self._parent_pid = os.getpid()
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-Pm", __name__, str(MAX_CPU_SECONDS), str(MAX_MEMORY_MIB)],
                stdin=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # so that Ctrl-C does not reach it
            )
        weakref.finalize(self._connection, _end, child, os.getpid())
        return child


def _end(child: subprocess.Popen[bytes], parent_pid: int) -> None:
    if os.getpid() == parent_pid:
        child.kill()
        child.wait()


def _stack_bytes() -> int:
    """Return a stack size that is safely below that of any thread of the parent."""
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    # Under `ulimit -s unlimited`, glibc gives a thread 2 MiB.
    usual = 2 << 20 if limit == resource.RLIM_INFINITY else min(limit, 8 << 20)
    return usual * 3 // 4 >> 16 << 16


def _serve(connection: Connection, cpu_seconds: float, memory_mib: int) -> None:
    """Compile each grammar that arrives, and answer if this process survives it."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A batch system signals every process of a job.
    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, memory_mib << 20)):
        with suppress(ValueError):  # The user's own limit is lower still.
            resource.setrlimit(kind, (limit, limit))
    tokenizer = LLTokenizer("byte")
    threading.stack_size(_stack_bytes())

    def compile_grammar(grammar: str) -> None:
        LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()

    with ThreadPoolExecutor(1) as thread, suppress(EOFError, ConnectionError):
        while True:
            grammar = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            thread.submit(compile_grammar, grammar).exception()  # The parent reports an error itself.
            connection.send(None)


if __name__ == "__main__":
    _serve(Connection(0), float(sys.argv[1]), int(sys.argv[2]))
