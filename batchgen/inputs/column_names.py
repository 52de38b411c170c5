"""Column names, matched as a person would: the exact spelling first, then any case and spacing."""

import difflib
from collections.abc import Sequence

from batchgen.core.errors import Refused

USUAL = ("prompt", "text", "question", "messages", "conversations", "instruction")


def folded(name: str) -> str:
    return "_".join(name.casefold().split())


def match(name: str, names: Sequence[str]) -> str | None:
    if name in names:
        return name
    alike = [each for each in names if folded(each) == folded(name)]
    if len(alike) > 1:
        raise Refused(f"{name!r} could be any of {listed(alike)}: spell it exactly")
    return alike[0] if alike else None


def require(name: str, names: Sequence[str], asked_by: str) -> str:
    found = match(name, names)
    if found is None:
        near = difflib.get_close_matches(name, names, 1)
        advice = f"did you mean {near[0]!r}?" if near else f"there are {listed(names)}"
        raise Refused(f"{asked_by}: the input has no {name!r}; {advice}")
    return found


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(f"{name!r:.60}" for name in names[:most]) or "none") + more
