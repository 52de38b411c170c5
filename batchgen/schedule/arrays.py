"""Small NumPy functions, mostly for working on runs of different lengths without a Python loop."""

import numpy as np


def starts(counts: np.ndarray) -> np.ndarray:
    """Return where each run starts: [2, 3, 1] gives [0, 2, 5]."""
    return counts.cumsum() - counts


def ranks(counts: np.ndarray) -> np.ndarray:
    """Return each element's index in its run: [2, 3, 1] gives [0, 1, 0, 1, 2, 0]."""
    return np.arange(counts.sum()) - starts(counts).repeat(counts)


def columns(*values: np.ndarray | int) -> np.ndarray:
    """Return an int32 table with these columns. The first is an array, and the others may be numbers."""
    table = np.empty((np.size(values[0]), len(values)), np.int32)
    for place, column in enumerate(values):
        table[:, place] = column
    return table


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the common prefix: [1, 2, 3] and [1, 2, 4, 5] give 2."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def falling_order(values: np.ndarray) -> np.ndarray:
    """Return the places of each row's float32 values, largest first, and equal ones in their order.

    Sorting integers that hold a value above its place is several times faster than a stable argsort.
    """
    bits = (-values).view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64)  # these rise as the floats do
    return np.sort(keys << 32 | np.arange(values.shape[1])) & 0xFFFFFFFF
