"""Workarounds for bugs and gaps in the versions of pyarrow that batchgen supports."""

import numpy as np
import pyarrow as pa

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.MapType)


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast an array to another type.

    pyarrow's own cast gives the wrong length to a field of type null inside a list. Lists and structs that
    contain such a field are therefore rebuilt here, and everything else is left to pyarrow.
    """
    if array.type == kind:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if _has_null_field(kind):
        if pa.types.is_struct(array.type) and pa.types.is_struct(kind):
            return _cast_struct(array, kind)
        if isinstance(array.type, _LISTS) and isinstance(kind, _LISTS):
            return _cast_list(array, kind)
    return array.cast(kind)


def _has_null_field(kind: pa.DataType) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return any(pa.types.is_null(each) or _has_null_field(each) for each in inner)


def _cast_struct(array: pa.Array, kind: pa.DataType) -> pa.Array:
    existing = {field.name: array.field(index) for index, field in enumerate(array.type)}
    children = [cast(existing.get(field.name, pa.nulls(len(array))), field.type) for field in kind]
    mask = array.is_null() if array.null_count else None  # pyarrow 21 aborts if a map's entries have one
    return pa.StructArray.from_arrays(children, fields=list(kind), mask=mask)


def _cast_list(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_fixed_size_list(array.type):
        offsets = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    else:
        offsets = array.offsets.to_numpy()
    items = cast(array.values[offsets[0] : offsets[-1]], kind.field(0).type)
    buffers = [array.is_valid().buffers()[1]]
    if not pa.types.is_fixed_size_list(kind):
        width = pa.int64() if pa.types.is_large_list(kind) else pa.int32()
        buffers.append(pa.array(offsets - offsets[0], width).buffers()[1])
    return pa.Array.from_buffers(kind, len(array), buffers, children=[items])


def bytes_of(rows: pa.RecordBatch | pa.Table) -> int:
    """Return the size of the rows in bytes."""
    try:
        return int(rows.nbytes)
    except pa.ArrowTypeError:  # older pyarrow cannot measure views, which polars writes
        return int(rows.get_total_buffer_size())
