"""Repeats the experiments of the PagedAttention paper (Kwon et al., SOSP 2023) on batchgen's scheduler.

Experiments that depend only on lengths run without a device. Those on beam search, shared prefixes and
swapping use a real model.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet

import batchgen
from batchgen.core.options import Decoding, EngineOptions
from batchgen.core.records import Request, kv_figures
from batchgen.core.step import Move
from batchgen.device.config import DeviceConfig, find_platform
from batchgen.device.loader import ModelLoader
from batchgen.device.platform import fastest
from batchgen.device.runner import ModelRunner
from batchgen.engine.core import EngineCore
from batchgen.model.checkpoint import Checkpoint
from benchmarks.plots import plot_paper
from benchmarks.reservation import POLICIES, reserve
from benchmarks.simulation import simulate
from benchmarks.standins import NoDevice
from benchmarks.workloads import ALPACA, SHAREGPT, Random, build

PAPER_POOL = 15_700  # slots for OPT-13B on an A100
WIDTHS = (2, 4, 6)
BLOCK_SIZES = (1, 4, 16, 64, 256)
EXAMPLES = {"one example": 80, "five examples": 341}  # tokens in the paper's prefixes for translation
Figures = dict[str, Any]


def useful_memory() -> Figures:
    work = Random(0).trace(SHAREGPT, 1000)
    figures = {
        policy: dict(zip(("useful", "rows"), reserve(work, PAPER_POOL, policy), strict=True))
        for policy in POLICIES
    }
    ours = simulate(work, NoDevice(PAPER_POOL))
    return figures | {
        "batchgen": {"useful": ours.useful, "rows": ours.seqs, "of allocated": ours.utilization}
    }


def saved_by_sampling() -> Figures:
    return {
        name: {
            n: simulate(Random(0).trace(means, 500, n=n, temperature=1), NoDevice(2_000_000)).saved
            for n in WIDTHS
        }
        for name, means in (("Alpaca", ALPACA), ("ShareGPT", SHAREGPT))
    }


def block_sizes() -> Figures:
    figures: Figures = {}
    for name, work in (
        ("Alpaca", Random(0).trace(ALPACA, 2000)),
        ("ShareGPT", Random(0).trace(SHAREGPT, 300)),
    ):
        outcomes = {size: simulate(work, NoDevice(PAPER_POOL, size)) for size in BLOCK_SIZES}
        figures[name] = {
            size: {"of allocated": each.utilization, "rows": each.seqs} for size, each in outcomes.items()
        }
    return figures


def planning() -> Figures:
    """Measure admission by forecast and ordering by prefix. The paper has no such experiment."""
    chat, prefix = build("chat"), build("prefix")
    pool = simulate(chat, NoDevice(2_000_000)).peak_tokens // 10
    figures: Figures = {}
    for limit in (int(chat.lengths.max()), 7000):
        outcome = simulate(replace(chat, options={"max_tokens": limit}), NoDevice(pool))
        figures[f"limit {limit}"] = {
            "full": outcome.fullness,
            "of allocated": outcome.utilization,
            "twice": outcome.twice,
        }
    computed = simulate(prefix, NoDevice(3 * 2048 + 1024)).counters.prompt_tokens_computed
    return figures | {"prompt tokens over distinct": computed / prefix.distinct_prompt_tokens}


def saved_by_beams(model: str, prompts: list[str]) -> Figures:
    figures = {}
    for width in WIDTHS:
        with batchgen.Generator(model, prefix_sharing=False) as generator:  # the paper counts forks alone
            generator.generate(prompts, beam=width, max_tokens=96)
            figures[width] = kv_figures(generator._engine.counters.as_dict())["kv_saved_by_sharing"]
    return figures


def load(model: str, **options: Any) -> ModelRunner:
    given = EngineOptions(**options)
    checkpoint, platform = Checkpoint(model), find_platform(given.device)
    config = DeviceConfig.choose(checkpoint.spec, checkpoint.dtype, platform, given)
    return ModelLoader(checkpoint.spec, config).load(checkpoint.weights)


def seconds_for(runner: ModelRunner, prompts: list[np.ndarray], max_tokens: int, sharing: bool) -> float:
    engine, decoding = EngineCore(runner, prefix_sharing=sharing), Decoding(max_tokens=max_tokens)
    began = time.perf_counter()
    engine.run(Request(row, prompt, decoding) for row, prompt in enumerate(prompts))
    return time.perf_counter() - began


def shared_prefix(model: str) -> Figures:
    """Return the speed-up from prefix sharing, for sentences of 25 tokens in and 25 out."""
    runner, draw, figures = load(model), Random(0), {}
    rows = runner.config.max_seqs // 16
    seconds_for(runner, draw.prompts(np.full(2, 64)), 2, True)
    for name, length in EXAMPLES.items():
        [prefix] = draw.prompts(np.array([length]))
        prompts = [np.concatenate([prefix, own]) for own in draw.prompts(np.full(rows, 25))]
        figures[name] = seconds_for(runner, prompts, 25, False) / seconds_for(runner, prompts, 25, True)
    return figures


def recovery(model: str, block_size: int) -> Figures:
    """Return the milliseconds to recover 512 preempted tokens, by swapping and by recomputing."""
    runner = load(model, block_size=block_size, kv_cache=2**28, preemption="swap", swap_space=2**28)
    draw, count = Random(0), 512 // block_size
    pairs = np.stack([draw.rng.permutation(count) + 1, draw.rng.permutation(count)], axis=1)

    def swap() -> None:
        runner.cache.move(Move("out", pairs))
        runner.cache.move(Move("in", pairs[:, ::-1]))

    prompts, platform = draw.prompts(np.array([512])), find_platform("auto")
    recompute = fastest(lambda: seconds_for(runner, prompts, 1, False), platform, rounds=2)
    return {"swap": 1000 * fastest(swap, platform), "recompute": 1000 * recompute}


def read_prompts(path: Path) -> list[str]:
    """Return each row's `prompt`, `question` or first turn."""
    lines = path.suffix != ".parquet"
    rows = (
        list(map(json.loads, path.read_text().splitlines()))
        if lines
        else pyarrow.parquet.read_table(path).to_pylist()
    )
    return [row.get("prompt") or row.get("question") or row["turns"][0] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--prompts",
        type=Path,
        default=Path("jobs/sample.parquet"),
        help="real prompts, for the experiment on beam search",
    )
    parser.add_argument("--rows", type=int, default=20, help="how many of them to use, evenly spaced")
    parser.add_argument("--plot", type=Path, default=Path("docs/paper.png"))
    options = parser.parse_args()
    prompts = read_prompts(options.prompts)
    prompts = prompts[:: max(len(prompts) // options.rows, 1)][: options.rows]

    figures = {}
    for name, experiment in {
        "useful memory": useful_memory,
        "saved by sampling": saved_by_sampling,
        "block sizes": block_sizes,
        "planning": planning,
        "saved by beams": lambda: saved_by_beams(options.model, prompts),
        "shared prefix": lambda: shared_prefix(options.model),
        "recovery": lambda: {size: recovery(options.model, size) for size in BLOCK_SIZES},
    }.items():
        figures[name] = experiment()
        print(json.dumps({name: figures[name]}), flush=True)
    plot_paper(figures, options.plot)


if __name__ == "__main__":
    main()
