"""An engine with no model. Its answer is a hash of the row, so a test can tell whose answer it has.

Run as a script, this is the `batchgen` command on that engine, flushing often.
"""

import json
import os
import random
import sys
import time
import zlib
from dataclasses import replace
from datetime import date
from itertools import islice

from batchgen.core.errors import Refused, RowError
from batchgen.core.options import Decoding
from batchgen.core.records import Completion, Counters, Result, TokenLogprob
from batchgen.engine.protocol import ModelInfo


def text_for(index, prompt, sample=0):
    return f"{zlib.crc32(json.dumps([index, prompt, sample]).encode()):08x}"


class StandIn:
    """Finishes rows out of order. A prompt longer than `max_length` characters is too long."""

    revision = "commit-1"
    kv_used = 0.5
    window, per_step, pause = 64, 8, 0.0

    def __init__(self, options, *, today=None):
        if options.model == "unknown":
            raise Refused("there is no model 'unknown'")
        self.options = options
        self.fingerprint = os.path.basename(options.model)
        self.dtype = "float32" if options.dtype == "auto" else options.dtype
        self.max_length = options.max_length or 2000
        self.today = today or date.today()
        self.counters = Counters()
        self.seen = []
        self.loaded = False

    def resolve(self, options):
        return ModelInfo(
            revision=self.revision,
            fingerprint=self.fingerprint,
            dtype=self.dtype,
            device="cpu",
            max_length=self.max_length,
            has_reasoning=False,
            today=self.today,
            weight_bytes=1 << 20,
            kv_bytes_per_token=256,
            prompting=replace(options.prompting, chat=options.prompting.chat is not False),
            decoding=Decoding.resolve(options.decoding),
        )

    def preview(self, rows, options):
        return [self.fault(row, options) or list(str(row.prompt).encode()) for row in rows]

    def text_of(self, tokens):
        return f"<user>{bytes(tokens).decode()}"

    def bytes_of(self, token):
        return bytes([token])

    def load(self):
        self.loaded = True

    def partial_rows(self):
        return {}

    def take_notices(self):
        return []

    def close(self):
        pass

    def fault(self, row, options):
        if row.error:
            return row.error
        if not row.prompt or not isinstance(row.prompt, str | list):
            return RowError("empty", "the prompt is empty")
        if len(row.prompt) > self.max_length and not options.prompting.truncate:
            return RowError("too_long", "the prompt is too long")
        return None

    def stream(self, rows, options, stop=None):
        assert self.loaded
        rows, waiting, order = iter(rows), [], random.Random(0)
        while not (stop and stop.is_set()):
            waiting += islice(rows, self.window - len(waiting))
            if not waiting:
                return
            order.shuffle(waiting)
            time.sleep(self.pause)
            finished, waiting = waiting[: self.per_step], waiting[self.per_step :]
            self.counters.steps += 1
            yield [self.answer(row, options) for row in finished]

    def answer(self, row, options):
        self.seen.append(row)
        if error := self.fault(row, options):
            return Result.failed(row.index, error)
        own = json.loads(row.options) if isinstance(row.options, str) else row.options or {}
        decoding = {**options.decoding, **{name: value for name, value in own.items() if value is not None}}
        extra = {"score": -0.5} if decoding.get("beam", 1) > 1 else {}
        if (top_logprobs := decoding.get("logprobs")) is not None:
            top = [TokenLogprob(65 + rank, chr(65 + rank), -0.5) for rank in range(top_logprobs)]
            extra |= {"token_logprobs": [-0.5, -0.5], "top_logprobs": [top, top]}
        reason = "length" if decoding.get("max_tokens") == 2 else "stop"
        completions = tuple(
            Completion(text_for(row.index, row.prompt, sample), [65, 90], -1.0, reason, turn=turn, **extra)
            for sample in range(decoding.get("n", 1))
            for turn in (range(len(row.prompt)) if row.is_conversation else [None])
        )
        self.counters.tokens_generated += 2 * len(completions)
        self.counters.prompt_tokens_computed += len(row.prompt)
        return Result(row.index, len(row.prompt), completions)


if __name__ == "__main__":
    from batchgen.cli import commands
    from batchgen.job import writer

    StandIn.pause = float(os.environ.get("STAND_IN_PAUSE", 0))
    writer.FLUSH_SECONDS = (float(os.environ.get("STAND_IN_FLUSH", 0.02)),) * 2
    sys.exit(commands.execute(sys.argv[1:], StandIn))
