"""Fills `Result.parsed` for a `Generator`, with plain JSON values or with instances of a Pydantic class."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from batchgen.core.errors import RowError
from batchgen.core.json_schemas import is_model_class
from batchgen.core.options import CONSTRAINTS
from batchgen.core.records import Result, main_completion, own_options


def schema_of_row(row_options: Any, default: Any) -> Any:
    """Return the schema that a row's answer follows, or None if the row has another constraint."""
    own = own_options(row_options)
    return own.get("json_schema") if own.keys() & CONSTRAINTS else default


def with_parsed(result: Result, schema: Any) -> Result:
    """Return the result with `parsed` set, unless its answer was cut off. `schema` is as the user gave it.

    A class's validators can reject an answer that fits its JSON Schema. The row then fails.
    """
    answer = main_completion(result.completions)
    if schema is None or answer is None or answer.finish_reason == "length" or answer.tool_calls:
        return result
    if not is_model_class(schema):
        with suppress(ValueError, RecursionError):  # Python limits the digits of a number, and nesting
            return replace(result, parsed=json.loads(answer.text))
        return result
    from pydantic import ValidationError

    try:
        return replace(result, parsed=schema.model_validate_json(answer.text))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join([schema.__name__, *map(str, first["loc"])])
        message = f"the answer is no valid {place} ({first['msg']}): {answer.text:.2000}"
        return Result.failed(result.row_index, RowError("invalid_answer", message), result.prompt_tokens)
