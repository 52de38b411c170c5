"""`_job.json`: what a job is. How far it has come is only copied here; the shards are the record."""

import base64
import json
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.outputs import disk

MANIFEST = "_job.json"
FORMAT_VERSION = 1
State = Literal["running", "stopped", "finished"]


@dataclass(frozen=True)
class ScannedFile:
    path: Annotated[str, "Where the file was. It is not part of the job's identity."]
    kind: Annotated[str, "How it is read: parquet, arrow, jsonl, json, csv, tsv, text or job."]
    size: Annotated[int, "Bytes."]
    fingerprint: Annotated[str, "A hash of its contents, sampled if it is large."]
    rows: Annotated[int, "Rows, counted after exploding."]
    renamed: Annotated[dict[str, str], "Columns that an earlier file spells otherwise."] = field(
        default_factory=dict
    )


@dataclass(frozen=True)
class ModelIdentity:
    name: Annotated[str, "The hub name or folder that the job began with."]
    revision: Annotated[str | None, "The resolved hub commit."]
    fingerprint: Annotated[str, "Identifies the model's contents."]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: Annotated[int, "The version of this file and of the shards."] = FORMAT_VERSION
    state: Annotated[State, "As last written."] = "running"
    rows: Annotated[int, "Rows in the finished job: the input's, or --limit."]
    stats: Annotated[dict[str, float], "Sums over the shards, as last written."] = field(default_factory=dict)
    settings: Annotated[
        dict[str, Any], "The options in force that change results. One absent has its default."
    ]
    given: Annotated[dict[str, Any], "The same options, as the user gave them."]
    model: Annotated[ModelIdentity, "The model."]
    created: Annotated[float, "When the job began, in seconds since 1970."]
    today: Annotated[str, "The date that the chat template sees."]
    shape: Annotated[str, "How a row becomes a prompt: column, template, turns, alpaca or openai."]
    inputs: Annotated[list[ScannedFile], "The input files, in order."]
    range_rows: Annotated[int, "Rows in a range. A shard holds rows of one range."]
    input_schema: Annotated[pa.Schema, "The input's Arrow schema, serialized, in base64."]
    schema: Annotated[pa.Schema, "The shards' Arrow schema, serialized, in base64."]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.decode((folder / MANIFEST).read_bytes(), str(folder / MANIFEST))
        except (FileNotFoundError, NotADirectoryError):
            raise Refused(f"{folder} is not the output of a job: it has no {MANIFEST}") from None
        except OSError as error:
            raise Refused(f"cannot read {folder / MANIFEST}: {disk.describe(error)}") from None

    @classmethod
    def decode(cls, content: bytes, where: str) -> Self:
        try:
            stored = json.loads(content)
            version = stored["format_version"]
            if version == FORMAT_VERSION:
                stored["model"] = _build(ModelIdentity, stored["model"])
                stored["inputs"] = [_build(ScannedFile, each) for each in stored["inputs"]]
                for name in ("input_schema", "schema"):
                    stored[name] = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored[name])))
                manifest: Self = _build(cls, stored)
                return manifest
        except (ValueError, KeyError, TypeError, OSError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else disk.describe(error)
            raise Refused(
                f"{where} is damaged ({cause}): restore it, or start again with --overwrite"
            ) from None
        raise Refused(f"{where} has format version {version!r}, which needs a newer batchgen")

    def encode(self) -> bytes:
        stored = {each.name: getattr(self, each.name) for each in fields(self)}
        return json.dumps(stored, indent=2, default=_encode).encode() + b"\n"

    def write(self, folder: Path) -> None:
        disk.replace(folder / MANIFEST, self.encode())


def _encode(value: Any) -> Any:
    return base64.b64encode(value.serialize()).decode() if isinstance(value, pa.Schema) else asdict(value)


def _build(record: Any, stored: dict[str, Any]) -> Any:
    """Keys that a later release adds are passed over, and those that an earlier one lacked get defaults."""
    needed = [each.name for each in fields(record) if each.default is MISSING is each.default_factory]
    optional = [each.name for each in fields(record) if each.name in stored]
    return record(**{name: stored[name] for name in (*needed, *optional)})
