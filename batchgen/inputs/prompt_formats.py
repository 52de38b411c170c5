"""Finds the prompt in a row, using a column, a template, or a common format such as Alpaca or ShareGPT."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from batchgen.core.errors import Refused, RowError
from batchgen.core.options import JobOptions
from batchgen.core.records import Row
from batchgen.inputs import column_names, openai_batch
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.column_types import is_json, is_list, is_text
from batchgen.inputs.template import Reference, Template
from batchgen.outputs.columns import result_schema

Values = Mapping[str, Any]
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}


class PromptFormat:
    """Turns the rows of one job's input into prompts.

    The format is chosen once, from the options and the input's schema. `kind` is "column", "template",
    "turns", "alpaca" or "openai", and `description` says the same in words for the user.
    """

    def __init__(self, schema: pa.Schema, options: JobOptions, notify: Callable[[str], None]) -> None:
        self._schema, self._notify = schema, notify
        self._named: dict[str, str] = {}  # maps a standard column name to the input's spelling of it
        self._answer_dropped = False
        self.columns: list[str] = []  # the input columns that are needed to build a prompt
        self.column: str | None = None  # --column, given or detected
        self._scored: Reference | None = None
        if options.continuation is not None:
            self._scored = Reference.parse(options.continuation, schema, "--continuation")
        self.kind, self.description = self._choose(options)
        if self._scored:
            if self.kind == "openai":
                raise Refused("--continuation cannot be used with an OpenAI batch file")
            self.columns.append(self._scored.column)
        self._options_column = None
        if options.row_options is not None:
            if self.kind == "openai":
                raise Refused(
                    "--row-options cannot be used with an OpenAI batch file, whose lines have their own"
                )
            self._options_column = column_names.require(options.row_options, schema.names, "--row-options")
            self.columns.append(self._options_column)

    def result_schema(self, decoding: Mapping[str, Any], thinks: bool) -> pa.Schema:
        """Return the schema of the result columns.

        It is fixed before any row is read, so it includes every field that a row's own options could need.
        """
        by_row = self.kind == "openai" or self._options_column is not None
        features = {
            "beam": decoding.get("beam", 1) > 1 or by_row,
            "logprobs": decoding.get("logprobs") is not None or by_row,
            "turns": self.kind == "turns",
            "choices": bool(decoding.get("choice")) or self._rows_may_choose(),
            "reasoning": thinks and not self._scored,
            "scores": self._scored is not None,
        }
        return result_schema([name for name, is_on in features.items() if is_on])

    def _rows_may_choose(self) -> bool:
        if self._options_column is None:
            return False
        kind = self._schema.field(self._options_column).type
        return not pa.types.is_struct(kind) or kind.get_field_index("choice") >= 0

    def _choose(self, options: JobOptions) -> tuple[str, str]:
        """Set up the function that builds a row's prompt, and return the format's kind and description."""
        self._prompt: Callable[[Values], Any]
        if options.template is not None:
            template = Template(options.template, self._schema)
            self._prompt, self.columns = template.fill, list(template.columns)
            return "template", "the template"
        if options.turns is not None:
            self._reference = Reference.parse(options.turns, self._schema, "--turns")
            self._prompt, self.columns = self._turns, [self._reference.column]
            return "turns", f"the turns in column {str(self._reference)!r}"
        if options.column is None and all(self._has(name) for name in openai_batch.COLUMNS):
            self._use(*openai_batch.COLUMNS, "method")
            return "openai", "OpenAI batch requests, each with its own options (but not its own model)"
        column = options.column or self._detect()
        if column is None:
            self._use("instruction", "input", "system", "history")
            self._prompt = self._alpaca
            return "alpaca", f"the Alpaca columns {column_names.listed(self.columns)}"
        self._reference = Reference.parse(column, self._schema, "--column")
        self._prompt, self.column, self.columns = self._value, str(self._reference), [self._reference.column]
        self._holds_chats = column_names.folded(self.column) in ("messages", "conversations")
        if column_names.folded(self.column) == "conversations":
            self._use("system")
        return "column", f"column {self.column!r}"

    def _has(self, name: str) -> str | None:
        return column_names.match(name, self._schema.names)

    def _use(self, *wanted: str) -> None:
        self._named = {name: found for name in wanted if (found := self._has(name))}
        self.columns += self._named.values()

    def _detect(self) -> str | None:
        """Return the column of prompts, or None if the input is in Alpaca's format."""
        if prompt := self._has("prompt"):
            return prompt
        usual = {name: found for name in column_names.PROMPT_COLUMNS if (found := self._has(name))}
        if self._scored:
            usual = {name: found for name, found in usual.items() if found != self._scored.column}
        if "instruction" in usual and self._has("input") and self._has("output"):
            usual.pop("text", None)  # Alpaca's `text` is the other three joined, answer and all
        if len(usual) == 1:
            return None if "instruction" in usual else next(iter(usual.values()))
        # A sentence in place of a name is more likely the first row of a file with no header.
        if len(self._schema) == 1 and self._schema.names[0].isidentifier():
            return str(self._schema.names[0])
        possible = [
            each.name for each in self._schema if is_text(each.type) or is_list(each.type) or is_json(each)
        ]
        candidates = column_names.listed(list(usual.values()) or possible or self._schema.names)
        raise Refused(
            f"cannot tell which column has the prompts: pass --template, or --column with one of {candidates}"
        )

    def rows(self, start: int, chunk: RowBatch, offsets: Sequence[int]) -> Iterator[Row]:
        """Yield a `Row` for each of `offsets` in a batch whose first row has the index `start`."""
        columns = {name: chunk.values(name) for name in self.columns}
        for offset in offsets:
            index = start + offset
            if offset in chunk.errors:
                yield Row(index, error=chunk.errors[offset])
                continue
            values = {name: column[offset] for name, column in columns.items()}
            try:
                row = self._row(index, values)
            except RowError as error:
                row = Row(index, error=error)
            except RecursionError:  # the readers do not limit the depth of JSON text inside a cell
                row = Row(index, error=RowError("malformed", "the row is nested too deeply"))
            yield row

    def _row(self, index: int, values: Values) -> Row:
        if self.kind == "openai":
            line = self._by_usual_name(values)
            return Row(index, *openai_batch.request({**line, "body": _from_cell(line["body"])}))
        if self._scored:
            if (continuations := self._scored.value(values)) is None:
                raise RowError("empty", f"the continuation in {str(self._scored)!r} is null")
            return Row(index, self._prompt(values), continuations=continuations)
        options = (values[self._options_column] or None) if self._options_column else None
        return Row(index, self._prompt(values), options, self.kind == "turns")

    def _by_usual_name(self, values: Values) -> dict[str, Any]:
        return {name: values[found] for name, found in self._named.items()}

    def _turns(self, values: Values) -> Any:
        return _from_cell(self._reference.value(values))

    def _value(self, values: Values) -> Any:
        prompt = self._reference.value(values)
        if self._holds_chats:
            prompt = _from_cell(prompt)
        if not (isinstance(prompt, list) and prompt and all(isinstance(each, dict) for each in prompt)):
            return prompt
        messages = [_message(each) for each in prompt]
        if len(messages) > 1 and messages[-1].get("role") == "assistant":
            messages.pop()
            if not self._answer_dropped:
                self._answer_dropped = True
                self._notify("a chat that ends with the assistant's answer is answered anew, without it")
        return _with_system(self._by_usual_name(values).get("system"), messages)

    def _alpaca(self, values: Values) -> Any:
        row = self._by_usual_name(values)
        parts = [row["instruction"], row.get("input")]
        if not parts[0] or not isinstance(parts[0], str):
            return parts[0]
        text = "\n".join(str(part) for part in parts if part not in (None, ""))
        history = _from_cell(row.get("history")) or []
        if not history and not row.get("system"):
            return text
        if not isinstance(history, list) or not all(
            isinstance(pair, list) and len(pair) == 2 for pair in history
        ):
            raise RowError("malformed", "'history' must be a list of [question, answer] pairs")
        turns = [*(turn for pair in history for turn in pair), text]
        messages = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
        return _with_system(row.get("system"), messages)


def _from_cell(value: Any) -> Any:
    """Parse a list or an object from JSON text, which is the only way that a CSV cell can hold one."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except ValueError:
            raise RowError("malformed", f"{value!r:.60} is not valid JSON") from None
    return value


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """Return a chat message without null fields, converting it from ShareGPT's format if needed."""
    message = {key: value for key, value in given.items() if value is not None}
    if "role" in message or not isinstance(speaker := message.get("from"), str):
        return message
    role = _ROLES.get(speaker.lower(), speaker.lower())
    if role not in ("system", "user", "assistant"):
        raise RowError("unsupported", f"a turn from {speaker!r:.40} is not supported")
    return {"role": role, "content": message.get("value")}


def _with_system(system: Any, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not system or messages[0].get("role") == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]
