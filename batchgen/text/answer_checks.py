"""This module checks finished answers against JSON Schemas that could not be fully enforced while decoding.

It is imported only for such a schema.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

import jsonschema
import referencing
import regex

from batchgen.core.errors import RowError
from batchgen.core.records import Completion
from batchgen.text.schema_rewrites import Rewritten

_PATTERN_SECONDS = 5  # a pattern that backtracks must not stall the job
_SAID_WITH_IF = {"then", "else"}


class AnswerChecks:
    """`AnswerChecks` validates an answer's text and the arguments of its calls.

    It is given the original text and the rewritten form of each schema. The key of the answer's schema is
    None, and that of a tool's is the tool's name.
    """

    def __init__(self, schemas: Mapping[str | None, tuple[str, Rewritten]]) -> None:
        self._validators = {key: _validator(text) for key, (text, each) in schemas.items() if each.relaxed}
        relaxed = {keyword for _, each in schemas.values() for keyword in each.relaxed} - _SAID_WITH_IF
        formats = {name for _, each in schemas.values() for name in each.unknown_formats}
        self.notices = [
            f"a schema's {keyword} cannot be enforced while decoding, so each answer is checked afterwards, "
            "and a row that breaks it fails with invalid_answer"
            for keyword in sorted(relaxed)
        ]
        self.notices += [
            f"a schema's format {name!r:.60} is not enforced or checked" for name in sorted(formats)
        ]

    def first_error(self, completions: Iterable[Completion]) -> RowError | None:
        """Return the error of the first invalid completion. Those that were cut off are skipped."""
        for completion in completions:
            if completion.finish_reason == "length":
                continue
            calls: list[tuple[str | None, str]]
            calls = [(call.name, call.arguments) for call in completion.tool_calls or ()]
            for key, text in calls or [(None, completion.text)]:
                if key in self._validators and (fault := _fault(self._validators[key], text)):
                    what = "the answer" if key is None else f"the call of {key!r:.60}"
                    return RowError("invalid_answer", f"{what} {fault}: {text:.2000}")
        return None


def _validator(schema_text: str) -> Any:
    """Return a validator. Numbers are read as decimals, so that 0.07 is a multiple of 0.01."""
    schema = json.loads(schema_text, parse_float=Decimal)
    # `$schema` is removed, or a `$ref` to the root would bring back the draft's own check of patterns.
    named = {"$schema": str(schema.pop("$schema", ""))}
    draft = jsonschema.validators.validator_for(named, jsonschema.Draft202012Validator)
    # With an empty registry, a `$ref` to a URL is an error and not a download.
    return jsonschema.validators.extend(draft, {"pattern": _check_pattern})(
        schema, registry=referencing.Registry()
    )


def _fault(validator: Any, text: str) -> str | None:
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(json.loads(text, parse_float=Decimal)))
    except Exception as reason:  # a malformed keyword can raise anything
        return f"cannot be checked ({reason!s:.200})"
    return None if error is None else f"breaks the schema's {error.validator} at {error.json_path}"


def _check_pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[Exception]:
    """`regex` is used in place of `re` for its timeout, and because it knows Unicode's classes of letters."""
    if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")
