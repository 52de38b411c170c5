"""Which rows are done. The published shards are the only record, and this is an index of them."""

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

_STATS = ("rows", "errors", "prompt_tokens", "output_tokens", "completions", "ended_by_length", "seconds")
_MOST_SKIPPED = 1000


def shard_names(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder / DATA) if shards.NAME.fullmatch(name))
    except FileNotFoundError:
        return []


def check_own(
    names: Iterable[str], manifest: Manifest | None, footer_of: Callable[[str], bytes], place: object
) -> None:
    """Refuse a file that is only named like a shard, such as 20240101-120000.parquet, lest it be deleted.

    A job's shards are known by name, since they may be damaged. Without a job, only their bytes tell.
    """
    rows = sum(each.rows for each in manifest.inputs) if manifest else 0
    for name in names:
        if manifest:
            shard = Shard(name, {}, b"")
            expected = shards.name_of(shard.range, shard.sequence, manifest.settings.get("format", "arrow"))
            is_own = name == expected and shard.range * manifest.range_rows < max(rows, 1)
        else:
            is_own = shards.is_marked(footer_of(name))
        if not is_own:
            raise Refused(
                f"{place}/{DATA}/{name} is named like a shard but is not one of this job's: "
                "move it, or choose another folder"
            )


class ShardIndex:
    """The rows are cut into fixed ranges, and the shards of a range are numbered from 0.

    A writer publishes the number after the last that it has read. So it succeeds only if it has seen
    every row of the range that is done, and no row is written twice however many writers there are.
    That needs numbers without gaps below the last, so shards are removed only by a process that holds
    the job's lock alone.
    """

    def __init__(self, folder: Path, manifest: Manifest, scratch: Path | None = None) -> None:
        self.folder, self._scratch = folder, scratch or folder
        self.shards: dict[str, Shard] = {}
        self.damaged: dict[str, str] = {}  # name: cause
        self._schema, self._size = manifest.schema, manifest.range_rows
        self._format = manifest.settings.get("format", "arrow")
        self._sums: Counter[str] = Counter()
        self._next: dict[int, int] = {}  # by range: the number to publish
        self._done: dict[int, np.ndarray] = {}  # by range: [range_rows] bool
        self._all, self._none = np.ones(self._size, bool), np.zeros(self._size, bool)

    def read(self, verify: bool = True, only: Container[int] | None = None) -> None:
        """Take in the shards that have appeared, in all ranges or in some."""
        for name in shard_names(self.folder):
            if name in self.shards:
                continue
            place = Shard(name, {}, b"")
            if only is None or place.range in only:
                # A listing that is made while others publish may have a shard and lack the one before it.
                for skipped in range(self._next.get(place.range, 0), place.sequence)[-_MOST_SKIPPED:]:
                    self._take(shards.name_of(place.range, skipped, self._format), verify)
                self._take(name, verify)

    def _take(self, name: str, verify: bool) -> bool:
        """Whether there is such a shard. A running job may have removed it, to retry its rows."""
        try:
            self._add(*shards.inspect(self.path(name), verify))
        except FileNotFoundError:
            return False
        except Damaged as damage:
            self.damaged[name] = str(damage)
            self._pass(Shard(name, {}, b""))
        return True

    def ranges_of(self, span: range) -> range:
        return range(span.start // self._size, -(-span.stop // self._size))

    def path(self, name: str) -> Path:
        return self.folder / DATA / name

    def _pass(self, shard: Shard) -> None:
        self._next[shard.range] = max(self._next.get(shard.range, 0), shard.sequence + 1)

    def _offsets(self, shard: Shard, rows: np.ndarray) -> np.ndarray:
        offsets = rows - shard.range * self._size
        if ((offsets < 0) | (offsets >= self._size)).any():
            raise Damaged("it holds rows of another range")
        return offsets

    def _repeats(self, shard: Shard, rows: np.ndarray) -> bool:
        return bool(self._done.get(shard.range, self._none)[self._offsets(shard, rows)].any())

    def _add(self, shard: Shard, rows: np.ndarray) -> None:
        if self._repeats(shard, rows):
            raise Damaged("it repeats rows of another shard")
        done = self._done.get(shard.range, self._none).copy()  # `missing` may hold the old one
        done[self._offsets(shard, rows)] = True
        self._done[shard.range] = self._all if done.all() else done
        self.shards[shard.name] = shard
        self._sums.update(shard.stats)
        self._pass(shard)

    def missing(self, span: range) -> Iterator[np.ndarray]:
        """The indices of the rows that are not done as of this call, a range at a time."""
        done = dict(self._done)

        def within(range_: int) -> np.ndarray:
            rows = range_ * self._size + np.flatnonzero(~done.get(range_, self._none))
            return rows[(span.start <= rows) & (rows < span.stop)]

        return filter(len, (within(each) for each in self.ranges_of(span) if done.get(each) is not self._all))

    def count_missing(self, span: range) -> int:
        return sum(map(len, self.missing(span)))

    def count_failed(self, span: range) -> int:
        failed = (each for each in self.shards.values() if each.failed and each.range in self.ranges_of(span))
        indices = (shards.inspect(self.path(shard.name), verify=False)[1] for shard in failed)
        return sum(int(((span.start <= rows) & (rows < span.stop)).sum()) for rows in indices)

    def extent(self) -> int:
        """One more than the last row that is done."""
        used = [each for each, done in self._done.items() if done.any()]
        return max(used) * self._size + int(np.flatnonzero(self._done[max(used)])[-1]) + 1 if used else 0

    def publish(self, table: pa.Table, work: Mapping[str, float]) -> Shard | None:
        """Publish rows of one range, in order, less any that another writer has published first."""
        range_ = table["row_index"][0].as_py() // self._size if len(table) else 0
        if range_ not in self._next:
            self.read(verify=False, only=[range_])
        while True:
            while self._take(name := self._next_name(range_), verify=False):
                pass
            rows = table["row_index"].to_numpy()
            fresh = ~self._done.get(range_, self._none)[rows - range_ * self._size]
            if not (fresh.any() if len(table) else self._lacks_schema()):
                return None
            if not fresh.all():
                table, rows = table.filter(fresh), rows[fresh]
            shard, content = shards.encode(name, table, {**work, **shards.stats_of(table)})
            try:
                disk.publish(self.path(name), content, self._scratch)
            except FileExistsError:
                if not self._take(name, verify=False):
                    raise
                continue
            self._add(shard, rows)
            return shard

    def _next_name(self, range_: int) -> str:
        return shards.name_of(range_, self._next.get(range_, 0), self._format)

    def _lacks_schema(self) -> bool:
        """Shards of failed rows do not count, as a retry deletes them."""
        return all(shard.failed for shard in self.shards.values())

    def superseded(self, shard: Shard, rows: np.ndarray) -> list[str]:
        """The shards of failed rows for which a shard from elsewhere has answers."""
        if not self._repeats(shard, rows) or shard.failed:
            return []
        failed = (each.name for each in self.shards.values() if each.failed and each.range == shard.range)
        return [name for name in failed if np.isin(shards.inspect(self.path(name), False)[1], rows).any()]

    def adopt(self, shard: Shard, rows: np.ndarray, content: bytes) -> bool:
        """Publish a copy of a shard, and say so. If its name or a row is taken, only its new answers are."""
        if shard.name not in self.shards and not self._repeats(shard, rows):
            disk.publish(self.path(shard.name), content, self._scratch)
            self._add(shard, rows)
            return True
        if not shard.failed:
            self.publish(shards.read(shard.name, pa.BufferReader(content), self._schema), {})
        return False

    def start(self) -> None:
        """Publish a shard of no rows, so that readers find the schema and never an empty folder."""
        (self.folder / DATA).mkdir(exist_ok=True)
        if self._lacks_schema():
            self.publish(pa.table(empty_batch(self._schema)), {})

    def remove(self, names: Iterable[str]) -> None:
        """Undo shards, so that their rows are done again."""
        for name in list(names):
            if name in self.shards:
                shard, rows = shards.inspect(self.path(name), verify=False)
                self._done[shard.range] = self._done[shard.range].copy()
                self._done[shard.range][rows - shard.range * self._size] = False
                self._sums.subtract(self.shards.pop(name).stats)
            self.damaged.pop(name, None)
            os.unlink(self.path(name))
        disk.sync(self.folder / DATA)

    def stats(self) -> dict[str, float]:
        sums = {name: self._sums[name] for name in (*_STATS, *Counters().as_dict(), *self._sums)}
        return {**sums, **kv_figures(sums)}

    @property
    def rows(self) -> int:
        return self._sums["rows"]

    def fingerprint(self) -> str:
        return hashlib.sha256(
            b"".join(self.shards[name].checksum for name in sorted(self.shards))
        ).hexdigest()[:32]
