"""A running job on stderr: a live bar on a terminal, and plain lines anywhere else."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from batchgen.core.option_parsing import declared, default_of
from batchgen.core.options import BEAMS_ONLY, GROUPS, SAMPLING_ONLY
from batchgen.engine.protocol import Observer, Progress

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ALWAYS_SHOWN = ("model", "device", "dtype", "max_length", "chat", "n", "max_tokens")


def printable(text: str) -> str:
    """Text from a file or a model on one line, with nothing in it that a terminal would act on."""
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def plain_console(stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def duration(seconds: float) -> str:
    minutes = round(seconds) // 60
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {round(seconds) % 60} s" if minutes else f"{seconds:.{int(seconds < 10)}f} s"


def settings_line(settings: Mapping[str, Any]) -> str:
    """The settings that matter to this job: the main ones, and any that is not at its default."""
    if settings["beam"] > 1:
        method: tuple[str, ...] = ("beam", *BEAMS_ONLY)
    else:
        method = (*SAMPLING_ONLY, "seed") if settings["temperature"] else ("temperature",)
    defaults = {name: default_of(group, name) for group in GROUPS for name in declared(group)}
    changed = [name for name, value in settings.items() if value not in (None, [], {}, defaults.get(name))]
    shown = [name for name in dict.fromkeys([*_ALWAYS_SHOWN, *method, *changed]) if name in settings]
    return " ".join(f"{name}={_setting(settings[name])}" for name in shown)


def _setting(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"[\w./:@~-]+", value):
        return value
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:79] + "…"


def progress_line(progress: Progress) -> str:
    parts = [f"{progress.rows:,}/{progress.total:,} rows"]
    if progress.errors:
        parts.append(f"{progress.errors:,} failed")
    if progress.seconds:
        parts.append(f"{progress.tokens / progress.seconds:,.0f} tokens/s")
    if progress.new_rows:
        parts.append(
            f"{duration((progress.total - progress.rows) * progress.seconds / progress.new_rows)} left"
        )
    return ", ".join([*parts, f"KV {progress.kv_used:.0%}"])


class Display(Observer):
    def __init__(self) -> None:
        self._console = plain_console(stderr=True)
        self._bar: Bar | None = None
        self._due = 0.0

    def notice(self, text: str) -> None:
        self._console.print(printable(text))

    def begin(self, settings: Mapping[str, Any], progress: Progress) -> None:
        self.notice(f"settings: {settings_line(settings)}")
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            columns = BarColumn(20), TextColumn("{task.description}", markup=False)
            self._bar = Bar(*columns, console=self._console, transient=True, refresh_per_second=4)
            self._task = self._bar.add_task(
                progress_line(progress), total=progress.total, completed=progress.rows
            )
            self._bar.start()
        else:
            self._due = 2.0

    def advance(self, progress: Progress) -> None:
        if progress.seconds < self._due:
            return
        if self._bar:
            self._bar.update(self._task, completed=progress.rows, description=progress_line(progress))
            self._due = progress.seconds + 0.2
        else:
            self.notice(progress_line(progress))
            self._due = progress.seconds + min(max(5.0, progress.seconds / 10), 60.0)

    def end(self) -> None:
        if self._bar:
            self._bar.stop()
