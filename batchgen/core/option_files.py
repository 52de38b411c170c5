"""Parses the options that name a file: `--choices-file` and `--json-schema`.

The file is read when the option is parsed, so a job's identity depends on its contents and not its path.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from batchgen.core.errors import Refused
from batchgen.core.json_schemas import LITERALS, is_model_class, schema_of_class

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # keywords that map names to schemas


class Entries:
    """The distinct strings of `--choices-file`, sorted so that their order does not affect a job."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = tuple(sorted(set(texts)))
        self._digest = hashlib.sha256(json.dumps(self.texts).encode()).hexdigest()[:32]

    @cached_property
    def longest(self) -> int:
        """The length of the longest entry. Entries that 0.1.0 pickled have no attribute for it."""
        return max(map(len, self.texts), default=0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entries) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        """Return the text that identifies the entries in a stored manifest. Its format must not change."""
        return f"{len(self.texts)} entries, sha256 {self._digest}"


def parse_entries(value: Any) -> Entries:
    """Return the entries of a list, or of a file that has one on each line. Blank entries are dropped."""
    if isinstance(value, Entries):
        return value
    if isinstance(value, str | os.PathLike):
        lines = read_text(value, "--choices-file").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    elif isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        lines = list(value)
    else:
        raise ValueError("a file with an entry on each line")
    entries = Entries(line for line in lines if line.strip())
    if not entries.texts:
        raise Refused(f"--choices-file {value!s:.200} has no entries")
    return entries


def is_inline(value: Any) -> bool:
    """Return whether a value of `--json-schema` is the schema itself, and not the name of a file."""
    return isinstance(value, Mapping) or (isinstance(value, str) and value.lstrip().startswith("{"))


def parse_schema(value: Any) -> str:
    """Return a JSON Schema as compact text, given a file name, JSON text, a mapping or a Pydantic class."""
    source = "--json-schema"
    if is_model_class(value):
        try:
            value = schema_of_class(value)
        except Exception as error:  # a class's own hooks run here, and may raise anything
            raise Refused(f"{value.__name__} has no JSON Schema: {str(error).splitlines()[0]}") from None
    if not is_inline(value):
        if not isinstance(value, str | os.PathLike):
            raise ValueError("a file, a JSON object or a Pydantic class")
        source, value = f"{source} {value}", read_text(value, source)
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        if isinstance(schema, Mapping):
            # Keys keep their order, which is the order in which properties are generated.
            return json.dumps(_without_nulls(schema), separators=(",", ":"), allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise Refused(f"{source} is not valid JSON: {error}") from None
    raise Refused(f"{source} is not a JSON object")


def _without_nulls(schema: Any, keys_are_names: bool = False) -> Any:
    """Drop the null fields that Arrow adds to a struct for each key that only other rows have.

    A subschema is never null, so this is safe. Nulls inside literal values, such as `const`, are kept.
    """
    if isinstance(schema, list | tuple):
        return [_without_nulls(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    if keys_are_names:
        return {key: _without_nulls(each) for key, each in schema.items() if each is not None}
    return {
        key: each if key in LITERALS else _without_nulls(each, key in _BY_NAME)
        for key, each in schema.items()
        if each is not None or key == "const"
    }


def read_text(path: str | os.PathLike[str], flag: str) -> str:
    try:
        content = Path(os.path.expanduser(path)).read_bytes()
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Refused(f"{flag} {path}: line {line} is not {error.encoding.upper()}") from None
    except (OSError, ValueError) as error:
        raise Refused(f"{flag} {path!s:.300} cannot be read: {getattr(error, 'strerror', error)}") from None
