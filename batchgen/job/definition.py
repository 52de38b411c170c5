"""A job: the input, how its rows become prompts, and the manifest that describes it all."""

import time
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from os import PathLike, fspath
from os.path import expanduser  # unlike Path's, it leaves ~name alone if there is no such user
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.core.option_files import is_inline
from batchgen.core.option_parsing import parse
from batchgen.core.options import GROUPS, Options
from batchgen.engine.protocol import ModelInfo
from batchgen.inputs import column_names, files, openai_batch
from batchgen.inputs.files import InputFile
from batchgen.inputs.prompt_formats import PromptFormat
from batchgen.inputs.source import Source, identify
from batchgen.job import identity
from batchgen.outputs import shards
from batchgen.outputs.columns import empty_batch, output_schema
from batchgen.outputs.disk import describe
from batchgen.outputs.manifest import Manifest, ModelIdentity

Inputs = str | PathLike[str] | Iterable[str | PathLike[str]]
_READ_FROM_FILES = ("json_schema", "choices_file")  # like the inputs, they lie beside a job file
_MOST_RANGE_ROWS = 16_384
_MOST_RANGE_TOKENS = 1 << 25  # `export` holds one range at a time


def gather(inputs: Inputs, given: Mapping[str, Any]) -> tuple[list[str], Options]:
    """The inputs and options of a command, laid over those of its job file."""
    paths = [fspath(each) for each in ([inputs] if isinstance(inputs, str | PathLike) else inputs)]
    given = dict(given)
    if (job_file := given.pop("job", None)) is None:
        return paths, Options.parse(given)
    its_paths, merged = _read_job_file(Path(job_file))
    for group in parse(given, *GROUPS):
        merged |= group
    return paths or its_paths, Options.parse(merged)


def _read_job_file(path: Path) -> tuple[list[str], dict[str, Any]]:
    try:
        stated = tomllib.loads(path.read_text("utf-8-sig"))
        inputs = stated.pop("inputs", [])
        inputs = [inputs] if isinstance(inputs, str) else inputs
        if not isinstance(inputs, list) or not all(isinstance(each, str) for each in inputs):
            raise Refused("inputs must be a path or a list of paths")
        if "input" in stated:
            raise Refused("there is no option 'input'; did you mean 'inputs'?")
        for key, value in stated.items():
            if key.replace("-", "_") in _READ_FROM_FILES and isinstance(value, str) and not is_inline(value):
                stated[key] = path.parent / expanduser(value)
        options = {name: value for group in parse(stated, *GROUPS) for name, value in group.items()}
    except (OSError, ValueError) as error:
        raise Refused(f"the job file {path}: {describe(error)}") from None
    return [each if files.is_url(each) else str(path.parent / expanduser(each)) for each in inputs], options


def output_folder(paths: list[str], options: Options) -> Path:
    return Path(expanduser(options.job.output or f"{files.stem(paths[0])}-completions"))


def find_inputs(paths: list[str], options: Options) -> list[InputFile]:
    """The input's files, without the job's own output and mirror, which a glob may match."""
    outputs = [str(output_folder(paths, options)), options.job.mirror] if paths else []
    return identify(paths, [each for each in outputs if each])


@dataclass(frozen=True)
class Job:
    options: Options
    source: Source
    shape: PromptFormat
    kept: list[str]  # the input's columns that reach the output

    @classmethod
    def open(
        cls, found: list[InputFile], options: Options, stored: Manifest | None, notify: Callable[[str], None]
    ) -> Self:
        explode = options.job.explode
        if stored and explode == stored.settings.get("explode"):
            # Read each file as it was read at first, whatever it is called now.
            found = [replace(file, kind=was.kind) for file, was in zip(found, stored.inputs, strict=True)]
            explode = explode and column_names.require(explode, stored.input_schema.names, "--explode")
            source = Source(found, stored.inputs, stored.input_schema, explode)
        else:
            source = Source.scan(found, explode, notify)
        shape = PromptFormat(source.schema, options.job, notify)
        kept = kept_columns(source.schema.names, options.job.keep, options.job.drop)
        if shape.kind == "openai":
            needed = [column_names.require(name, source.schema.names, "") for name in openai_batch.ECHOED]
            if any(column_names.match(name, options.job.drop) for name in needed):
                raise Refused(
                    f"--drop: the results of an OpenAI batch file need {column_names.listed(needed)}"
                )
            kept = [name for name in source.schema.names if name in (*kept, *needed)]
        return cls(options, source, shape, kept)

    @property
    def rows(self) -> int:
        limit = self.options.job.limit
        return self.source.rows if limit is None else min(limit, self.source.rows)

    def manifest(self, model: ModelInfo) -> Manifest:
        """The manifest that this job would have if it began now."""
        settings = identity.in_force(self.options, self.shape.column, model)
        tokens_per_row = settings["n"] * min(settings["max_tokens"], model.max_length)
        return Manifest(
            rows=self.rows,
            settings=settings,
            given=identity.stamped(self.options),
            model=ModelIdentity(self.options.engine.model, model.revision, model.fingerprint),
            created=time.time(),
            today=model.today.isoformat(),
            shape=self.shape.kind,
            inputs=self.source.scanned,
            range_rows=max(1, min(_MOST_RANGE_ROWS, _MOST_RANGE_TOKENS // tokens_per_row)),
            input_schema=self.source.stored_schema,
            schema=self._schema(self.shape.result_schema(settings, model.has_reasoning)),
        )

    def _schema(self, ours: pa.Schema) -> pa.Schema:
        schema = output_schema([self.source.schema.field(name) for name in self.kept], ours)
        try:
            shards.encode(shards.name_of(0, 0, self.options.job.format), pa.table(empty_batch(schema)), {})
        except pa.ArrowException as error:
            raise Refused(f"an input column cannot be written ({describe(error)}): --drop it") from None
        return schema


def kept_columns(columns: list[str], keep: Iterable[str], drop: Iterable[str]) -> list[str]:
    wanted = {column_names.require(name, columns, "--keep") for name in keep} or set(columns)
    wanted -= {column_names.require(name, columns, "--drop") for name in drop}
    return [name for name in columns if name in wanted]
