"""Reads a job's output folder. This is safe while the job is running."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from batchgen.outputs import disk, shards
from batchgen.outputs.arrow_compat import bytes_of
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.shard_index import ShardIndex

_WINDOW_BYTES = 4 << 20


class ErrorCount(NamedTuple):
    """The number of rows that failed with one error code, and the first of them as an example."""

    code: str
    rows: int
    first_row: int
    message: str  # the error message of `first_row`


@dataclass(frozen=True)
class Output:
    """A snapshot of an output folder: its manifest, and the shards that existed when it was read."""

    folder: Path
    manifest: Manifest
    shard_index: ShardIndex

    @classmethod
    def read(cls, folder: Path, verify: bool = False) -> Self:
        """Read a folder's manifest and index its shards. With `verify`, check their checksums too."""
        manifest = Manifest.read(folder)
        shard_index = ShardIndex(folder, manifest)
        shard_index.read(verify)
        return cls(folder, manifest, shard_index)

    @property
    def missing(self) -> int:
        """The number of rows that are not done yet."""
        return self.manifest.rows - self.shard_index.rows

    @property
    def state(self) -> str:
        """The job's state, worked out from the shards and the lock, since the manifest's copy can lag."""
        return "finished" if self.missing <= 0 else "running" if disk.is_locked(self.folder) else "stopped"

    def _load(self, shard: shards.Shard) -> pa.Table:
        return shards.load(self.shard_index.path(shard.name), self.manifest.schema)

    def in_order(self) -> Iterator[pa.Table]:
        """Yield the rows in input order, in small tables. The shards of one range are open at a time."""
        nonempty = (shard for shard in self.shard_index.shards.values() if shard.stats["rows"])
        for _, group in groupby(sorted(nonempty, key=lambda shard: shard.range), lambda shard: shard.range):
            tables = [self._load(shard) for shard in group]
            indices = [table["row_index"].to_numpy() for table in tables]
            order = np.sort(np.concatenate(indices))
            step = max(1, _WINDOW_BYTES * len(order) // sum(map(bytes_of, tables)))
            for at in range(0, len(order), step):
                window = order[at : at + step]
                # Each shard is sorted by row index, so its rows in this window are one slice.
                bounds = [np.searchsorted(each, [window[0], window[-1] + 1]) for each in indices]
                parts = [
                    table[low:high] for table, (low, high) in zip(tables, bounds, strict=True) if low < high
                ]
                yield by_row_index(parts)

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


def by_row_index(tables: list[pa.Table]) -> pa.Table:
    """Concatenate tables, and sort the rows by `row_index`."""
    table = pa.concat_tables(tables)
    return table.take(np.argsort(table["row_index"].to_numpy()))
