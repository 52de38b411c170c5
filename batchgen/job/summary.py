"""Describes a job's output as lines of text, for the end of a run and for `batchgen show`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from batchgen.inputs.column_types import to_json
from batchgen.job.formatting import format_duration, format_settings, shorten
from batchgen.outputs.columns import input_names
from batchgen.outputs.reader import Output

_CUT_OFF_WARNING_RATE = 0.2  # warn if more than this share of completions reached the length limit
_MAX_COMPLETIONS = 4
_MAX_COLUMNS = 6
_MAX_SPANS = 8


def summary(output: Output) -> Iterator[str]:
    """Yield the job's state, its token and KV cache statistics, its failures by cause, and any warning."""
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
    ignores_eos = output.manifest.settings.get("ignore_eos")
    if stats["ended_by_length"] > _CUT_OFF_WARNING_RATE * stats["completions"] and not ignores_eos:
        yield (
            f"warning: {stats['ended_by_length']:,} of {stats['completions']:,} completions were cut off "
            "at the length limit; a higher --max-tokens lets them finish"
        )


def gaps(output: Output) -> Iterator[str]:
    """Yield a line for the missing rows, if there are any, and one for each file that cannot be used."""
    if output.manifest_error:
        yield f"{output.manifest_error}, so only the shards are read, and the job may have had more rows"
    if output.missing > 0:
        yield f"{output.missing:,} rows are missing: {_missing_spans(output)}"
    for name, cause in output.shard_index.damaged.items():
        yield f"the shard {name} is damaged ({cause}); running the job again replaces it"
    for name in sorted(output.shard_index.foreign):
        yield f"the shard {name} belongs to another job, and is left out"


def _missing_spans(output: Output) -> str:
    """Return the first few runs of missing rows, such as `3, 10-19 and others`."""
    spans: list[list[int]] = []  # [first, last] of each
    for rows in output.shard_index.missing(range(output.manifest.rows)):
        for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1)[: _MAX_SPANS + 1] + 1):
            if spans and spans[-1][1] + 1 == run[0]:
                spans[-1][1] = run[-1]
            else:
                spans.append([run[0], run[-1]])
        if len(spans) > _MAX_SPANS:
            break
    named = [f"{first}-{last}" if first < last else str(first) for first, last in spans[:_MAX_SPANS]]
    return ", ".join(named) + (" and others" if len(spans) > _MAX_SPANS else "")


def show(output: Output, rows: int) -> Iterator[str]:
    """Yield the summary, the settings, and the first `rows` rows of the output."""
    yield from summary(output)
    if output.manifest.settings:
        yield f"settings: {format_settings(output.manifest.settings)}"
    names = output.manifest.schema.names
    inputs = input_names(output.manifest.schema)
    # The prompt's column goes first, so that the limit on columns cannot hide it.
    inputs.sort(key=lambda name: name != output.manifest.settings.get("column"))
    tables = output.in_order()
    while rows > 0 and (table := next(tables, None)) is not None:
        for offset in range(min(rows, len(table))):
            yield ""
            yield from _format_row(
                {name: _as_python(table[name][offset]) for name in names}, inputs[:_MAX_COLUMNS]
            )
        rows -= len(table)


def _as_python(scalar: Any) -> Any:
    """Return an Arrow scalar as a Python value. Some cannot be converted, such as a date out of range."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        return "(unreadable)"


def _format_row(row: Mapping[str, Any], inputs: list[str]) -> Iterator[str]:
    yield f"row {row['row_index']}"
    for name in inputs:
        yield f"  {name}: {shorten(row[name] if isinstance(row[name], str) else to_json(row[name]))}"
    if row["error"] is not None:
        yield f"  failed with {row['error_code']}: {shorten(row['error'])}"
    for number, each in enumerate(row["completions"][:_MAX_COMPLETIONS], 1):
        notes = [f"turn {each['turn']}"] if each.get("turn") is not None else []
        notes += [f"score {each['score']:.3f}"] if each.get("score") is not None else []
        yield f"  {number}. ({', '.join([*notes, each['finish_reason']])}) {shorten(each['text'])}"
        for call in each.get("tool_calls") or ():
            yield f"     calls {call['name']} with {shorten(call['arguments'])}"
    if len(row["completions"]) > _MAX_COMPLETIONS:
        yield f"  and {len(row['completions']) - _MAX_COMPLETIONS:,} more"
