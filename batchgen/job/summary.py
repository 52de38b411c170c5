"""Describes a job's output in lines of text: the summary of a run, and `show`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from batchgen.inputs.column_types import to_json
from batchgen.job.formatting import format_duration, format_settings, shorten
from batchgen.outputs.columns import input_names
from batchgen.outputs.reader import Output

_MANY = 0.2  # the share of completions cut short that is worth a warning
_MOST_COMPLETIONS = 4
_MOST_COLUMNS = 6
_MOST_SPANS = 8


def summary(output: Output) -> Iterator[str]:
    stats = output.shard_index.stats()
    seconds, written = stats["seconds"], f"{stats['rows']:,} of {output.manifest.rows:,} rows"
    yield f"{output.folder}: {output.state}, {written}, {stats['errors']:,} failed"
    yield from gaps(output)
    if stats["completions"] and seconds:
        yield (
            f"{stats['prompt_tokens']:,} prompt tokens and {stats['output_tokens']:,} output tokens "
            f"in {format_duration(seconds)}, {stats['output_tokens'] / seconds:,.0f} output tokens/s"
        )
        yield (
            f"KV cache: {stats['kv_utilization']:.0%} of allocated slots in use, "
            f"{stats['kv_saved_by_sharing']:.0%} of blocks saved by sharing, "
            f"{stats['preemptions']:,} preemptions"
        )
    for code, rows, first_row, message in output.causes():
        yield f"{rows:,} failed with {code}, such as row {first_row}: {shorten(message)}"
    if stats["ended_by_length"] > _MANY * stats["completions"] and not output.manifest.settings.get(
        "ignore_eos"
    ):
        yield (
            f"warning: {stats['ended_by_length']:,} of {stats['completions']:,} completions were cut off "
            "at the length limit; a higher --max-tokens lets them finish"
        )


def gaps(output: Output) -> Iterator[str]:
    if output.missing > 0:
        yield f"{output.missing:,} rows are missing: {_missing_spans(output)}"
    for name, cause in output.shard_index.damaged.items():
        yield f"the shard {name} is damaged ({cause}); running the job again replaces it"


def _missing_spans(output: Output) -> str:
    spans: list[list[int]] = []  # first and last
    for rows in output.shard_index.missing(range(output.manifest.rows)):
        for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1)[: _MOST_SPANS + 1] + 1):
            if spans and spans[-1][1] + 1 == run[0]:
                spans[-1][1] = run[-1]
            else:
                spans.append([run[0], run[-1]])
        if len(spans) > _MOST_SPANS:
            break
    named = [f"{first}-{last}" if first < last else str(first) for first, last in spans[:_MOST_SPANS]]
    return ", ".join(named) + (" and others" if len(spans) > _MOST_SPANS else "")


def show(output: Output, rows: int) -> Iterator[str]:
    yield from summary(output)
    yield f"settings: {format_settings(output.manifest.settings)}"
    names = output.manifest.schema.names
    inputs = input_names(output.manifest.schema)
    # The prompt's column is shown however many come before it.
    inputs.sort(key=lambda name: name != output.manifest.settings.get("column"))
    tables = output.in_order()
    while rows > 0 and (table := next(tables, None)) is not None:
        for offset in range(min(rows, len(table))):
            yield ""
            yield from _row({name: _value(table[name][offset]) for name in names}, inputs[:_MOST_COLUMNS])
        rows -= len(table)


def _value(scalar: Any) -> Any:
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        return "(unreadable)"


def _row(row: Mapping[str, Any], inputs: list[str]) -> Iterator[str]:
    yield f"row {row['row_index']}"
    for name in inputs:
        yield f"  {name}: {shorten(row[name] if isinstance(row[name], str) else to_json(row[name]))}"
    if row["error"] is not None:
        yield f"  failed with {row['error_code']}: {shorten(row['error'])}"
    for place, each in enumerate(row["completions"][:_MOST_COMPLETIONS], 1):
        notes = [f"turn {each['turn']}"] if each.get("turn") is not None else []
        notes += [f"score {each['score']:.3f}"] if each.get("score") is not None else []
        yield f"  {place}. ({', '.join([*notes, each['finish_reason']])}) {shorten(each['text'])}"
    if len(row["completions"]) > _MOST_COMPLETIONS:
        yield f"  and {len(row['completions']) - _MOST_COMPLETIONS:,} more"
