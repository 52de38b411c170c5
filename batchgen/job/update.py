"""Implements `--update`: runs a changed job beside the one in the output, and then puts it in its place."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from batchgen.core.errors import JobChanged, Refused
from batchgen.core.options import Options
from batchgen.core.plurals import counted
from batchgen.job.reuse.sources import Location, locate, reused_outputs
from batchgen.outputs import disk, updates
from batchgen.outputs.manifest import MANIFEST, Unreadable
from batchgen.outputs.reader import Output, read_manifest
from batchgen.outputs.store import Store, open_store

Stats = dict[str, float]
# Runs the job with these options in a folder, taking what it can from some others.
RunJob = Callable[[Path, Options, list[Location]], Stats]


def run(folder: Path, options: Options, run_job: RunJob, notify: Callable[[str], None]) -> Stats:
    """Bring the job in `folder` up to date with the options and the input, and return its statistics."""
    mirror, is_part = options.job.mirror, options.scale.part is not None
    others = [*unfinished_updates(folder, mirror), *reused_outputs(folder, options)]
    try:  # If the job has not changed, only its failed and missing rows are left.
        stats = run_job(folder, _with(options, retry_errors=not is_part), others)
    except JobChanged:
        with closing(open_store(folder, options, notify)) as old:
            if stored := old.find([], overwrite=False):
                old.resume(stored)  # which fetches the shards that only the mirror has
                _check_limit(options.job.limit, old)
            old.check_writable()
            update, stats = _run_update(folder, options, run_job, others)
        if not _replace_if_finished(folder, update, is_part):
            notify(f"{folder} keeps its earlier results until the last part of the update has finished")
            return stats
        if mirror:
            with closing(Store(folder, mirror, notify)) as store:
                store.resume(store.find([], overwrite=False) or read_manifest(folder))
                store.finish()
    if not is_part:
        updates.remove_all(folder)
    if mirror:
        updates.remove_all_from_mirror(mirror, notify)
    return stats


def unfinished_updates(folder: Path, mirror: str | None) -> list[Location]:
    """Return the updates that have not replaced the job. The user may have changed it again since."""
    found: dict[str, Location] = {}
    for url in updates.urls(mirror) if mirror else ():
        with suppress(Unreadable):
            read_manifest(location := locate(url))
            found[url.rpartition("/")[2]] = location
    found |= {each.name: each for each in updates.folders(folder) if (each / MANIFEST).exists()}
    return list(found.values())


def _check_limit(limit: int | None, old: Store) -> None:
    if limit is not None and limit < (extent := old.shard_index.extent()):
        raise Refused(
            f"with --limit {limit}, the update would drop rows: {old.folder} has rows up to {extent:,}; "
            "to try it on a few, choose another --output and pass this one as --reuse"
        )


def sources_of(folder: Path, options: Options) -> list[Location]:
    """Return the jobs that a run with these options would take results from, without fetching any."""
    mirror, sources = options.job.mirror, list[Location]()
    if options.job.update:
        for location in (folder, *([locate(mirror)] if mirror else [])):
            with suppress(Unreadable):
                read_manifest(location)
                sources.append(location)
                break
        sources += unfinished_updates(folder, mirror)
    return sources + reused_outputs(folder, options)


def _run_update(
    folder: Path, options: Options, run_job: RunJob, others: list[Location]
) -> tuple[Path, Stats]:
    """Resume the update that is this job, or begin one after the others. Return its folder and statistics."""
    for name in map(updates.name_of, count(1)):
        mirror = options.job.mirror and f"{options.job.mirror.rstrip('/')}/{name}"
        sources = [folder, *(each for each in others if not str(each).endswith(f"/{name}"))]
        with suppress(JobChanged):
            return folder / name, run_job(folder / name, _with(options, mirror=mirror), sources)
    raise AssertionError


def _replace_if_finished(folder: Path, update: Path, is_part: bool) -> bool:
    """Replace the job by its update, and return True, unless that is left to a part that ends later."""
    try:
        with disk.locked(folder):
            if is_part and not update.exists():
                return True
            if missing := max(Output.read(update).missing, 0):
                raise Refused(f"{update} lacks {counted(missing, 'row')}; the same command finishes it")
            updates.commit(folder, update)
            return True
    except Refused:
        if is_part:
            return False
        raise


def _with(options: Options, **changes: object) -> Options:
    return replace(options, job=replace(options.job, **changes))  # type: ignore[arg-type]
