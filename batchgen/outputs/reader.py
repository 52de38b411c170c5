"""Reads a job's output, from a folder or a URL. This is safe while the job is running."""

import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from batchgen.core.errors import Stopped
from batchgen.outputs import disk, shards, updates
from batchgen.outputs.arrow_compat import bytes_of
from batchgen.outputs.manifest import Manifest, ModelIdentity, Unreadable
from batchgen.outputs.remote import RemoteFolder, RemoteShardIndex
from batchgen.outputs.shard_index import ShardIndex

_WINDOW_BYTES = 4 << 20
_MAX_HELD_BYTES = 128 << 20  # of decoded or downloaded shards; any more wait in temporary files


class ErrorCount(NamedTuple):
    """The number of rows that failed with one error code, and the first of them as an example."""

    code: str
    rows: int
    first_row: int
    message: str  # the error message of `first_row`


@dataclass
class _OpenShard:
    """The rows of a shard that `Output.in_order` has not yielded yet."""

    table: pa.Table
    indices: np.ndarray  # the table's `row_index`, which is sorted
    window_rows: int  # how many such rows fill a window
    held_bytes: int  # 0 if the table is mapped from a file

    def take_before(self, stop: int) -> pa.Table:
        count = np.searchsorted(self.indices, stop)
        taken, self.table, self.indices = self.table[:count], self.table[count:], self.indices[count:]
        return taken


@dataclass(frozen=True)
class Output:
    """A snapshot of a job's output: its manifest, and the shards that existed when it was read."""

    folder: Path | str  # a string is a URL
    manifest: Manifest
    shard_index: ShardIndex
    manifest_error: str | None = None  # if set, `manifest` has only what the shards tell

    @classmethod
    def read(cls, location: Path | str, verify: bool = False, salvage: bool = False) -> Self:
        """Read a job's manifest and index its shards.

        With `verify`, check their checksums too. With `salvage`, do without a lost or damaged manifest.
        """
        folder, read_manifest, new_index = _locate(location)
        try:
            manifest, manifest_error = read_manifest(), None
        except Unreadable as error:
            if not salvage or (inferred := _infer_manifest(new_index(_BLANK_MANIFEST), verify)) is None:
                raise
            manifest, manifest_error = inferred, error.cause
        shard_index = new_index(manifest)
        shard_index.read(verify)
        return cls(folder, manifest, shard_index, manifest_error)

    @property
    def missing(self) -> int:
        """The number of rows that are not done yet."""
        return self.manifest.rows - self.shard_index.rows

    @property
    def state(self) -> str:
        """The job's state, worked out from the shards and the lock, since the manifest's copy can lag."""
        if self.manifest_error:
            return "state unknown"
        if self.missing <= 0:
            return "finished"
        if isinstance(self.folder, str):
            return "unfinished"
        return "running" if disk.is_locked(self.folder) else "stopped"

    def _load(self, shard: shards.Shard) -> pa.Table:
        """Return a shard's rows, or raise Stopped if it is no longer the shard that was indexed."""
        with suppress(FileNotFoundError, pa.ArrowInvalid):
            table = self.shard_index.load(shard.name, self.manifest.schema)
            rows = table["row_index"].to_numpy()
            if (len(rows), shards.bounds(rows)) == (shard.stats["rows"], shard.rows):
                return table
        raise self._changed(shard)

    def load_with_provenance(self, shard: shards.Shard) -> tuple[pa.Table, np.ndarray | None]:
        """Return a shard's rows, verified, and their provenance if it has any."""
        with suppress(FileNotFoundError):
            if shards.is_intact(shard, content := self.shard_index.content(shard.name)):
                table = shards.read(shard.name, pa.BufferReader(content), self.manifest.schema)
                return table, shards.provenance_in(shard.name, content, table["row_index"].to_numpy())
        raise self._changed(shard)

    def _changed(self, shard: shards.Shard) -> Stopped:
        return Stopped(
            f"the shard {shard.name} of {self.folder} was deleted or changed while it was being read"
        )

    def in_order(self) -> Iterator[pa.Table]:
        """Yield the rows in input order, in small tables.

        Each shard is sorted, so this is a merge. A shard is open only from its first row to its last.
        """
        nonempty = (shard for shard in self.shard_index.shards.values() if shard.rows)
        waiting = deque(sorted(nonempty, key=lambda shard: shard.rows.start))
        opened: list[_OpenShard] = []
        while opened or waiting:
            opened = opened or [self._open(waiting.popleft(), 0)]
            start = min(int(each.indices[0]) for each in opened)
            stop = start + min(each.window_rows for each in opened)
            while waiting and waiting[0].rows.start < stop:
                opened.append(self._open(waiting.popleft(), sum(each.held_bytes for each in opened)))
                start = min(start, int(opened[-1].indices[0]))
                stop = start + min(each.window_rows for each in opened)
            yield by_row_index([each.take_before(stop) for each in opened if each.indices[0] < stop])
            opened = [each for each in opened if len(each.indices)]

    def _open(self, shard: shards.Shard, held_bytes: int) -> _OpenShard:
        """Load a shard, given how many bytes the shards that are already open hold in memory."""
        pa.default_memory_pool().release_unused()  # or the allocator keeps the room of closed shards
        table = self._load(shard)
        size = bytes_of(table)
        is_mapped = isinstance(self.folder, Path) and shard.name.endswith(".arrow")
        if not is_mapped and held_bytes + size > _MAX_HELD_BYTES:
            table, is_mapped = _spill(table), True
        window_rows = max(1, _WINDOW_BYTES * len(table) // size)
        return _OpenShard(table, table["row_index"].to_numpy(), window_rows, 0 if is_mapped else size)

    def causes(self) -> list[ErrorCount]:
        """Return the failed rows' counts by error code, with the most common code first."""
        counts: Counter[str] = Counter()
        first: dict[str, tuple[int, str]] = {}
        for shard in self.shard_index.shards.values():
            if shard.failed:
                columns = self._load(shard).select(["error_code", "row_index", "error"]).to_pydict()
                for code, row, message in zip(*columns.values(), strict=True):
                    counts[code] += 1
                    first[code] = min(first.get(code, (row, message)), (row, message))
        return [ErrorCount(code, rows, *first[code]) for code, rows in counts.most_common()]


def read_manifest(location: Path | str) -> Manifest:
    """Return the manifest of the job in a folder or at a URL."""
    return _locate(location)[1]()


def _locate(
    location: Path | str,
) -> tuple[Path | str, Callable[[], Manifest], Callable[[Manifest], ShardIndex]]:
    """Return the folder or the URL, a function that reads its manifest, and one that makes its index."""
    if isinstance(location, str) and "://" in location:
        remote = RemoteFolder(location)
        return remote.url, remote.manifest, partial(RemoteShardIndex, remote)
    with_manifest, with_data = updates.job_in(folder := Path(location))
    return folder, partial(Manifest.read, with_manifest), partial(ShardIndex, with_data)


_BLANK_MANIFEST = Manifest(
    rows=0,
    settings={},
    given={},
    model=ModelIdentity("", None, ""),
    created=0.0,
    today="",
    shape="column",
    inputs=[],
    range_rows=1,
    input_schema=pa.schema([]),
    schema=pa.schema([]),
)


def _infer_manifest(files: ShardIndex, verify: bool) -> Manifest | None:
    """Return as much of a manifest as reading the rows needs, or None if no shard has any rows."""
    found = []
    for name in files.names():
        with suppress(shards.Damaged, FileNotFoundError):
            found.append(files.inspect(name, verify)[0])
    if not (found := [shard for shard in found if shard.rows]):
        return None
    [(job, _)] = Counter(shard.job for shard in found).most_common(1)
    job = job or next((shard.job for shard in found if shard.job), None)  # a job may have begun under 0.1
    found = [shard for shard in found if shard.job in (None, job)]
    return replace(
        _BLANK_MANIFEST,
        rows=max(shard.rows.stop for shard in found),
        created=job or 0.0,
        # This is the smallest size at which every shard lies within the range that its name gives.
        range_rows=max(-(-shard.rows.stop // (shard.range + 1)) for shard in found),
        schema=files.load(found[0].name, None).schema,
    )


def _spill(table: pa.Table) -> pa.Table:
    """Return a table mapped from a temporary file, which takes up disk space until the table is freed."""
    try:
        with tempfile.NamedTemporaryFile(prefix="batchgen-") as file:
            with pa.ipc.new_stream(file.name, table.schema) as writer:
                writer.write_table(table)
            with pa.memory_map(file.name) as mapped:
                return pa.ipc.open_stream(mapped).read_all()
    except OSError as error:
        cause = disk.describe(error)
        raise Stopped(
            f"cannot write to {tempfile.gettempdir()}: {cause}; TMPDIR chooses another folder"
        ) from error


def by_row_index(tables: list[pa.Table]) -> pa.Table:
    """Concatenate tables, and sort the rows by `row_index`."""
    table = pa.concat_tables(tables)
    return table.take(np.argsort(table["row_index"].to_numpy()))
