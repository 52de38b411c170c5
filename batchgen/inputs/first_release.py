"""Resumes the input of a job that batchgen 0.1.0 began.

That version stored no layouts, misread some files, and let a glob match a file twice. The job's finished rows
are numbered as it read them, so the rest must be read in the same way, with a notice.
"""

import glob
from collections.abc import Callable, Sequence
from dataclasses import replace

from batchgen.core.errors import Refused
from batchgen.core.options import JobOptions
from batchgen.core.plurals import counted
from batchgen.inputs import files, formats
from batchgen.inputs.files import InputFile
from batchgen.inputs.hints import Hints
from batchgen.outputs.manifest import ScannedFile

_ADVICE = "a new job, such as one with --overwrite, would not"


def same_files(
    names: Sequence[str], found: list[InputFile], stored: list[ScannedFile], notify: Callable[[str], None]
) -> list[InputFile]:
    """Return the stored job's list of files, if a glob now gives it without repeats and hidden folders."""
    by_path, paths = {file.path: file for file in found}, [each.path for each in stored]
    if len(paths) <= len(found) or not any(map(glob.has_magic, names)) or not by_path.keys() <= set(paths):
        return found
    if not all(path in by_path or "/." in f"/{path}".replace("/../", "/") for path in paths):
        return found
    notify(f"as when the job began, the glob gives some files twice or from hidden folders; {_ADVICE}")
    return [by_path.get(path) or files.inspect(path) for path in paths]


def with_layout(
    file: InputFile, was: ScannedFile, options: JobOptions, notify: Callable[[str], None]
) -> ScannedFile:
    """Return a stored record with the layout that 0.1.0 chose for the file."""
    hints = Hints.of(options)
    with files.reading(file.path):
        layout = formats.find_layout(file, replace(hints, as_in_first_release=True), lambda text: None)
        if layout != formats.find_layout(file, hints, lambda text: None):
            notify(f"{file.path} is split into rows as when the job began, which may be wrong; {_ADVICE}")
        was = replace(was, layout=layout)
        # That version also made many rows of one CSV row that was too large.
        is_countable = file.kind in formats.DELIMITED and not options.explode
        if is_countable and (rows := sum(1 for _ in formats.records(file, was, 0))) != was.rows:
            raise Refused(
                f"{file.path} has {counted(rows, 'row')}, but the version that began the job read "
                f"{was.rows:,}; pass --overwrite to start again"
            )
    return was
