"""Generation from Python: for prompts in memory or from an iterator, and for whole jobs."""

import os
from collections.abc import Generator as Stream
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

from tqdm.auto import tqdm

from batchgen.errors import Refused
from batchgen.options import Decoding, EngineOptions, Prompting
from batchgen.parsing import parse
from batchgen.records import Result, Row

if TYPE_CHECKING:
    from batchgen.job import Inputs
    from batchgen.pipeline import Finished

RowOptions = Iterable[Mapping[str, Any] | None]


class Generator:
    """A loaded model.

    `options` are the engine's flags by their Python names, such as `dtype="float32"` or `kv_cache="2GiB"`.
    Use it for one call at a time. `close`, or the end of a `with` block, frees its memory.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        [given] = parse({"model": model, **options}, EngineOptions)
        from batchgen.generator import TextEngine  # torch takes seconds to import

        self._engine = TextEngine(EngineOptions(**given))
        self._engine.load()
        self._calls = 0
        self._closed = False

    def generate(
        self,
        prompts: Iterable[Any],
        *,
        row_options: RowOptions | None = None,
        turns: bool = False,
        progress: bool | None = None,
        **options: Any,
    ) -> list[Result]:
        """A result for each prompt, in their order. A prompt that fails has `error` set.

        A prompt is text, a list of chat messages or a list of token ids; with `turns`, it is a list of
        user turns to answer one after another. `options` are the flags for prompts and decoding, such as
        `n=4, beam=4`, and `row_options` has a mapping for each prompt that overrides them. Each call gives
        other samples unless `seed` is passed. `progress` shows a bar; by default, only to a person.
        """
        results = self.stream(prompts, row_options=row_options, turns=turns, **options)
        total = len(prompts) if isinstance(prompts, Sized) else None
        hidden = None if progress is None else not progress
        with closing(results), tqdm(results, total=total, unit="row", disable=hidden, delay=1) as counted:
            return sorted(counted, key=lambda result: result.row_index)

    def stream(
        self,
        prompts: Iterable[Any],
        *,
        row_options: RowOptions | None = None,
        turns: bool = False,
        **options: Any,
    ) -> Stream[Result, None, None]:
        """Like `generate`, but in order of finishing, and `prompts` may be endless.

        They are read by another thread, up to some 35,000 ahead. `result.row_index` is a prompt's position.
        """
        if self._closed:
            raise Refused("this generator is closed")
        if isinstance(prompts, str | bytes | Mapping):
            raise Refused("prompts must be a list; put a single prompt in one")
        if isinstance(prompts, Sized) and isinstance(row_options, Sized) and len(prompts) != len(row_options):
            raise Refused(f"there are {len(prompts)} prompts, but row_options for {len(row_options)}")
        prompting, decoding = parse(options, Prompting, Decoding)
        decoding.setdefault("seed", self._calls << 32)
        self._engine.resolve(Prompting(**prompting), decoding)
        self._calls += 1
        return _flattened(
            self._engine.stream(_rows(prompts, row_options, turns), Prompting(**prompting), decoding)
        )

    def close(self) -> None:
        self._closed = True
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def run(inputs: "Inputs" = (), **options: Any) -> "Finished":
    """The `batchgen run` command. `options` are its flags, such as `output="out", n=4` or `job="job.toml"`.

    It returns the job's `stats` and its `output` folder. The same call again resumes the job.
    """
    from batchgen import pipeline
    from batchgen.protocols import Observer, text_engine

    return pipeline.run(inputs, make_engine=text_engine, observer=Observer(), **options)


def _rows(prompts: Iterable[Any], row_options: RowOptions | None, turns: bool) -> Iterator[Row]:
    overrides, missing = iter(row_options if row_options is not None else ()), object()
    for index, prompt in enumerate(prompts):
        options = None if row_options is None else next(overrides, missing)
        if options is missing:
            raise Refused(f"row_options ends before prompt {index}")
        yield Row(index, prompt, options, is_conversation=turns)


def _flattened(steps: Stream[list[Result], None, None]) -> Stream[Result, None, None]:
    with closing(steps):
        for results in steps:
            yield from results
