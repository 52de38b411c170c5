"""`MapStep`: generation as a function for `datasets.Dataset.map`."""

import numbers
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from batchgen import __version__
from batchgen.api import forks
from batchgen.api.map_batches import Examples
from batchgen.core.errors import Refused
from batchgen.core.option_parsing import declared, flag
from batchgen.core.options import EngineOptions, JobOptions, Options, ScaleOptions
from batchgen.core.records import Row
from batchgen.engine.protocol import Engine, Observer, text_engine
from batchgen.inputs.prompt_formats import PromptFormat
from batchgen.model.hub import ModelFiles
from batchgen.outputs.columns import results_table

_CHOOSE_THE_PROMPT = ("column", "template", "turns", "continuation", "row_options")

# `datasets` copies a step at will, so engines belong to a process. A fork does not use its parent's.
_engines: dict[tuple[int, str, EngineOptions], tuple[Engine, threading.Lock]] = {}


class MapStep:
    """Adds the output columns to a dataset: `dataset.map(MapStep(model, column="prompt"), batched=True)`.

    `options` are the command's flags for prompts, decoding, constraints and the engine. The model loads at
    the first row, once in a process, and stays until `close`. A result that is cached needs no model.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        parsed = Options.parse({"model": model, **options})
        for group, given in ((JobOptions, parsed.job), (ScaleOptions, parsed.scale)):
            for name, (_, about) in declared(group).items():
                if name not in _CHOOSE_THE_PROMPT and getattr(given, name) != about.default:
                    raise Refused(f"{flag(name)} is for a whole job: use generate_dataset, not a MapStep")
        # Nothing here may touch a GPU, or `num_proc` could not fork.
        files = ModelFiles(parsed.engine.model, parsed.engine.revision)
        pinned = replace(parsed, engine=replace(parsed.engine, revision=files.revision))
        self.__setstate__((__version__, files.fingerprint(), pinned))

    def __getstate__(self) -> tuple[str, str, Options]:
        """`map` hashes this as it begins. Equal hashes promise equal results, so rows count from 0 again."""
        self._rows_seen = 0
        return __version__, self._fingerprint, self._options

    def __setstate__(self, state: tuple[str, str, Options]) -> None:
        _, self._fingerprint, self._options = state
        self._rows_seen = 0
        self._last_index: int | None = None

    def __call__(self, given: Any, *positions: Any) -> Any:
        """`positions` are the indices and the rank, whichever of them `map` was told to pass."""
        options = self._options
        examples = Examples.of(given, bool(positions) and isinstance(positions[0], list), options.job)
        indices, rank = self._read_positions(positions, examples)
        shape = PromptFormat(examples.schema, options.job, Observer().notice)
        numbered = indices or range(self._rows_seen, self._rows_seen + len(examples))
        self._rows_seen += len(examples)
        rows = list(_rows(shape, examples, numbered))

        engine, lock = self._engine(rank)
        with lock:
            _, decoding = engine.resolve(options.prompting, options.decoding)
            may_sample = decoding.temperature > 0 and (engine.thinks or not decoding.choice)
            if (may_sample and not options.job.continuation) or any(row.options for row in rows):
                forks.check_sampling(has_indices=indices is not None)
            engine.load()
            steps = engine.stream(rows, options.prompting, options.decoding)
            results = {result.row_index: result for finished in steps for result in finished}
        schema = shape.result_schema(options.decoding, engine.thinks)
        table = results_table([results[index] for index in numbered], schema)
        if indices is None and forks.is_worker():  # it cannot know where its rows lie in the whole
            table = table.drop_columns("row_index")
        return examples.extended(table)

    def close(self) -> None:
        """Free this step's model. It loads again if it is needed."""
        for key in [key for key in _engines if key[:2] == (os.getpid(), self._fingerprint)]:
            _engines.pop(key)[0].close()

    def _read_positions(
        self, positions: Sequence[Any], examples: Examples
    ) -> tuple[list[int] | None, int | None]:
        if not positions or positions[0] is None:  # with no `num_proc`, the rank is None
            return None, None
        first, rank = positions[0], positions[1] if len(positions) > 1 else None
        if not isinstance(first, numbers.Integral):
            return [int(each) for each in first], rank
        if len(positions) == 1 and examples.is_batch and (len(examples) > 1 or not examples.wants_table):
            return None, int(first)
        # One row comes with one number. Only the next can tell an index from a rank, by repeating it.
        if forks.is_worker() and first == self._last_index:
            raise Refused("with_rank=True needs with_indices=True as well, or batched=True")
        self._last_index = int(first)
        return [int(first)], rank

    def _engine(self, rank: int | None) -> tuple[Engine, threading.Lock]:
        key = os.getpid(), self._fingerprint, self._options.engine
        if key not in _engines:
            options = forks.settle(self._options.engine, rank) if forks.is_worker() else self._options.engine
            _engines.setdefault(key, (text_engine(options), threading.Lock()))
        return _engines[key]


def _rows(shape: PromptFormat, examples: Examples, indices: Sequence[int]) -> Iterator[Row]:
    rows = shape.rows(0, examples.chunk(shape.columns), range(len(examples)))
    return (replace(row, index=index) for row, index in zip(rows, indices, strict=True))
