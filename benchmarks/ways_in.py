"""Times `generate_dataset` and `datasets.map` against the command, and a JSON Schema against free text.

    python -m benchmarks.ways_in [--rounds 3] [--only ways|schema]

The cases alternate, so that other load on the machine slows them equally. Everything but loading is timed.
"""

import argparse
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import torch
import transformers

import batchgen
from batchgen.cli import commands
from batchgen.engine.text_engine import TextEngine

JOBS = Path(__file__).parent.parent / "jobs"
Case = Callable[[], int]  # does the work, and gives the number of tokens generated


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


@contextmanager
def loading_time() -> Iterator[np.ndarray]:
    """Yield the running total of the wall and CPU time that is spent on loading and freeing models."""
    spent = np.zeros(2)

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: object, **options: object) -> None:
            began = clocks()
            method(*arguments, **options)
            spent[:] += clocks() - began

        return call

    with patch.multiple(
        TextEngine, **{name: timed(getattr(TextEngine, name)) for name in ("__init__", "load", "close")}
    ):
        yield spent


def compare(cases: dict[str, Case], rounds: int) -> None:
    """Print each case's speed as a share of the first case's speed in the same round."""
    speeds: dict[str, list[np.ndarray]] = {name: [] for name in cases}
    for round_ in range(rounds):
        first = round_ % len(cases)
        for name in [*cases][first:] + [*cases][:first]:
            with loading_time() as loading:
                began = clocks()
                tokens = cases[name]()
                speeds[name].append(tokens / (clocks() - began - loading))
    print("\n| Case | Tokens/s | Share | Range | Share by CPU time |\n|---|---|---|---|---|")
    baseline = np.array(next(iter(speeds.values())))
    for name, measured in speeds.items():
        wall, cpu = (np.array(measured) / baseline).T
        print(
            f"| {name} | {statistics.median(each[0] for each in measured):,.0f} | {np.median(wall):.0%} "
            f"| {wall.min():.0%} to {wall.max():.0%} | {np.median(cpu):.0%} |",
            flush=True,
        )


def small_model(like: str, folder: Path) -> Path:
    """Save a small model with random weights. The faster the model, the more the overhead shows."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(like)
    tokenizer = tokenizer.train_new_from_iterator([Path(__file__).read_text()], 1024, show_progress=False)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def ways(model: str, rows: int, rounds: int, scratch: Path) -> None:
    """Compare the ways to run a job. The lengths have a long tail, which makes each batch of `map` wait."""
    lengths = np.random.default_rng(0).lognormal(2, 0.8, rows).astype(int).clip(1, 256).tolist()
    prompts = [f"Tell me about the number {row}." for row in range(rows)]
    dataset = datasets.Dataset.from_dict(
        {"prompt": prompts, "own": [{"max_tokens": each} for each in lengths]}
    )
    dataset.to_parquet(source := scratch / "rows.parquet")
    options = {"row_options": "own", "ignore_eos": True}

    def counted(result: datasets.Dataset) -> int:
        return len(result.data["completions"].combine_chunks().flatten().field("token_ids").flatten())

    def command() -> int:
        flags = [
            "--model",
            model,
            "--row-options",
            "own",
            "--ignore-eos",
            "-o",
            output := tempfile.mkdtemp(dir=scratch),
        ]
        with redirect_stderr(io.StringIO()) as said:
            if commands.execute(["run", str(source), *flags]):
                raise SystemExit(said.getvalue())
        return int(json.loads(Path(output, "_job.json").read_text())["stats"]["output_tokens"])

    def generate_dataset() -> int:
        datasets.config.HF_DATASETS_CACHE = tempfile.mkdtemp(dir=scratch)
        return counted(batchgen.generate_dataset(dataset, model, progress=False, **options))

    def mapped(chosen: datasets.Dataset = dataset) -> int:
        step = batchgen.MapStep(model, **options)
        result = chosen.map(step, batched=True)
        step.close()  # or the next round would find its prompts in the KV cache
        return counted(result)

    mapped(dataset.select(range(min(rows, 50))))  # kernels are compiled at their first use
    compare({"`batchgen run`": command, "`generate_dataset`": generate_dataset, "`map`": mapped}, rounds)


def schema(model: str, rows: int, rounds: int) -> None:
    """Compare decoding with and without a schema, for answers of equal length and cached prompts."""
    people = [json.loads(line)["text"] for line in (JOBS / "people.jsonl").read_text().splitlines()]
    prompts = [
        f"{people[row % len(people)]} Give the name, age, job and city as JSON." for row in range(rows)
    ]
    with batchgen.Generator(model) as generator:

        def lengths(**options: object) -> list[int]:
            results = generator.generate(prompts, temperature=0.7, seed=0, progress=False, **options)
            return [len(result.completions[0].token_ids) for result in results]

        constrained = {"json_schema": JOBS / "person.schema.json"}
        free = {"row_options": [{"max_tokens": each} for each in lengths(**constrained)], "ignore_eos": True}
        compare(
            {"Free": lambda: sum(lengths(**free)), "`--json-schema`": lambda: sum(lengths(**constrained))},
            rounds,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--whole-model", action="store_true", help="compare the ways in on --model itself")
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--schema-rows", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["ways", "schema"])
    given = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.utils.logging.disable_progress_bar()
    print(f"{given.model}, {torch.get_num_threads()} threads, {given.rounds} rounds")
    if given.only != "schema":
        with tempfile.TemporaryDirectory() as scratch:
            model = given.model if given.whole_model else small_model(given.model, Path(scratch, "model"))
            ways(str(model), given.rows, given.rounds, Path(scratch))
    if given.only != "ways":
        schema(given.model, given.schema_rows, given.rounds)


if __name__ == "__main__":
    main()
