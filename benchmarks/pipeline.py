"""Measures the speed and memory of a job's reading and writing, with an engine that answers at once.

    python -m benchmarks.pipeline [--rows 100000 1000000] [--inputs parquet jsonl csv]

Each figure comes from a fresh process, and its time includes starting Python. The exit status is 1 if a
target is missed.
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from itertools import islice
from pathlib import Path

from batchgen.core.options import Decoding
from batchgen.core.records import Completion, Counters, Result
from batchgen.engine.protocol import ModelInfo

LEAST_ROWS_PER_SECOND = 10_000
MOST_MEMORY_RATIO = 1.25
MOST_TIME_PER_ROW_RATIO = 1.2
MOST_RESUME_SECONDS = 10


class InstantEngine:
    """An engine that reads as far ahead as the real one, and answers in random order with 16 tokens."""

    kv_used = 0.0
    READ_AHEAD, STEP = 32_768, 256

    def __init__(self, options, *, today=None):
        self.today, self.counters = today or date.today(), Counters()

    def resolve(self, options):
        return ModelInfo(
            revision=None,
            fingerprint="instant",
            dtype="float32",
            device="cpu",
            max_length=4096,
            has_reasoning=False,
            today=self.today,
            weight_bytes=0,
            kv_bytes_per_token=0,
            prompting=options.prompting,
            decoding=Decoding.resolve(options.decoding),
        )

    def preview(self, rows, options):
        return [[0] * 20 for _ in rows]

    def load(self):
        pass

    def partial_rows(self):
        return {}

    def take_notices(self) -> list[str]:
        return []

    def close(self):
        pass

    def stream(self, rows, options, stop=None):
        rows, waiting, chance = iter(rows), [], random.Random(0)
        while waiting.extend(islice(rows, self.READ_AHEAD - len(waiting))) or waiting:
            results = []
            for _ in range(min(self.STEP, len(waiting))):
                place = chance.randrange(len(waiting))
                waiting[place], waiting[-1] = waiting[-1], waiting[place]
                row = waiting.pop()
                completion = Completion(row.prompt[::-1], list(range(1000, 1016)), -1.0, "stop")
                results.append(Result(row.index, 20, (completion,)))
            yield results


def write_input(path, rows):
    chance = random.Random(0)
    records = ({"id": at, "prompt": f"Describe {chance.randbytes(32).hex()} briefly."} for at in range(rows))
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        return pq.write_table(pa.Table.from_pylist(list(records)), path, row_group_size=rows)
    with open(path, "w", newline="") as file:
        if path.suffix == ".jsonl":
            return file.writelines(json.dumps(record) + "\n" for record in records)
        writer = csv.DictWriter(file, ["id", "prompt"])
        writer.writeheader()
        writer.writerows(records)


def run(path, output, rows):
    from batchgen.job import pipeline

    finished = pipeline.run(path, make_engine=InstantEngine, output=output, limit=rows)
    assert (finished.stats["rows"], finished.stats["errors"]) == (rows, 0)


def export(output):
    from batchgen.cli.export import export
    from batchgen.engine.protocol import text_engine
    from batchgen.job.identity import Vocabulary
    from batchgen.outputs.reader import Output

    job = Output.read(output, verify=True)
    export(job, output.with_suffix(".parquet"), Vocabulary(job.manifest, text_engine))


def _with_usage(function, *arguments):
    function(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.process_time(), peak


def measure(function, *arguments):
    """Return the seconds, CPU seconds and peak MiB of a call in a new process."""
    began = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        cpu, peak = process.submit(_with_usage, function, *arguments).result()
    return time.perf_counter() - began, cpu, peak


def case(kind, rows):
    with tempfile.TemporaryDirectory() as scratch:
        path, whole, part = (Path(scratch, name) for name in (f"input.{kind}", "whole", "part"))
        measure(write_input, path, rows)
        seconds, cpu, peak = measure(run, path, whole, rows)
        measure(run, path, part, rows * 99 // 100)
        resume, _, _ = measure(run, path, part, rows)
        export_seconds, _, export_peak = measure(export, whole)
    print(
        f"| {kind} | {rows:,} | {seconds:.1f} | {cpu:.1f} | {rows / seconds:,.0f} | {peak:.0f} "
        f"| {resume:.1f} | {export_seconds:.1f} | {export_peak:.0f} |",
        flush=True,
    )
    return seconds, peak, resume


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument(
        "--inputs", nargs="+", choices=["parquet", "jsonl", "csv"], default=["parquet", "jsonl", "csv"]
    )
    arguments = parser.parse_args()
    few, many = arguments.rows
    print("| Input | Rows | Seconds | CPU s | Rows/s | Peak MiB | Resume at 99%, s | Export s | Export MiB |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    missed = []
    for kind in arguments.inputs:
        (short, low, _), (long, high, resume) = case(kind, few), case(kind, many)
        targets = {
            f"{many / long:,.0f} rows/s": many / long >= LEAST_ROWS_PER_SECOND,
            f"memory grows {high / low:.2f}x": high / low <= MOST_MEMORY_RATIO,
            f"time grows {long / short:.1f}x": long / short <= MOST_TIME_PER_ROW_RATIO * many / few,
            f"resuming takes {resume:.1f} s": resume <= MOST_RESUME_SECONDS,
        }
        missed += [f"missed: {kind}, {figure}" for figure, is_met in targets.items() if not is_met]
    print(*missed or ["every target is met"], sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
