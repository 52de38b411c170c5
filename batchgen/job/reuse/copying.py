"""Finds the earlier results that hold for a job's missing rows, and writes them into the job.

A result that holds whole is joined to the row's new input columns and published in a shard. One that holds in
part is saved as a partial row, and the engine goes on from it as it does after an interruption.
"""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.core.plurals import counted
from batchgen.core.records import Logprobs, PartialCompletion, main_completion
from batchgen.job import row_identity, writer
from batchgen.job.definition import Job
from batchgen.job.reader import InputCursor
from batchgen.job.reuse import limits
from batchgen.job.reuse.buckets import Buckets
from batchgen.job.reuse.limits import Completions, Kind, Limits
from batchgen.job.reuse.matching import Matching
from batchgen.job.reuse.sources import EarlierJob
from batchgen.outputs import partial_rows, shards
from batchgen.outputs.arrow_compat import bytes_of
from batchgen.outputs.columns import input_names, result_names
from batchgen.outputs.manifest import Manifest
from batchgen.outputs.parsed import PARSED, completions_of, parsed_array
from batchgen.outputs.partial_rows import PartialRow
from batchgen.outputs.provenance import PROVENANCE
from batchgen.outputs.reader import Output
from batchgen.outputs.shard_index import ShardIndex
from batchgen.outputs.store import Store

_BUCKET_BYTES = 32 << 20


class Reuse:
    """The earlier results for some rows of a job. They wait in temporary files in `folder` for `publish`.

    Without a folder, they are only counted.
    """

    def __init__(self, job: Job, manifest: Manifest, folder: Path | None) -> None:
        self._job, self._manifest, self._folder = job, manifest, folder
        self._result_fields = list(manifest.schema)[len(input_names(manifest.schema)) :]
        self._buckets: list[Buckets] = []  # the whole results, and the partial ones
        self.is_kept = np.zeros(job.rows, bool)
        self.continued = 0  # the rows that have some of their tokens
        self.earlier_errors = 0  # the failed rows of the sources

    @property
    def kept(self) -> int:
        return int(np.count_nonzero(self.is_kept))

    def left(self, span: range, own: Output | None) -> Iterator[np.ndarray]:
        """Yield the rows of `span` that the engine has yet to answer, given the job's `own` shards."""
        index = own.shard_index if own else ShardIndex(Path(), self._manifest)
        yield from filter(len, (rows[~self.is_kept[rows]] for rows in index.missing(span)))
        if self._job.options.job.retry_errors:
            yield from index.failed(span)

    def describe(self, left: int) -> str:
        """Return a line for the user, given the number of rows that are not kept whole."""
        going_on = f", {self.continued:,} of them going on from earlier tokens" if self.continued else ""
        return f"{counted(self.kept, 'row')} to keep, and {left:,} to generate{going_on}"

    def find(
        self, sources: list[EarlierJob], span: range, own: Output | None, notify: Callable[[str], None]
    ) -> None:
        """Look for the rows of `span` in the sources, apart from those that the job's `own` shards hold."""
        self.earlier_errors = int(sum(each.output.shard_index.stats()["errors"] for each in sources))
        old = [(source, shard) for source in sources for shard in source.shards]
        if not old:
            return
        if self._folder:
            range_rows, rows = self._manifest.range_rows, max(1, int(_BUCKET_BYTES / _row_bytes(sources)))
            self._buckets = [Buckets(self._folder, range_rows, rows) for _ in range(2)]
        try:
            with closing(Matching()) as matching:
                for number, (source, shard) in enumerate(old):
                    table, stored = source.output.load_with_provenance(shard)
                    if stored is None and source.lacks_prompts:
                        notify(
                            f"rows of {source.output.folder} cannot be kept, because their prompts are in "
                            "neither that output nor an unchanged input"
                        )
                    provenance, tokens = source.provenance(shard, table, stored), _tokens_of_rows(table)
                    matching.add_old(number, provenance, tokens, source.has_same_samples)
                for shard in own.shard_index.shards.values() if own else ():
                    if own and (stored := own.load_with_provenance(shard)[1]) is not None:
                        matching.add_taken(stored)
                matching.add_new(self._new_rows(own))
                for number, pairs in matching.pairs(span, samples_may_move=self._job.key_column is None):
                    self._take(*old[number], pairs)
        except sqlite3.OperationalError as error:
            raise Refused(f"cannot compare the rows ({error}); TMPDIR chooses another folder") from error

    def _new_rows(self, own: Output | None) -> Iterator[tuple[int, row_identity.RowIdentity, bool, int]]:
        """Yield the rows that have no result. Those of other parts or beyond --limit claim theirs too."""
        job, usual = self._job, limits.classify(None, self._manifest)
        for start, chunk in job.source.chunks(job.prompt_columns, 0, job.source.rows):
            offsets = np.arange(len(chunk))
            if own:
                offsets = offsets[~own.shard_index.are_done(start + offsets)]
            for row in job.rows_of(start, chunk, offsets.tolist()):
                is_sampled, kind = usual if row.options is None else limits.classify(row, self._manifest)
                own_identity = row_identity.identify(row, job.options)
                yield row.index, own_identity, int(is_sampled), int(kind)  # type: ignore[misc]

    def _take(self, source: EarlierJob, shard: shards.Shard, pairs: np.ndarray) -> None:
        """Set aside what holds of one shard's results for the rows that are paired with them."""
        table, stored = source.output.load_with_provenance(shard)
        provenance = source.provenance(shard, table, stored)[pairs["place"]]
        names = [each.name for each in self._result_fields if each.name in result_names(table.schema)]
        table = table.select(names).take(pairs["place"]).combine_chunks()
        was, now = _limits(provenance, source.output.manifest), _limits(pairs, self._manifest)
        completions = table["completions"].chunk(0)
        counts = completions.value_lengths().to_numpy()
        starts, items = np.cumsum(counts) - counts, completions.flatten()
        is_whole, holds = np.ones(len(pairs), bool), np.ones(len(items), bool)
        partial = []
        changed = np.flatnonzero((was != now).any(axis=1)).tolist()
        for at, old in zip(changed, _completions_of(table, changed, starts, counts), strict=True):
            before, after = Limits(*was[at].tolist()), Limits(*now[at].tolist())
            settings = {**self._manifest.settings, "truncate": source.output.manifest.settings["truncate"]}
            places, is_whole[at] = limits.what_holds(old, before, after, Kind(pairs["kind"][at]), settings)
            holds[starts[at] : starts[at] + counts[at]] = False
            if is_whole[at]:
                holds[starts[at] + places] = True
                continue
            self.continued += bool(places)
            row, key = int(pairs["row"][at]), int(provenance["key"][at])
            if self._buckets and (places or key != row):
                samples = len(old.lengths) // old.turns
                found = (_partial(items[starts[at] + place], *divmod(place, samples)) for place in places)
                partial.append(PartialRow(row, key, tuple(found)))
        self.is_kept[pairs["row"][is_whole]] = True
        if self._buckets:
            provenance["max_tokens"], provenance["n"] = pairs["max_tokens"], pairs["n"]
            offsets = np.append(0, np.cumsum(holds))[np.append(starts, len(items))].astype(np.int32)
            columns = {
                "row_index": pairs["row"],
                "completions": self._conformed(offsets, items.filter(holds)),
                "provenance": pa.array(provenance.view(f"V{PROVENANCE.itemsize}").tolist(), pa.binary()),
            }
            for each in self._result_fields:
                if each.name == PARSED and PARSED not in names:
                    answers = map(main_completion, completions_of(completions))
                    columns[PARSED] = parsed_array(answers, each)
                elif each.name not in columns:
                    columns[each.name] = (
                        table[each.name] if each.name in names else pa.nulls(len(table), each.type)
                    )
            self._buckets[0].add(pa.table(columns).filter(is_whole))
            self._buckets[1].add(partial_rows.table_of(partial))

    def _conformed(self, offsets: np.ndarray, items: pa.StructArray) -> pa.Array:
        """Return lists of completions with the new job's fields. Those that the old job lacked are null."""
        kind = self._manifest.schema.field("completions").type
        arrays = [
            items.field(each.name).cast(each.type)
            if items.type.get_field_index(each.name) >= 0
            else pa.nulls(len(items), each.type)
            for each in kind.value_type
        ]
        return pa.ListArray.from_arrays(
            offsets, pa.StructArray.from_arrays(arrays, fields=list(kind.value_type)), kind
        )

    def publish(self, store: Store, stop: threading.Event) -> None:
        """Write the results that `find` has set aside into the job's folder."""
        if not self._buckets:
            return
        whole, partial = self._buckets
        saved = partial_rows.PartialRows(store.folder, store.manifest.created)
        for table in partial:
            rows = table["row_index"].to_numpy()
            if len(table := table.filter(~np.isin(rows, list(saved.find(np.unique(rows)))))):
                partial_rows.save(store.folder, store.scratch, store.manifest.created, table)
        # A batch with no columns would have no rows either.
        cursor = InputCursor(self._job, self._job.kept or self._job.prompt_columns)
        for table in whole:
            if stop.is_set():
                break
            parts, size = [], 0
            for _, chunk, offsets in cursor.batches(table["row_index"].to_numpy()):
                parts.append(chunk.batch.select(self._job.kept).take(offsets))
                size += bytes_of(parts[-1])
                count = sum(map(len, parts))
                if size >= writer.FLUSH_BYTES or count == len(table):
                    self._publish_shard(store, parts, table[:count])
                    table, parts, size = table[count:], [], 0
        store.save()

    def _publish_shard(self, store: Store, inputs: list[pa.RecordBatch], results: pa.Table) -> None:
        columns = pa.Table.from_batches(inputs).combine_chunks().columns
        columns += [results[each.name] for each in self._result_fields]
        provenance = np.frombuffer(b"".join(results["provenance"].to_pylist()), PROVENANCE)
        table = pa.Table.from_arrays(columns, schema=store.manifest.schema)
        store.shard_index.publish(table, {}, provenance, is_reused=True)

    def close(self) -> None:
        with ExitStack() as stack:
            for each in self._buckets:
                stack.callback(each.close)


def _row_bytes(sources: list[EarlierJob]) -> float:
    """Return roughly how many bytes a result takes, in the source with the largest."""
    sizes = []
    for each in sources:
        stats, top = each.output.shard_index.stats(), each.output.manifest.settings.get("logprobs") or 0
        sizes.append(128 + 16 * (1 + top) * stats["output_tokens"] / max(stats["rows"], 1))
    return max(sizes)


def _limits(rows: np.ndarray, manifest: Manifest) -> np.ndarray:
    """Return each row's `Limits`, [rows, 2]: its own, or else its job's."""
    of_job = (min(manifest.settings[name], 2**31) for name in Limits._fields)
    own = (rows[name].astype(np.int64) for name in Limits._fields)
    return np.stack([np.where(each, each, other) for each, other in zip(own, of_job, strict=True)], 1)


def _tokens_of_rows(table: pa.Table) -> np.ndarray:
    completions = table["completions"].combine_chunks()
    lengths = completions.flatten().field("token_ids").value_lengths().to_numpy()
    return np.diff(
        np.append(0, lengths.cumsum())[np.append(0, completions.value_lengths().to_numpy().cumsum())]
    )


def _completions_of(
    table: pa.Table, rows: list[int], starts: np.ndarray, counts: np.ndarray
) -> Iterator[Completions]:
    """Yield what `limits` needs of some rows. Row i has `counts[i]` completions, from `starts[i]` on."""
    if not rows:
        return
    items, prompt_tokens = table["completions"].chunk(0).flatten(), table["prompt_tokens"].to_pylist()
    lengths = items.field("token_ids").value_lengths().to_pylist()
    are_cut_off = [reason == "length" for reason in items.field("finish_reason").to_pylist()]
    turns = items.field("turn").to_pylist() if items.type.get_field_index("turn") >= 0 else [0] * len(items)
    for at in rows:
        own = slice(int(starts[at]), int(starts[at] + counts[at]))
        yield Completions(lengths[own], are_cut_off[own], 1 + (turns[own.stop - 1] or 0), prompt_tokens[at])


def _partial(completion: Any, turn: int, sample: int) -> PartialCompletion:
    """Return a completion of a shard, which is an Arrow scalar, as tokens to go on from."""
    tokens, details = completion["token_ids"].values.to_numpy(), None
    if "token_logprobs" in completion and completion["token_logprobs"].is_valid:
        top = completion["top_logprobs"].values.flatten()
        shape = len(tokens), len(top) // len(tokens)
        arrays = (top.field(name).to_numpy().reshape(shape) for name in ("token_id", "logprob"))
        details = Logprobs(completion["token_logprobs"].values.to_numpy(), *arrays)
    has_stopped = completion["finish_reason"].as_py() == "stop"
    return PartialCompletion(
        turn, sample, tokens, completion["logprob"].as_py(), has_stopped, details, len(tokens)
    )
