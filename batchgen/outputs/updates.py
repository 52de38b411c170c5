"""The folders in which updates of a job run, and how a finished one replaces the job.

An update is a job of its own, in a hidden folder of the output and of the mirror, so the earlier job stays
whole while it runs. One rename then commits it. The steps after that can be repeated, and any later run
completes them.
"""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from batchgen.outputs import disk, partial_rows
from batchgen.outputs.manifest import MANIFEST, Manifest, Unreadable
from batchgen.outputs.remote import RemoteFolder
from batchgen.outputs.shards import DATA

_NAME = re.compile(r"\.update-\d+")
COMMITTED = ".updated"


def name_of(number: int) -> str:
    return f".update-{number}"


def folders(output: Path) -> list[Path]:
    """Return the folders of an output's updates that have not replaced it."""
    return sorted(path for path in output.glob(".update-*") if _NAME.fullmatch(path.name))


def urls(mirror: str, notify: Callable[[str], None] | None = None) -> list[str]:
    """Return the URLs of the updates in a mirror."""
    remote = RemoteFolder(mirror, notify)
    return [f"{remote.url}/{name}" for name in sorted(remote.entries()) if _NAME.fullmatch(name)]


def commit(output: Path, update: Path) -> None:
    """Replace the job in `output` by a finished update. The caller must have the output to itself."""
    manifest = Manifest.read(update)
    with suppress(Unreadable):
        old = Manifest.read(output)
        manifest = replace(manifest, replaces=[*old.replaces, old.created])
    disk.replace(update / MANIFEST, manifest.encode(), update)
    disk.sweep(output, output)  # Without locks, a run of the old job may still be writing.
    update.rename(output / COMMITTED)
    disk.sync(output)
    complete(output)


def complete(output: Path) -> None:
    """Move the files of a committed update into place, if there is one, and delete the job before it."""
    committed = output / COMMITTED
    if not committed.is_dir():
        return
    if (committed / DATA).exists():
        with suppress(FileNotFoundError):
            os.rename(output / DATA, committed / "replaced")
        os.rename(committed / DATA, output / DATA)
        disk.sync(output)
    if (committed / MANIFEST).exists():
        os.replace(committed / MANIFEST, output / MANIFEST)
        disk.sync(output)
    for name in partial_rows.names(output):
        (output / name).unlink(missing_ok=True)
    remove_all(output)
    disk.revoke(committed)


def remove_all(output: Path) -> None:
    """Delete the updates of an output."""
    for folder in folders(output):
        disk.revoke(folder)


def remove_all_from_mirror(mirror: str, notify: Callable[[str], None]) -> None:
    for url in urls(mirror, notify):
        remote = RemoteFolder(url, notify)
        remote.clear()
        if remote.local_path:
            shutil.rmtree(remote.local_path)


def job_in(output: Path) -> tuple[Path, Path]:
    """Return the folder with a job's manifest and the one with its `data`, even in the middle of a commit."""
    committed = output / COMMITTED
    if not os.path.exists(committed / MANIFEST):
        return output, output
    return committed, committed if os.path.exists(committed / DATA) else output
