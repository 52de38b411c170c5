"""`batchgen plan` reports what a job would do, without writing anything."""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count, islice
from time import monotonic
from typing import Any

import numpy as np

from batchgen.core.display import shorten
from batchgen.core.errors import Refused, RowError
from batchgen.core.options import CONSTRAINTS
from batchgen.core.plurals import counted
from batchgen.core.records import Row, own_options
from batchgen.engine.protocol import Engine, EngineFactory, ModelInfo, text_engine
from batchgen.job import update
from batchgen.job.definition import Inputs, Job, find_inputs, output_folder, parse_arguments
from batchgen.job.formatting import format_bytes, format_duration, format_settings
from batchgen.job.guards import errors_as
from batchgen.job.progress import Observer
from batchgen.job.reuse.copying import Reuse
from batchgen.job.reuse.sources import open_sources
from batchgen.job.worker import open_engine
from batchgen.outputs.reader import read_manifest

TOKENIZED_ROWS = 50_000  # a longer input is read whole, but only evenly spaced rows are tokenized
TRIAL_SECONDS = 20.0
_TRIAL_ROWS = {"cpu": 32, "gpu": 2048}  # enough to fill a batch
_SHOWN_ROWS = 3
_REPEATED = re.compile(r"(<[^<>\s]*image[^<>\s]*>)\1{3,}")


@dataclass
class _Survey:
    """What reading and tokenizing the input found."""

    unreadable: Counter[str] = field(default_factory=Counter)  # of all rows
    rejected: Counter[str] = field(default_factory=Counter)  # of those that were tokenized
    examples: dict[str, str] = field(default_factory=dict)
    lengths: list[int] = field(default_factory=list)
    shown: list[tuple[int, list[int]]] = field(default_factory=list)
    trial: list[Row] = field(default_factory=list)
    trial_tokens: int = 0
    most_output: int = 0  # tokens, over all the rows that are not known to fail

    def note(self, counts: Counter[str], row: Row, error: RowError) -> None:
        counts[error.code] += 1
        self.examples.setdefault(error.code, f"row {row.index}: {shorten(error.message)}")


def plan(
    inputs: Inputs = (),
    *,
    trial: bool = True,
    make_engine: EngineFactory = text_engine,
    observer: Observer | None = None,
    **options: Any,
) -> Iterator[str]:
    """Yield the lines of the report, each as soon as it is known. Only the trial loads the weights."""
    paths, parsed = parse_arguments(inputs, options)
    found, notify = find_inputs(paths, parsed), cache((observer or Observer()).notice)
    sources = update.sources_of(output_folder(paths, parsed), parsed)
    job = replace(
        Job.open(found, parsed, None, notify), origin=read_manifest(sources[0]) if sources else None
    )
    with errors_as(Refused), closing(open_engine(job, None, make_engine)) as engine:
        model = engine.resolve(parsed)
        manifest = job.manifest(model)
        yield f"{counted(job.rows, 'row')}, with prompts from {job.prompt_format.description}"
        yield f"settings: {format_settings({**manifest.settings, 'device': model.device})}"
        reuse = Reuse(job, manifest, None)
        reuse.find(open_sources(sources, job, manifest, notify), range(job.rows), None, notify)
        left = job.rows - reuse.kept
        if sources or parsed.job.update:
            yield reuse.describe(left)
        if sources and not left:
            return
        survey = _survey(job, engine, model, reuse.is_kept)
        _pass_on_notices(engine, job)
        for index, tokens in survey.shown:
            yield from ("", f"row {index} as the model sees it, {counted(len(tokens), 'token')}:")
            yield from (f"  | {line}" for line in shorten(_prompt_text(engine, tokens), 3000).split("\n"))
        yield ""
        readable = left - survey.unreadable.total()
        tokenized = len(survey.lengths) + survey.rejected.total()
        scale = readable / tokenized if tokenized else 1.0
        if scale > 1:
            yield f"counts are estimated from {tokenized:,} evenly spaced rows"
        failing = survey.unreadable + Counter(
            {code: round(rows * scale) for code, rows in survey.rejected.items()}
        )
        yield f"{failing.total():,} of {counted(left, 'row')} would fail"
        for code, rows in failing.most_common():
            yield f"  {rows:,} with {code}, such as {survey.examples[code]}"
        if not survey.lengths:
            return
        good = round(len(survey.lengths) * scale)
        yield from _sizes(survey, good, job, model)
        if trial:
            caveat = "; it will be less, since rows that go on were timed from their start"
            yield _trial(job, engine, model, survey, good) + (caveat if reuse.continued else "")
            _pass_on_notices(engine, job)


def _prompt_text(engine: Engine, tokens: list[int]) -> str:
    """Return a prompt's text, in which each run of image tokens is only counted."""
    return _REPEATED.sub(lambda run: f"{run[1]}[x{len(run[0]) // len(run[1])}]", engine.text_of(tokens))


def _pass_on_notices(engine: Engine, job: Job) -> None:
    for notice in engine.take_notices():
        job.prompt_format.notify(notice)


def _survey(job: Job, engine: Engine, model: ModelInfo, is_kept: np.ndarray) -> _Survey:
    survey = _Survey()
    trial_rows = _TRIAL_ROWS["cpu" if model.device == "cpu" else "gpu"]
    sample = _sample(job, survey, model, is_kept)
    while rows := list(islice(sample, 256)):
        previews = engine.preview(rows, job.options)
        for row, preview in zip(rows, previews, strict=True):
            if isinstance(preview, RowError):
                survey.note(survey.rejected, row, preview)
                survey.most_output -= _most_output(row, model)
                continue
            survey.lengths.append(len(preview))
            if len(survey.shown) < _SHOWN_ROWS:
                survey.shown.append((row.index, preview))
            if row.index * trial_rows >= len(survey.trial) * job.rows:
                survey.trial.append(row)
                survey.trial_tokens += len(preview)
    return survey


def _sample(job: Job, survey: _Survey, model: ModelInfo, is_kept: np.ndarray) -> Iterator[Row]:
    """Yield the rows to tokenize, and record in `survey` those that cannot be read."""
    left, places = np.count_nonzero(~is_kept), count()
    for start, chunk in job.source.chunks(job.prompt_columns, 0, job.rows):
        offsets = np.flatnonzero(~is_kept[start : start + len(chunk)]).tolist()
        for row, place in zip(job.rows_of(start, chunk, offsets), places, strict=False):
            if row.error:
                survey.note(survey.unreadable, row, row.error)
                continue
            survey.most_output += _most_output(row, model)
            if place * TOKENIZED_ROWS % left < TOKENIZED_ROWS:
                yield row


def _most_output(row: Row, model: ModelInfo, with_beams: bool = False) -> int:
    """Return the most tokens that a row's completions can have, or `with_beams` the most to generate."""
    own, decoding = own_options(row.options), model.decoding

    def number(name: str) -> int:
        value = own.get(name)
        return int(value if isinstance(value, int | float) and 0 < value < 2**63 else getattr(decoding, name))

    labels = own.get("choice", () if own.keys() & CONSTRAINTS else decoding.choice)
    if labels:  # a token has at least one byte, apart from the space that some tokenizers put first
        labels = labels if isinstance(labels, list | tuple) else [labels]
        longest = 1 + max(len(str(label).encode(errors="replace")) for label in labels)
        return longest + (number("max_tokens") + model.closing_tokens if model.has_reasoning else 0)
    turns = len(row.prompt) if row.is_conversation and isinstance(row.prompt, list) else 1
    return turns * max(number("n"), number("beam") if with_beams else 1) * number("max_tokens")


def _sizes(survey: _Survey, good: int, job: Job, model: ModelInfo) -> Iterator[str]:
    lengths = sorted(survey.lengths)
    total = round(sum(lengths) * good / len(lengths))
    median = lengths[len(lengths) // 2]
    yield f"prompt tokens: {total:,} in all, {median:,} at the median, {lengths[-1]:,} at most"
    if not job.options.job.is_scoring and (
        model.has_reasoning or not model.decoding.choice or job.options.job.row_options
    ):
        yield f"output tokens: up to {survey.most_output:,}"
    width = max(model.decoding.n, model.decoding.beam)
    longest_bytes = (lengths[-1] + width * model.decoding.max_tokens) * model.kv_bytes_per_token
    longest_bytes += width * model.state_bytes
    state = (
        f" and {format_bytes(model.state_bytes)} of recurrent state a sequence" if model.state_bytes else ""
    )
    yield (
        f"memory: {format_bytes(model.weight_bytes)} of weights, and "
        f"{format_bytes(model.kv_bytes_per_token)} of KV cache a token{state}, which is up to "
        f"{format_bytes(longest_bytes)} for the longest row"
    )


def _trial(job: Job, engine: Engine, model: ModelInfo, survey: _Survey, good: int) -> str:
    """Generate for some rows, and return a line that estimates the time for all `good` rows."""
    engine.load()
    rows = survey.trial
    stop, finished = threading.Event(), 0
    began = monotonic()
    for results in engine.stream(rows, job.options, stop):
        finished += len(results)
        if monotonic() - began > TRIAL_SECONDS:
            stop.set()
    seconds = monotonic() - began
    share = 1.0
    if finished < len(rows):
        # Short rows finish first, so the share is judged by tokens, with every row at its limit.
        most_output = 0 if job.options.job.is_scoring else sum(_most_output(row, model, True) for row in rows)
        tokens = engine.counters.prompt_tokens_computed + engine.counters.tokens_generated
        share = min(share, tokens / (survey.trial_tokens + most_output))
    basis = f"a trial of {counted(len(rows), 'row')} for {format_duration(seconds)} on {model.device}"
    if not share:
        return f"time: unknown, as {basis} gave no token"
    caveat = "" if finished == len(rows) else "; a rough figure, as the trial was cut off"
    return f"time: about {format_duration(seconds / share * good / len(rows))}, from {basis}{caveat}"
