"""The definition of a job: its options, its input, and how each row of the input becomes a prompt."""

import time
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from batchgen.core.prompt_files import are_inline_tools, is_jinja, is_template_name
from batchgen.core.records import Row
from batchgen.engine.protocol import ModelInfo
from batchgen.inputs import column_names, files, image_folders
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.files import InputFile
from batchgen.inputs.prompt_formats import PromptFormat
from batchgen.inputs.source import Source, identify
from batchgen.inputs.template import has_places
from batchgen.inputs.urls import is_url
from batchgen.job import identity, row_identity
from batchgen.job.image_files import scan_images
from batchgen.outputs import shards
from batchgen.outputs.columns import empty_batch, has_tool_calls, output_schema
from batchgen.outputs.disk import describe
from batchgen.outputs.manifest import CHECKPOINT_RULES, ImageFiles, Manifest, ModelIdentity

Inputs = str | PathLike[str] | Iterable[str | PathLike[str]]
# These options may name a file, which is relative to the job file. Each has a test for values that do not.
_FILE_OPTIONS: dict[str, Callable[[str], bool]] = {
    "json_schema": is_inline,
    "choices_file": is_inline,
    "template_file": lambda value: False,
    "tools": are_inline_tools,
    "chat_template": lambda value: is_jinja(value) or is_template_name(value),
}
MAX_RANGE_ROWS = 16_384  # the input is cut into fixed ranges of rows, and no shard spans two


def parse_arguments(inputs: Inputs, given: Mapping[str, Any]) -> tuple[list[str], Options]:
    """Return the input paths and the options. The caller's arguments override those of a job file."""
    if hasattr(
        inputs, "shape"
    ):  # iterating a frame would give the names of its columns, as if they were paths
        raise Refused(f"a job reads files, not a {type(inputs).__name__}: save it, or use Generator.apply")
    paths = [fspath(each) for each in ([inputs] if isinstance(inputs, str | PathLike) else inputs)]
    given = dict(given)
    if (job_file := given.pop("job", None)) is None:
        return paths, Options.parse(given)
    file_paths, merged = _read_job_file(Path(job_file))
    for group in parse(given, *GROUPS):
        merged |= group
    return paths or file_paths, Options.parse(merged)


def _read_job_file(path: Path) -> tuple[list[str], dict[str, Any]]:
    """Return the input paths and the checked options of a TOML job file."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
        inputs = table.pop("inputs", [])
        inputs = [inputs] if isinstance(inputs, str) else inputs
        if not isinstance(inputs, list) or not all(isinstance(each, str) for each in inputs):
            raise Refused("inputs must be a path or a list of paths")
        if "input" in table:
            raise Refused("there is no option 'input'; did you mean 'inputs'?")
        if isinstance(reuse := table.get("reuse"), str | list):
            table["reuse"] = [
                path.parent / expanduser(each)
                if isinstance(each, str) and each and not is_url(each)
                else each
                for each in ([reuse] if isinstance(reuse, str) else reuse)
            ]
        for key, value in table.items():
            is_not_a_path = _FILE_OPTIONS.get(key.replace("-", "_"))
            if is_not_a_path and isinstance(value, str) and not is_not_a_path(value):
                table[key] = path.parent / expanduser(value)
        options = {name: value for group in parse(table, *GROUPS) for name, value in group.items()}
    except (OSError, ValueError) as error:
        raise Refused(f"the job file {path}: {describe(error)}") from None
    return [each if is_url(each) else str(path.parent / expanduser(each)) for each in inputs], options


def output_folder(paths: list[str], options: Options) -> Path:
    """Return `--output`, or by default a folder named after the first input."""
    return Path(expanduser(options.job.output or f"{files.stem(paths[0])}-completions"))


def find_inputs(paths: list[str], options: Options) -> list[InputFile]:
    """Return the input files, leaving out the job's own output and mirror, which a glob may match."""
    outputs = [str(output_folder(paths, options)), options.job.mirror, *options.job.reuse] if paths else []
    # A template that names no column can only be meant for images, whatever else their folder holds.
    job = options.job
    prefer_images = isinstance(job.template, str) and not has_places(job.template) and not job.image
    return identify(paths, [each for each in outputs if each], prefer_images)


@dataclass(frozen=True)
class Job:
    """A job's options and its opened input. It holds no model, so it can be pickled and sent to workers."""

    options: Options
    source: Source
    prompt_format: PromptFormat
    kept: list[str]  # the input's columns that reach the output
    images: ImageFiles | None = None
    key_column: str | None = None
    # An earlier job that a new one takes results from. The new one gets its dtype, revision and date.
    origin: Manifest | None = None

    @classmethod
    def open(
        cls, found: list[InputFile], options: Options, stored: Manifest | None, notify: Callable[[str], None]
    ) -> Self:
        """Scan the input files and find the prompt's columns. `stored` is the manifest of a resumed job."""
        if stored and options.job.explode == stored.settings.get("explode"):
            source = Source.resume(found, stored, options.job, notify)
        else:
            source = Source.scan(found, options.job, notify)
        if found[0].kind == image_folders.KIND and not options.job.image:
            options = replace(options, job=replace(options.job, image=(image_folders.COLUMN,)))
        legacy = stored is not None and stored.checkpoint_rules == 1
        prompt_format = PromptFormat(source.schema, options, notify, legacy)
        kept = kept_columns(source.schema.names, options.job.keep, options.job.drop)
        if provider := prompt_format.provider:
            needed = list(
                filter(None, (column_names.match(name, source.schema.names) for name in provider.echoed))
            )
            if any(column_names.match(name, options.job.drop) for name in needed):
                raise Refused(
                    f"--drop: the results of {provider.name} requests need {column_names.listed(needed)}"
                )
            kept = [name for name in source.schema.names if name in (*kept, *needed)]
        if stored and not has_tool_calls(stored.schema):  # 0.1.0 began this job, and left no room for them
            options = replace(options, parse_calls=False)
        key = options.job.key and column_names.require(options.job.key, source.schema.names, "--key")
        if key and not stored:
            row_identity.check_keys(source, key)
        job = cls(options, source, prompt_format, kept, key_column=key)
        scan = scan_images(source, prompt_format, job.rows, stored, notify)
        options = replace(options, has_images=scan.has_images, needs_images=scan.in_every_row)
        return replace(job, options=options, images=scan.files)

    @property
    def prompt_columns(self) -> list[str]:
        """The input's columns that `rows_of` needs."""
        return [*self.prompt_format.columns, *filter(None, [self.key_column])]

    def rows_of(self, start: int, chunk: RowBatch, offsets: Sequence[int]) -> Iterator[Row]:
        """Yield a `Row` for each of `offsets` in a batch whose first row has the index `start`."""
        if self.key_column is None:
            return self.prompt_format.rows(start, chunk, offsets)
        keys = chunk.values(self.key_column)
        rows = self.prompt_format.rows(start, chunk, offsets)
        return (replace(row, key=row_identity.key_of(keys[row.index - start])) for row in rows)

    @property
    def rows(self) -> int:
        """The number of rows in the job, after `--limit`."""
        limit = self.options.job.limit
        return self.source.rows if limit is None else min(limit, self.source.rows)

    def manifest(self, model: ModelInfo) -> Manifest:
        """Return the manifest that this job would have if it began now."""
        settings = identity.resolved_settings(self.options, self.prompt_format.column, model)
        return Manifest(
            rows=self.rows,
            settings=settings,
            given=identity.request_with_stamp(self.options),
            model=ModelIdentity(self.options.engine.model, model.revision, model.fingerprint),
            created=time.time(),
            today=model.today.isoformat(),
            uses_date=model.uses_date,
            checkpoint_rules=CHECKPOINT_RULES,
            shape=self.prompt_format.kind,
            inputs=self.source.scanned,
            images=self.images,
            range_rows=MAX_RANGE_ROWS,
            input_schema=self.source.stored_schema,
            schema=self._shard_schema(self.prompt_format.result_schema(settings, model.has_reasoning)),
        )

    def _shard_schema(self, result_schema: pa.Schema) -> pa.Schema:
        """Return the schema of the shards: the kept input columns, and then the result's."""
        schema = output_schema([self.source.schema.field(name) for name in self.kept], result_schema)
        try:  # find a type that the shard format cannot hold now, and not at the first flush
            shards.encode(shards.name_of(0, 0, self.options.job.format), pa.table(empty_batch(schema)), {})
        except pa.ArrowException as error:
            raise Refused(f"an input column cannot be written ({describe(error)}): --drop it") from None
        return schema


def kept_columns(columns: list[str], keep: Iterable[str], drop: Iterable[str]) -> list[str]:
    """Return the columns that `--keep` and `--drop` leave, in the input's order."""
    wanted = {column_names.require(name, columns, "--keep") for name in keep} or set(columns)
    wanted -= {column_names.require(name, columns, "--drop") for name in drop}
    return [name for name in columns if name in wanted]
