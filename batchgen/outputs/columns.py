"""Defines the columns of the output, and converts `Result` objects to Arrow arrays."""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.core.records import Result, TopLogprobs, main_completion
from batchgen.outputs.parsed import PARSED, parsed_array

_TOP_TOKEN = pa.struct({"token_id": pa.int32(), "text": pa.string(), "logprob": pa.float32()})
_TOP_LOGPROBS = pa.list_(pa.list_(_TOP_TOKEN))
_CHOICES = pa.list_(pa.struct({"label": pa.string(), "probability": pa.float64()}))
_TEXT_SCORES = {"logprob": pa.float64(), "tokens": pa.int64(), "bytes": pa.int64()}

# Each field of a completion has a type, and the feature that adds it, or None if it is always present.
COMPLETION_FIELDS: dict[str, tuple[pa.DataType, str | None]] = {
    "text": (pa.string(), None),
    "token_ids": (pa.list_(pa.int32()), None),
    "logprob": (pa.float64(), None),
    "finish_reason": (pa.string(), None),
    "stop": (pa.string(), None),
    "score": (pa.float64(), "beam"),
    "token_logprobs": (pa.list_(pa.float32()), "logprobs"),
    "top_logprobs": (_TOP_LOGPROBS, "logprobs"),
    "turn": (pa.int32(), "turns"),
    "reasoning": (pa.string(), "reasoning"),
    "is_greedy": (pa.bool_(), "scores"),
    "tool_calls": (pa.list_(pa.struct({"name": pa.string(), "arguments": pa.string()})), "tools"),
}


def result_schema(features: Collection[str], parsed: pa.Field | None = None) -> pa.Schema:
    """Return the result columns of a job that uses `features`. Each is named after a `Result` attribute."""
    completion = {
        name: kind for name, (kind, needs) in COMPLETION_FIELDS.items() if needs in (None, *features)
    }
    schema = pa.schema(
        {
            "row_index": pa.int64(),
            "prompt_tokens": pa.int32(),
            "completion": pa.string(),
            "completions": pa.list_(pa.struct(completion)),
            **({"choices": _CHOICES} if "choices" in features else {}),
            **(_TEXT_SCORES if "text" in features else {}),
            "error": pa.string(),
            "error_code": pa.string(),
        }
    )
    return schema if parsed is None else schema.insert(schema.get_field_index("error"), parsed)


def has_tool_calls(schema: pa.Schema) -> bool:
    """Return whether the completions of an output have the field `tool_calls`."""
    return bool(schema.field("completions").type.value_type.get_field_index("tool_calls") >= 0)


def output_schema(kept: Sequence[pa.Field], result_columns: pa.Schema) -> pa.Schema:
    """Return the schema of a shard: the input columns that are kept, then the result columns.

    An input column with the name of a result column gets the prefix `input_`, so that the output of one job
    can be the input of the next.
    """
    taken = {*result_columns.names, *(field.name for field in kept)}
    fields = []
    for field in kept:
        if field.name in result_columns.names:
            field = field.with_name(_unique_name(field.name, taken))
            taken.add(field.name)
        fields.append(field)
    return pa.schema([*fields, *result_columns])


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    """Return a batch with no rows. `Schema.empty_table` is not used, as it fails on unions and tensors."""
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def input_names(schema: pa.Schema) -> list[str]:
    """Return the names of the output's columns that were copied from the input."""
    return list(schema.names[: schema.get_field_index("row_index")])


def result_names(schema: pa.Schema) -> list[str]:
    """Return the names of the other columns. An input's own column may have the name of an optional one."""
    return list(schema.names[schema.get_field_index("row_index") :])


def _unique_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name


def results_table(results: Sequence[Result], schema: pa.Schema) -> pa.Table:
    """Return a table of the results, with only the result columns of the output schema `schema`."""
    result_columns = list(schema)[len(input_names(schema)) :]
    arrays = [
        parsed_array((main_completion(each.completions) for each in results), field)
        if field.name == PARSED
        else _array(list(map(attrgetter(field.name), results)), field.type)
        for field in result_columns
    ]
    return pa.Table.from_arrays(arrays, schema=pa.schema(result_columns))


def _arrays(records: Sequence[Any], fields: Sequence[pa.Field]) -> list[pa.Array]:
    """Return an array for each field, filled from the records' attribute of the same name."""
    return [_array(list(map(attrgetter(field.name), records)), field.type) for field in fields]


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Build an array one nested column at a time, which is several times faster than going through dicts."""
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(_arrays(values, list(kind)), fields=list(kind))
    if kind == _TOP_LOGPROBS and any(isinstance(value, TopLogprobs) for value in values):
        return _top_logprobs(values)
    if pa.types.is_list(kind) and pa.types.is_nested(kind.value_type):
        offsets = np.cumsum([0, *(len(value or ()) for value in values)], dtype=np.int32)
        items = _array([item for value in values for item in value or ()], kind.value_type)
        return pa.ListArray.from_arrays(
            offsets, items, kind, mask=pa.array([value is None for value in values], pa.bool_())
        )
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:  # an error's message may quote text that is not Unicode
        return pa.array([text and text.encode(errors="replace").decode() for text in values], kind)


def _top_logprobs(values: list[TopLogprobs | None]) -> pa.Array:
    """Return the column of top log-probabilities, without making an object for any token."""
    present = [value for value in values if value is not None]
    columns = [
        pa.array(np.concatenate([getattr(value, field.name).ravel() for value in present]), field.type)
        for field in _TOP_TOKEN
    ]
    lengths, widths = np.array([value.token_id.shape for value in present]).T
    per_token = pa.ListArray.from_arrays(
        np.append(0, widths.repeat(lengths).cumsum()).astype(np.int32),
        pa.StructArray.from_arrays(columns, fields=list(_TOP_TOKEN)),
        _TOP_LOGPROBS.value_type,
    )
    offsets = np.cumsum([0, *(len(value or ()) for value in values)], dtype=np.int32)
    return pa.ListArray.from_arrays(
        offsets, per_token, _TOP_LOGPROBS, mask=pa.array([value is None for value in values])
    )
