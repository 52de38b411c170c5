"""Reads a job's output folder, which a running job may be adding to."""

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


class Cause(NamedTuple):
    code: str
    rows: int
    first_row: int
    message: str  # the first row's


@dataclass(frozen=True)
class Output:
    folder: Path
    manifest: Manifest
    shard_index: ShardIndex

    @classmethod
    def read(cls, folder: Path, verify: bool = False) -> Self:
        manifest = Manifest.read(folder)
        shard_index = ShardIndex(folder, manifest)
        shard_index.read(verify)
        return cls(folder, manifest, shard_index)

    @property
    def missing(self) -> int:
        return self.manifest.rows - self.shard_index.rows

    @property
    def state(self) -> str:
        return "finished" if self.missing <= 0 else "running" if disk.is_locked(self.folder) else "stopped"

    def _load(self, shard: shards.Shard) -> pa.Table:
        return shards.load(self.shard_index.path(shard.name), self.manifest.schema)

    def in_order(self) -> Iterator[pa.Table]:
        """The rows in input order, in small tables. One range is open at a time."""
        filled = (shard for shard in self.shard_index.shards.values() if shard.stats["rows"])
        for _, group in groupby(sorted(filled, key=lambda shard: shard.range), lambda shard: shard.range):
            tables = [self._load(shard) for shard in group]
            indices = [table["row_index"].to_numpy() for table in tables]
            order = np.sort(np.concatenate(indices))
            step = max(1, _WINDOW_BYTES * len(order) // sum(map(bytes_of, tables)))
            for at in range(0, len(order), step):
                window = order[at : at + step]
                # A shard is sorted, so its share of a window is a slice.
                bounds = [np.searchsorted(each, [window[0], window[-1] + 1]) for each in indices]
                parts = [
                    table[low:high] for table, (low, high) in zip(tables, bounds, strict=True) if low < high
                ]
                yield by_row_index(parts)

    def causes(self) -> list[Cause]:
        """Why rows failed, commonest first."""
        counts: Counter[str] = Counter()
        first: dict[str, tuple[int, str]] = {}
        for shard in self.shard_index.shards.values():
            if shard.failed:
                columns = self._load(shard).select(["error_code", "row_index", "error"]).to_pydict()
                for code, row, message in zip(*columns.values(), strict=True):
                    counts[code] += 1
                    first[code] = min(first.get(code, (row, message)), (row, message))
        return [Cause(code, rows, *first[code]) for code, rows in counts.most_common()]


def by_row_index(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    return table.take(np.argsort(table["row_index"].to_numpy()))
