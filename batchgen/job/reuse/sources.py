"""Opens an earlier job as a source of results, and says which prompt each of them belongs to."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from os.path import expanduser
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.core.options import JobOptions, Options, Prompting
from batchgen.inputs import column_names, first_release
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.changes import is_unchanged
from batchgen.inputs.files import InputFile, reading
from batchgen.inputs.prompt_formats import PromptFormat
from batchgen.inputs.source import Source, identify
from batchgen.inputs.urls import is_url
from batchgen.job import identity, row_identity
from batchgen.job.definition import Job
from batchgen.outputs.columns import has_tool_calls, input_names, output_schema
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.provenance import PROVENANCE
from batchgen.outputs.reader import Output
from batchgen.outputs.shards import Shard

Location = Path | str  # a string is a URL


def locate(name: str) -> Location:
    return name if is_url(name) else Path(expanduser(name))


def reused_outputs(folder: Path, options: Options) -> list[Location]:
    """Return the outputs that `--reuse` names. The job's own is refused, since the job may change it."""
    locations = [locate(name) for name in options.job.reuse]
    own = [folder, *map(locate, filter(None, [options.job.mirror]))]
    for each in locations:
        if _resolved(each) in map(_resolved, own):
            raise Refused(f"--reuse names the job's own output, {each}: pass --update in its place")
    return locations


def _resolved(location: Location) -> Location:
    return location.resolve() if isinstance(location, Path) else location.rstrip("/")


@dataclass
class EarlierJob:
    """A job whose results a new one may take."""

    output: Output
    inputs: list[InputFile]  # the new job's
    has_same_samples: bool  # whether its sampled rows hold too

    @property
    def shards(self) -> list[Shard]:
        """The shards with successful rows."""
        return [each for each in self.output.shard_index.shards.values() if each.rows and not each.failed]

    def provenance(self, shard: Shard, table: pa.Table, stored: np.ndarray | None) -> np.ndarray:
        """Return the provenance of a shard's rows. Version 0.1.0 stored none, so it may have to be found."""
        if stored is not None:
            return stored
        rows = table["row_index"].to_numpy()
        if self._from_input is not None:  # This is exact, whereas a column may have changed a value's type.
            return self._from_input[rows]
        if self._columns_have_prompts:
            names = [self._names[name] for name in dict.fromkeys(self._prompt_format.columns)]
            batch = table.select(names).rename_columns(list(dict.fromkeys(self._prompt_format.columns)))
            batches = (RowBatch(each) for each in batch.to_batches(1024))
            found = np.concatenate([self._identify(self._prompt_format, 0, each) for each in batches])
            found["key"] = rows
            return found
        return np.zeros(len(rows), PROVENANCE)

    @property
    def lacks_prompts(self) -> bool:
        """Whether the prompts of rows without provenance are in neither the output nor an input."""
        return not self._columns_have_prompts and self._from_input is None

    @cached_property
    def _options(self) -> Options:
        settings = self.output.manifest.settings
        settings = settings | {name: tuple(settings.get(name, ())) for name in ("keep", "drop", "image")}
        groups: tuple[Any, ...] = JobOptions, Prompting
        job, prompting = (
            group(**{each.name: settings[each.name] for each in fields(group) if each.name in settings})
            for group in groups
        )
        return Options(job, prompting, parse_calls=has_tool_calls(self.output.manifest.schema))

    @cached_property
    def _input_schema(self) -> pa.Schema:
        schema, explode = self.output.manifest.input_schema, self._options.job.explode
        return Source([], [], schema, explode and column_names.match(explode, schema.names)).schema

    @cached_property
    def _prompt_format(self) -> PromptFormat:
        legacy = self.output.manifest.checkpoint_rules == 1
        return PromptFormat(self._input_schema, self._options, lambda notice: None, legacy)

    @cached_property
    def _names(self) -> dict[str, str]:
        """Map the input's columns that the output has to their names there."""
        schema, job = self.output.manifest.schema, self._options.job
        kept = input_names(schema)
        if job.keep or job.drop:  # It is then unclear what a renamed column was called.
            return {name: name for name in kept if not name.startswith("input_")}
        renamed = output_schema(list(self._input_schema), pa.schema(list(schema)[len(kept) :]))
        return dict(zip(self._input_schema.names, renamed.names, strict=False))

    @property
    def _columns_have_prompts(self) -> bool:
        return self._names.keys() >= set(self._prompt_format.columns)

    @cached_property
    def _from_input(self) -> np.ndarray | None:
        """Return every row's provenance, if the job's input is the new job's or still lies where it did."""
        manifest, candidates = self.output.manifest, [self.inputs]
        paths = [each.path for each in manifest.inputs]
        with suppress(Refused):
            candidates += [] if any(map(is_url, paths)) else [identify(paths)]
        for found in candidates:
            found = first_release.same_files(paths, found, manifest.inputs, lambda notice: None)
            if len(found) == len(paths) and all(map(is_unchanged, found, manifest.inputs)):
                job = Job.open(found, self._options, manifest, lambda notice: None)
                chunks = job.source.chunks(job.prompt_format.columns, 0, manifest.rows)
                return np.concatenate([self._identify(job.prompt_format, *each) for each in chunks])
        return None

    def _identify(self, prompt_format: PromptFormat, start: int, chunk: RowBatch) -> np.ndarray:
        rows = prompt_format.rows(start, chunk, range(len(chunk)))
        return np.array([row_identity.identify(row, self._options) for row in rows], PROVENANCE)


def open_sources(
    locations: list[Location], job: Job, manifest: Manifest, notify: Callable[[str], None]
) -> list[EarlierJob]:
    """Return those of some jobs whose results can hold for a new one, and say why the others' cannot."""
    sources = []
    for location in locations:
        with reading(str(location)):
            output = Output.read(location, verify=True)
        if reason := identity.why_results_differ(manifest, output.manifest):
            notify(f"no row of {location} can be kept: {reason}")
            continue
        if reason := identity.why_samples_differ(manifest, output.manifest):
            notify(f"no sampled row of {location} can be kept: {reason}")
        for name, cause in output.shard_index.damaged.items():
            notify(f"the shard {name} of {location} is damaged ({cause}), and its rows are not kept")
        if output.manifest.checkpoint_rules != manifest.checkpoint_rules:
            notify(
                f"the rows of {location} are kept as batchgen 0.1.0 generated them, although this version "
                "reads the tokenizer and the stop tokens of a few checkpoints differently"
            )
        sources.append(EarlierJob(output, job.source.files, has_same_samples=not reason))
    return sources
