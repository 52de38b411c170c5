"""Declares options as dataclass fields, and checks given values against those declarations."""

import copy
import difflib
import json
import math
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
    """What is known of an option besides its name and type."""

    default: Any
    help: str
    changes_results: bool = True  # if so, it is part of a job's identity
    from_model: bool = False  # left out, it comes from the checkpoint's generation config
    minimum: float | None = None
    exclusive_minimum: float | None = None
    maximum: float | None = None
    parse: Callable[[Any], Any] | None = None  # in place of the check that its type implies
    variable: str | None = None  # an environment variable that replaces the default
    metavar: str | None = None
    heading: str | None = None  # in --help, in place of its group's
    in_job_file: tuple[str, ...] = ()  # the JSON types that `parse` takes


def option(default: Any, help: str, **about: Any) -> Any:
    metadata = {"about": OptionInfo(default, help, **about)}
    if variable := about.get("variable"):
        return field(default_factory=lambda: os.environ.get(variable) or default, metadata=metadata)
    if isinstance(default, dict):
        return field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@cache
def declared(group: type) -> dict[str, tuple[Any, OptionInfo]]:
    """A group's options by name: the type (without `| None`), and the rest."""
    found = {}
    for each in fields(group):
        kind: Any = each.type
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        found[each.name] = kind, each.metadata["about"]
    return found


def default_of(group: type, name: str) -> Any:
    """An option's default as declared, whatever the environment says."""
    return declared(group)[name][1].default


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(given: Mapping[str, Any], *groups: type) -> list[dict[str, Any]]:
    """Checked values, as one dict for each group. None counts as left out."""
    parsed: list[dict[str, Any]] = [{} for _ in groups]
    owners = {name: place for place, group in enumerate(groups) for name in declared(group)}
    switches = {name for group in groups for name, (kind, _) in declared(group).items() if kind is bool}
    for spelling, value in given.items():
        name = str(spelling).replace("-", "_")
        # A switch has its flag's spelling too: no_chat=True is chat=False.
        negated = name.startswith("no_") and name[3:] in switches
        name = name[3:] if negated else name
        if name not in owners:
            near = difflib.get_close_matches(name, owners, 1)
            raise Refused(
                f"there is no option {spelling!r}" + (f"; did you mean {near[0]!r}?" if near else "")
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
    """Bytes, from a number or from text such as 64MiB or 1.5GB. `auto` is None."""
    if value == "auto":
        return None
    match = re.fullmatch(r"(\d+(?:\.\d*)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if not match:
        raise ValueError("a size such as 64MiB or 2GB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def _convert(value: Any, kind: Any) -> Any:
    origin = typing.get_origin(kind)
    if origin is Literal:
        word = str(value).lower()
        if word not in typing.get_args(kind):
            raise ValueError("one of " + ", ".join(typing.get_args(kind)))
        return word
    if origin is tuple:
        return tuple(_text(item) for item in (value if isinstance(value, list | tuple) else [value]))
    if origin is Mapping:
        return _mapping(value)
    if kind is str:
        return _text(value)
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError("true or false")
        return value
    return _number(value, whole=kind is int)


def _text(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
        raise ValueError("text")
    return text


def _number(value: Any, whole: bool) -> int | float:
    number: Any = value
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(number) < math.inf:
        # Tables turn whole numbers into floats wherever a column has gaps.
        if whole and number == int(number):
            return int(number)
        if not whole and abs(number) < 1e300:
            return float(number)
    raise ValueError("a whole number" if whole else "a number")


def _mapping(value: Any) -> dict[str, Any]:
    """A mapping, or KEY=VALUE texts whose values are JSON where they can be read so."""
    if isinstance(value, Mapping):
        return dict(value)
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
