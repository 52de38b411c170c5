"""What a job's options say about how to read a file that could be read in more than one way."""

import re
from dataclasses import dataclass
from typing import Self

from batchgen.core.options import JobOptions
from batchgen.inputs.column_names import PROMPT_COLUMNS, folded

_REQUEST_COLUMNS = ("custom_id", "recordid", "request")  # of the providers' batch files


@dataclass(frozen=True)
class Hints:
    """The options that decide a text file's layout, such as which line is its header."""

    names: frozenset[str] = frozenset()  # the columns that the options refer to, folded
    header: bool = True
    quoting: str = "auto"
    turns: bool = False  # a list of strings is one prompt
    as_in_first_release: bool = False  # choose the layout that 0.1.0 chose, to resume a job that it began

    @classmethod
    def of(cls, options: JobOptions) -> Self:
        paths = [options.column, options.turns, options.continuation, options.row_options, options.explode]
        paths += options.image
        paths += re.findall(r"\{([^{}]+)\}", str(options.template or ""))
        names = {folded(name) for path in paths if path for name in (path, path.partition(".")[0])}
        return cls(frozenset(names), options.header, options.quoting, options.turns is not None)

    def expects(self, name: str) -> bool:
        """Return whether the job would look for a column of this name."""
        name = folded(name.strip(' "')) if len(name) < 1000 else name
        is_used = name in _REQUEST_COLUMNS or name in self.names
        return name in PROMPT_COLUMNS or (is_used and not self.as_in_first_release)
