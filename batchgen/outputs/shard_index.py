"""Tracks which rows are done, and publishes new shards so that no row is written twice.

Progress is stored nowhere but in the shards. The index is rebuilt from them whenever a job is opened.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.core.records import Counters, kv_figures
from batchgen.outputs import disk, shards
from batchgen.outputs.columns import empty_batch
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.shards import DATA, Damaged, Shard

_BASE_STATS = (
    "rows",
    "errors",
    "prompt_tokens",
    "output_tokens",
    "completions",
    "ended_by_length",
    "seconds",
    "rows_reused",
)
_MAX_GAP = 1000  # the most numbers in a gap of a folder listing that `ShardIndex.read` looks for


def shard_names(folder: Path) -> list[str]:
    """Return the sorted names of the files in an output folder that are named like shards."""
    try:
        return sorted(name for name in os.listdir(folder / DATA) if shards.NAME.fullmatch(name))
    except (FileNotFoundError, NotADirectoryError):
        return []


def check_shards_belong(
    names: Iterable[str], manifest: Manifest | None, footer_of: Callable[[str], bytes], location: object
) -> None:
    """Refuse if a file is named like a shard but is not one, such as `20240101-120000.parquet`.

    Such a file would otherwise be deleted as a damaged shard. With a manifest, a shard is recognized by its
    name alone, because its contents may really be damaged. Without one, it is recognized by the checksum
    marker in its last bytes, which `footer_of` returns. `location` names the folder in the error message.
    """
    rows = sum(each.rows for each in manifest.inputs) if manifest else 0
    for name in names:
        if manifest:
            shard = Shard(name, {}, b"")
            expected = shards.name_of(shard.range, shard.sequence, manifest.settings.get("format", "arrow"))
            belongs = name == expected and shard.range * manifest.range_rows < max(rows, 1)
        else:
            belongs = shards.has_checksum_marker(footer_of(name))
        if not belongs:
            raise Refused(
                f"{location}/{DATA}/{name} is named like a shard but is not one of this job's: "
                "move it, or choose another folder"
            )


class ShardIndex:
    """An in-memory index of a job's shards, through which new shards are also published.

    The rows are divided into ranges of a fixed size, and the shards of each range are numbered from 0. A
    writer always publishes under the number after the last one that it has read, and publishing fails if that
    name exists. A writer therefore succeeds only if it has seen every finished row of the range, so no row is
    written twice, however many writers there are.

    Removing a shard frees its number and would break this rule for other writers. Only a run that has the job
    to itself may remove shards.
    """

    def __init__(self, folder: Path, manifest: Manifest, scratch: Path | None = None) -> None:
        self.folder, self.scratch = folder, scratch or folder
        self.shards: dict[str, Shard] = {}
        self.damaged: dict[str, str] = {}  # maps a damaged shard's name to the cause
        self.foreign: set[str] = set()  # the shards with rows of another job
        self._job = manifest.created
        self._schema, self._range_rows = manifest.schema, manifest.range_rows
        self._format = manifest.settings.get("format", "arrow")
        self._totals: Counter[str] = Counter()
        self._next: dict[int, int] = {}  # for each range, the next shard number to publish
        self._done: dict[int, np.ndarray] = {}  # for each range, which rows are done: [range_rows] bool
        # Finished ranges share one array, and so do untouched ones, to keep a large job's index small.
        self._all, self._none = np.ones(self._range_rows, bool), np.zeros(self._range_rows, bool)

    # These four are all that reads the files, and `remote.RemoteShardIndex` overrides them.

    def names(self) -> list[str]:
        """Return the sorted names of the files that are named like shards, indexed or not."""
        return shard_names(self.folder)

    def inspect(self, name: str, verify: bool = False) -> tuple[Shard, np.ndarray]:
        """Return a shard's metadata and row indices."""
        return shards.inspect(self.path(name), verify)

    def load(self, name: str, schema: pa.Schema | None) -> pa.Table:
        """Return a shard's rows."""
        return shards.load(self.path(name), schema)

    def content(self, name: str) -> bytes:
        """Return a shard's bytes."""
        return self.path(name).read_bytes()

    def read(self, verify: bool = True, only: Container[int] | None = None) -> None:
        """Index the shards that have appeared since the last call.

        `only` limits this to some ranges. With `verify`, each new shard's checksum is checked.
        """
        for name in self.names():
            if name in self.shards:
                continue
            listed = Shard(name, {}, b"")
            if only is None or listed.range in only:
                # A listing made while others publish can include a shard but miss the one before it.
                for skipped in range(self._next.get(listed.range, 0), listed.sequence)[-_MAX_GAP:]:
                    self._index_shard(shards.name_of(listed.range, skipped, self._format), verify)
                self._index_shard(name, verify)

    def _index_shard(self, name: str, verify: bool) -> bool:
        """Index one shard or record it as damaged or foreign, and return whether the file exists.

        Even a listed shard may be gone, because a running job removes shards to retry their rows.
        """
        try:
            shard, rows = self.inspect(name, verify)
            if self.is_own(shard):
                self._add(shard, rows)
            elif len(rows):
                self.foreign.add(name)
                self._reserve_number(shard)
            else:  # a job that is killed before it writes its manifest leaves this
                raise Damaged("it is another job's empty shard")
        except FileNotFoundError:
            return False
        except Damaged as damage:
            self.damaged[name] = str(damage)
            self._reserve_number(Shard(name, {}, b""))
        return True

    def is_own(self, shard: Shard) -> bool:
        """Return False if the shard says that it belongs to another job."""
        return shard.job in (None, self._job)

    def ranges_of(self, span: range) -> range:
        """Return the numbers of the ranges that overlap a span of rows."""
        return range(span.start // self._range_rows, -(-span.stop // self._range_rows))

    def path(self, name: str) -> Path:
        return self.folder / DATA / name

    def _reserve_number(self, shard: Shard) -> None:
        """Make sure that the next shard of this range gets a higher number than `shard`."""
        self._next[shard.range] = max(self._next.get(shard.range, 0), shard.sequence + 1)

    def _offsets(self, shard: Shard, rows: np.ndarray) -> np.ndarray:
        offsets = rows - shard.range * self._range_rows
        if ((offsets < 0) | (offsets >= self._range_rows)).any():
            raise Damaged("it holds rows of another range")
        return offsets

    def _overlaps_done(self, shard: Shard, rows: np.ndarray) -> bool:
        """Return whether any of the shard's rows is already done."""
        return bool(self._done.get(shard.range, self._none)[self._offsets(shard, rows)].any())

    def _add(self, shard: Shard, rows: np.ndarray) -> None:
        if self._overlaps_done(shard, rows):
            raise Damaged("it repeats rows of another shard")
        done = self._done.get(shard.range, self._none).copy()  # `missing` may still be reading the old array
        done[self._offsets(shard, rows)] = True
        self._done[shard.range] = self._all if done.all() else done
        self.shards[shard.name] = shard
        self._totals.update(shard.stats)
        self._reserve_number(shard)

    def missing(self, span: range) -> Iterator[np.ndarray]:
        """Yield the indices of the rows in `span` that are not done, one array for each range.

        Shards that are published after this call do not change what it yields.
        """
        done = dict(self._done)

        def within(range_: int) -> np.ndarray:
            rows = range_ * self._range_rows + np.flatnonzero(~done.get(range_, self._none))
            return rows[(span.start <= rows) & (rows < span.stop)]

        return filter(len, (within(each) for each in self.ranges_of(span) if done.get(each) is not self._all))

    def are_done(self, rows: np.ndarray) -> np.ndarray:
        """Return which of some rows are done."""
        done, (ranges, offsets) = np.zeros(len(rows), bool), np.divmod(rows, self._range_rows)
        for range_ in np.unique(ranges).tolist():
            done[ranges == range_] = self._done.get(range_, self._none)[offsets[ranges == range_]]
        return done

    def count_missing(self, span: range) -> int:
        return sum(map(len, self.missing(span)))

    def failed(self, span: range) -> Iterator[np.ndarray]:
        """Yield the indices of the failed rows in `span`, one array for each shard."""
        failed = (each for each in self.shards.values() if each.failed and each.range in self.ranges_of(span))
        indices = (self.inspect(shard.name)[1] for shard in failed)
        return filter(len, (rows[(span.start <= rows) & (rows < span.stop)] for rows in indices))

    def count_failed(self, span: range) -> int:
        return sum(map(len, self.failed(span)))

    def extent(self) -> int:
        """Return the index of the last finished row plus one, or 0 if no row is done."""
        used = [each for each, done in self._done.items() if done.any()]
        return (
            max(used) * self._range_rows + int(np.flatnonzero(self._done[max(used)])[-1]) + 1 if used else 0
        )

    def publish(
        self,
        table: pa.Table,
        work: Mapping[str, float],
        origins: np.ndarray | None = None,
        is_reused: bool = False,
    ) -> Shard | None:
        """Write a table as a new shard, leaving out the rows that another writer has already published.

        The rows must be sorted and belong to one range. `work` holds counters to store in the shard's stats.
        `origins` is the rows' provenance, and `is_reused` says that they all come from another job.
        Return the shard, or None if nothing was left to write.
        """
        range_ = table["row_index"][0].as_py() // self._range_rows if len(table) else 0
        if range_ not in self._next:
            self.read(verify=False, only=[range_])
        while True:
            while self._index_shard(name := self._next_name(range_), verify=False):
                pass
            rows = table["row_index"].to_numpy()
            fresh = ~self._done.get(range_, self._none)[rows - range_ * self._range_rows]
            if not (fresh.any() if len(table) else self._needs_empty_shard()):
                return None
            if not fresh.all():
                table, rows = table.filter(fresh), rows[fresh]
                origins = None if origins is None else origins[fresh]
            stats = {**work, **shards.stats_of(table)}
            if is_reused:
                stats |= {"rows_reused": stats["rows"], "output_tokens_reused": stats["output_tokens"]}
            shard, content = shards.encode(name, table, stats, self._job, origins)
            try:
                disk.publish(self.path(name), content, self.scratch)
            except FileExistsError:
                if not self._index_shard(name, verify=False):
                    raise
                continue
            self._add(shard, rows)
            return shard

    def _next_name(self, range_: int) -> str:
        return shards.name_of(range_, self._next.get(range_, 0), self._format)

    def _needs_empty_shard(self) -> bool:
        """Return whether an empty shard is needed so that readers can find the schema.

        Shards of failed rows do not count, because a retry deletes them.
        """
        return all(shard.failed for shard in self.shards.values())

    def superseded(self, shard: Shard, rows: np.ndarray) -> list[str]:
        """Return the local shards of failed rows for which `shard`, from a mirror, has successful results."""
        if not self._overlaps_done(shard, rows) or shard.failed:
            return []
        failed = (each.name for each in self.shards.values() if each.failed and each.range == shard.range)
        return [name for name in failed if np.isin(self.inspect(name)[1], rows).any()]

    def adopt(self, shard: Shard, rows: np.ndarray, content: bytes) -> bool:
        """Add a shard from a mirror, and return whether it was copied unchanged.

        If its name or any of its rows is taken, only its new successful rows are published, as a new shard.
        """
        if shard.name not in self.shards and not self._overlaps_done(shard, rows):
            disk.publish(self.path(shard.name), content, self.scratch)
            self._add(shard, rows)
            return True
        if not shard.failed:
            table = shards.read(shard.name, pa.BufferReader(content), self._schema)
            self.publish(table, {}, shards.provenance_in(shard.name, content, rows))
        return False

    def start(self) -> None:
        """Publish an empty shard if needed, so that readers find the schema before any row is done."""
        (self.folder / DATA).mkdir(exist_ok=True)
        if self._needs_empty_shard():
            self.publish(pa.table(empty_batch(self._schema)), {})

    def remove(self, names: Iterable[str]) -> None:
        """Delete shards, so that their rows count as missing and are generated again."""
        for name in list(names):
            if name in self.shards:
                shard, rows = self.inspect(name)
                self._done[shard.range] = self._done[shard.range].copy()
                self._done[shard.range][rows - shard.range * self._range_rows] = False
                self._totals.subtract(self.shards.pop(name).stats)
            self.damaged.pop(name, None)
            disk.delete(self.path(name), self.scratch)
        disk.sync(self.folder / DATA)

    def stats(self) -> dict[str, float]:
        """Return the sums of the shards' stats, their peak of KV cache, and the ratios that follow."""
        names = *_BASE_STATS, *Counters().as_dict(), *self._totals
        sums: dict[str, float] = {name: self._totals[name] for name in names}
        sums["output_tokens_computed"] = sums["output_tokens"] - sums.pop("output_tokens_reused", 0)
        sums["kv_peak_bytes"] = max(
            (each.stats.get("kv_peak_bytes", 0) for each in self.shards.values()), default=0
        )
        if self.shards and not sums["kv_peak_bytes"]:  # Version 0.1 did not record it.
            del sums["kv_peak_bytes"]
        return {**sums, **kv_figures(sums)}

    @property
    def rows(self) -> int:
        """The number of rows that are done, including those that failed."""
        return self._totals["rows"]

    def fingerprint(self) -> str:
        """Return a hash of all the shards, which identifies this output as the input of another job."""
        return hashlib.sha256(
            b"".join(self.shards[name].checksum for name in sorted(self.shards))
        ).hexdigest()[:32]
