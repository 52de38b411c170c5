"""Measures `--update` outside the engine, when 1% of the rows have changed.

    python -m benchmarks.update [--rows 100000 1000000] [--cases parquet jsonl shuffled]

The engine is that of `benchmarks.pipeline`, which answers at once. Each figure comes from a fresh process.
The exit status is 1 if a target is missed.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.pipeline import InstantEngine, measure

MOST_SECONDS_PER_MILLION = 90
MOST_MEMORY_RATIO = 1.25
# For each case: the input's format, the job's options, and whether the update also puts the rows in disorder.
CASES = {
    "parquet": ("parquet", {}, False),
    "jsonl": ("jsonl", {}, False),
    "shuffled": ("parquet", {"temperature": 1.0}, True),
}


def write_input(path, rows, is_edited, is_shuffled):
    import pyarrow as pa
    import pyarrow.parquet as pq

    chance = random.Random(0)
    prompts = [f"Describe {chance.randbytes(32).hex()} briefly." for _ in range(rows)]
    if is_edited:
        prompts[::100] = [each + " Again." for each in prompts[::100]]
    records = [{"id": at, "prompt": prompt} for at, prompt in enumerate(prompts)]
    if is_shuffled:
        chance.shuffle(records)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=rows)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))


def run(path, options, rows, reused):
    from batchgen.job import pipeline

    stats = pipeline.run(path, make_engine=InstantEngine, output=path.with_name("out"), **options).stats
    assert (stats["rows"], stats["errors"], stats["rows_reused"]) == (rows, 0, reused)


def case(name, rows):
    kind, options, is_shuffled = CASES[name]
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, f"input.{kind}")
        measure(write_input, path, rows, False, False)
        _, first_cpu, first_peak = measure(run, path, options, rows, 0)
        measure(write_input, path, rows, True, is_shuffled)
        seconds, cpu, peak = measure(
            run, path, options | {"update": True}, rows, rows - len(range(0, rows, 100))
        )
    print(
        f"| {name} | {rows:,} | {first_cpu:.1f} | {first_peak:.0f} | {seconds:.1f} | {cpu:.1f} | {peak:.0f} |"
    )
    sys.stdout.flush()
    return seconds, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    few, many = arguments.rows
    print("| Case | Rows | First CPU s | First MiB | Update s | Update CPU s | Update MiB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    missed = []
    for name in arguments.cases:
        (_, low), (seconds, high) = case(name, few), case(name, many)
        targets = {
            f"{seconds:.0f} s": seconds <= MOST_SECONDS_PER_MILLION * many / 1_000_000,
            f"memory grows {high / low:.2f}x": high / low <= MOST_MEMORY_RATIO,
        }
        missed += [f"missed: {name}, {figure}" for figure, is_met in targets.items() if not is_met]
    print(*missed or ["every target is met"], sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
