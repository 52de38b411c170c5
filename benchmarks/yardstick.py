"""Times the engine on six workloads with random weights: token ids in and out, default settings."""

import argparse
import json
import time
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from batchgen.device.machine import Machine, Tricks, fastest
from batchgen.device.precision import Precision
from batchgen.device.startup import find_machine, start_runner
from batchgen.engine import Engine
from batchgen.model.checkpoint import read_config, read_spec
from batchgen.options import EngineOptions
from batchgen.step import Draws, Masks, Runner, Step
from benchmarks.standins import NoDevice, RandomWeights, ScriptedEnds
from benchmarks.workloads import NAMES, SHAPES, Workload, build, floor_seconds

# Operations and bytes a second in a short burst: 8192**3 products in bfloat16, and a copy on the card.
RATES = {"H100": (790e12, 3.0e12), "H200": (790e12, 4.3e12)}
TRIAL_SHARE = 50


class Watched(ScriptedEnds):
    """Notes when a GPU begins and ends each step."""

    def __init__(self, runner: Runner, work: Workload) -> None:
        super().__init__(runner, work)
        self.marks: list[torch.cuda.Event] = []

    def forward(self, step: Step) -> None:
        self._mark()
        super().forward(step)

    def sample(self, draws: Draws, masks: Masks | None) -> None:
        super().sample(draws, masks)
        self._mark()

    def busy_seconds(self) -> float:
        return (
            sum(start.elapsed_time(end) for start, end in zip(self.marks[::2], self.marks[1::2], strict=True))
            / 1000
        )

    def _mark(self) -> None:
        self.marks.append(torch.cuda.Event(enable_timing=True))
        self.marks[-1].record()


def time_workload(runner: Runner, work: Workload, on_gpu: bool) -> dict[str, Any]:
    scripted = (Watched if on_gpu else ScriptedEnds)(runner, work)
    engine = Engine(scripted)  # a new one, so that nothing is cached
    began = time.perf_counter()
    answers = engine.run(work.requests())
    seconds = time.perf_counter() - began
    made = sum(len(sequence.tokens) for answer in answers for sequence in answer.sequences)
    assert made == work.decoding.n * work.lengths.sum()
    counters = engine.scheduler.counters
    figures = {"seconds": seconds, "tokens_per_s": work.output_tokens / seconds}
    figures |= {"steps": counters.steps, "preemptions": counters.preemptions, "exposed": scripted.exposed}
    return figures | (
        {"idle": 1 - scripted.busy_seconds() / seconds} if isinstance(scripted, Watched) else {}
    )


def measure_rates(machine: Machine, dtype: torch.dtype) -> tuple[float, float]:
    size = 8192 if machine.device.type == "cuda" else 1024
    x = torch.randn(size, size, dtype=dtype, device=machine.device)
    product, memory = (
        machine.kernels().linear(x.clone(), None),
        torch.ones(2, 2**28, dtype=torch.uint8, device=machine.device),
    )
    return 2 * size**3 / fastest(lambda: product(x), machine), memory.numel() / fastest(
        lambda: memory[0].copy_(memory[1]), machine
    )


def run_shape(shape: str, names: list[str], times: int, fp8: bool, tricks: list[str]) -> list[dict[str, Any]]:
    machine, spec = find_machine("auto"), read_spec(read_config(SHAPES[shape]))
    machine.tricks = replace(machine.tricks, **dict.fromkeys(tricks, True))
    on_gpu = machine.device.type == "cuda"
    card, dtype = (torch.cuda.get_device_name(), torch.bfloat16) if on_gpu else ("CPU", torch.float32)
    rates = next((rates for name, rates in RATES.items() if name in card), None) or measure_rates(
        machine, dtype
    )
    options = EngineOptions(quantize="fp8", kv_dtype="fp8") if fp8 else EngineOptions()
    precision = Precision.choose(spec, dtype, machine, options)
    began = time.perf_counter()
    runner = start_runner(spec, lambda: RandomWeights(machine.device, dtype), (), machine, precision, options)
    start_seconds = time.perf_counter() - began
    print(f"{shape} on {card}: started in {start_seconds:.1f} s with {runner.limits.blocks:,} blocks")
    about = {"device": card, "shape": shape, "tricks": tricks, "start_seconds": start_seconds}

    rows = []
    for name in names:
        work, warm_up = build(name, times=times), build(name, seed=1).first(64 if on_gpu else 2)
        if shape == "trial":
            work = work.first(max(len(work.prompts) // TRIAL_SHARE, 1))
        time_workload(runner, replace(warm_up, lengths=warm_up.lengths.clip(max=4)), on_gpu)
        row = time_workload(runner, work, on_gpu)
        row["over_floor"] = row["seconds"] / floor_seconds(spec, work, *rates, dtype.itemsize)
        idle = f"  idle {row['idle']:.1%}" if on_gpu else ""
        print(
            f"  {name:8} {row['seconds']:7.2f} s {row['tokens_per_s']:10,.0f} tokens/s "
            f"{row['over_floor']:6.2f}x the floor{idle}",
            flush=True,
        )
        rows.append(about | {"workload": name} | row)
    return rows


def run_scheduler(names: list[str], times: int) -> list[dict[str, Any]]:
    """A device waits for the exposed part of the host's time. The rest passes while it works."""
    print("the scheduler alone, with a pool of 480,000 tokens: ms a step, and how many of them are exposed")
    rows = []
    for name in names:
        line = f"  {name:8}"
        for early in (False, True):
            row = time_workload(NoDevice(480_000, plans_early=early), build(name, times=times), on_gpu=False)
            whole, exposed = (1000 * row[part] / row["steps"] for part in ("seconds", "exposed"))
            line += f"{'    planning early' if early else ''}{whole:7.2f}{exposed:6.2f}"
            rows.append({"shape": "scheduler", "tricks": ["plan_early"] * early, "workload": name} | row)
        print(line, flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=[*SHAPES, "scheduler"])
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--times", type=int, default=1, help="so many times the rows")
    parser.add_argument("--fp8", action="store_true", help="with --quantize fp8 --kv-dtype fp8")
    parser.add_argument(
        "--tricks",
        nargs="+",
        choices=[each.name for each in fields(Tricks)],
        default=[],
        help="turn on",
    )
    parser.add_argument("--json", type=Path, help="write the figures here too")
    options = parser.parse_args()
    shapes = options.shapes or ["qwen3-0.6b", "llama-8b"]
    if not options.shapes and not torch.cuda.is_available():
        print(f"There is no GPU, so this is a trial: a tiny shape, and 1/{TRIAL_SHARE} of the rows.")
        shapes = ["trial", "scheduler"]
    rows = []
    for shape in shapes:
        rows += (
            run_scheduler(options.workloads, options.times)
            if shape == "scheduler"
            else run_shape(shape, options.workloads, options.times, options.fp8, options.tricks)
        )
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
