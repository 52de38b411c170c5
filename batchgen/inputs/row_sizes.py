"""Measures rows as they will be in memory, so that batches can be cut to a bounded size.

An array's own size can be far less. A dictionary, a run or a view stores a repeated value only once.
"""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa

# Every reader ends a batch at this many rows, or at about this many bytes, whichever comes first.
CHUNK_ROWS = 1024
CHUNK_BYTES = 8 << 20


def spans(sizes: np.ndarray, start: int = 0) -> Iterator[tuple[int, int]]:
    """Cut the rows from `start` on into batches, given each row's size, and yield each `(start, stop)`."""
    while start < len(sizes):
        totals = np.cumsum(sizes[start : start + CHUNK_ROWS])
        stop = start + max(1, int(np.searchsorted(totals, CHUNK_BYTES, "right")))
        yield start, stop
        start = stop


def of_batch(batch: pa.RecordBatch) -> np.ndarray:
    """Return about how many bytes each row takes once it is decoded, as [rows] int64."""
    return _total([_of_array(column) for column in batch.columns], len(batch))


def longest_in_dictionary(array: pa.Array) -> int:
    """Return the size of the largest value in any dictionary within an array, or 0 if it has none."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        return int(np.max(_of_array(array.dictionary)))
    if pa.types.is_struct(kind):
        return max((longest_in_dictionary(array.field(at)) for at in range(kind.num_fields)), default=0)
    return longest_in_dictionary(array.values) if hasattr(array, "values") else 0


def _total(parts: list[np.ndarray | int], rows: int) -> np.ndarray:
    return np.broadcast_to(sum(parts), rows)


def _of_array(array: pa.Array) -> np.ndarray | int:
    """Return the size of each value, or one size if all values have it."""
    kind, types = array.type, pa.types
    if not len(array):
        return 0
    if isinstance(kind, pa.BaseExtensionType):
        return _of_array(array.storage)
    if types.is_string(kind) or types.is_binary(kind):
        return np.diff(_buffer(array, np.int32, len(array) + 1)).astype(np.int64) + 4
    if types.is_large_string(kind) or types.is_large_binary(kind):
        return np.diff(_buffer(array, np.int64, len(array) + 1)) + 8
    if types.is_string_view(kind) or types.is_binary_view(kind):  # a view's 16 bytes begin with its length
        return _buffer(array, np.dtype((np.uint32, 4)), len(array))[:, 0].astype(np.int64) + 8
    if types.is_dictionary(kind):
        sizes = _of_array(array.dictionary)
        return sizes if isinstance(sizes, int) else sizes[array.indices.fill_null(0).to_numpy()]
    if types.is_run_end_encoded(kind):
        runs = np.searchsorted(array.run_ends.to_numpy(), array.offset + np.arange(len(array)), "right")
        return _total([_of_array(array.values)], len(array.values))[runs]
    if types.is_struct(kind):
        return sum(_of_array(array.field(index)) for index in range(kind.num_fields))
    if types.is_fixed_size_list(kind):
        return _of_lists(array, (array.offset + np.arange(len(array) + 1)) * kind.list_size)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_map(kind):
        return _of_lists(array, array.offsets.to_numpy().astype(np.int64))
    if types.is_nested(kind) or types.is_null(kind):
        return int(array.get_total_buffer_size()) // len(array)
    return max(1, int(kind.bit_width) // 8)


def _of_lists(array: pa.Array, offsets: np.ndarray) -> np.ndarray:
    items = _of_array(array.values[offsets[0] : offsets[-1]])
    if isinstance(items, int):
        return np.diff(offsets) * items + 4
    return np.diff(np.concatenate([[0], np.cumsum(items)])[offsets - offsets[0]]) + 4


def _buffer(array: pa.Array, dtype: npt.DTypeLike, count: int) -> np.ndarray:
    """Return `count` entries of the buffer that follows an array's validity bits."""
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * np.dtype(dtype).itemsize)
