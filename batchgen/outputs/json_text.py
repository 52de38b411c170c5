"""Marks the string fields that hold JSON text, because no Arrow type holds their values.

Arrow's own JSON type is not used for this, since many readers do not know it.
"""

import pyarrow as pa

_METADATA = {b"batchgen": b"json"}


def json_field(name: str) -> pa.Field:
    """Return a string field that is marked as holding JSON text."""
    return pa.field(name, pa.string(), metadata=_METADATA)


def is_json(field: pa.Field) -> bool:
    """Return whether the field was made by `json_field`."""
    return bool(field.metadata == _METADATA)
