"""Times the engine on the standard workloads, with token ids as input and with random weights."""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from typing import Any, cast

import torch

from batchgen.core.options import EngineOptions, Prompting
from batchgen.core.records import Request, Row
from batchgen.core.step import Masks, Runner, SamplingBatch, Step
from batchgen.device.config import DeviceConfig, find_platform
from batchgen.device.loader import ModelLoader
from batchgen.device.platform import Optimizations, Platform, fastest
from batchgen.engine.core import EngineCore
from batchgen.model.checkpoint import read_config, read_spec
from batchgen.model.quantized.packing import find_packing
from batchgen.model.quantized.settings import read_quantization
from batchgen.text.constraints import Constraints
from batchgen.text.processor import Processor
from batchgen.text.settings import JobSettings
from benchmarks import corpus
from benchmarks.standins import RandomWeights, ScriptedEnds
from benchmarks.workloads import EXTRA_NAMES, LONG_PROMPT, NAMES, SHAPES, Workload, build, floor_seconds

# Operations and bytes a second in a short burst: 8192**3 products in bfloat16, and a copy on the card.
RATES = {"H100": (790e12, 3.0e12), "H200": (790e12, 4.3e12)}
TRIAL_SHARE = 50
TOYS = {  # by the family of the shape
    "qwen3_moe": "toy-mixture",
    "qwen3_5_text": "toy-hybrid",
    "gemma4_text": "toy-gemma4",
    "glm4_moe_lite": "toy-latent",
}


class GpuTimer(ScriptedEnds):
    """Wraps a runner, and records when the GPU begins and ends each step."""

    def __init__(self, runner: Runner, work: Workload) -> None:
        super().__init__(runner, work)
        self.marks: list[torch.cuda.Event] = []

    def forward(self, step: Step) -> None:
        self._mark()
        super().forward(step)

    def sample(self, draws: SamplingBatch, masks: Masks | None) -> None:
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


def requests_for(work: Workload, vocab: int) -> list[Request]:
    """Return the workload's requests. Stop strings and schemas need a tokenizer, and so the text layer."""
    if not (work.decoding.stop or work.decoding.json_schema):
        return list(work.requests())
    tokenizer = corpus.load_tokenizer(vocab)
    given = {"max_tokens": work.decoding.max_tokens} | work.options
    constraints = Constraints(tokenizer, vocab, [corpus.EOS])
    settings = JobSettings(tokenizer, constraints, {}, Prompting(chat=False), given)
    rows = [Row(row, prompt) for row, prompt in enumerate(work.prompts)]
    return cast(list[Request], Processor(tokenizer, settings, vocab, 2 * LONG_PROMPT).process_inputs(rows))


def time_workload(runner: Runner, work: Workload, on_gpu: bool, vocab: int) -> dict[str, Any]:
    scripted = (GpuTimer if on_gpu else ScriptedEnds)(runner, work)
    engine = EngineCore(scripted)  # a new one, so that nothing is cached
    requests = requests_for(work, vocab)
    began = time.perf_counter()
    answers = engine.run(requests)
    seconds = time.perf_counter() - began
    sequences = [sequence for answer in answers for sequence in answer.sequences]
    assert len(sequences) == work.decoding.n * len(requests)
    made, planned = sum(len(each.tokens) for each in sequences), work.decoding.n * int(work.lengths.sum())
    assert made == planned or any(each.ended_by == "matcher" for each in sequences)
    counters = engine.scheduler.counters
    figures = {"seconds": seconds, "tokens_per_s": work.output_tokens * made / planned / seconds}
    figures |= {"steps": counters.steps, "preemptions": counters.preemptions, "exposed": scripted.exposed}
    return figures | (
        {"idle": 1 - scripted.busy_seconds() / seconds} if isinstance(scripted, GpuTimer) else {}
    )


def measure_rates(platform: Platform, dtype: torch.dtype, size: int) -> tuple[float, float]:
    """Return the operations a second of a product of this size, and the bytes a second of a copy."""
    x = torch.randn(size, size, dtype=dtype, device=platform.device)
    product = platform.kernels().linear(x.clone(), None)
    memory = torch.ones(2, min(256 * size**2, 2**28), dtype=torch.uint8, device=platform.device)
    return (
        2 * size**3 / fastest(lambda: product(x), platform),
        memory.numel() / fastest(lambda: memory[0].copy_(memory[1]), platform),
    )


def run_shape(shape: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Load a shape with random weights, and yield the figures of each workload."""
    longer = {"max_position_embeddings": LONG_PROMPT + 768} if "long" in options.workloads else {}
    platform, spec = find_platform("auto"), read_spec(read_config(SHAPES[shape] | longer))
    if (quantization := read_quantization(SHAPES[shape], lambda _: None)).formats:
        spec = replace(spec, packing=find_packing(spec, quantization, ()))
    optimizations = dict.fromkeys(options.optimizations, True) | dict.fromkeys(options.without, False)
    platform.optimizations = replace(platform.optimizations, **optimizations)
    on_gpu = platform.device.type == "cuda"
    card, stored = (torch.cuda.get_device_name(), torch.bfloat16) if on_gpu else ("CPU", torch.float32)
    given = EngineOptions(quantize="fp8", kv_dtype="fp8") if options.fp8 else EngineOptions()
    given = replace(given, kv_cache=2**16) if options.toy else given
    config = DeviceConfig.choose(spec, stored, platform, given)
    dtype = config.precision.dtype
    rates = next((rates for name, rates in RATES.items() if name in card), None)
    if options.toy or not rates:
        rates = measure_rates(platform, dtype, 16 if options.toy else 8192 if on_gpu else 1024)
    began = time.perf_counter()
    runner = ModelLoader(spec, config).load(lambda: RandomWeights(platform.device, dtype, spec))
    about = {"device": card, "shape": shape, "dtype": str(dtype), "fp8": options.fp8}
    about |= {"optimizations": [name for name, is_on in asdict(platform.optimizations).items() if is_on]}
    about |= {"start_seconds": time.perf_counter() - began, "blocks": runner.config.blocks}
    about |= {"max_seqs": runner.config.max_seqs}

    for name in options.workloads:
        work, warm_up = build(name, times=options.times), build(name, seed=1).first(64 if on_gpu else 2)
        warm_up = replace(
            warm_up, prompts=[each[:4096] for each in warm_up.prompts], lengths=warm_up.lengths.clip(max=4)
        )
        if options.toy:
            work, warm_up = work.toy(spec.vocab), warm_up.toy(spec.vocab).first(1)
        elif shape == "trial":
            work = work.first(max(len(work.prompts) // TRIAL_SHARE, 1))
        time_workload(runner, warm_up, on_gpu, spec.vocab)
        row = time_workload(runner, work, on_gpu, spec.vocab)
        row["over_floor"] = row["seconds"] / floor_seconds(spec, work, *rates, dtype.itemsize)
        yield about | {"workload": name} | row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    optimizations = [each.name for each in fields(Optimizations)]
    parser.add_argument("--shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--workloads", nargs="+", choices=[*NAMES, *EXTRA_NAMES], default=list(NAMES))
    parser.add_argument("--times", type=int, default=1, help="multiply the number of rows by this")
    parser.add_argument("--fp8", action="store_true", help="with --quantize fp8 --kv-dtype fp8")
    parser.add_argument("--optimizations", nargs="+", choices=optimizations, default=[], help="turn these on")
    parser.add_argument("--without", nargs="+", choices=optimizations, default=[], help="turn these off")
    parser.add_argument(
        "--toy", action="store_true", help="a tiny shape and two short rows, to try the script"
    )
    parser.add_argument("--json", action="store_true", help="print each workload's figures as a JSON object")
    options = parser.parse_args()
    shapes = options.shapes or ["qwen3-0.6b", "llama-8b"]
    if options.toy:
        shapes = [
            "toy-awq" if shapes[0].endswith("awq") else TOYS.get(SHAPES[shapes[0]]["model_type"], "toy")
        ]
    elif not options.shapes and not torch.cuda.is_available():
        print(f"There is no GPU, so this is a trial: a tiny shape, and 1/{TRIAL_SHARE} of the rows.")
        shapes = ["trial"]
    for shape in shapes:
        for row in run_shape(shape, options):
            idle = f"  idle {row['idle']:.1%}" if "idle" in row else ""
            line = (
                f"{row['device']}  {shape}  {row['workload']:8} {row['seconds']:7.2f} s "
                f"{row['tokens_per_s']:10,.0f} tokens/s {row['over_floor']:6.2f}x the floor{idle}"
            )
            print(json.dumps(row) if options.json else line, flush=True)


if __name__ == "__main__":
    main()
