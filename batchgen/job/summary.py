"""Describes a job's output as lines of text, for the end of a run and for `batchgen show`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchgen.core.display import result_lines, shorten, text_lines
from batchgen.core.errors import BatchgenError
from batchgen.core.plurals import counted
from batchgen.inputs.column_types import to_json
from batchgen.job.formatting import format_duration, format_settings, has_speed_in_rows
from batchgen.outputs import updates
from batchgen.outputs.columns import input_names, result_names
from batchgen.outputs.disk import describe
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.reader import Output

_CUT_OFF_WARNING_RATE = 0.2  # warn if more than this share of completions reached the length limit
_MAX_COLUMNS = 6
_MAX_SPANS = 8


def after_run(folder: Path) -> list[str]:
    """Return the summary at the end of a run. The rows are written by then, so a failed read is no error."""
    try:
        return list(summary(Output.read(folder)))
    except (OSError, BatchgenError) as error:
        return [f"the run has finished, but {folder} cannot be read for its summary: {describe(error)}"]


def state(output: Output) -> str:
    """Return the summary's first line, which says how far the job has come."""
    stats = output.shard_index.stats()
    written = f"{stats['rows']:,} of {counted(output.manifest.rows, 'row')}"
    return f"{output.folder}: {output.state}, {written}, {stats['errors']:,} failed"


def summary(output: Output) -> Iterator[str]:
    """Yield the job's state, its token and KV cache statistics, its failures by cause, and any warning."""
    stats = output.shard_index.stats()
    seconds = stats["seconds"]
    yield state(output)
    yield from gaps(output)
    if (computed := stats["output_tokens_computed"]) < stats["output_tokens"]:
        yield (
            f"{computed:,} of {counted(stats['output_tokens'], 'output token')} had to be computed, given "
            f"equal rows and earlier jobs; {counted(stats['rows_reused'], 'row was', 'rows were')} reused"
        )
    if stats["completions"] and seconds:
        yield from _speed(stats, output.manifest.settings)
    if stats["completions"] and "logprob" in stats:
        yield from _perplexity(stats)
    if stats["completions"] and seconds:
        yield (
            f"KV cache: {stats['kv_utilization']:.0%} of allocated slots in use, "
            f"{stats['kv_saved_by_sharing']:.0%} of blocks saved by sharing, "
            f"{counted(stats['preemptions'], 'preemption')}"
        )
    for code, rows, first_row, message in output.causes():
        yield f"{rows:,} failed with {code}, such as row {first_row}: {shorten(message)}"
    if unparsed := stats.get("unparsed"):
        yield f"parsed is null in {counted(unparsed, 'row')} whose answer was cut off or does not fit"
    cut_off, completions = stats["ended_by_length"], stats["completions"]
    if cut_off > _CUT_OFF_WARNING_RATE * completions and not output.manifest.settings.get("ignore_eos"):
        yield (
            f"warning: {cut_off:,} of {counted(completions, 'completion')} "
            f"{'was' if cut_off == 1 else 'were'} cut off at the length limit; "
            "a higher --max-tokens with --update lets them finish"
        )


def _speed(stats: Mapping[str, float], settings: Mapping[str, Any]) -> Iterator[str]:
    tokens, seconds = stats["output_tokens_computed"], stats["seconds"]
    if "logprob" in stats:
        speed = f"{tokens / seconds:,.0f} tokens/s"
        yield f"{counted(tokens, 'token')} scored in {format_duration(seconds)}, {speed}"
        return
    rate = f"{tokens / seconds:,.0f} output tokens/s"
    if has_speed_in_rows(settings):
        rate = f"{(stats['rows'] - stats['rows_reused']) / seconds:,.1f} rows/s"
    yield (
        f"{counted(stats['prompt_tokens'], 'prompt token')} and {counted(tokens, 'output token')} "
        f"in {format_duration(seconds)}, {rate}"
    )


def _perplexity(stats: Mapping[str, float]) -> Iterator[str]:
    """Yield the figures of `--text`. They are taken over all tokens, and are not means over the rows."""
    tokens, loss = stats["output_tokens"], -stats["logprob"]
    per_byte = f", {loss / np.log(2) / stats['bytes']:.4f} bits per byte" if stats["bytes"] else ""
    yield f"perplexity {np.exp(loss / tokens):.4f}{per_byte}"


def gaps(output: Output) -> Iterator[str]:
    """Yield a line for the missing rows, if there are any, and one for each file that cannot be used."""
    if output.manifest_error:
        yield f"{output.manifest_error}, so only the shards are read, and the job may have had more rows"
    if output.missing > 0:
        yield f"{counted(output.missing, 'row is', 'rows are')} missing: {_missing_spans(output)}"
    if isinstance(output.folder, Path) and updates.folders(output.folder):
        yield "an --update of this job is unfinished, and these are the results from before it"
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
    inputs = shown_columns(output.manifest)
    tables = output.in_order()
    while rows > 0 and (table := next(tables, None)) is not None:
        for offset in range(min(rows, len(table))):
            yield ""
            row = {name: _as_python(table[name][offset]) for name in names}
            yield from _format_row(row, inputs, result_names(table.schema))
        rows -= len(table)


def shown_columns(manifest: Manifest) -> list[str]:
    """Return a few of the input's columns. Those of the prompt go first, so the limit cannot hide them."""
    settings, template = manifest.settings, str(manifest.settings.get("template"))

    def is_in_prompt(name: str) -> bool:
        return name in (settings.get("column"), settings.get("text")) or f"{{{name}}}" in template

    return sorted(input_names(manifest.schema), key=is_in_prompt, reverse=True)[:_MAX_COLUMNS]


def _as_python(scalar: Any) -> Any:
    """Return an Arrow scalar as a Python value. Some cannot be converted, such as a date out of range."""
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        return "(unreadable)"


def _format_row(row: Mapping[str, Any], inputs: list[str], own: list[str]) -> Iterator[str]:
    yield f"row {row['row_index']}"
    for name in inputs:
        yield from text_lines(f"  {name}: ", row[name] if isinstance(row[name], str) else to_json(row[name]))
    yield from result_lines({name: row[name] for name in own})
