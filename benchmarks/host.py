"""The host's milliseconds a step for each kind of job, with the device mocked. It needs no GPU or network.

All figures are CPU time, less the mock's own, and are means over the steps that follow a warm-up:

    engine       the engine's thread, without masks. It includes the admission of new rows
    matchers     the part of that which follows the tokens for stop strings or a grammar
    exposed      the part between a step's result and the next launch, when a device would be idle
    masks        making the step's masks, on all threads
    completions  turning answers into completions, on all threads. It competes with the engine for the GIL
    warm-up      engine and masks together in the steps before, when caches are empty
"""

import argparse
import gc
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from batchgen.core.options import Prompting
from batchgen.core.records import Request, Result, Row
from batchgen.core.step import Masks, Ranking, Runner, SamplingBatch, Step, StepResult
from batchgen.engine.core import EngineCore
from batchgen.schedule.sequences import row_noise
from batchgen.text.constraints import Constraints
from batchgen.text.processor import Processor
from batchgen.text.settings import JobSettings
from batchgen.text.tokenizer import Tokenizer
from benchmarks import corpus
from benchmarks.standins import NoDevice
from benchmarks.workloads import SHAREGPT, Random, build

# `short` has the rows and answers of `schema` without the schema, so it shows what admission costs there.
JOBS = ("plain", "stop", "logprobs", "short", "schema", "beam")
# These share few masks or none, so they take minutes: a pattern, and a schema of its own for each row.
SLOW_JOBS = ("regex", "own-schemas")
PATTERN = r'\{"name": "[^"]{1,30}", "age": [0-9]{1,3}, "job": "[^"]{1,30}", "city": "[^"]{1,30}"\}'
COLUMNS = ("sequences", "rows", "engine", "matchers", "exposed", "masks", "completions", "warm-up")
STOPS = ("\n\n", "Question:", "</answer>")
SCHEMA = Path(__file__).parent.parent / "jobs/person.schema.json"
POOL_TOKENS = 2**22  # so many that the number of sequences is the limit
WARM_UP = 100  # steps


@dataclass(frozen=True)
class Job:
    prompts: list[np.ndarray]
    options: dict[str, Any]
    answers: list[str] | None  # what the mock writes for each row; beams get random candidates
    scripts: list[np.ndarray]  # the tokens of each answer, with those that end it
    row_options: list[dict[str, Any]] | None = None


class Jobs:
    """Makes jobs whose prompts and answers are passages of real text."""

    def __init__(self, tokenizer: Tokenizer, sequences: int, steps: int) -> None:
        self._tokenizer, self._sequences, self._steps = tokenizer, sequences, steps
        texts = [re.sub(r"\n\s*\n|Question:|</answer>|</s>", "\n", text) for text in corpus.texts()]
        texts = [texts[at][:20_000] for at in np.random.default_rng(0).permutation(len(texts))]
        texts = texts[: max(sequences // 4, 20)]
        self.tokens = np.concatenate(tokenizer.encode_bare([text.strip() + " " for text in texts]))
        self._words = re.findall(r"\b[^\W\d_]{2,14}\b", " ".join(texts))

    def make(self, name: str) -> Job:
        draw = Random(0)
        if name == "beam":
            work = build("beam").first(max(self._sequences // 16, 1))
            return Job(work.prompts, work.options | {"max_tokens": work.decoding.max_tokens}, None, [])
        options: dict[str, Any] = {"temperature": 0.8, "max_tokens": 2048}
        if name in ("short", "schema", *SLOW_JOBS):
            rows = self._sequences * (3 + self._steps // 25)
            answers = [self._person(draw.rng) for _ in range(rows)]
            scripts = [np.append(each, corpus.EOS) for each in self._tokenizer.encode_bare(answers)]
            schema, own = json.loads(SCHEMA.read_text()), None
            options |= {"schema": {"json_schema": json.dumps(schema)}, "regex": {"regex": PATTERN}}.get(
                name, {}
            )
            if name == "own-schemas":
                own = [{"json_schema": schema | {"title": str(row)}} for row in range(rows)]
            return Job(self._passages(draw, 24, rows), options, answers, scripts, own)
        rows = self._sequences * (3 + self._steps // 250)
        endings = self._tokenizer.encode_bare(STOPS) if name == "stop" else [np.array([corpus.EOS])]
        scripts = [
            np.concatenate([passage, endings[row % len(endings)]])
            for row, passage in enumerate(self._passages(draw, SHAREGPT[1], rows))
        ]
        options |= {"stop": {"stop": STOPS}, "logprobs": {"logprobs": 5}}.get(name, {})
        return Job(self._passages(draw, SHAREGPT[0], rows), options, None, scripts)

    def _passages(self, draw: Random, mean: int, rows: int) -> list[np.ndarray]:
        starts = draw.rng.integers(len(self.tokens) - 4 * mean, size=rows)
        return [
            self.tokens[at : at + size] for at, size in zip(starts, draw.lengths(mean, rows), strict=True)
        ]

    def _person(self, rng: np.random.Generator) -> str:
        def phrase(most: int) -> str:
            places = rng.integers(len(self._words), size=rng.integers(1, most + 1))
            return " ".join(self._words[at] for at in places)[:30]

        person = {"name": phrase(3).title()[:30], "age": int(rng.integers(121)), "job": phrase(5)}
        return json.dumps(person | {"city": phrase(2).title()[:30]}, ensure_ascii=False)


class ScriptedDevice(NoDevice):
    """Writes each row's script. Where a mask rules out the script's token, it spells the text another way."""

    def __init__(self, job: Job, requests: list[Request], tokenizer: Tokenizer, text: np.ndarray) -> None:
        super().__init__(POOL_TOKENS)
        self._tokenizer, self._text = tokenizer, text
        # A draw names no row, but its noise is the row's plus a small offset.
        noise = np.array([row_noise(request) for request in requests])
        self._noise = np.sort(noise)
        self._scripts = np.full((len(noise), max(map(len, job.scripts)) + 32), corpus.EOS, np.int32)
        for script, row in zip(self._scripts, noise.argsort(), strict=True):
            script[: len(job.scripts[row])] = job.scripts[row]

    def sample(self, draws: SamplingBatch, masks: Masks | None) -> None:
        rows = np.searchsorted(self._noise, draws.noise, side="right") - 1
        made = draws.length - draws.prompt_length
        if masks:
            for place in np.flatnonzero(~_allows(masks, masks.rows, self._scripts[rows, made][masks.draws])):
                draw = masks.draws[place]
                self._respell(self._scripts[rows[draw], made[draw] :], masks, masks.rows[place])
        tokens, count, k = (
            self._scripts[rows, made].astype(np.int64),
            len(rows),
            draws.params["top_logprobs"].max(initial=0),
        )
        top_logprobs = None
        if k:
            logprobs = -self._rng.exponential(size=(count, k)).cumsum(1).astype(np.float32)
            top_logprobs = Ranking(
                self._rng.choice(self._text, (count, k)).astype(np.int64), logprobs, logprobs
            )
        self._result = StepResult(
            tokens, np.full(count, -1, np.float32), np.zeros(count, bool), None, top_logprobs
        )

    def _respell(self, script: np.ndarray, masks: Masks, row: int) -> None:
        text = self._tokenizer.decode(script[script != corpus.EOS].tolist())
        for cut in range(len(text), 0, -1):
            first, rest = self._tokenizer.encode_bare([text[:cut], text[cut:]])
            if _allows(masks, np.array([row]), first[:1])[0]:
                script[:] = corpus.EOS
                script[: len(first) + len(rest)] = np.concatenate([first, rest])
                return
        raise AssertionError(f"a mask does not allow {text!r}")


def _allows(masks: Masks, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    allowed, free = ~rows == tokens, rows >= 0
    allowed[free] = masks.bits[rows[free], tokens[free] >> 5] >> (tokens[free] & 31) & 1
    return allowed


class Meter:
    """Wraps a runner, and sums the seconds of each part of a step."""

    def __init__(self, runner: Runner, sequences: int, overlap_scheduling: bool) -> None:
        self.config = replace(
            runner.config,
            max_seqs=sequences,
            token_budget=max(2 * sequences, 512),
            eos=(corpus.EOS,),
            overlap_scheduling=overlap_scheduling,
        )
        self.sums: defaultdict[str, float] = defaultdict(float)
        self._runner, self._woken = runner, 0.0

    @contextmanager
    def apart(self, name: str) -> Iterator[None]:
        """Counts all threads' time under `name`, and takes this thread's off the engine's."""
        thread, process = time.thread_time(), time.process_time()
        yield
        self.sums[name] += time.process_time() - process
        self.sums["engine"] -= time.thread_time() - thread

    @contextmanager
    def within(self, name: str) -> Iterator[None]:
        """Counts this thread's time under `name` as well as under the engine's."""
        began = time.thread_time()
        yield
        self.sums[name] += time.thread_time() - began

    def forward(self, step: Step) -> None:
        if self._woken:
            self.sums["exposed"] += time.thread_time() - self._woken

    def sample(self, draws: SamplingBatch, masks: Masks | None) -> None:
        self.sums["sequences"] += len(draws.source)
        with self.apart("mock"):
            self._runner.sample(draws, masks)

    def wait(self) -> StepResult:
        result = self._runner.wait()
        self._woken = time.thread_time()
        return result


def measure(name: str, jobs: Jobs, tokenizer: Tokenizer, options: argparse.Namespace) -> dict[str, float]:
    job, vocab = jobs.make(name), options.vocab
    constraints = Constraints(tokenizer, vocab, [corpus.EOS])
    settings = JobSettings(tokenizer, constraints, {}, Prompting(chat=False), job.options)
    processor = Processor(tokenizer, settings, vocab, 8192)
    own: Any = job.row_options or [None] * len(job.prompts)
    requests: Any = processor.process_inputs(
        [Row(row, prompt, own[row]) for row, prompt in enumerate(job.prompts)]
    )
    device = ScriptedDevice(job, requests, tokenizer, jobs.tokens) if job.scripts else NoDevice(POOL_TOKENS)
    meter = Meter(device, options.sequences, not options.plan_late)
    engine, unsent = EngineCore(meter), iter(requests)
    engine.scheduler.masks = meter.apart("masks")(engine.scheduler.masks)  # type: ignore[method-assign]
    matchers = engine.scheduler.running.seqs.matchers
    matchers.push = meter.within("matchers")(matchers.push)  # type: ignore[method-assign]
    gc.collect()
    gc.freeze()  # the scripts and the rows that a real job has not read yet are not the collector's work

    def submit(count: int) -> None:
        for request in islice(unsent, count):
            engine.submit(request)

    submit(2 * options.sequences)
    log = [meter.sums.copy()]
    log[0]["engine"] = time.thread_time()
    for answers in islice(engine.steps(), WARM_UP + options.steps):
        submit(len(answers))
        with meter.apart("completions"):
            results = [result for answer in answers for result in processor.process_output(answer)]
        with meter.apart("mock"):
            _check(job, results)
        meter.sums["rows"] += len(answers)
        log.append(meter.sums.copy())
        log[-1]["engine"] += time.thread_time()
    gc.unfreeze()

    # A beam job is over sooner than the warm-up. It is at full width once its prompts are computed.
    first = WARM_UP if job.scripts else int(np.diff([each["sequences"] for each in log]).argmax())
    figures = {key: (log[-1][key] - log[first][key]) / (len(log) - 1 - first) for key in COLUMNS}
    figures["warm-up"] = sum(log[first][key] - log[0][key] for key in ("engine", "masks")) / max(first, 1)
    return {key: value * (1 if key in ("sequences", "rows") else 1000) for key, value in figures.items()}


def _check(job: Job, results: Iterable[Any]) -> None:
    for result in results:
        assert isinstance(result, Result) and not result.error
        assert job.answers is None or result.completion == job.answers[result.row_index]
        assert (result.completions[0].stop in STOPS) == ("stop" in job.options)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS + SLOW_JOBS, default=JOBS)
    parser.add_argument("--sequences", type=int, default=4096)
    parser.add_argument("--vocab", type=int, default=corpus.VOCAB)
    parser.add_argument("--steps", type=int, default=200, help=f"measured after the first {WARM_UP}")
    parser.add_argument("--plan-late", action="store_true", help="turn overlap_scheduling off")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args(arguments)
    tokenizer = corpus.load_tokenizer(options.vocab)
    jobs, table = Jobs(tokenizer, options.sequences, WARM_UP + options.steps), {}
    print(f"{tokenizer.size:,} tokens. Sequences in a step, rows that end in it, and its milliseconds:")
    print(f"{'job':11}", *(f"{column:>11}" for column in COLUMNS))
    for name in options.jobs:
        table[name] = figures = measure(name, jobs, tokenizer, options)
        print(f"{name:11}", *(f"{figures[column]:11.2f}" for column in COLUMNS), flush=True)
    if options.json:
        options.json.write_text(json.dumps(table))


if __name__ == "__main__":
    main()
