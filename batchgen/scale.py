"""The options that spread a job over several engines."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScaleOptions:
    """None of them changes results."""
