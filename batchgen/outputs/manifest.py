"""The manifest, `_job.json`, which describes a job: its inputs, model, settings and schema.

It also holds a copy of the job's progress, which can lag. Only the shards say which rows are done. The field
names are part of the stored format, and their annotations become schemas/manifest.schema.json.
"""

import base64
import json
import typing
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from datetime import date
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Self

import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.outputs import disk

MANIFEST = "_job.json"
FORMAT_VERSION = 1
CHECKPOINT_RULES = 2  # for a job that begins now
RECOVERY = "restore it, or save the rows with `batchgen export` and start again with --overwrite"
State = Literal["running", "stopped", "finished"]
_MAX_RANGE_ROWS = 1 << 24  # far above what any version writes; the index has a byte for each row of a range
# The settings that are read back for their value. The others are only compared and shown.
_SETTING_TYPES = {
    "dtype": str,
    "format": Literal["arrow", "parquet"],
    "column": str | None,
    "explode": str | None,
    "beam": int,
    "temperature": float,
}


class Unreadable(Refused):
    """The manifest is missing or damaged. `cause` says which, without any advice."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause

    @classmethod
    def missing(cls, folder: object) -> Self:
        message = f"{folder} is not the output of a job: it has no {MANIFEST}"
        return cls(message, f"{folder}/{MANIFEST} is missing")


@dataclass(frozen=True)
class ScannedFile:
    """One input file, as it was when the job began."""

    path: Annotated[str, "The file's path or URL. It is not part of the job's identity."]
    kind: Annotated[str, "The file's format: parquet, arrow, jsonl, json, csv, tsv, text, images or job."]
    size: Annotated[int, "The file's size in bytes."]
    fingerprint: Annotated[str, "A hash of the file's contents, or of samples if the file is large."]
    rows: Annotated[int, "The number of rows, counted after --explode."]
    renamed: Annotated[dict[str, str], "Maps column names to their spelling in an earlier file."] = field(
        default_factory=dict
    )
    # A field that is None is left out of the stored file.
    layout: Annotated[
        dict[str, Any] | None, "How a CSV or JSON file is split into rows. JSON Lines needs none."
    ] = None
    sha256: Annotated[str | None, "The SHA-256 of the whole file, if it is large."] = None
    stamp: Annotated[
        str | None, "A large file's inode and times, or its store's checksum. It changes with any write."
    ] = None


@dataclass(frozen=True)
class ImageFiles:
    """The image files that a job's rows name by their paths."""

    rows: Annotated[int, "The number of first rows that this covers."]
    files: Annotated[int, "The number of paths in those rows. It is 0 if they hold their images themselves."]
    stamp: Annotated[str, "A hash of the files' inodes and times. It changes with any write."]
    sha256: Annotated[str, "A hash of the files' contents, in the order of the rows."]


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
    created: Annotated[float, "When the job began, in seconds since 1970. It is also the job's id."]
    today: Annotated[str, "The date that the chat template sees."]
    uses_date: Annotated[bool, "Whether the chat template reads that date."] = False
    replaces: Annotated[list[float], "The ids of the jobs that this one has replaced through --update."] = (
        field(default_factory=list)
    )
    checkpoint_rules: Annotated[
        int,
        "How the checkpoint is read. 1 uses AutoTokenizer. 2 follows tokenizer.json, and also applies the "
        "end-of-turn token, suppress_tokens and bad_words_ids.",
    ] = 1
    shape: Annotated[str, "How a row becomes a prompt: column, template, turns, alpaca or a provider's name."]
    inputs: Annotated[list[ScannedFile], "The input files, in order."]
    images: Annotated[ImageFiles | None, "The image files, if the rows were found to have images."] = None
    range_rows: Annotated[int, "The number of rows in a range. Each shard holds rows of only one range."]
    input_schema: Annotated[pa.Schema, "The input's Arrow schema, serialized, in base64."]
    schema: Annotated[pa.Schema, "The shards' Arrow schema, serialized, in base64."]

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the manifest of an output folder, or refuse if it is missing or damaged."""
        try:
            return cls.decode((folder / MANIFEST).read_bytes(), str(folder / MANIFEST))
        except (FileNotFoundError, NotADirectoryError):
            raise Unreadable.missing(folder) from None
        except OSError as error:
            raise Refused(f"cannot read {folder / MANIFEST}: {disk.describe(error)}") from None

    @classmethod
    def decode(cls, content: bytes, where: str) -> Self:
        """Parse a manifest's bytes. `where` names the file in error messages."""
        try:
            stored = json.loads(content)
            version = _decode(int, stored["format_version"], "format_version")
            if version == FORMAT_VERSION:
                manifest: Self = _decode(cls, stored, "the file")
                manifest._check_values()
                return manifest
        except (ValueError, KeyError, TypeError, OSError, RecursionError, pa.ArrowException) as error:
            detail = f"it lacks {error}" if isinstance(error, KeyError) else disk.describe(error)
            cause = f"{where} is damaged ({detail})"
            raise Unreadable(f"{cause}: {RECOVERY}", cause) from None
        raise Refused(f"{where} has format version {version!r}, which needs a newer batchgen")

    def _check_values(self) -> None:
        """Raise ValueError or KeyError for a value of the right type that no job can have."""
        for name, kind in _SETTING_TYPES.items():
            if name in self.settings or name == "dtype":
                _decode(kind, self.settings[name], name)
        date.fromisoformat(self.today)
        if not 0 <= self.rows <= sum(each.rows for each in self.inputs):
            raise ValueError(f"its inputs cannot make {self.rows} rows")
        if not 0 < self.range_rows <= _MAX_RANGE_ROWS:
            raise ValueError(f"range_rows is {self.range_rows}")
        if "row_index" not in self.schema.names:
            raise ValueError("its schema is not that of a shard")

    def encode(self) -> bytes:
        stored = {each.name: getattr(self, each.name) for each in fields(self)}
        if self.images is None:
            del stored["images"]
        return json.dumps(stored, indent=2, default=_encode).encode() + b"\n"


def _encode(value: Any) -> Any:
    if isinstance(value, ScannedFile):
        return {name: each for name, each in asdict(value).items() if each is not None}
    return base64.b64encode(value.serialize()).decode() if isinstance(value, pa.Schema) else asdict(value)


def _decode(kind: Any, value: Any, key: str) -> Any:
    """Return a JSON value as the annotated type `kind`, or raise an error that names its `key`.

    Unknown keys, which a later release may add, are ignored. Missing keys get their defaults, if any.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return _decode(arguments[0], value, key)
    if origin is UnionType:  # always `X | None`
        return None if value is None else _decode(arguments[0], value, key)
    if origin is list and isinstance(value, list):
        return [_decode(arguments[0], each, key) for each in value]
    if origin is dict and isinstance(value, dict):
        return {name: _decode(arguments[1], each, name) for name, each in value.items()}
    if kind is pa.Schema and isinstance(value, str):
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(value)))
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        required = [each for each in fields(kind) if each.default is MISSING is each.default_factory]
        wanted = [each for each in fields(kind) if each.name in value or each in required]
        return kind(**{each.name: _decode(each.type, value[each.name], each.name) for each in wanted})
    if kind in (Any, type(value)) or (kind is float and type(value) is int):
        return value
    if origin is Literal and value in arguments:
        return value
    raise TypeError(f"{key} cannot be {json.dumps(value):.40}")
