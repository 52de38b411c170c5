"""Implements `--template`, which replaces each `{column}` in a text with the row's value.

Nothing is evaluated, and braces that do not name a column are left alone, so JSON needs no escaping.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from batchgen.core.chats import Message, image_parts, texts_of, with_image_parts, with_texts
from batchgen.core.errors import Refused, RowError
from batchgen.inputs import column_names
from batchgen.inputs.column_types import is_json, is_list, json_default, to_json

_NAME = r"[^\W\d][\w-]*(?:\.[\w-]+)*"
# Group 1 matches the escape `{{name}}`, and group 2 matches any other text in braces.
_BRACES = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{([^{{}}\n]+)\}}")

# Group 1 matches Jinja's `{{ name | filter }}`, and group 2 Python's `{name:.2}`, `{name!r}` or `{name[0]}`.
_FOREIGN_PLACE = re.compile(r"\{\{(\s?[\w .-]++)[^{}\n]*+\}\}|\{([\w .-]++)[:!\[][^{}\n]*+\}")


@dataclass(frozen=True)
class Reference:
    """A column and a path into its structs and lists, such as `messages.0.content`."""

    column: str
    steps: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str, schema: pa.Schema, asked_by: str) -> Self:
        """Check a dotted path against the schema. `asked_by` names the option in error messages."""
        if column := column_names.match(text, schema.names):  # a column's own name may contain dots
            return cls(column)
        first, *steps = text.split(".")
        field = schema.field(column_names.require(first, schema.names, asked_by))
        kind = field.type
        for at, step in enumerate(steps):
            reached = ".".join([field.name, *steps[:at]])
            if is_json(field) or isinstance(kind, pa.MapType | pa.JsonType):  # keys vary by row
                break
            if pa.types.is_struct(kind):
                steps[at] = column_names.require(
                    step, [each.name for each in kind], f"{asked_by}, in {reached!r}"
                )
                kind = kind.field(steps[at]).type
            elif is_list(kind) and _is_index(step):
                kind = kind.value_type
            elif is_list(kind):
                raise Refused(
                    f"{asked_by}: {reached!r} is a list; write {reached}.0.{step}, or use --explode"
                )
            else:
                raise Refused(f"{asked_by}: {reached!r} is of type {kind}, and has no {step!r}")
        return cls(field.name, tuple(steps))

    def __str__(self) -> str:
        return ".".join([self.column, *self.steps])

    def value(self, row: Mapping[str, Any]) -> Any:
        """Return the value at this path in a row, or None if the row has none."""
        value = row[self.column]
        for step in self.steps:
            if isinstance(value, dict):
                value = value.get(step)
            elif isinstance(value, list) and _is_index(step) and -len(value) <= int(step) < len(value):
                value = value[int(step)]
            else:
                return None
        return value


def _is_index(step: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}", step))


def _is_meant_as_a_column(inner: str, columns: list[str]) -> bool:
    """Return whether the text between two braces should be treated as a column reference.

    An identifier always is. Other text, such as `Review Text`, is only if it matches a column or looks like a
    misspelling of one.
    """
    if re.fullmatch(_NAME, inner) or inner in columns or column_names.match(inner.partition(".")[0], columns):
        return True
    return bool(re.fullmatch(r"\w[\w ]*", inner) and difflib.get_close_matches(inner, columns, 1, 0.8))


class Template:
    """A template, split into literal text and column references that were checked against the schema."""

    def __init__(self, text: str, schema: pa.Schema, asked_by: str = "--template") -> None:
        self._parts: list[str | Reference] = []
        at = 0
        for found in _BRACES.finditer(text):
            escaped, inner = found.groups()
            if escaped:
                self._parts += [text[at : found.start()], escaped]
            elif _is_meant_as_a_column(inner, schema.names):
                self._parts += [text[at : found.start()], _reference(inner, schema, asked_by)]
            else:
                continue
            at = found.end()
        self._parts.append(text[at:])
        self.references = [part for part in self._parts if isinstance(part, Reference)]
        self.sources = [text]

    def fill(self, row: Mapping[str, Any]) -> str:
        """Return the text for one row. Raise RowError if a value that it needs is null."""
        return "".join(part if isinstance(part, str) else _as_text(part, row) for part in self._parts)


class MessagesTemplate:
    """A list of messages, such as few-shot turns, in which each text of a content is a `Template`.

    So is an image that is given as text. If that is only `{column}`, the column may hold any kind of image.
    """

    def __init__(self, messages: list[Message], schema: pa.Schema) -> None:
        self._messages = messages
        self.images = [part["image"] for part in image_parts(messages) if isinstance(part.get("image"), str)]
        texts = [*(text for each in messages for text in texts_of(each)), *self.images]
        self._templates = {text: Template(text, schema) for text in texts}
        self.references = [each for template in self._templates.values() for each in template.references]
        self.sources = list(self._templates)

    def fill(self, row: Mapping[str, Any]) -> list[Message]:
        """Return the chat for one row. Raise RowError if a value that it needs is null."""
        chat = [with_texts(each, lambda text: self._templates[text].fill(row)) for each in self._messages]
        return with_image_parts(chat, lambda part: self._fill_image(part, row)) if self.images else chat

    def _fill_image(self, part: dict[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(text := part.get("image"), str):
            return part
        template = self._templates[text]
        is_whole = template.references and _BRACES.fullmatch(text)
        value = template.references[0].value(row) if is_whole else None
        return part | {"image": template.fill(row) if value is None else value}


def has_places(text: str) -> bool:
    """Return whether a template may name a column, whatever the columns are."""
    return any(found[2] and '"' not in found[2] for found in _BRACES.finditer(text))


def foreign_places(text: str, columns: list[str]) -> list[tuple[str, str]]:
    """Return each place that names a column in Jinja's or Python's syntax, with that column."""
    return [
        (found[0], column)
        for found in _FOREIGN_PLACE.finditer(text)
        if (column := _column_in((found[1] or found[2]).strip(), columns))
    ]


def columns_in_braces(text: str, columns: list[str]) -> list[str]:
    """Return the columns that a text would insert if it were a template."""
    names = (found[2] or found[1][1:-1] for found in _BRACES.finditer(text))
    return [column for name in names if (column := _column_in(name, columns))]


def _column_in(place: str, columns: list[str]) -> str | None:
    names = column_names.folded(place), column_names.folded(place.partition(".")[0])
    return next((column for column in columns if column_names.folded(column) in names), None)


def _reference(inner: str, schema: pa.Schema, asked_by: str) -> Reference:
    try:
        return Reference.parse(inner, schema, asked_by)
    except Refused as refusal:
        raise Refused(f"{refusal} (for the braces themselves, write {{{{{inner}}}}})") from None


def _as_text(reference: Reference, row: Mapping[str, Any]) -> str:
    value = reference.value(row)
    if value is None:
        raise RowError("empty", f"the template needs {{{reference}}}, and this row has none")
    if isinstance(value, str):
        return value
    return to_json(value) if isinstance(value, dict | list | int | float) else json_default(value)
