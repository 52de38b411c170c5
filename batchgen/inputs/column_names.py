"""Matches the column names that users type to an input's columns, ignoring case and spacing if needed."""

import difflib
from collections.abc import Sequence

from batchgen.core.errors import Refused

# Names that data sets commonly give to the column of prompts.
PROMPT_COLUMNS = ("prompt", "text", "question", "messages", "conversations", "instruction")


def folded(name: str) -> str:
    """Return the name in lower case, with each run of white space replaced by an underscore."""
    return "_".join(name.casefold().split())


def match(name: str, names: Sequence[str]) -> str | None:
    """Return the column that `name` refers to, or None. The exact spelling wins over a loose match."""
    if name in names:
        return name
    matches = [each for each in names if folded(each) == folded(name)]
    if len(matches) > 1:
        raise Refused(f"{name!r} could be any of {listed(matches)}: spell it exactly")
    return matches[0] if matches else None


def require(name: str, names: Sequence[str], asked_by: str) -> str:
    """Return the column that `name` refers to, or refuse with an error that begins with `asked_by`."""
    found = match(name, names)
    if found is None:
        near = difflib.get_close_matches(name, names, 1)
        advice = f"did you mean {near[0]!r}?" if near else f"there are {listed(names)}"
        raise Refused(f"{asked_by}: the input has no {name!r}; {advice}")
    return found


def listed(names: Sequence[str], limit: int = 20) -> str:
    """Format column names for an error message, showing no more than `limit` of them."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return (", ".join(f"{name!r:.60}" for name in names[:limit]) or "none") + more
