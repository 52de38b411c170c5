"""`batchgen show --gold` compares a job's answers with a column of true ones."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from batchgen.core.display import shorten, text_lines
from batchgen.core.errors import Refused
from batchgen.core.plurals import counted
from batchgen.inputs import column_names
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.column_types import to_json
from batchgen.inputs.template import Reference
from batchgen.job.summary import shown_columns
from batchgen.outputs.columns import input_names, result_names
from batchgen.outputs.reader import Output

_MAX_COUNTED = 10_000  # distinct labels and answers; free text could have as many as there are rows
_MAX_LISTED = 30  # labels with their precision and recall
_MAX_CONFUSED = 10  # labels in the confusion table
_OTHER = "(other)"


class _Mistake(NamedTuple):
    confidence: float
    negated_index: int  # so that the first of equally confident rows wins
    gold: str
    answer: str
    inputs: dict[str, Any]


@dataclass
class _Tally:
    """The counts over a job. `pairs` is keyed by (true label, answer), each in the spelling first seen."""

    labels: Sequence[str]  # those of --choice
    pairs: Counter[tuple[str, str]] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    rows: int = 0
    correct: int = 0
    has_too_many_labels: bool = False
    mistakes: list[_Mistake] = field(default_factory=list)  # a heap of the most confident
    _spellings: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._spellings = {_folded(label): label for label in self.labels}

    def label(self, text: str) -> str:
        """Return the one spelling of all texts that differ only in case or surrounding space."""
        if text in self.labels:  # two labels may themselves differ only so
            return text
        if (key := _folded(text)) not in self._spellings and len(self._spellings) >= _MAX_COUNTED:
            self.has_too_many_labels = True
            return key
        return self._spellings.setdefault(key, text.strip())


def report(output: Output, column: str, mistakes: int) -> Iterator[str]:
    """Yield the accuracy, each label's precision and recall, a confusion table and the worst mistakes."""
    schema, settings = output.manifest.schema, output.manifest.settings
    if settings.get("text") or settings.get("continuation"):
        raise Refused("--gold compares answers, and this job scored given text")
    names = input_names(schema)
    renamed = column_names.match(f"input_{column}", names) if column in result_names(schema) else None
    if column_names.match(column, output.manifest.input_schema.names) and not (
        renamed or column_names.match(column, names)
    ):
        raise Refused(f"--gold: the job did not keep the column {column!r}; see --keep and --drop")
    gold = Reference.parse(renamed or column, pa.schema(map(schema.field, names)), "--gold")
    tally = _count(output, gold, mistakes)
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in tally.left_out.items())
    if not tally.rows:
        raise Refused(
            f"--gold: no row has both an answer and a value in {str(gold)!r} ({left_out or 'no rows'})"
        )
    truths = Counter[str]()
    for (truth, _), count in tally.pairs.items():
        truths[truth] += count
    unknown = [each for each in truths if each not in tally.labels] if tally.labels else []
    if unknown and len(unknown) == len(truths):
        raise Refused(
            f"--gold: {str(gold)!r} has the values {column_names.listed(unknown, 5)}, and none of them is "
            f"among the job's labels, {column_names.listed(tally.labels, 5)}"
        )
    yield (
        f"accuracy against {str(gold)!r}: {tally.correct / tally.rows:.1%}, {tally.correct:,} of "
        + counted(tally.rows, "row")
        + (f"; left out: {left_out}" if left_out else "")
    )
    if unknown:
        yield f"warning: no answer can match {column_names.listed(unknown, 5)}, which the job's labels lack"
    labels = list(dict.fromkeys([*tally.labels, *(label for label, _ in truths.most_common())]))
    if not tally.has_too_many_labels:
        yield from ("", *_precision_and_recall(tally.pairs, truths, labels))
        if len(labels) <= _MAX_CONFUSED:
            yield from ("", *_confusion(tally.pairs, labels))
    if tally.mistakes:
        yield from ("", "the most confident mistakes:")
    for each in sorted(tally.mistakes, reverse=True):
        answer, truth = shorten(each.answer, 80), shorten(each.gold, 80)
        yield f"row {-each.negated_index}: {answer!r} at {each.confidence:.1%}, and gold is {truth!r}"
        for name, value in each.inputs.items():
            yield from text_lines(f"  {name}: ", value if isinstance(value, str) else to_json(value))


def _count(output: Output, gold: Reference, most_mistakes: int) -> _Tally:
    tally = _Tally(output.manifest.settings.get("choice") or ())
    shown = [name for name in shown_columns(output.manifest) if name != gold.column]
    for table in output.in_order():
        for batch in table.to_batches():
            chunk = RowBatch(batch)
            columns = chunk.values(gold.column), batch["completion"].to_pylist(), _confidences(batch)
            for offset, (value, answer, confidence) in enumerate(zip(*columns, strict=True)):
                truth = _as_text(gold.value({gold.column: value}))
                if answer is None or not truth.strip():
                    tally.left_out["failed" if answer is None else "without a gold value"] += 1
                    continue
                truth, answer = tally.label(truth), tally.label(answer)
                tally.rows, tally.correct = tally.rows + 1, tally.correct + (truth == answer)
                if not tally.has_too_many_labels:
                    tally.pairs[truth, answer] += 1
                if truth == answer or not most_mistakes:
                    continue
                if len(tally.mistakes) == most_mistakes:
                    if confidence <= tally.mistakes[0].confidence:
                        continue
                    heapq.heappop(tally.mistakes)
                row = RowBatch(batch.slice(offset, 1))
                inputs = {name: row.values(name)[0] for name in shown}
                index = row.values("row_index")[0]
                heapq.heappush(tally.mistakes, _Mistake(confidence, -index, truth, answer, inputs))
    return tally


def _confidences(batch: pa.RecordBatch) -> Iterator[float]:
    """Yield the probability of each row's answer: among its labels, or else among all texts."""
    has_choices = "choices" in result_names(batch.schema)
    choices = batch["choices"].to_pylist() if has_choices else [None] * len(batch)
    items, start = batch["completions"].flatten(), 0
    logprobs = items.field("logprob").to_pylist()
    has_turns = items.type.get_field_index("turn") >= 0
    turns = items.field("turn").to_pylist() if has_turns else [None] * len(items)
    for labels, length in zip(choices, batch["completions"].value_lengths().to_pylist(), strict=True):
        if labels:
            yield max(each["probability"] for each in labels)
        else:
            yield math.exp(logprobs[turns.index(turns[start + length - 1], start)]) if length else 0.0
        start += length


def _as_text(value: Any) -> str:
    """Return a gold value as a model would write it. A column of whole numbers with gaps may hold 1.0."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return value if isinstance(value, str) else to_json(value)


def _folded(text: str) -> str:
    return text.strip().casefold()


def _precision_and_recall(
    pairs: Counter[tuple[str, str]], truths: Counter[str], labels: list[str]
) -> Iterator[str]:
    answers = Counter[str]()
    for (_, answer), count in pairs.items():
        answers[answer] += count

    def share(part: int, whole: int) -> str:
        return f"{part / whole:.1%}" if whole else "-"

    rows = [["label", "precision", "recall", "F1", "rows"]]
    for label in labels[:_MAX_LISTED]:
        right, given, true = pairs[label, label], answers[label], truths[label]
        rows.append(
            [label, share(right, given), share(right, true), share(2 * right, given + true), f"{true:,}"]
        )
    yield from _aligned(rows)
    if len(labels) > _MAX_LISTED:
        yield f"and {len(labels) - _MAX_LISTED:,} more"


def _confusion(pairs: Counter[tuple[str, str]], labels: list[str]) -> Iterator[str]:
    others = Counter[str]()
    for (truth, answer), count in pairs.items():
        others[truth] += 0 if answer in labels else count
    rows = [["gold \\ answer", *labels, _OTHER]]
    rows += [
        [truth, *(f"{pairs[truth, each]:,}" for each in labels), f"{others[truth]:,}"] for truth in labels
    ]
    return _aligned(rows if others.total() else [row[:-1] for row in rows])


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    """Yield a table's lines, with the first column to the left and the others to the right."""
    rows = [[shorten(cell, 24) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])
