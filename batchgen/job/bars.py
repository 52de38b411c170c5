"""A job's progress for Python callers: a tqdm bar, which is a widget in a notebook."""

import sys
from collections.abc import Mapping
from typing import Any

from tqdm.auto import tqdm

from batchgen.engine.protocol import Observer, Progress
from batchgen.job.progress import printable, settings_line

_SECONDS_BETWEEN_UPDATES = 0.2


def is_watched(progress: bool | None) -> bool:
    """Unless told, progress is shown only to a person: at a terminal, or in a notebook."""
    if progress is not None:
        return progress
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())


class Bar(Observer):
    def __init__(self) -> None:
        self._due = 0.0

    def notice(self, text: str) -> None:
        tqdm.write(printable(text), sys.stderr)

    def begin(self, settings: Mapping[str, Any], progress: Progress) -> None:
        self.notice(f"settings: {settings_line(settings)}")
        # Rows end in bursts, so only the mean over the whole run says how long is left.
        self._bar = tqdm(total=progress.total, initial=progress.rows, unit="row", smoothing=0, miniters=0)
        self._latest = progress

    def advance(self, progress: Progress) -> None:
        self._latest = progress
        if progress.seconds >= self._due:
            self._due = progress.seconds + _SECONDS_BETWEEN_UPDATES
            self._draw()

    def end(self) -> None:
        self._draw()
        self._bar.close()

    def _draw(self) -> None:
        progress = self._latest
        speed = progress.tokens / progress.seconds if progress.seconds else 0
        failed = f", {progress.errors:,} failed" if progress.errors else ""
        self._bar.set_postfix_str(f"{speed:,.0f} tokens/s{failed}", refresh=False)
        self._bar.update(progress.rows - self._bar.n)
