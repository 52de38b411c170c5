"""Reads the batch files of OpenAI, Anthropic, Amazon Bedrock and Gemini.

Each line is a request, which becomes a row with options of its own. The other providers' requests are first
translated into OpenAI's. A field that cannot be honoured fails its row, so that none is ignored in silence.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from batchgen.inputs import column_names
from batchgen.inputs.batch_files import anthropic, bedrock, gemini, openai
from batchgen.inputs.batch_files.fields import Fields
from batchgen.inputs.column_types import is_json


@dataclass(frozen=True)
class Provider:
    """The layout of one provider's batch file."""

    name: str  # as it is shown to the user
    id_column: str
    read_body: Callable[[Fields, Mapping[str, Any]], openai.Request]  # it is given the whole line too
    other_columns: tuple[str, ...] = ()

    @property
    def echoed(self) -> tuple[str, ...]:
        """The columns that a line of results needs, and which therefore always reach the output."""
        return self.id_column, *(name for name in self.other_columns if name == "url")

    def read(self, body: Any, line: Mapping[str, Any]) -> openai.Request:
        """Return the prompt and the options of a request, or raise RowError."""
        fields = Fields(body)
        request = self.read_body(fields, line)
        fields.finish()
        return request


# The keys are stored as a manifest's `shape`.
PROVIDERS = {
    "openai": Provider("OpenAI", "custom_id", openai.read_request, ("url", "method")),
    "anthropic": Provider(
        "Anthropic",
        "custom_id",
        lambda body, _: openai.read_translated(anthropic.to_chat_request(body)),
    ),
    "bedrock": Provider("Bedrock", "recordId", lambda body, _: bedrock.read_request(body)),
    "gemini": Provider("Gemini", "key", lambda body, _: openai.read_translated(gemini.to_chat_request(body))),
}


def detect(schema: pa.Schema) -> tuple[str, pa.Field] | None:
    """Return the provider of an input, as a key of `PROVIDERS`, and its column of requests, or else None."""

    def find(name: str) -> pa.Field | None:
        return schema.field(found) if (found := column_names.match(name, schema.names)) else None

    if find("custom_id") and find("url") and (body := find("body")):
        return "openai", body
    # The other layouts are less distinctive, so a data set's own column of prompts takes precedence.
    if any(map(find, column_names.PROMPT_COLUMNS)):
        return None
    if body := find("modelInput"):
        return "bedrock", body
    if (body := find("request")) and _holds_objects(body):  # Vertex AI uses this name for Claude too
        is_anthropic = "anthropic_version" in _keys(body) or (
            find("custom_id") and "contents" not in _keys(body)
        )
        if is_anthropic or "contents" in _keys(body) or not _keys(body):
            return "anthropic" if is_anthropic else "gemini", body
    if find("custom_id"):
        if body := find("params"):
            return "anthropic", body
        if (body := find("body")) and _holds_objects(body):  # Mistral's and Together's files have no `url`
            return "openai", body
    return None


def may_have_tools(body: pa.Field) -> bool:
    """Return whether any request in this column may offer tools. Only a struct's type can rule that out."""
    return not _keys(body) or not {"tools", "toolConfig", "tool_config"}.isdisjoint(_keys(body))


def _holds_objects(column: pa.Field) -> bool:
    return is_json(column) or isinstance(column.type, pa.StructType | pa.JsonType)


def _keys(column: pa.Field) -> list[str]:
    return [each.name for each in column.type] if pa.types.is_struct(column.type) else []
