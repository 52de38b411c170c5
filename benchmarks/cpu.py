"""Times a model on the CPU in batchgen, transformers, OpenVINO GenAI and llama.cpp.

    python -m benchmarks.cpu
    python -m benchmarks.cpu --openvino MODEL_FOLDER --openvino-python PYTHON
    python -m benchmarks.cpu --gguf F16_FILE --gguf-int8 Q8_0_FILE --precisions default int8
    python -m benchmarks.cpu --shape qwen3.5-0.8b --jobs greedy sample

Each measurement runs in a fresh process. The processes of a round alternate in turns of one second, so other
load on the machine slows them equally. Loading, tokenizing the prompts and a warm-up are not timed.
docs/performance.md describes the set-up.
"""

import argparse
import json
import random
import re
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.llama_cpp import LlamaServer
from benchmarks.turns import Contender, serve, take_turns, timed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES_FOLDER = Path(__file__).parents[1] / "out/shapes"
END = 2  # the token that ends its answers
WAYS = 4  # samples, or beams
TEMPERATURE, TOP_P = 0.8, 0.95
JOBS = ("greedy", "sample", "beam")
PRECISIONS: dict[str, Any] = {
    "float32": {"dtype": "float32"},
    "int16": {"dtype": "int16"},
    "default": {},
    "int8": {"quantize": "int8"},
    "deterministic": {"deterministic": True},
}
INSTRUCTIONS = (
    "Is this text about classes? Answer yes or no.",
    "Summarize in one sentence:",
    "Write a short title for this text:",
    "Explain this to a beginner:",
)

Texts = list[list[int]]


@dataclass(frozen=True)
class Trial:
    """The settings of one measurement, which are sent to the process that makes it."""

    engine: str
    precision: str  # a key of PRECISIONS; default is the engine's own choice for this processor
    step: int  # tokens in a step of OpenVINO, or prompts in a batch of transformers
    model: str
    job: str
    prompts: Texts
    max_tokens: int
    threads: int
    llama_server: str  # the command that starts it

    @property
    def label(self) -> str:
        return f"{self.engine} {self.precision}" + (f" {self.step}" if self.step else "")


def make_prompts(count: int) -> Texts:
    """Return questions of 20 to 200 tokens about paragraphs of the manual that comes with Python."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(MODEL).encode
    lines = (" ".join(part.split()) for part in "\n\n".join(topics.values()).split("\n\n"))
    passages = sorted(set(filter(re.compile(r"[A-Z][^|>=]{40,}\.").fullmatch, lines)))
    random.Random(0).shuffle(passages)
    prompts: Texts = []
    while len(prompts) < count:
        if not passages:
            sys.exit(f"the manual yields only {len(prompts)} prompts")
        question = f"{INSTRUCTIONS[len(prompts) % len(INSTRUCTIONS)]}\n\n{passages.pop(0)}"
        tokens = encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        prompts += [tokens] if 20 <= len(tokens) <= 200 else []
    return prompts


def random_checkpoint(shape: str) -> str:
    """Return the folder of a standard shape with random weights in bfloat16, and save it if it is new."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from benchmarks.workloads import SHAPES

    if shape not in SHAPES:
        sys.exit(f"there is no shape {shape!r}; these are: {', '.join(SHAPES)}")
    folder = SHAPES_FOLDER / shape
    if not (folder / "tokenizer.json").exists():  # It is saved last.
        torch.manual_seed(0)
        config = AutoConfig.for_model(**SHAPES[shape], eos_token_id=END)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


# Each `start_` function loads an engine. The function that it returns answers a trial's prompts.


def start_batchgen(setup: Trial, model_impl: str = "auto") -> Callable[[Trial], Texts]:
    import batchgen

    generator = batchgen.Generator(
        setup.model, device="cpu", model_impl=model_impl, **PRECISIONS[setup.precision]
    )
    settings: dict[str, Any] = {"temperature": 0}
    if setup.job == "sample":
        settings = {"n": WAYS, "temperature": TEMPERATURE, "top_p": TOP_P, "seed": 0}
    elif setup.job == "beam":
        settings = {"beam": WAYS, "early_stopping": "true"}

    def answer(trial: Trial) -> Texts:
        results = generator.generate(trial.prompts, max_tokens=trial.max_tokens, **settings)
        assert not any(result.error for result in results)
        return [completion.token_ids for result in results for completion in result.completions]

    return answer


def start_transformers(setup: Trial) -> Callable[[Trial], Texts]:
    """Load the model for `generate`, which gets left-padded batches of prompts of similar length."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.float32)
    settings: dict[str, Any] = {"do_sample": setup.job == "sample", "eos_token_id": END, "pad_token_id": END}
    if setup.job == "sample":
        settings |= {"num_return_sequences": WAYS, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0}
    elif setup.job == "beam":
        settings |= {"num_beams": WAYS, "early_stopping": True}

    def answer(trial: Trial) -> Texts:
        waiting = sorted(enumerate(trial.prompts), key=lambda row: len(row[1]))
        answers: list[Texts] = [[] for _ in waiting]
        while waiting:
            batch, waiting = waiting[: setup.step], waiting[setup.step :]
            width = len(batch[-1][1])
            padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for _, prompt in batch])
            made = model.generate(
                padded.where(padded >= 0, END),
                attention_mask=(padded >= 0).long(),
                max_new_tokens=trial.max_tokens,
                **settings,
            )
            for (row, _), texts in zip(batch, made[:, width:].chunk(len(batch)), strict=True):
                answers[row] = texts.tolist()
        return [text for texts in answers for text in texts]

    return answer


def start_openvino(setup: Trial) -> Callable[[Trial], Texts]:
    """Load OpenVINO's continuous-batching pipeline. By default it keeps the KV cache in 8 bits."""
    import numpy as np
    import openvino
    import openvino_genai

    scheduling = openvino_genai.SchedulerConfig()
    scheduling.max_num_batched_tokens, scheduling.cache_size = setup.step, 3  # GiB: it never preempts
    exact = dict.fromkeys(("INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION"), "f32")
    properties = {"INFERENCE_NUM_THREADS": setup.threads, **(exact if setup.precision == "float32" else {})}
    pipeline = openvino_genai.ContinuousBatchingPipeline(setup.model, scheduling, "CPU", properties)

    def answer(trial: Trial) -> Texts:
        config = openvino_genai.GenerationConfig()
        config.max_new_tokens, config.eos_token_id, config.stop_token_ids = trial.max_tokens, END, {END}
        if trial.job == "sample":
            config.do_sample, config.num_return_sequences = True, WAYS
            config.temperature, config.top_p = TEMPERATURE, TOP_P
        elif trial.job == "beam":
            config.num_beams, config.stop_criteria = WAYS, openvino_genai.StopCriteria.EARLY
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in trial.prompts]
        results = pipeline.generate(inputs, [config for _ in inputs])
        return [text for result in results for text in result.m_generation_ids[: config.num_return_sequences]]

    return answer


class LlamaCpp:
    """Loads llama.cpp's server, which has no beam search."""

    def __init__(self, setup: Trial) -> None:
        self._settings: dict[str, Any] = {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "n_cmpl": 1}
        if setup.job == "sample":
            self._settings = {"temperature": TEMPERATURE, "top_p": TOP_P, "n_cmpl": WAYS}
            self._settings["samplers"] = ["temperature", "top_p"]
        sequences = len(setup.prompts) * self._settings["n_cmpl"]
        length = max(map(len, setup.prompts)) + setup.max_tokens + 1
        self._server = LlamaServer(
            shlex.split(setup.llama_server), setup.model, setup.threads, sequences, length
        )
        self.cpu_time = self._server.cpu_time

    def __call__(self, trial: Trial) -> Texts:
        return self._server.complete(trial.prompts, n_predict=trial.max_tokens, **self._settings)


ENGINES: dict[str, Callable[[Trial], Callable[[Trial], Texts]]] = {
    "batchgen": start_batchgen,
    "transformers": start_transformers,
    "openvino": start_openvino,
    "llama.cpp": LlamaCpp,
    "model-impl": partial(start_batchgen, model_impl="transformers"),
}


def measure(trial: Trial) -> dict[str, Any]:
    """Run one trial. Only returned tokens count, which leaves out dropped beams, padding and EOS."""
    answer = ENGINES[trial.engine](trial)
    answer(replace(trial, prompts=[prompt[-8:] for prompt in trial.prompts[:2]], max_tokens=4))
    cpu_time = getattr(answer, "cpu_time", time.process_time)
    with timed():
        cpu_began = cpu_time()
        texts = answer(trial)
        cpu_seconds = cpu_time() - cpu_began
    texts = [text[: [*text, END].index(END)] for text in texts]
    return {"cpu_seconds": cpu_seconds, "tokens": sum(map(len, texts)), "texts": texts}


def measure_round(trials: list[Trial], openvino_python: str) -> list[dict[str, Any]]:
    def contender(trial: Trial) -> Contender:
        python = openvino_python if trial.engine == "openvino" else sys.executable
        variables = {"OMP_NUM_THREADS": str(trial.threads)}
        return Contender(trial.label, [python, "-m", "benchmarks.cpu", "--measure"], variables, asdict(trial))

    return take_turns([contender(trial) for trial in trials])


def summarize(job: str, runs: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Print and return a job's figures. Each engine is compared with batchgen in the same round.

    Other engines are compared at the same precision, and batchgen's other modes with its default.
    """
    rates = {label: [run["tokens"] / run["seconds"] for run in rounds] for label, rounds in runs.items()}
    print(f"\n{job:<28}{'tokens/s':>9}{'range':>14}{'batchgen is':>13}{'range':>11}  same texts")
    rows = []
    for label, rounds in runs.items():
        engine, precision = label.split()[:2]
        precision = "default" if engine == "batchgen" else precision
        ours = next((name for name in (f"batchgen {precision}", "batchgen float32") if name in runs), label)
        row = {"job": job, "engine": label, "tokens_per_s": rates[label]}
        spread = f"{min(rates[label]):.1f}-{max(rates[label]):.1f}"
        line = f"{label:<28}{statistics.median(rates[label]):>9.1f}{spread:>14}"
        if ours != label:
            row["ratios"] = ratios = [own / peer for own, peer in zip(rates[ours], rates[label], strict=True)]
            line += f"{statistics.median(ratios):>12.2f}x{min(ratios):>6.2f}-{max(ratios):.2f}"
            pairs = list(zip(rounds[0]["texts"], runs[ours][0]["texts"], strict=True))
            line += "" if job == "sample" else f"  {sum(a == b for a, b in pairs)} of {len(pairs)}"
        print(line, flush=True)
        rows.append(row)
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--shape", help="time a shape of benchmarks/workloads.py with random weights, not the real model")
    add(
        "--save-only", action="store_true", help="only save that shape, so that it can be converted for peers"
    )
    add("--jobs", nargs="+", choices=JOBS, default=JOBS)
    add(
        "--engines",
        nargs="+",
        choices=list(ENGINES),
        help="model-impl is batchgen with transformers' layers; by default, the others that are set up",
    )
    add("--precisions", nargs="+", choices=list(PRECISIONS), default=["float32", "default"])
    add("--prompts", type=int, default=64)
    add("--max-tokens", type=int, default=96)
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=2)
    add("--transformers-batches", type=int, nargs="+", default=[64], help="prompts in a batch")
    add("--openvino", type=Path, metavar="FOLDER", help="the model, as optimum-cli exports it")
    add("--openvino-int8", type=Path, metavar="FOLDER", help="the same with --weight-format int8")
    add("--openvino-python", default=sys.executable, help="a Python that has openvino-genai")
    add("--openvino-steps", type=int, nargs="+", default=[256], help="tokens in a step")
    add("--gguf", type=Path, metavar="FILE", help="the model in F16, which is llama.cpp's default precision")
    add("--gguf-int8", type=Path, metavar="FILE", help="the model in Q8_0")
    add("--llama-server", default="llama-server", metavar="COMMAND", help="it may end in more options")
    add("--json", type=Path, help="write the figures here too")
    add("--chart", type=Path, help="draw them, as a PNG file")
    add("--measure", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    converted = {engine for engine, _ in converted_models(arguments)}
    arguments.engines = arguments.engines or ["batchgen", "transformers", *sorted(converted)]
    for engine, option in (("openvino", "--openvino FOLDER"), ("llama.cpp", "--gguf FILE")):
        if engine in arguments.engines and engine not in converted:
            parser.error(f"the {engine} engine needs {option}")
    if arguments.save_only and not arguments.shape:
        parser.error("--save-only needs --shape")
    return arguments


def converted_models(given: argparse.Namespace) -> dict[tuple[str, str], str]:
    """Return the path of each peer's model, by its engine and its precision."""
    paths = {
        ("openvino", "float32"): given.openvino,
        ("openvino", "default"): given.openvino,
        ("openvino", "int8"): given.openvino_int8,
        ("llama.cpp", "default"): given.gguf,
        ("llama.cpp", "int8"): given.gguf_int8,
    }
    return {key: str(path.resolve()) for key, path in paths.items() if path}


def main() -> None:
    given = parse_arguments()
    if given.measure:
        serve(lambda task: measure(Trial(**task)))
        return

    if given.save_only:
        print(random_checkpoint(given.shape))
        return

    prompts = make_prompts(given.prompts)
    model, total = random_checkpoint(given.shape) if given.shape else MODEL, sum(map(len, prompts))
    print(f"{given.shape or MODEL}, {len(prompts)} prompts of {total} tokens in all, {given.threads} threads")
    steps = {"transformers": given.transformers_batches, "openvino": given.openvino_steps}
    models = converted_models(given) | {("batchgen", precision): model for precision in PRECISIONS}
    models |= {(engine, "float32"): model for engine in ("transformers", "model-impl")}
    rows, sizes = [], (prompts, given.max_tokens, given.threads)
    for job in given.jobs:
        trials = [
            Trial(engine, precision, step, models[engine, precision], job, *sizes, given.llama_server)
            for precision in given.precisions
            for engine in given.engines
            for step in steps.get(engine, [0])
            if (engine, precision) in models and (engine, job) != ("llama.cpp", "beam")
        ]
        runs: dict[str, list[dict[str, Any]]] = {trial.label: [] for trial in trials}
        for _ in range(given.rounds):
            for trial, run in zip(trials, measure_round(trials, given.openvino_python), strict=True):
                runs[trial.label].append(run)
                figures = f"{run['tokens']} tokens in {run['seconds']:.1f} s"
                cores = run["cpu_seconds"] / run["seconds"]
                print(f"{job:<7}{trial.label:<28}{figures}, on {cores:.2f} cores", flush=True)
        rows += summarize(job, runs)
        if given.json:
            given.json.write_text(json.dumps(rows, indent=1))
    if given.chart:
        from benchmarks.plots import plot_cpu

        plot_cpu(rows, given.chart)


if __name__ == "__main__":
    main()
