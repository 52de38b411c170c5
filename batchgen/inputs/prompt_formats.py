"""Finds the prompt in a row, using a column, a template, or a common format such as Alpaca or ShareGPT."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from batchgen.core.chats import is_chat, read_messages, with_system
from batchgen.core.errors import Refused, RowError
from batchgen.core.options import JobOptions, Options
from batchgen.core.records import Row
from batchgen.inputs import batch_files, column_names, prompt_notices
from batchgen.inputs.batch import RowBatch
from batchgen.inputs.column_types import is_json, is_list, is_text
from batchgen.inputs.image_columns import ImageColumns, may_hold_parts, may_hold_paths
from batchgen.inputs.template import MessagesTemplate, Reference, Template
from batchgen.outputs.columns import result_schema
from batchgen.outputs.parsed import parsed_field

Values = Mapping[str, Any]
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")
_TOOLS_AS_TEXT = re.compile(r"\s*(\[\s*[{\]]|\[\s*\"\{|\{|$)")
# With one of these template variables, the user has said what should follow a chat's final answer.
_SAY_WHAT_FOLLOWS = ("continue_final_message", "add_generation_prompt")


class PromptFormat:
    """Turns the rows of one job's input into prompts.

    The format is chosen once, from the options and the input's schema. `kind` is "column", "template",
    "turns", "text", "alpaca" or a key of `batch_files.PROVIDERS`, and `description` says the same in words.
    """

    def __init__(
        self, schema: pa.Schema, all_options: Options, notify: Callable[[str], None], legacy: bool = False
    ) -> None:
        options, prompting = all_options.job, all_options.prompting
        self._schema, self._options, self._notify = schema, all_options, notify
        self.provider: batch_files.Provider | None = None  # set if the input is a batch file
        self._named: dict[str, str] = {}  # maps a standard column name to the input's spelling of it
        self._notified: set[str] = set()
        self._templates: list[Template | MessagesTemplate] = []
        self._keeps_answers = any(prompting.chat_option.get(name) for name in _SAY_WHAT_FOLLOWS)
        self.columns: list[str] = []  # the input columns that are needed to build a prompt
        self.column: str | None = None  # --column, given or detected
        self._scored: Reference | None = None
        if options.continuation is not None:
            self._scored = Reference.parse(options.continuation, schema, "--continuation")
        if options.text is not None:
            self._scored = Reference.parse(options.text, schema, "--text")
        self.images = ImageColumns(options.image, schema)
        self._holds_chats = False
        self.kind, self.description = self._choose(options)
        self.may_have_image_parts = self._may_have_image_parts()
        self.may_have_image_paths = any(may_hold_paths(schema.field(name)) for name in self.images.columns)
        self.columns += self.images.columns
        if self._scored:
            if self.provider:
                raise Refused(f"--continuation cannot be used with {self.provider.name} batch requests")
            self.columns.append(self._scored.column)
        self._options_column = None
        if options.row_options is not None:
            if self.provider:
                raise Refused(
                    f"--row-options cannot be used with {self.provider.name} requests, which have their own"
                )
            self._options_column = column_names.require(options.row_options, schema.names, "--row-options")
            self.columns.append(self._options_column)
        self._prefill = None
        if prompting.prefill is not None:
            self._prefill = Template(prompting.prefill, schema, "--prefill")
            self._use_template(self._prefill)
        self.tools_column = None
        # A job that 0.1.0 began goes on without its column of tools, so that all its rows are alike.
        if not (self.provider or legacy) and prompting.chat is not False:
            self.tools_column = self._find_tools()
            self.columns += filter(None, [self.tools_column])
        if options.parse and (self.provider or self._rows_may_set("json_schema")):
            raise Refused("--parse needs one schema for the whole job, and here a row may bring its own")
        if prompting.forces_call and not (self._may_have_tools() or "tools" in prompting.chat_option):
            raise Refused("--tool-choice needs tools: pass --tools, or give the input a column 'tools'")
        for notice in prompt_notices.find(schema, all_options, self.columns, self._templates):
            self.notify(notice)

    def notify(self, notice: str) -> None:
        """Tell the user something about the job's prompts, unless it was already said."""
        if notice not in self._notified:
            self._notified.add(notice)
            self._notify(notice)

    def result_schema(self, decoding: Mapping[str, Any], thinks: bool) -> pa.Schema:
        """Return the schema of the result columns.

        It is fixed before any row is read, so it includes every field that a row's own options could need.
        """
        by_row = self.provider is not None or self._options_column is not None
        features = {
            "beam": decoding.get("beam", 1) > 1 or by_row,
            "logprobs": decoding.get("logprobs") is not None or by_row,
            "turns": self.kind == "turns",
            "choices": bool(decoding.get("choice")) or self._rows_may_set("choice"),
            "reasoning": thinks and not self._scored,
            "scores": self._scored is not None,
            "tools": self._may_have_tools() and not self._scored,
            "text": self.kind == "text",
        }
        parsed = parsed_field(decoding["json_schema"]) if self._options.job.parse else None
        return result_schema([name for name, is_on in features.items() if is_on], parsed)

    def _rows_may_set(self, option: str) -> bool:
        if self._options_column is None:
            return False
        kind = self._schema.field(self._options_column).type
        return not pa.types.is_struct(kind) or kind.get_field_index(option) >= 0

    def _may_have_image_parts(self) -> bool:
        if self.kind == "template":
            return any(isinstance(each, MessagesTemplate) and each.images for each in self._templates)
        if self.kind in ("turns", "alpaca", "text"):
            return False
        field = self._body if self.provider else self._schema.field(self._reference.column)
        return may_hold_parts(field) or (is_text(field.type) and bool(self.provider or self._holds_chats))

    def _may_have_tools(self) -> bool:
        in_requests = self.provider is not None and batch_files.may_have_tools(self._body)
        return bool(
            self._options.prompting.tools or self.tools_column or in_requests or self._rows_may_set("tools")
        )

    def _choose(self, options: JobOptions) -> tuple[str, str]:
        """Set up the function that builds a row's prompt, and return the format's kind and description."""
        self._prompt: Callable[[Values], Any]
        if options.text is not None:
            return "text", f"the whole texts in column {str(self._scored)!r}"
        if options.template is not None:
            given, schema = options.template, self._schema
            template = Template(given, schema) if isinstance(given, str) else MessagesTemplate(given, schema)
            self._use_template(template)
            for name in self.images.columns:
                if isinstance(given, str) and name in self.columns and not is_text(schema.field(name).type):
                    raise Refused(
                        f"--image puts {name!r} before the text, so leave {{{name}}} out of --template"
                    )
            if not self.columns and not self.images.columns:
                listed = column_names.listed(schema.names)
                raise Refused(f"--template names no column in braces, as in {{name}}; there are {listed}")
            self._prompt = template.fill
            return "template", "the template"
        if options.turns is not None:
            self._reference = Reference.parse(options.turns, self._schema, "--turns")
            self._prompt, self.columns = self._turns, [self._reference.column]
            return "turns", f"the turns in column {str(self._reference)!r}"
        if options.column is None and (detected := batch_files.detect(self._schema)):
            kind, self._body = detected
            self.provider = batch_files.PROVIDERS[kind]
            self._use(*self.provider.other_columns)
            self.columns.append(self._body.name)
            return (
                kind,
                f"{self.provider.name} batch requests, each with its own options (but not its own model)",
            )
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
        """Return the input's column of a standard name. The column that is scored is never detected."""
        found = column_names.match(name, self._schema.names)
        return None if self._scored and found == self._scored.column else found

    def _use_template(self, template: Template | MessagesTemplate) -> None:
        self._templates.append(template)
        self.columns += [each.column for each in template.references]

    def _find_tools(self) -> str | None:
        """Return the column `tools`, if it is not used otherwise and its type can hold definitions."""
        if (name := self._has("tools")) is None or name in self.columns:
            return None
        kind = self._schema.field(name).type
        return name if is_list(kind) or is_text(kind) or isinstance(kind, pa.JsonType) else None

    def _use(self, *wanted: str) -> None:
        self._named = {name: found for name in wanted if (found := self._has(name))}
        self.columns += self._named.values()

    def _detect(self) -> str | None:
        """Return the column of prompts, or None if the input is in Alpaca's format."""
        if prompt := self._has("prompt"):
            return prompt
        usual = {name: found for name in column_names.PROMPT_COLUMNS if (found := self._has(name))}
        if "instruction" in usual and self._has("input") and self._has("output"):
            usual.pop("text", None)  # Alpaca's `text` is the other three joined, answer and all
        if len(usual) == 1:
            return None if "instruction" in usual else next(iter(usual.values()))
        if self.images.columns and set(self._schema.names) <= set(self.images.columns):
            raise Refused("there are only images, so pass --template with the text to send with each")
        if len(self._schema) == 1 and self._scored:
            raise Refused(
                f"the only column, {self._scored.column!r}, is the continuation, so there is no prompt: "
                "add a column of prompts"
            )
        # A sentence in place of a name is more likely the first row of a file with no header.
        if len(self._schema) == 1 and self._schema.names[0].isidentifier():
            return str(self._schema.names[0])
        others = [each for each in self._schema if not self._scored or each.name != self._scored.column]
        others = [each for each in others if each.name not in self.images.columns]
        possible = [each for each in others if is_text(each.type) or is_list(each.type) or is_json(each)]
        candidates = column_names.listed(list(usual.values()) or [each.name for each in possible or others])
        raise Refused(
            f"cannot tell which column has the prompts: pass --template, or --column with one of {candidates}"
        )

    def rows(self, start: int, chunk: RowBatch, offsets: Sequence[int]) -> Iterator[Row]:
        """Yield a `Row` for each of `offsets` in a batch whose first row has the index `start`."""
        columns = {name: chunk.prompt_values(name) for name in self.columns}
        for offset in offsets:
            index = start + offset
            if offset in chunk.errors:
                yield Row(index, error=chunk.errors[offset])
                continue
            values = {name: column[offset] for name, column in columns.items()}
            try:
                row = self._row(index, values, chunk.folder)
                if self.images.columns:
                    row = self._with_images(row, values)
            except RowError as error:
                row = Row(index, error=error)
            except RecursionError:  # the readers do not limit the depth of JSON text inside a cell
                row = Row(index, error=RowError("malformed", "the row is nested too deeply"))
            yield row

    def _with_images(self, row: Row, values: Values) -> Row:
        if not (images := self.images.values(values)):
            self.notify(
                "some rows have no image in the columns of --image, so the model gets only their text"
            )
        return replace(row, images=images)

    def _row(self, index: int, values: Values, folder: str | None) -> Row:
        if self._scored and self.kind == "text":
            if (text := self._scored.value(values)) is None:
                raise RowError("empty", f"the text in {str(self._scored)!r} is null")
            return Row(index, continuations=text, is_document=True)
        prefill = self._prefill.fill(values) if self._prefill else None
        if self.provider:
            return Row(index, *self._request(self.provider, values), prefill=prefill, folder=folder)
        prompt, tools = self._prompt(values), self._tools(values)
        if self._scored:
            if (continuations := self._scored.value(values)) is None:
                raise RowError("empty", f"the continuation in {str(self._scored)!r} is null")
            return Row(
                index, prompt, continuations=continuations, tools=tools, prefill=prefill, folder=folder
            )
        options = (values[self._options_column] or None) if self._options_column else None
        return Row(index, prompt, options, self.kind == "turns", tools=tools, prefill=prefill, folder=folder)

    def _request(self, provider: batch_files.Provider, values: Values) -> tuple[Any, dict[str, Any]]:
        """Return the prompt and the options of a line of a batch file."""
        prompt, options = provider.read(_from_cell(values[self._body.name]), self._by_usual_name(values))
        for notice in prompt_notices.for_request({**self._options.decoding, **options}):
            self.notify(notice)
        return prompt, options

    def _tools(self, values: Values) -> Any:
        """Return the row's tools. A column may have this name and hold words, such as "hammer, saw"."""
        tools = values[self.tools_column] if self.tools_column else None
        first = tools[0] if isinstance(tools, list) and tools else tools
        if first and not (isinstance(first, dict) or _TOOLS_AS_TEXT.match(str(first))):
            self.notify(f"column {self.tools_column!r} is not used where it is not a JSON list of tools")
            return None
        return tools

    def _by_usual_name(self, values: Values) -> dict[str, Any]:
        return {name: values[found] for name, found in self._named.items()}

    def _turns(self, values: Values) -> Any:
        return _from_cell(self._reference.value(values))

    def _value(self, values: Values) -> Any:
        prompt = self._reference.value(values)
        if self._holds_chats:
            prompt = _from_cell(prompt)
        elif isinstance(prompt, str) and _CHAT_AS_TEXT.match(prompt):
            self.notify(
                f"column {self.column!r} holds a chat written out as text, which is sent as one user's text; "
                "to read it as a chat, write it as JSON in a column named 'messages'"
            )
        if not is_chat(prompt):
            return prompt
        messages = read_messages(prompt)
        if len(messages) > 1 and messages[-1]["role"] == "assistant" and not self._keeps_answers:
            messages.pop()
            self.notify(
                "a chat that ends with the assistant's answer is answered anew, without it; "
                "to continue the answer, pass --chat-option continue_final_message=true"
            )
        return with_system(self._by_usual_name(values).get("system"), messages)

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
        return with_system(row.get("system"), messages)


def _from_cell(value: Any) -> Any:
    """Parse a list or an object from JSON text, which is the only way that a CSV cell can hold one."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except ValueError:
            raise RowError("malformed", f"{value!r:.60} is not valid JSON") from None
    return value
