"""Formats settings, durations and sizes for notices, errors and summaries."""

import json
import re
from collections.abc import Mapping
from typing import Any

from batchgen.core.option_parsing import declared, default_of
from batchgen.core.options import BEAMS_ONLY, GROUPS, SAMPLING_ONLY

_ALWAYS_SHOWN = ("model", "device", "dtype", "max_length", "chat", "n", "max_tokens")
_PLAIN_WORD = re.compile(r"[\w./:@~-]+")
_MAX_VALUE_WIDTH = 80


def format_settings(settings: Mapping[str, Any]) -> str:
    """Return `name=value` for the main settings, the decoding method's, and any not at their default."""
    if settings.get("beam", 1) > 1:
        method: tuple[str, ...] = ("beam", *BEAMS_ONLY)
    else:
        method = (*SAMPLING_ONLY, "seed") if settings.get("temperature") else ("temperature",)
    defaults = {name: default_of(group, name) for group in GROUPS for name in declared(group)}
    changed = [name for name, value in settings.items() if value not in (None, [], {}, defaults.get(name))]
    shown = [name for name in dict.fromkeys([*_ALWAYS_SHOWN, *method, *changed]) if name in settings]
    return " ".join(f"{name}={format_value(settings[name], quote_words=False)}" for name in shown)


def format_value(value: Any, quote_words: bool = True) -> str:
    """Return a setting's value as JSON, cut short if it is long."""
    if not quote_words and isinstance(value, str) and _PLAIN_WORD.fullmatch(value):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_WIDTH else text[: _MAX_VALUE_WIDTH - 1] + "…"


def has_speed_in_rows(settings: Mapping[str, Any]) -> bool:
    """Return whether a job's work is in its prompts, so that its output tokens a second would say nothing."""
    return bool(settings.get("choice") or settings.get("continuation"))


def format_duration(seconds: float) -> str:
    minutes = round(seconds) // 60
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {round(seconds) % 60} s" if minutes else f"{seconds:.{int(seconds < 10)}f} s"


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"
