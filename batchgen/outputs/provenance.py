"""What a shard records about how each of its rows was generated, so that a changed job can reuse the row.

It is kept in the shard's metadata, and not in a column, so readers of the output do not see it.
"""

import base64
import zlib

import numpy as np

DIGEST_BYTES = 12
PROVENANCE = np.dtype(
    [
        ("digest", f"V{DIGEST_BYTES}"),  # of the row's prompt, and of its own options but the last two here
        ("key", "<i8"),  # what its noise came from: a hash of its --key, or the index that it had then
        ("max_tokens", "<i4"),  # its own, or 0 if it has the job's
        ("n", "<i4"),  # likewise
    ]
)
_FIELDS = PROVENANCE.names or ()


def encode(provenance: np.ndarray, rows: np.ndarray) -> bytes:
    """Return the provenance of some rows as text. For most rows, all but the digest compresses away."""
    relative = provenance.copy()
    relative["key"] -= rows
    return base64.b64encode(zlib.compress(b"".join(relative[name].tobytes() for name in _FIELDS), 1))


def decode(text: bytes, rows: np.ndarray) -> np.ndarray:
    """Return what `encode` was given for the same row indices."""
    content, provenance, offset = zlib.decompress(base64.b64decode(text)), np.empty(len(rows), PROVENANCE), 0
    for name in _FIELDS:
        provenance[name] = np.frombuffer(content, PROVENANCE[name], len(rows), offset)
        offset += provenance[name].nbytes
    provenance["key"] += rows
    return provenance
