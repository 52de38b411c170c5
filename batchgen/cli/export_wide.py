"""`batchgen export --as wide` gives a column for each label's probability and each field of `parsed`."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.core.records import main_completion
from batchgen.outputs.columns import empty_batch, input_names, output_schema, result_names
from batchgen.outputs.parsed import PARSED, completions_of, parsed_array, parsed_field
from batchgen.outputs.reader import Output

_NESTED = ("completions", "choices", PARSED)
Column = tuple[pa.Field, pa.Array]


class WideExport:
    """The rows of a job, without the columns that are lists or structs of results."""

    def __init__(self, output: Output) -> None:
        self._output, settings = output, output.manifest.settings
        self._own = result_names(output.manifest.schema)
        self._labels = self._find_labels() if "choices" in self._own else []
        # A job that ran without --parse need not run again.
        has_one_schema = settings.get("json_schema") and not settings.get("row_options")
        self._parsed = parsed_field(settings["json_schema"]) if has_one_schema else None
        if not (self._labels or self._parsed or {PARSED, "logprob"} & {*self._own}):
            raise Refused("--as wide is for a job with --choice, --json-schema or --text; see --flat")
        self.schema = self._widened(empty_batch(output.manifest.schema)).schema

    def batches(self) -> Iterator[pa.RecordBatch]:
        return (self._widened(batch) for table in self._output.in_order() for batch in table.to_batches())

    def _find_labels(self) -> list[str]:
        """Return the job's labels, and then any that rows brought."""
        settings = self._output.manifest.settings
        labels = dict.fromkeys(settings.get("choice") or ())
        if settings.get("row_options") or not labels:
            for table in self._output.in_order():
                found = table["choices"].combine_chunks().flatten().field("label")
                labels |= dict.fromkeys(found.unique().to_pylist())
        return list(labels)

    def _widened(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        inputs = batch.select(input_names(batch.schema))
        plain = [(batch.schema.field(name), batch[name]) for name in self._own if name not in _NESTED]
        added = list(_probabilities(batch["choices"], self._labels)) if self._labels else []
        if PARSED in self._own:
            added += _leaves(batch.schema.field(PARSED), batch[PARSED])
        elif self._parsed:
            answers = map(main_completion, completions_of(batch["completions"]))
            added += _leaves(self._parsed, parsed_array(answers, self._parsed))
        taken = {field.name for field, _ in plain}
        for index, (field, array) in enumerate(added):
            while field.name in taken:
                field = field.with_name(f"{PARSED}.{field.name}")
            taken.add(field.name)
            added[index] = field, array
        fields, arrays = zip(*plain[:-2], *added, *plain[-2:], strict=True)  # the error's two stay last
        schema = output_schema(list(inputs.schema), pa.schema(fields))
        return pa.RecordBatch.from_arrays([*inputs.columns, *arrays], schema=schema)


def _probabilities(choices: pa.ListArray, labels: list[str]) -> Iterator[Column]:
    """Yield a column for each label. It is null in a row that failed or had other labels."""
    items, places = choices.flatten(), {label: place for place, label in enumerate(labels)}
    rows = np.repeat(np.arange(len(choices)), choices.value_lengths().fill_null(0).to_numpy())
    values = np.full((len(labels), len(choices)), np.nan)
    values[[places[label] for label in items.field("label").to_pylist()], rows] = items.field("probability")
    for label, each in zip(labels, values, strict=True):
        yield pa.field(f"probability_{label}", pa.float64()), pa.array(each, from_pandas=True)


def _leaves(field: pa.Field, array: pa.Array, prefix: str = "") -> Iterator[Column]:
    """Yield the fields of a struct at any depth, with names such as `address.city`."""
    if not pa.types.is_struct(field.type):
        yield field, array
        return
    for child, values in zip(field.type, array.flatten(), strict=True):
        name = prefix + child.name
        yield from _leaves(child.with_name(name), values, f"{name}.")
