"""Puts a number before its noun in messages."""


def counted(number: float, singular: str, plural: str | None = None) -> str:
    """Return, for example, `1 row` or `1,000 rows`. `plural` is needed unless it only adds an s."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"
