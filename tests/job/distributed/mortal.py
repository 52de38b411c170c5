"""Engines for Ray's workers, which import them by name."""

import os
import resource
import signal
import time
from pathlib import Path

from batchgen.engine.protocol import text_engine
from batchgen.job import writer
from batchgen.outputs.reader import Output
from stand_in import StandIn


def dies_once(options, *, today=None):
    """The real engine. The first to finish some rows is killed, once one of them is published."""
    engine = text_engine(options, today=today)
    stream = engine.stream

    def mortal_stream(*arguments):
        for results in stream(*arguments):
            yield results[:1]
            if results and _is_first():
                row = results[0].row_index
                while Output.read(Path("out")).shard_index.count_missing(range(row, row + 1)):
                    time.sleep(0.05)
                os.kill(os.getpid(), signal.SIGKILL)
            yield results[1:]

    writer.FLUSH_SECONDS, engine.stream = (0.05, 0.05), mortal_stream
    return engine


def _is_first():
    try:
        Path("died").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Segfaults(StandIn):
    """Its process dies on the prompt "poison", as it would in native code."""

    def answer(self, row, options):
        if row.prompt == "poison":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().answer(row, options)
