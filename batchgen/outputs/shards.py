"""A shard's name and bytes. Each carries its own stats and a checksum of itself."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.outputs.arrow_compat import cast
from batchgen.outputs.disk import describe

DATA = "data"
NAME = re.compile(r"(\d{6,})-(\d{5,})\.(arrow|parquet)")
_STATS, _CHECKSUM = b"batchgen.figures", b"batchgen.checksum"
# The checksum is that of the file with this in its place.
_BLANK = b"batchgen-crc32:________"
FOOTER_BYTES = 16 << 20  # more than any shard's footer takes


class Damaged(Exception):
    """A shard's bytes are not those that were written."""


@dataclass(frozen=True)
class Shard:
    name: str
    stats: Mapping[str, float]  # sums, so a job's are the sum of its shards'
    checksum: bytes

    @property
    def range(self) -> int:
        return int(self.name.partition("-")[0])

    @property
    def sequence(self) -> int:
        return int(Path(self.name).stem.partition("-")[2])

    @property
    def failed(self) -> bool:
        return bool(self.stats["errors"])


def name_of(range_: int, sequence: int, format_: str) -> str:
    return f"{range_:06}-{sequence:05}.{format_}"


def stats_of(table: pa.Table) -> Counter[str]:
    completions = table["completions"].combine_chunks().flatten()
    return Counter(
        rows=len(table),
        errors=len(table) - table["error"].null_count,
        prompt_tokens=int(table["prompt_tokens"].to_numpy().sum()) if table["error"].null_count else 0,
        output_tokens=len(completions.field("token_ids").flatten()),
        completions=len(completions),
        ended_by_length=completions.field("finish_reason").to_pylist().count("length"),
    )


def encode(name: str, table: pa.Table, stats: Mapping[str, float]) -> tuple[Shard, bytes]:
    metadata = {_STATS: json.dumps(stats).encode(), _CHECKSUM: _BLANK}
    sink = pa.BufferOutputStream()
    if name.endswith(".parquet"):
        with pq.ParquetWriter(sink, table.schema, compression="zstd") as writer:
            if len(table):  # `datasets` fails on a row group of no rows
                writer.write_table(table)
            writer.add_key_value_metadata(metadata)
    else:
        with pa.ipc.new_file(sink, table.schema.with_metadata(metadata)) as writer:
            writer.write_table(table)
    content = sink.getvalue().to_pybytes()
    checksum = _checksum(content)
    # Only the last is replaced, the footer's: the rest of the file may hold any text at all.
    return Shard(name, stats, checksum), checksum.join(content.rsplit(_BLANK, 1))


def _checksum(blank_content: bytes) -> bytes:
    return _BLANK[:-8] + b"%08x" % zlib.crc32(blank_content)


def is_marked(footer: bytes) -> bool:
    """Whether a file's last bytes have a shard's checksum among them, right or wrong."""
    return _BLANK[:-8] in footer


def inspect(path: Path, verify: bool) -> tuple[Shard, np.ndarray]:
    """A shard and its row indices. With `verify`, every byte is read and checked."""
    if verify:
        return decode(path.name, path.read_bytes())
    with pa.memory_map(str(path)) as mapped:
        return _inspect(path.name, mapped)


def decode(name: str, content: bytes) -> tuple[Shard, np.ndarray]:
    # The sum is checked first: a reader given damaged bytes may ask for any amount of memory.
    at = content.rfind(_BLANK[:-8])
    stated = content[at : at + len(_BLANK)]
    if at < 0 or stated != _checksum(content[:at] + _BLANK + content[at + len(_BLANK) :]):
        raise Damaged("it is cut short" if at < 0 else "its checksum is wrong")
    return _inspect(name, pa.BufferReader(content))


def _inspect(name: str, stream: pa.NativeFile) -> tuple[Shard, np.ndarray]:
    try:
        if name.endswith(".parquet"):
            parquet = pq.ParquetFile(stream)
            metadata, table = parquet.metadata.metadata, parquet.read(["row_index"], use_threads=False)
        else:
            table = pa.ipc.open_file(stream).read_all()
            metadata = table.schema.metadata
        shard = Shard(name, json.loads(metadata[_STATS]), metadata[_CHECKSUM])
        return shard, table["row_index"].to_numpy().copy()
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(describe(error)) from error


def load(path: Path, schema: pa.Schema) -> pa.Table:
    with pa.memory_map(str(path)) as mapped:
        return read(path.name, mapped, schema)


def read(name: str, stream: pa.NativeFile, schema: pa.Schema) -> pa.Table:
    if not name.endswith(".parquet"):
        return pa.ipc.open_file(stream).read_all().replace_schema_metadata()
    # Parquet lacks some types, such as timestamps in seconds.
    columns = [
        pa.chunked_array([cast(chunk, kind) for chunk in column.chunks], kind)
        for column, kind in zip(pq.ParquetFile(stream).read().columns, schema.types, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=schema)
