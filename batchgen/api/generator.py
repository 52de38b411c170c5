"""`Generator` answers prompts from a list or an iterator, and `run` runs a whole job from Python."""

import logging
import os
from collections.abc import Generator as Stream
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from itertools import repeat
from typing import TYPE_CHECKING, Any, Self, cast

from tqdm.auto import tqdm

from batchgen.api.typed import schema_of_row, with_parsed
from batchgen.core.errors import Refused
from batchgen.core.option_parsing import declared, flag
from batchgen.core.option_parsing import parse as parse_options
from batchgen.core.options import Decoding, EngineOptions, Options, Prompting, check_scoring
from batchgen.core.records import Result, Row
from batchgen.core.status import shown_by
from batchgen.engine.protocol import text_engine
from batchgen.job.progress import Observer, ProgressDisplay, is_interactive

if TYPE_CHECKING:
    from batchgen.engine.text_engine import TextEngine
    from batchgen.job.definition import Inputs
    from batchgen.job.pipeline import Finished

RowOptions = Iterable[Mapping[str, Any] | None]
_PROMPT_SOURCES = ("column", "template", "template_file", "turns", "continuation", "text", "image")


class Generator:
    """A `Generator` holds a loaded model, and generates or scores text with it.

    `options` are the engine's flags by their Python names, such as `dtype="float32"` or `kv_cache="2GiB"`.
    Use it for one call at a time. `close`, or the end of a `with` block, frees its memory.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        [given] = parse_options({"model": model, **options}, EngineOptions)
        with _status_shown(None):
            self._engine = cast("TextEngine", text_engine(EngineOptions(**given)))
            self._engine.load()
        self._calls = 0
        self._closed = False

    def generate(
        self,
        prompts: Iterable[Any],
        *,
        row_options: RowOptions | None = None,
        turns: bool = False,
        parse: bool = False,
        progress: bool | None = None,
        **options: Any,
    ) -> list[Result]:
        """Return a result for each prompt, in the same order. If a prompt fails, its result has `error` set.

        A prompt is text, a list of chat messages or a list of token ids; with `turns`, it is a list of
        user turns to answer one after another. `options` are the flags for prompts and decoding, such as
        `n=4, beam=4`, and `row_options` has a mapping for each prompt that overrides them. Each call gives
        other samples unless `seed` is passed. `progress` shows a bar, by default at a terminal or in a
        notebook. With `parse`, a result's `parsed` is its answer to `json_schema` as a Python value, which
        is an instance if the schema is a Pydantic class.
        """
        results = self.stream(prompts, row_options=row_options, turns=turns, parse=parse, **options)
        return _collected(results, prompts, progress)

    def apply(self, frame: Any, *, progress: bool | None = None, **options: Any) -> Any:
        """Return a copy of a table, of the same kind and in the same order, with the output columns added.

        `frame` is a pandas or polars frame or series, an Arrow table or a `Dataset`. `options` are the flags
        for prompts, decoding and scoring, such as `template="Good or bad? {text}"`.
        """
        from batchgen.api.frames import frame_of
        from batchgen.api.map_step import refuse_job_options
        from batchgen.inputs.prompt_formats import PromptFormat
        from batchgen.outputs.columns import results_table

        table = frame_of(frame)
        # In a file, a single column with a name such as `0` or `My text` suggests a missing header. Not here.
        names, says_where = table.schema.names, any(map(options.get, _PROMPT_SOURCES))
        if len(names) == 1 and not names[0].isidentifier() and not says_where:
            options["column"] = names[0]
        parsed = Options.parse(options)
        refuse_job_options(parsed, "use batchgen.run, or change the table before apply")
        if fixed := options.keys() & declared(EngineOptions):
            raise Refused(f"{flag(min(fixed))} is the engine's: pass it to Generator, not to apply")
        parsed = replace(parsed, decoding={"seed": self._calls << 32, **parsed.decoding})
        prompt_format = PromptFormat(table.schema, parsed, logging.getLogger("batchgen").warning)
        self._check_open()
        schema = prompt_format.result_schema(parsed.decoding, self._engine.resolve(parsed).has_reasoning)

        def rows() -> Iterator[Row]:
            start = 0
            for batch in table.batches(prompt_format.columns):
                yield from prompt_format.rows(start, batch, range(len(batch)))
                start += len(batch)

        self._calls += 1
        results = _collected(self._results(rows(), parsed), frame, progress)
        return table.extended(results_table(results, schema))

    def score(
        self,
        prompts: Iterable[Any],
        continuations: Iterable[Any],
        *,
        progress: bool | None = None,
        **options: Any,
    ) -> list[Result]:
        """Return the log-probability of each prompt's continuations.

        A prompt's item of `continuations` is text, token ids, or a list of either. Each continuation comes
        back as a completion, with `logprob` and `is_greedy`.
        """
        prompting, decoding = parse_options(options, Prompting, Decoding)
        check_scoring(decoding)
        rows = (
            Row(index, prompt, continuations=() if following is None else following)
            for index, (prompt, following) in enumerate(_paired(prompts, continuations, "continuations"))
        )
        return _collected(
            self._results(rows, _options(prompting, decoding)),
            prompts,
            progress,
        )

    def stream(
        self,
        prompts: Iterable[Any],
        *,
        row_options: RowOptions | None = None,
        turns: bool = False,
        parse: bool = False,
        **options: Any,
    ) -> Stream[Result, None, None]:
        """Yield results in the order in which they finish. The arguments are those of `generate`.

        `prompts` may be endless: another thread reads it, up to about 35,000 prompts ahead.
        `result.row_index` is the position of the result's prompt.
        """
        prompting, decoding = parse_options(options, Prompting, Decoding)
        if parse and "json_schema" not in decoding and row_options is None:
            raise Refused("--parse needs --json-schema, which gives the type of the result")
        if turns and decoding.get("choice"):
            raise Refused("--choice cannot be used with --turns")
        decoding.setdefault("seed", self._calls << 32)
        pairs = _paired(prompts, row_options, "row_options")
        schemas: dict[int, Any] = {}  # with `parse`, those of the rows that have no result yet

        def rows() -> Iterator[Row]:
            for index, (prompt, own) in enumerate(pairs):
                if parse:
                    schemas[index] = schema_of_row(own, options.get("json_schema"))
                yield Row(index, prompt, own, is_conversation=turns)

        def typed(results: Stream[Result, None, None]) -> Stream[Result, None, None]:
            with closing(results):
                yield from (with_parsed(each, schemas.pop(each.row_index)) for each in results)

        results = self._results(rows(), _options(prompting, decoding))
        self._calls += 1
        return typed(results) if parse else results

    def close(self) -> None:
        self._closed = True
        self._engine.close()

    def _results(self, rows: Iterable[Row], options: Options) -> Stream[Result, None, None]:
        """Check the options now, and return a stream that starts generating when it is first read."""
        self._check_open()
        self._engine.resolve(options)
        return self._flattened(self._engine.stream(rows, options))

    def _flattened(self, steps: Stream[list[Result], None, None]) -> Stream[Result, None, None]:
        self._check_open()  # or a stream that is first read after `close` would load the model again
        with closing(steps):
            for results in steps:
                for notice in self._engine.take_notices():
                    logging.getLogger("batchgen").warning(notice)
                yield from map(_with_lists, results)

    def _check_open(self) -> None:
        if self._closed:
            raise Refused("this generator is closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def run(inputs: "Inputs" = (), *, progress: bool | None = None, **options: Any) -> "Finished":
    """Run a job as `batchgen run` does, and return its `output` folder and its `stats`.

    `options` are the command's flags, such as `output="out", n=4` or `job="job.toml"`. Repeating the call
    resumes the job. `progress` shows a bar, the notices and the summary, by default at a terminal or in a
    notebook. Without it, the notices and the summary are logged.
    """
    from batchgen.job import pipeline, summary

    observer = ProgressDisplay(bar=True) if _shows_progress(progress) else Observer()
    with _status_shown(progress):
        finished = pipeline.run(inputs, make_engine=text_engine, observer=observer, **options)
    for line in summary.after_run(finished.output):
        observer.notice(line)
    return finished


def _options(prompting: dict[str, Any], decoding: dict[str, Any]) -> Options:
    """Return the options for a list of prompts. A prefill is read as in a job whose input has no columns."""
    if "prefill" in prompting:
        import pyarrow as pa

        from batchgen.inputs.template import Template

        prompting["prefill"] = Template(prompting["prefill"], pa.schema([]), "--prefill").fill({})
    return Options(prompting=Prompting(**prompting), decoding=decoding)


def _shows_progress(progress: bool | None) -> bool:
    return is_interactive() if progress is None else progress


def _status_shown(progress: bool | None) -> AbstractContextManager[None]:
    return shown_by(ProgressDisplay(bar=False).notice) if _shows_progress(progress) else nullcontext()


def _with_lists(result: Result) -> Result:
    """Return the result with its top log-probabilities as lists. The engine holds them as arrays."""
    if not result.completions or result.completions[0].top_logprobs is None:
        return result
    listed = (replace(each, top_logprobs=list(each.top_logprobs or ())) for each in result.completions)
    return replace(result, completions=tuple(listed))


def _paired(prompts: Iterable[Any], others: Iterable[Any] | None, name: str) -> Iterator[tuple[Any, Any]]:
    """Pair each prompt with its item of `others`, or with None. Raise Refused if `others` is shorter."""
    if isinstance(prompts, str | bytes | Mapping):
        raise Refused("prompts must be a list; put a single prompt in one")
    if isinstance(others, str | bytes | Mapping):
        raise Refused(f"{name} must be a list, with an item for each prompt")
    _check_list(prompts, "prompts")
    if others is not None:
        _check_list(others, name)
    if isinstance(prompts, Sized) and isinstance(others, Sized) and len(prompts) != len(others):
        raise Refused(f"there are {len(prompts)} prompts, but {name} for {len(others)}")

    if type(prompts).__module__.partition(".")[0] in ("datasets", "pandas", "polars"):
        from batchgen.inputs.padding import without_nulls

        prompts = map(without_nulls, prompts)  # a table pads each object with the keys of the other rows

    def pairs() -> Iterator[tuple[Any, Any]]:
        items, missing = repeat(None) if others is None else iter(others), object()
        for index, prompt in enumerate(prompts):
            if (item := next(items, missing)) is missing:
                raise Refused(f"{name} ends before prompt {index}")
            yield prompt, item

    return pairs()


def _check_list(items: object, name: str) -> None:
    kind = type(items)
    if hasattr(kind, "columns") or hasattr(kind, "column_names"):  # iterating it would not give prompts
        advice = "pass one of its columns, or use apply"
        raise Refused(f"{name} must be a list, not a {kind.__name__}: {advice}")
    if not (isinstance(items, Iterable) or hasattr(kind, "__getitem__")):
        raise Refused(f"{name} must be a list, not {items!r:.40}")


def _collected(
    results: Stream[Result, None, None], prompts: Iterable[Any], progress: bool | None
) -> list[Result]:
    total, hidden = len(prompts) if isinstance(prompts, Sized) else None, not _shows_progress(progress)
    with (
        _status_shown(progress),
        closing(results),
        tqdm(results, total=total, unit="row", disable=hidden, delay=1) as counted,
    ):
        return sorted(counted, key=lambda result: result.row_index)
