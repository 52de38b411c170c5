"""Measures how a job scales over Ray workers, and what their coordinator costs.

    python -m benchmarks.scaling [--rows 512] [--only model|coordinator]

It needs two idle cores. Each time runs from the first row assigned to the last published, which leaves out
loading. The exit status is 1 if the target is missed.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.job import pipeline
from batchgen.job.progress import Observer
from benchmarks.pipeline import InstantEngine

LEAST_SPEEDUP = 1.8
GPU_ROWS_PER_SECOND = 1000  # assumed: a small model that gives short answers
PACED_SECONDS = 8


class Stopwatch(Observer):
    """Times a job. The CPU time is that of this process, which runs the coordinator and Ray's client."""

    def begin(self, settings, total, finished, failed):
        self.seconds, self.cpu = -time.perf_counter(), -time.process_time()

    def end(self):
        self.seconds += time.perf_counter()
        self.cpu += time.process_time()


class Instant(InstantEngine):
    READ_AHEAD = 2048  # it reads on its one thread, so it must not wait for more rows than it is assigned


class Paced(Instant):
    """An engine that answers at the rate of a GPU."""

    STEP = 100

    def stream(self, *arguments):
        due = time.monotonic()
        for results in super().stream(*arguments):
            due += len(results) / GPU_ROWS_PER_SECOND
            time.sleep(max(0.0, due - time.monotonic()))
            yield results


def timed(rows, **options):
    chance, watch = random.Random(0), Stopwatch()
    with tempfile.TemporaryDirectory() as scratch:
        prompts = [f"{chance.randrange(10**6)} is my number. Write about it." for _ in range(rows)]
        pq.write_table(pa.table({"prompt": prompts}), path := Path(scratch, "input.parquet"))
        stats = pipeline.run(path, output=Path(scratch, "out"), observer=watch, **options).stats
    assert (stats["rows"], stats["errors"]) == (rows, 0)
    return watch, stats


def model_speedup(model, rows, tokens):
    print("| Workers | Rows | Seconds | Output tokens/s | Speed-up |\n|--:|--:|--:|--:|--:|")
    options = {"device": "cpu", "dtype": "float32", "chat": False, "max_tokens": tokens, "ignore_eos": True}
    rates = []
    for workers in (1, 2):
        watch, stats = timed(rows, workers=workers, model=model, kv_cache="1GiB", **options)
        rates.append(stats["output_tokens"] / watch.seconds)
        print(
            f"| {workers} | {rows} | {watch.seconds:.1f} | {rates[-1]:.0f} | {rates[-1] / rates[0]:.2f}x |",
            flush=True,
        )
    return rates[1] / rates[0]


def coordinator_cost():
    print(
        "| Stand-in engines | Rows | Rows/s | Coordinator's CPU s | CPU µs a row "
        f"| GPUs at {GPU_ROWS_PER_SECOND:,} rows/s that one core could feed |\n|---|--:|--:|--:|--:|--:|"
    )
    cases = [("4, each at a GPU's pace", Paced, 4, 4 * PACED_SECONDS * GPU_ROWS_PER_SECOND)]
    for name, engine, workers, rows in [*cases, ("2 that answer at once", Instant, 2, 200_000)]:
        watch, _ = timed(rows, workers=workers, make_engine=engine)
        per_row = watch.cpu / rows
        print(
            f"| {name} | {rows:,} | {rows / watch.seconds:,.0f} | {watch.cpu:.2f} | {per_row * 1e6:.1f} "
            f"| {1 / per_row / GPU_ROWS_PER_SECOND:,.0f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--only", choices=["model", "coordinator"])
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers inherit it
    if given.only != "model":
        coordinator_cost()
    if given.only == "coordinator":
        return False
    print()
    speedup = model_speedup(given.model, given.rows, given.tokens)
    print(f"{'met' if speedup >= LEAST_SPEEDUP else 'missed'}: {speedup:.2f}x against {LEAST_SPEEDUP}x")
    return speedup < LEAST_SPEEDUP


if __name__ == "__main__":
    sys.exit(main())
