"""Which rows are done. The published shards are the only record, and this is an index of them."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchgen.data import disk, shards
from batchgen.data.manifest import Manifest
from batchgen.data.schema import no_rows
from batchgen.data.shards import DATA, Damaged, Shard
from batchgen.records import Counters, kv_figures

_FIGURES = ("rows", "errors", "prompt_tokens", "output_tokens", "completions", "ended_by_length", "seconds")


def shard_names(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder / DATA) if shards.NAME.fullmatch(name))
    except FileNotFoundError:
        return []


class Ledger:
    """The rows are cut into fixed ranges, and the shards of a range are numbered from 0.

    A writer publishes the number after the last that it has read. So it succeeds only if it has seen
    every row of the range that is done, and no row is written twice however many writers there are.
    That needs numbers without gaps below the last, so shards are removed only under the job's lock.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.shards: dict[str, Shard] = {}
        self.damaged: dict[str, str] = {}  # name: cause
        self._schema, self._size = manifest.schema, manifest.range_rows
        self._format = manifest.settings.get("format", "arrow")
        self._sums: Counter[str] = Counter()
        self._next: dict[int, int] = {}  # by range: the number to publish
        self._done: dict[int, np.ndarray] = {}  # by range: [range_rows] bool
        self._all, self._none = np.ones(self._size, bool), np.zeros(self._size, bool)

    def read(self, verify: bool = True, only: int | None = None) -> None:
        """Take in the shards that have appeared, in all ranges or in one."""
        for name in shard_names(self.folder):
            place = Shard(name, {}, b"")
            if name in self.shards or only not in (None, place.range):
                continue
            try:
                self._add(*shards.inspect(self.path(name), verify))
            except FileNotFoundError:  # a running job has just removed it, to retry its rows
                continue
            except Damaged as damage:
                self.damaged[name] = str(damage)
                self._pass(place)

    def path(self, name: str) -> Path:
        return self.folder / DATA / name

    def _pass(self, shard: Shard) -> None:
        self._next[shard.range] = max(self._next.get(shard.range, 0), shard.sequence + 1)

    def _offsets(self, shard: Shard, rows: np.ndarray) -> np.ndarray:
        offsets = rows - shard.range * self._size
        if ((offsets < 0) | (offsets >= self._size)).any():
            raise Damaged("it holds rows of another range")
        if self._done.get(shard.range, self._none)[offsets].any():
            raise Damaged("it repeats rows of another shard")
        return offsets

    def _add(self, shard: Shard, rows: np.ndarray) -> None:
        offsets = self._offsets(shard, rows)
        done = self._done.get(shard.range, self._none).copy()  # the reader's thread may hold the old one
        done[offsets] = True
        self._done[shard.range] = self._all if done.all() else done
        self.shards[shard.name] = shard
        self._sums.update(shard.figures)
        self._pass(shard)

    def done(self, start: int, stop: int) -> np.ndarray:
        """[stop - start] bool."""
        first = start // self._size
        ranges = range(first, max(stop - 1, start) // self._size + 1)
        marks = np.concatenate([self._done.get(each, self._none) for each in ranges])
        return marks[start - first * self._size :][: stop - start]

    def first_missing(self) -> int:
        range_ = 0
        while self._done.get(range_) is self._all:
            range_ += 1
        return range_ * self._size + int(self._done.get(range_, self._none).argmin())

    def extent(self) -> int:
        """One more than the last row that is done."""
        used = [each for each, done in self._done.items() if done.any()]
        return max(used) * self._size + int(np.flatnonzero(self._done[max(used)])[-1]) + 1 if used else 0

    def publish(self, table: pa.Table, work: Mapping[str, float]) -> Shard | None:
        """Publish rows of one range, in order, less any that another writer has published first."""
        range_ = table["row_index"][0].as_py() // self._size if len(table) else 0
        while True:
            rows = table["row_index"].to_numpy()
            fresh = ~self._done.get(range_, self._none)[rows - range_ * self._size]
            if not fresh.all():
                if not fresh.any():
                    return None
                table, rows = table.filter(fresh), rows[fresh]
            name = shards.name_of(range_, self._next.get(range_, 0), self._format)
            shard, content = shards.encode(name, table, {**work, **shards.figures_of(table)})
            try:
                disk.publish(self.path(name), content, self.folder)
            except FileExistsError:
                self.read(only=range_)
                self._pass(shard)
                continue
            self._add(shard, rows)
            return shard

    def adopt(self, name: str, content: bytes) -> None:
        """Publish a copy of a shard. Raises Damaged if it is, or if any of its rows is done."""
        shard, rows = shards.decode(name, content)
        self._offsets(shard, rows)
        disk.publish(self.path(name), content, self.folder)
        self._add(shard, rows)

    def start(self) -> None:
        """Publish a shard of no rows, so that readers find the schema and never an empty folder."""
        (self.folder / DATA).mkdir(exist_ok=True)
        if all(shard.failed for shard in self.shards.values()):
            self.publish(pa.table(no_rows(self._schema)), {})

    def remove(self, names: Iterable[str]) -> None:
        """Undo shards, so that their rows are done again."""
        for name in list(names):
            if name in self.shards:
                shard, rows = shards.inspect(self.path(name), verify=False)
                self._done[shard.range] = self._done[shard.range].copy()
                self._done[shard.range][rows - shard.range * self._size] = False
                self._sums.subtract(self.shards.pop(name).figures)
            self.damaged.pop(name, None)
            os.unlink(self.path(name))
        disk.sync(self.folder / DATA)

    def stats(self) -> dict[str, float]:
        sums = {name: self._sums[name] for name in (*_FIGURES, *Counters().as_dict(), *self._sums)}
        return {**sums, **kv_figures(sums)}

    @property
    def rows(self) -> int:
        return self._sums["rows"]

    def fingerprint(self) -> str:
        return hashlib.sha256(
            b"".join(self.shards[name].checksum for name in sorted(self.shards))
        ).hexdigest()[:32]
