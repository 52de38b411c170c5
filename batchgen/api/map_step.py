"""`MapStep` makes generation a function that `datasets.Dataset.map` can apply."""

import logging
import numbers
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

from batchgen import __version__
from batchgen.api.map_batches import Examples
from batchgen.core.errors import Refused
from batchgen.core.option_parsing import declared, flag
from batchgen.core.options import EngineOptions, JobOptions, Options, ScaleOptions
from batchgen.core.records import Row
from batchgen.engine.protocol import Engine, text_engine
from batchgen.inputs.prompt_formats import PromptFormat
from batchgen.model.hub import ModelFiles
from batchgen.outputs.columns import results_table

_PROMPT_OPTIONS = (
    "column",
    "template",
    "image",
    "turns",
    "continuation",
    "row_options",
    "text",
    "stride",
    "parse",
)

# `datasets` may copy a step at any time, so engines are kept per process, and not in the step. The key holds
# the process id, so that a forked process does not use its parent's engine.
_engines: dict[tuple[int, str, EngineOptions], tuple[Engine, threading.Lock]] = {}


class MapStep:
    """Adds the output columns to a dataset: `dataset.map(MapStep(model, column="prompt"), batched=True)`.

    `options` are the command's flags for prompts, decoding, constraints and the engine. The model loads at
    the first row, once in a process, and stays until `close`. A result that is cached needs no model.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        parsed = Options.parse({"model": model, **options})
        refuse_job_options(parsed, "use generate_dataset, not a MapStep")
        # Nothing here may touch a GPU, or `num_proc` could not fork.
        files = ModelFiles(parsed.engine.model, parsed.engine.revision)
        pinned = replace(parsed, engine=replace(parsed.engine, revision=files.revision))
        self.__setstate__((__version__, files.fingerprint(), pinned))

    def __getstate__(self) -> tuple[str, str, Options]:
        """Return the settings that `map` hashes as it begins.

        Equal hashes must give equal results, so this also restarts the count of rows, which seeds sampling.
        """
        self._rows_seen = 0
        return __version__, self._fingerprint, self._options

    def __setstate__(self, state: tuple[str, str, Options]) -> None:
        _, self._fingerprint, options = state
        self._options = _with_defaults(options)
        self._rows_seen = 0
        self._last_index: int | None = None
        self._notified: set[str] = set()

    def __call__(self, given: Any, *positions: Any) -> Any:
        """Add the output columns. `positions` are the indices and the rank, if `map` passes them."""
        options = self._options
        examples = Examples.of(given, bool(positions) and isinstance(positions[0], list), options.job)
        indices, rank = self._read_positions(positions, examples)
        prompt_format = PromptFormat(examples.schema, options, self._notify)
        numbered = indices or range(self._rows_seen, self._rows_seen + len(examples))
        self._rows_seen += len(examples)
        rows = list(_rows(prompt_format, examples, numbered))

        engine, lock = self._engine(rank)
        with lock:
            model = engine.resolve(options)
            may_sample = model.decoding.temperature > 0 and (model.has_reasoning or not model.decoding.choice)
            if (may_sample and not options.job.is_scoring) or any(row.options for row in rows):
                _check_samples_differ(has_indices=indices is not None)
            engine.load()
            steps = engine.stream(rows, options)
            results = {result.row_index: result for finished in steps for result in finished}
            for notice in engine.take_notices():
                self._notify(notice)
        schema = prompt_format.result_schema(options.decoding, model.has_reasoning)
        table = results_table([results[index] for index in numbered], schema)
        if indices is None and _is_pool_worker():  # it cannot know where its rows lie in the whole
            table = table.drop_columns("row_index")
        return examples.extended(table)

    def close(self) -> None:
        """Free this step's model. It loads again if it is needed."""
        for key in [key for key in _engines if key[:2] == (os.getpid(), self._fingerprint)]:
            _engines.pop(key)[0].close()

    def _notify(self, notice: str) -> None:
        if notice not in self._notified:
            self._notified.add(notice)
            logging.getLogger("batchgen").warning(notice)

    def _read_positions(
        self, positions: Sequence[Any], examples: Examples
    ) -> tuple[list[int] | None, int | None]:
        """Return the rows' indices and the process's rank. Either is None if `map` did not pass it."""
        if not positions or positions[0] is None:  # with no `num_proc`, the rank is None
            return None, None
        first, rank = positions[0], positions[1] if len(positions) > 1 else None
        if not isinstance(first, numbers.Integral):
            return [int(each) for each in first], rank
        if len(positions) == 1 and examples.is_batch and (len(examples) > 1 or not examples.wants_table):
            return None, int(first)
        # A single row with a single number may be an index or a rank. Only a rank is ever repeated.
        if _is_pool_worker() and first == self._last_index:
            raise Refused("with_rank=True needs with_indices=True as well, or batched=True")
        self._last_index = int(first)
        return [int(first)], rank

    def _engine(self, rank: int | None) -> tuple[Engine, threading.Lock]:
        key = os.getpid(), self._fingerprint, self._options.engine
        if key not in _engines:
            options = (
                prepare_pool_worker(self._options.engine, rank) if _is_pool_worker() else self._options.engine
            )
            _engines.setdefault(key, (text_engine(options), threading.Lock()))
        return _engines[key]


def refuse_job_options(options: Options, advice: str) -> None:
    """Refuse the options that concern files or workers, which rows in memory do not have."""
    for group, given in ((JobOptions, options.job), (ScaleOptions, options.scale)):
        for name, (_, about) in declared(group).items():
            if name not in _PROMPT_OPTIONS and getattr(given, name) != about.default:
                raise Refused(f"{flag(name)} is for a whole job: {advice}")


def _with_defaults(options: Any) -> Any:
    """Return a copy of unpickled options, with defaults for those that an older version lacked."""
    stored = vars(options).items()
    return type(options)(
        **{name: _with_defaults(each) if is_dataclass(each) else each for name, each in stored}
    )


def _rows(prompt_format: PromptFormat, examples: Examples, indices: Sequence[int]) -> Iterator[Row]:
    rows = prompt_format.rows(0, examples.chunk(prompt_format.columns), range(len(examples)))
    return (replace(row, index=index) for row, index in zip(rows, indices, strict=True))


def _is_pool_worker() -> bool:
    """Return whether this process is in a pool. `datasets` uses `multiprocess`, a fork of the module."""
    return any(
        name in sys.modules and sys.modules[name].current_process().daemon
        for name in ("multiprocess", "multiprocessing")
    )


def _check_samples_differ(has_indices: bool) -> None:
    """Refuse sampling in processes that each count rows from 0, since a row's index seeds its samples."""
    from torch.utils.data import get_worker_info

    if (loader := get_worker_info()) and loader.num_workers > 1:
        raise Refused("a DataLoader's workers would all draw the same samples: use one, or temperature=0")
    if _is_pool_worker() and not (loader or has_indices):
        raise Refused(
            "sampling with num_proc needs with_indices=True, or all processes draw the same samples"
        )


def prepare_pool_worker(options: EngineOptions, rank: int | None) -> EngineOptions:
    """Make a pool's process safe to compute in, and return the options with a device of its own."""
    import torch

    # A forked process inherits its parent's thread pools without their threads, and would hang in them.
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if options.device == "cpu" or not (count := torch.cuda.device_count()):
        return options
    if _forked_after_cuda():
        raise Refused(
            "CUDA was in use before num_proc forked, so a worker cannot have it: call "
            "multiprocess.set_start_method('spawn') first, or use generate_dataset with workers"
        )
    if options.device not in ("auto", "cuda"):
        return options
    if rank is None:
        raise Refused("num_proc needs with_indices=True and with_rank=True to give each process its own GPU")
    first = rank * options.tensor_parallel
    if first + options.tensor_parallel > count:
        raise Refused(f"process {rank} has no GPU of its own: there are {count}, so lower num_proc")
    return replace(options, device=f"cuda:{first}")


def _forked_after_cuda() -> bool:
    """Return whether the parent had started CUDA. torch's private test is preferred, as it starts nothing."""
    import torch

    if is_in_bad_fork := getattr(torch.cuda, "_is_in_bad_fork", None):
        return is_in_bad_fork()
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return "fork" in str(error)  # any other fault is reported when the device is opened
    return False
