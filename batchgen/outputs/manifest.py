"""The manifest, `_job.json`, which describes a job: its inputs, model, settings and schema.

It also holds a copy of the job's progress, which can lag. Only the shards say which rows are done. The field
names are part of the stored format, and their annotations become schemas/manifest.schema.json.
"""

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
    """One input file, as it was when the job began."""

    path: Annotated[str, "The file's path or URL. It is not part of the job's identity."]
    kind: Annotated[str, "The file's format: parquet, arrow, jsonl, json, csv, tsv, text or job."]
    size: Annotated[int, "The file's size in bytes."]
    fingerprint: Annotated[str, "A hash of the file's contents, or of samples if the file is large."]
    rows: Annotated[int, "The number of rows, counted after --explode."]
    renamed: Annotated[dict[str, str], "Maps column names to their spelling in an earlier file."] = field(
        default_factory=dict
    )


@dataclass(frozen=True)
class ModelIdentity:
    """The model that a job began with."""

    name: Annotated[str, "The hub name or folder that the job began with."]
    revision: Annotated[str | None, "The resolved hub commit."]
    fingerprint: Annotated[str, "A value that identifies the model's contents."]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of `_job.json`."""

    format_version: Annotated[int, "The format version of this file and the shards."] = FORMAT_VERSION
    state: Annotated[State, "The job's state when this file was last written."] = "running"
    rows: Annotated[int, "The number of rows that the finished job has, after --limit."]
    stats: Annotated[dict[str, float], "Totals over the shards when this file was last written."] = field(
        default_factory=dict
    )
    settings: Annotated[
        dict[str, Any], "The resolved options that affect results. A missing option has its default."
    ]
    given: Annotated[dict[str, Any], "The same options, as the user gave them."]
    model: Annotated[ModelIdentity, "The model that the job began with."]
    created: Annotated[float, "When the job began, in seconds since 1970."]
    today: Annotated[str, "The date that the chat template sees."]
    shape: Annotated[str, "How a row becomes a prompt: column, template, turns, alpaca or openai."]
    inputs: Annotated[list[ScannedFile], "The input files, in order."]
    range_rows: Annotated[int, "The number of rows in a range. Each shard holds rows of only one range."]
    input_schema: Annotated[pa.Schema, "The input's Arrow schema, serialized, in base64."]
    schema: Annotated[pa.Schema, "The shards' Arrow schema, serialized, in base64."]

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the manifest of an output folder, or refuse if it is missing or damaged."""
        try:
            return cls.decode((folder / MANIFEST).read_bytes(), str(folder / MANIFEST))
        except (FileNotFoundError, NotADirectoryError):
            raise Refused(f"{folder} is not the output of a job: it has no {MANIFEST}") from None
        except OSError as error:
            raise Refused(f"cannot read {folder / MANIFEST}: {disk.describe(error)}") from None

    @classmethod
    def decode(cls, content: bytes, where: str) -> Self:
        """Parse a manifest's bytes. `where` names the file in error messages."""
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
    """Build the dataclass `record` from stored JSON.

    Unknown keys, which a later release may add, are ignored. Missing keys get their defaults, if any.
    """
    needed = [each.name for each in fields(record) if each.default is MISSING is each.default_factory]
    optional = [each.name for each in fields(record) if each.name in stored]
    return record(**{name: stored[name] for name in (*needed, *optional)})
