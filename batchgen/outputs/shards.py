"""The file format of a shard: an Arrow IPC or Parquet file that holds finished rows.

A shard is named `RANGE-SEQUENCE.FORMAT`. Its metadata holds its job's id, its stats and a CRC-32 of the file
itself, so it can be verified and counted without any other file.
"""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.outputs import provenance
from batchgen.outputs.arrow_compat import cast
from batchgen.outputs.columns import result_names
from batchgen.outputs.disk import describe

DATA = "data"
NAME = re.compile(r"(\d{6,})-(\d{5,})\.(arrow|parquet)")
_JOB_KEY, _STATS_KEY, _CHECKSUM_KEY = b"batchgen.job", b"batchgen.figures", b"batchgen.checksum"
_PROVENANCE_KEY = b"batchgen.provenance"
# The checksum is computed over the file with this placeholder in it, and then replaces the placeholder.
_PLACEHOLDER = b"batchgen-crc32:________"
_DECODED_BYTES = 1 << 20  # of a Parquet shard at a time
FOOTER_BYTES = 16 << 20  # an upper bound on the size of a shard's footer


class Damaged(Exception):
    """A shard cannot be used, because its bytes are corrupt or it holds rows that it should not."""


@dataclass(frozen=True)
class Shard:
    """The name and metadata of one shard."""

    name: str
    stats: Mapping[str, float] = field(compare=False)  # counts and totals, which add up to the job's stats
    checksum: bytes
    job: float | None = None  # the manifest's `created`; shards of version 0.1 do not have it
    rows: range = range(0)  # from the first row to the last, not all of which need be in this shard

    @property
    def range(self) -> int:
        """The number of the range of rows that this shard belongs to."""
        return int(self.name.partition("-")[0])

    @property
    def sequence(self) -> int:
        """The shard's number within its range."""
        return int(Path(self.name).stem.partition("-")[2])

    @property
    def failed(self) -> bool:
        """Whether this shard holds failed rows. Failed and successful rows are never in the same shard."""
        return bool(self.stats["errors"])


def name_of(range_: int, sequence: int, format_: str) -> str:
    return f"{range_:06}-{sequence:05}.{format_}"


def stats_of(table: pa.Table) -> dict[str, float]:
    """Count the rows, errors, tokens and completions in a table of output rows."""
    completions = table["completions"].combine_chunks().flatten()
    stats: dict[str, float] = dict(  # noqa: C408
        rows=len(table),
        errors=len(table) - table["error"].null_count,
        prompt_tokens=int(table["prompt_tokens"].to_numpy().sum()) if table["error"].null_count else 0,
        output_tokens=len(completions.field("token_ids").flatten()),
        completions=len(completions),
        ended_by_length=completions.field("finish_reason").to_pylist().count("length"),
    )
    own = result_names(table.schema)
    if "parsed" in own:
        nulls = table["completion"].filter(table["parsed"].is_null()).to_pylist()
        stats["unparsed"] = sum(text is not None and text.strip() != "null" for text in nulls)
    if "logprob" in own:
        stats["logprob"] = sum(table["logprob"].drop_null().to_pylist())
        stats["bytes"] = sum(table["bytes"].drop_null().to_pylist())
    return stats


def encode(
    name: str,
    table: pa.Table,
    stats: Mapping[str, float],
    job: float = 0.0,
    origins: np.ndarray | None = None,
) -> tuple[Shard, bytes]:
    """Serialize a table in the format that `name` ends in, and return the shard and its bytes.

    `origins` is the provenance of its rows.
    """
    rows = table["row_index"].to_numpy()
    metadata = {
        **({} if origins is None else {_PROVENANCE_KEY: provenance.encode(origins, rows)}),
        _JOB_KEY: json.dumps(job).encode(),
        _STATS_KEY: json.dumps(stats).encode(),
        _CHECKSUM_KEY: _PLACEHOLDER,
    }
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
    # Only the last placeholder, in the footer, is replaced. The user's data could contain the same text.
    content = checksum.join(content.rsplit(_PLACEHOLDER, 1))
    return Shard(name, stats, checksum, job, bounds(rows)), content


def bounds(rows: np.ndarray) -> range:
    """Return the range from the first to the last of some sorted row indices."""
    return range(rows[0], rows[-1] + 1) if len(rows) else range(0)


def _checksum(content: bytes) -> bytes:
    return _PLACEHOLDER[:-8] + b"%08x" % zlib.crc32(content)


def has_checksum_marker(footer: bytes) -> bool:
    """Return whether a file's last bytes contain a shard's checksum, whether or not it is correct."""
    return _PLACEHOLDER[:-8] in footer


def inspect(path: Path, verify: bool) -> tuple[Shard, np.ndarray]:
    """Return a shard's metadata and row indices. With `verify`, read every byte and check the checksum."""
    if verify:
        return decode(path.name, path.read_bytes())
    with pa.memory_map(str(path)) as mapped:
        return _inspect(path.name, mapped)


def decode(name: str, content: bytes) -> tuple[Shard, np.ndarray]:
    """Verify a shard's bytes, and return its metadata and row indices. Raise Damaged if they are corrupt."""
    _verify(content)  # first, because parsing corrupt bytes can allocate any amount of memory
    return _inspect(name, pa.BufferReader(content))


def is_intact(shard: Shard, content: bytes) -> bool:
    """Return whether these are the undamaged bytes of this very shard."""
    try:
        return _verify(content) == shard.checksum
    except Damaged:
        return False


def _verify(content: bytes) -> bytes:
    """Return the checksum that a shard states, or raise Damaged if it is wrong."""
    at = content.rfind(_PLACEHOLDER[:-8])
    stated = content[at : at + len(_PLACEHOLDER)]
    if at < 0 or stated != _checksum(content[:at] + _PLACEHOLDER + content[at + len(_PLACEHOLDER) :]):
        raise Damaged("it is cut short" if at < 0 else "its checksum is wrong")
    return stated


def _inspect(name: str, stream: pa.NativeFile) -> tuple[Shard, np.ndarray]:
    try:
        if name.endswith(".parquet"):
            parquet = pq.ParquetFile(stream)
            metadata, table = parquet.metadata.metadata, parquet.read(["row_index"], use_threads=False)
        else:
            table = pa.ipc.open_file(stream).read_all()
            metadata = table.schema.metadata
        rows = table["row_index"].to_numpy().copy()
        stats, job = json.loads(metadata[_STATS_KEY]), json.loads(metadata.get(_JOB_KEY, b"null"))
        return Shard(name, stats, metadata[_CHECKSUM_KEY], job, bounds(rows)), rows
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(describe(error)) from error


def provenance_in(name: str, content: bytes, rows: np.ndarray) -> np.ndarray | None:
    """Return the provenance of a verified shard's rows, or None if the version that wrote it kept none."""
    stream = pa.BufferReader(content)
    metadata = (
        pq.read_metadata(stream) if name.endswith(".parquet") else pa.ipc.open_file(stream).schema
    ).metadata
    return provenance.decode(metadata[_PROVENANCE_KEY], rows) if _PROVENANCE_KEY in metadata else None


def load(path: Path, schema: pa.Schema | None) -> pa.Table:
    """Return the rows of a shard on disk."""
    with pa.memory_map(str(path)) as mapped:
        return read(path.name, mapped, schema)


def read(name: str, stream: pa.NativeFile, schema: pa.Schema | None) -> pa.Table:
    """Return the rows of a shard from an open stream, with the job's schema if that is known."""
    if not name.endswith(".parquet"):
        return pa.ipc.open_file(stream).read_all().replace_schema_metadata()
    # Decoding a whole column at once takes several times its size, as its buffers grow by doubling.
    parquet = pq.ParquetFile(stream, pre_buffer=False)
    batch_rows = max(1, parquet.metadata.num_rows * _DECODED_BYTES // max(stream.size(), _DECODED_BYTES))
    table = pa.Table.from_batches(parquet.iter_batches(batch_rows, use_threads=False), parquet.schema_arrow)
    if schema is None:
        return table.replace_schema_metadata()
    # Parquet lacks some Arrow types, such as timestamps in seconds, so the columns are cast back.
    columns = [
        pa.chunked_array([cast(chunk, kind) for chunk in column.chunks], kind)
        for column, kind in zip(table.columns, schema.types, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=schema)
