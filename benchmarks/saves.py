"""Measures what one save of the unfinished rows costs, in a large batch of long answers.

    python -m benchmarks.saves [--sequences 2048] [--tokens 10000]

No model runs: the sequences are admitted with their tokens, as after a resume. The share of throughput counts
all of the CPU time as lost, although the engine waits only for the part on its own thread.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from batchgen.core.options import Decoding
from batchgen.core.records import Counters, PartialCompletion, Request
from batchgen.core.step import SchedulerConfig
from batchgen.job.worker import SAVE_SECONDS
from batchgen.outputs import partial_rows
from batchgen.schedule.partial import partial_completions
from batchgen.schedule.scheduler import Scheduler
from batchgen.text import row_state


def running_batch(sequences, tokens):
    length, rng = 2 * tokens + 64, np.random.default_rng(0)
    config = SchedulerConfig(
        blocks=sequences * length // 16,
        block_size=16,
        max_seqs=sequences,
        token_budget=sequences * length,
        max_length=length,
        eos=(0,),
        wide_span=16,
        narrow_span=1,
        min_shared=16,
    )
    scheduler = Scheduler(config, False, Counters())
    for row in range(sequences):
        prompt, answer = (rng.integers(1, 100_000, size, np.int32) for size in (32, tokens))
        partial, state = (
            (PartialCompletion(0, 0, answer, -1.0, False),),
            row_state.GenerationState(row, *[None] * 3),
        )
        scheduler.submit(
            Request(row, prompt, Decoding(max_tokens=tokens + 16), partial=partial, context=state)
        )
    scheduler.admit()
    assert len(scheduler.running.groups) == sequences
    return scheduler.running


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sequences", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=10_000)
    arguments = parser.parse_args()
    running, times = running_batch(arguments.sequences, arguments.tokens), []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as scratch:
            folder, began = Path(scratch), time.process_time()
            rows = row_state.partial_rows(partial_completions(running, []))
            taken = time.process_time()
            table = partial_rows.table_of(
                [partial_rows.PartialRow(row, row, rows[row]) for row in sorted(rows)]
            )
            size = (folder / partial_rows.save(folder, folder, 0.0, table)).stat().st_size
            times.append((taken - began, time.process_time() - taken))
    taking, writing = np.median(times, axis=0)
    print(f"{size / 2**20:.0f} MiB; {taking:.3f} CPU s on the engine's thread, {writing:.3f} on the writer's")
    print(f"{(taking + writing) / SAVE_SECONDS:.2%} of the {SAVE_SECONDS:.0f} s between two saves")


if __name__ == "__main__":
    main()
