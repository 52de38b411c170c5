"""Presents all of a job's input files as one table, with one schema and rows numbered across the files.

`identify` finds the files. `Source.scan` counts their rows and infers their types, once for each job.
`Source.chunks` then reads any span of rows in small batches.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Self

import pyarrow as pa

from batchgen.core.errors import Refused, Stopped
from batchgen.core.options import JobOptions
from batchgen.core.plurals import counted
from batchgen.inputs import changes, column_names, files, first_release, formats
from batchgen.inputs import column_types as types
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.files import InputFile, reading
from batchgen.inputs.hints import Hints
from batchgen.inputs.scan import scan_files
from batchgen.outputs.manifest import Manifest, ScannedFile
from batchgen.outputs.reader import Output

Notify = Callable[[str], None]


def identify(
    inputs: Sequence[str], outputs: Sequence[str] = (), prefer_images: bool = False
) -> list[InputFile]:
    """Return the input files with their fingerprints. Of a large file, only samples are read."""
    found = files.find(inputs, outputs, prefer_images)
    for index, file in enumerate(found):
        if file.kind == "job":
            output = Output.read(file.location, verify=True)
            if output.missing:
                raise Refused(
                    f"the job in {file.path} lacks {counted(output.missing, 'row')}: finish it first"
                )
            found[index] = replace(file, fingerprint=output.shard_index.fingerprint())
    return found


@dataclass(frozen=True)
class Source:
    """The input of a job. `files` and `scanned` have one entry for each file, in the same order."""

    files: list[InputFile]
    scanned: list[ScannedFile]
    stored_schema: pa.Schema  # the schema of the files themselves, before --explode
    explode: str | None = None

    @classmethod
    def scan(cls, found: list[InputFile], options: JobOptions, notify: Notify) -> Self:
        """Count the rows and infer the schema.

        A text file is read to its end, because its last row can still change a column's type.
        """
        scanned, schema = scan_files(found, Hints.of(options), notify)
        scanned, explode = _with_hashes(found, scanned, options.limit, notify), options.explode
        source = cls(found, scanned, schema)
        if not source.schema.names:
            raise Refused(f"{found[0].path} is empty: it has no columns")
        if explode is None:
            return source
        explode = column_names.require(explode, source.schema.names, "--explode")
        if not types.is_list(source.schema.field(explode).type):
            raise Refused(f"--explode needs a column of lists with one type of item, and {explode!r} is not")
        source = replace(source, explode=explode)
        counted = []
        for file, each in zip(found, scanned, strict=True):
            with reading(file.path):
                counted.append(replace(each, rows=sum(map(len, source._read(file, each, [explode], 0)))))
        return replace(source, scanned=counted)

    @classmethod
    def resume(cls, found: list[InputFile], stored: Manifest, options: JobOptions, notify: Notify) -> Self:
        """Open the unchanged input of a stored job. Each file is read as at first, whatever its name now."""
        found = [replace(file, kind=was.kind) for file, was in zip(found, stored.inputs, strict=True)]
        scanned = [
            replace(
                was if was.layout else first_release.with_layout(file, was, options, notify), path=file.path
            )
            for file, was in zip(found, stored.inputs, strict=True)
        ]
        schema = stored.input_schema
        explode = options.explode and column_names.require(options.explode, schema.names, "--explode")
        return cls(found, _with_hashes(found, scanned, options.limit, notify), schema, explode)

    @property
    def rows(self) -> int:
        return sum(each.rows for each in self.scanned)

    @property
    def schema(self) -> pa.Schema:
        """The schema of the rows that `chunks` yields, which is the one after `--explode`."""
        if self.explode is None:
            return self.stored_schema
        index = self.stored_schema.get_field_index(self.explode)
        return self.stored_schema.set(
            index, pa.field(self.explode, self.stored_schema[index].type.value_type)
        )

    def chunks(self, columns: Sequence[str], start: int, stop: int) -> Iterator[tuple[int, RowBatch]]:
        """Yield batches that cover rows `start` to `stop`, each with the index of its first row.

        The first batch may begin before `start`, and the last may end after `stop`. Raise Stopped if a file
        has changed since it was scanned.
        """
        first = 0
        for file, scanned, detector in zip(self.files, self.scanned, self._detectors, strict=True):
            end = first + scanned.rows
            if max(first, start) < min(end, stop):
                skip = 0 if self.explode else max(0, start - first)
                with reading(file.path, Stopped):
                    at = first + skip
                    for chunk in self._read(file, scanned, columns, skip):
                        detector.check(at + len(chunk) <= end, is_first=at == first + skip)
                        chunk.folder = file.folder
                        yield at, chunk
                        at += len(chunk)
                        if at >= stop:
                            return
                    detector.check(at == end)
            first = end

    def _read(
        self, file: InputFile, scanned: ScannedFile, columns: Sequence[str], skip: int
    ) -> Iterator[RowBatch]:
        wanted = {*columns, self.explode}
        schema = pa.schema([each for each in self.stored_schema if each.name in wanted])
        for chunk in formats.batches(file, scanned, schema, skip):
            yield from chunk.explode(self.explode) if self.explode else [chunk]

    @cached_property
    def _detectors(self) -> list[changes.ChangeDetector]:
        return [changes.ChangeDetector(*each) for each in zip(self.files, self.scanned, strict=True)]


def _with_hashes(
    found: list[InputFile], scanned: list[ScannedFile], limit: int | None, notify: Notify
) -> list[ScannedFile]:
    """Hash each large file, unless `--limit` ends before it, in which case no result depends on it yet."""
    firsts = accumulate((each.rows for each in scanned), initial=0)
    return [
        changes.with_hash(each, file, notify) if limit is None or first < limit else each
        for file, each, first in zip(found, scanned, firsts, strict=False)
    ]
