"""The options that spread a job over several engines."""

import re
from dataclasses import dataclass
from typing import Any

from batchgen.core.errors import Refused
from batchgen.core.option_parsing import option

_ADDRESS = re.compile(r"auto|([\w-]{1,63}(\.[\w-]{1,63})*|\[[\w:.]+\]):(?P<port>[0-9]{1,5})", re.ASCII)


def _parse_part(value: Any) -> str:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", str(value).strip())
    if not match or int(match[2]) < max(int(match[1]), 1):
        raise ValueError("I/N with I at most N, such as 2/8")
    # Part 0 is part N, so that an array numbered from 0 covers the job as one numbered from 1 does.
    return f"{int(match[1]) or int(match[2])}/{int(match[2])}"


@dataclass(frozen=True)
class ScaleOptions:
    """None of them changes results."""

    workers: int | None = option(
        None, "Run this many engines, as Ray actors.", least=1, most=4096, changes_results=False
    )
    ray_address: str | None = option(
        None,
        "The Ray cluster for --workers; a private local one if left out.",
        metavar="ADDRESS",
        changes_results=False,
    )
    part: str | None = option(
        None,
        "Run only this slice of the job, into the common output.",
        parse=_parse_part,
        metavar="I/N",
        changes_results=False,
    )

    def __post_init__(self) -> None:
        if self.ray_address is None:
            return
        if self.workers is None:
            raise Refused("--ray-address needs --workers")
        match = _ADDRESS.fullmatch(self.ray_address)
        if not match or int(match["port"] or 0) > 65_535:
            raise Refused(f"--ray-address must be HOST:PORT or auto, not {self.ray_address!r:.80}")

    def span(self, rows: int) -> range:
        """The rows of a job that this command is to run."""
        index, count = map(int, (self.part or "1/1").split("/"))
        return range(rows * (index - 1) // count, rows * index // count)
