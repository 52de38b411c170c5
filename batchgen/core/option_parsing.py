"""Declares options as dataclass fields, and checks the values that users give against those declarations.

A dataclass of options is called a group. The command line, job files and Python all go through `parse`.
"""

import copy
import difflib
import json
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal

from batchgen.core.errors import Refused


@dataclass(frozen=True)
class OptionInfo:
    """Everything that is declared about an option, apart from its name and type."""

    default: Any
    help: str
    changes_results: bool = True  # such an option is part of a job's identity
    from_model: bool = False  # the default comes from the checkpoint's generation config
    minimum: float | None = None
    exclusive_minimum: float | None = None
    maximum: float | None = None
    parse: Callable[[Any], Any] | None = None  # replaces the conversion that the option's type implies
    variable: str | None = None  # an environment variable that replaces the default
    metavar: str | None = None
    heading: str | None = None  # the section of --help, if it is not that of the option's group
    in_job_file: tuple[str, ...] = ()  # the JSON types that `parse` accepts, for the job file's schema


def option(default: Any, help: str, **about: Any) -> Any:
    """Return a dataclass field that declares an option. The keyword arguments are those of `OptionInfo`."""
    metadata = {"about": OptionInfo(default, help, **about)}
    if variable := about.get("variable"):
        return field(default_factory=lambda: os.environ.get(variable) or default, metadata=metadata)
    if isinstance(default, dict):
        return field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@cache
def declared(group: type) -> dict[str, tuple[Any, OptionInfo]]:
    """Return each option of a group by name, as its type (without `| None`) and its `OptionInfo`."""
    found = {}
    for each in fields(group):
        kind: Any = each.type
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        found[each.name] = kind, each.metadata["about"]
    return found


def default_of(group: type, name: str) -> Any:
    """Return an option's declared default, ignoring any environment variable that replaces it."""
    return declared(group)[name][1].default


def flag(name: str) -> str:
    """Return an option's spelling on the command line: `max_tokens` gives `--max-tokens`."""
    return "--" + name.replace("_", "-")


def parse(given: Mapping[str, Any], *groups: type) -> list[dict[str, Any]]:
    """Check and convert the given options, and return one dict of them for each group.

    A value of None counts as not given. An unknown name or an invalid value is refused.
    """
    parsed: list[dict[str, Any]] = [{} for _ in groups]
    owners = {name: place for place, group in enumerate(groups) for name in declared(group)}
    switches = {name for group in groups for name, (kind, _) in declared(group).items() if kind is bool}
    for spelling, value in given.items():
        name = str(spelling).replace("-", "_")
        # A boolean option can also be negated as its flag is: no_chat=True means chat=False.
        negated = name.startswith("no_") and name[3:] in switches
        name = name[3:] if negated else name
        if name not in owners:
            near = difflib.get_close_matches(name, owners, 1)
            raise Refused(
                f"there is no option {spelling!r:.80}" + (f"; did you mean {near[0]!r}?" if near else "")
            )
        if value is None:
            continue
        kind, about = declared(groups[owners[name]])[name]
        try:
            checked = about.parse(value) if about.parse else _convert(value, kind)
            _check_range(checked, about)
        except Refused:
            raise
        except ValueError as expected:
            raise Refused(f"{flag(str(spelling))} must be {expected}, not {value!r:.80}") from None
        if negated:
            checked = not checked
        if parsed[owners[name]].setdefault(name, checked) != checked:
            raise Refused(f"{flag(name)} is given twice, with different values")
    return parsed


def parse_size(value: Any) -> int | None:
    """Return the number of bytes in a size such as 4096, 64MiB or 1.5GB, or None for `auto`."""
    if value == "auto":
        return None
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if not match:
        raise ValueError("a size such as 64MiB or 2GB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def _convert(value: Any, kind: Any) -> Any:
    """Convert a value to the type `kind`, or raise a ValueError whose message says what was expected."""
    origin = typing.get_origin(kind)
    if origin is Literal:
        word = str(value).lower()
        if word not in typing.get_args(kind):
            raise ValueError("one of " + ", ".join(typing.get_args(kind)))
        return word
    if origin is tuple:
        return tuple(parse_text(item) for item in (value if isinstance(value, list | tuple) else [value]))
    if origin is Mapping:
        return _mapping(value)
    if kind is str:
        return parse_text(value)
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError("true or false")
        return value
    return _number(value, whole=kind is int)


def parse_text(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise ValueError("text")
    return text


def _number(value: Any, whole: bool) -> int | float:
    number: Any = value
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(number) < 1e300:
        # 3.0 counts as a whole number, because pandas stores integer columns with nulls as floats.
        if whole and number == int(number):
            return int(number)
        if not whole:
            return float(number)
    raise ValueError("a whole number" if whole else "a number")


def _mapping(value: Any) -> dict[str, Any]:
    """Return a dict from a mapping or from KEY=VALUE strings. A VALUE that is valid JSON is parsed."""
    try:
        pairs = dict(value) if isinstance(value, Mapping) else _parse_pairs(value)
        json.dumps(pairs, default=str, ensure_ascii=False).encode()  # a job's manifest stores them
    except (TypeError, UnicodeError, RecursionError):
        raise ValueError("KEY=VALUE, with a value that JSON can hold") from None
    return pairs


def _parse_pairs(value: Any) -> dict[str, Any]:
    pairs = {}
    for pair in value if isinstance(value, list | tuple) else [value]:
        key, equals, text = str(pair).partition("=")
        if not key or not equals:
            raise ValueError("KEY=VALUE")
        try:
            pairs[key] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            pairs[key] = text
    return pairs


def _check_range(value: Any, about: OptionInfo) -> None:
    if about.minimum is not None and value < about.minimum:
        raise ValueError(f"at least {about.minimum}")
    if about.exclusive_minimum is not None and value <= about.exclusive_minimum:
        raise ValueError(f"above {about.exclusive_minimum}")
    if about.maximum is not None and value > about.maximum:
        raise ValueError(f"at most {about.maximum}")
