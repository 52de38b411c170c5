"""Decides when a row of one job asks for the same result as a row of another, and gives rows their keys."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from batchgen.core.errors import Refused
from batchgen.core.options import Options
from batchgen.core.records import Row, own_options
from batchgen.inputs.source import Source
from batchgen.job.image_files import file_hashes
from batchgen.outputs.provenance import DIGEST_BYTES

# A field that has its default is left out of a digest, so that adding one to `Row` changes no stored digest.
_DEFAULTS = {
    each.name: each.default
    for each in fields(Row)
    if each.name not in ("index", "prompt", "options", "error", "folder", "key", "partial")
}
_other_fields, _ALL_DEFAULT = attrgetter(*_DEFAULTS), tuple(_DEFAULTS.values())
_LIMITS = ("max_tokens", "n")
UNKNOWN = bytes(DIGEST_BYTES)  # the digest of a row that can match no other


class RowIdentity(NamedTuple):
    """The fields of `provenance.PROVENANCE` for one row."""

    digest: bytes
    key: int
    max_tokens: int = 0
    n: int = 0


def identify(row: Row, options: Options) -> RowIdentity:
    """Return a row's identity. Rows with one digest get equal results under equal options and noise."""
    key = row.index if row.key is None else row.key
    if row.error:
        return RowIdentity(UNKNOWN, key)
    if isinstance(row.prompt, str) and row.options is None and _other_fields(row) == _ALL_DEFAULT:
        return RowIdentity(_hash(f"text:{row.prompt}", DIGEST_BYTES), key)
    own = own_options(row.options)
    if not (own or isinstance(row.options, Mapping | None) or row.options == "{}"):
        own = {"": row.options}  # They may be malformed, and the row must then fail.
    max_tokens, n = (int(own.pop(name)) if _is_count(own.get(name)) else 0 for name in _LIMITS)
    content = {name: value for name in _DEFAULTS if (value := getattr(row, name)) != _DEFAULTS[name]}
    if n > 1 and "temperature" not in own:  # It then changes the default temperature.
        content["has_samples"] = True
    if not options.parse_calls and (row.tools or "tools" in own):
        content["has_calls_in_text"] = True
    if options.has_images is not False and (hashes := file_hashes(row)):
        content["image_files"] = hashes
    if isinstance(row.prompt, str) and not (own or content):
        return RowIdentity(_hash(f"text:{row.prompt}", DIGEST_BYTES), key, max_tokens, n)
    try:  # Deeper keys are not sorted, since their order can reach the prompt.
        text = json.dumps([row.prompt, sorted(own.items()), sorted(content.items())], default=_as_json)
    except (TypeError, ValueError, RecursionError):
        return RowIdentity(UNKNOWN, key)
    return RowIdentity(_hash(text, DIGEST_BYTES), key, max_tokens, n)


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 2**31 and value == int(value)


def _as_json(value: Any) -> Any:
    """Return a stand-in for a value that JSON lacks, which equals that of no other value."""
    if isinstance(value, np.ndarray):
        value = value.shape, str(value.dtype), value.tobytes()
    elif isinstance(value, bytes):
        return {"\0bytes": hashlib.sha256(value).hexdigest()}
    elif is_dataclass(value):
        value = [getattr(value, each.name) for each in fields(value)]
    else:
        value = repr(value)
    return {"\0other": value}


def _hash(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()


def key_of(value: Any) -> int:
    """Return the number for a value of `--key`. It is the same for 7, 7.0 and "7", whatever the format."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return int.from_bytes(_hash(str(value), 8), "little", signed=True)


def check_keys(source: Source, column: str) -> None:
    """Refuse an input in which a readable row has no key, or in which two have the same one."""
    keys = np.arange(source.rows)  # A row that cannot be read keeps its index, which no hash is likely to be.
    for start, chunk in source.chunks([column], 0, source.rows):
        for offset, value in enumerate(chunk.values(column)):
            if offset not in chunk.errors:
                if value is None or value == "":
                    raise Refused(f"--key: row {start + offset:,} has no value in {column!r}")
                keys[start + offset] = key_of(value)
    in_order = np.sort(keys)
    if len(repeated := in_order[1:][in_order[1:] == in_order[:-1]]):
        is_repeated = np.isin(keys, repeated)
        first, second = np.flatnonzero(keys == keys[is_repeated.argmax()])[:2]
        raise Refused(
            f"--key needs a unique column, but rows {first:,} and {second:,} have the same {column!r}"
        )
