"""Reads the fields of a request in such a way that none can be overlooked."""

from collections.abc import Mapping
from typing import Any

from batchgen.core.errors import RowError

_KINDS: dict[Any, str] = {
    str: "text",
    dict: "an object",
    list: "a list",
    bool: "true or false",
    int: "a number",
}


class Fields:
    """`Fields` holds those fields of a JSON object that have not been read yet.

    A null field counts as absent. Case and underscores do not matter in a name, since some providers take
    both `topP` and `top_p`. At the end, `finish` fails the row for any field that nothing has read.
    """

    def __init__(self, value: Any, path: str = "") -> None:
        self._path = path
        if not isinstance(value, dict):
            what = f"the request's {path!r:.80}" if path else "the request"
            raise RowError("malformed", f"{what} must be an object, not {value!r:.40}")
        self._children: list[Fields] = []
        self._unread: dict[str, tuple[str, Any]] = {}
        for name, each in value.items():
            if each is not None and self._unread.setdefault(_fold(name), (name, each))[0] != name:
                raise self.malformed(name, "is given twice")

    def __contains__(self, name: str) -> bool:
        return _fold(name) in self._unread

    def peek(self, name: str) -> Any:
        """Return a field, or None, without counting it as read."""
        return self._unread.get(_fold(name), (name, None))[1]

    def take(self, name: str, kind: type = object) -> Any:
        """Read a field of this type, and return None if it is absent."""
        name, value = self._unread.pop(_fold(name), (name, None))
        if value is not None and not isinstance(value, kind):
            raise self.malformed(name, f"must be {_KINDS[kind]}, not {value!r:.40}")
        return value

    def require(self, name: str) -> None:
        """Raise RowError if a field is absent."""
        if name not in self:
            raise RowError("malformed", f"the request needs {self._path_of(name)!r:.80}")

    def need(self, name: str, kind: type = object) -> Any:
        """Read a field that must be there."""
        self.require(name)
        return self.take(name, kind)

    def renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Read those of the fields in `names` that are there, and return each under its new name."""
        return {new: self.take(old) for old, new in names.items() if old in self}

    def child(self, name: str) -> "Fields":
        """Read an object. If it is absent, the result has no fields."""
        return self._adopt(self.take(name) if name in self else {}, self._path_of(name))

    def children(self, name: str) -> list["Fields"]:
        """Read a list of objects. A single object counts as a list of one."""
        values = self.take(name) if name in self else []
        values = values if isinstance(values, list) else [values]
        return [self._adopt(each, f"{self._path_of(name)}.{index}") for index, each in enumerate(values)]

    def ignore(self, *names: str) -> None:
        """Drop fields that have no bearing on the answer."""
        for name in names:
            self.take(name)

    def only(self, name: str, *values: Any) -> Any:
        """Read a field that is supported only with one of these values."""
        if (value := self.take(name)) is not None and value not in values:
            raise self.unsupported(name, value)
        return value

    def finish(self) -> None:
        """Raise RowError if this object, or one that was read from it, has a field that was not read."""
        for name, _ in self._unread.values():
            raise self.unsupported(name)
        for child in self._children:
            child.finish()

    def malformed(self, name: str, reason: str) -> RowError:
        return RowError("malformed", f"the request's {self._path_of(name)!r:.80} {reason}")

    def unsupported(self, name: str, value: Any = None) -> RowError:
        shown = "" if value is None else f" {value!r:.60}"
        return RowError("unsupported", f"the request's {self._path_of(name)!r:.80}{shown} is not supported")

    def _adopt(self, value: Any, path: str) -> "Fields":
        self._children.append(child := Fields(value, path))
        return child

    def _path_of(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name


def _fold(name: str) -> str:
    return str(name).replace("_", "").lower()
