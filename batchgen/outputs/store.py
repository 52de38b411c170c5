"""Creates, resumes and finishes a job's output folder and its mirror, while holding the job's lock.

The steps of each change are ordered so that a crash between any two of them leaves a job that resumes.
"""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from batchgen.core.errors import BatchgenError, Refused, Stopped
from batchgen.core.options import PROMPT_LIMITS, Options
from batchgen.core.plurals import counted
from batchgen.outputs import disk, partial_rows, shards, updates
from batchgen.outputs.manifest import MANIFEST, RECOVERY, Manifest, State, Unreadable
from batchgen.outputs.mirror import Mirror
from batchgen.outputs.reader import Output
from batchgen.outputs.shard_index import ShardIndex, check_shards_belong, shard_names
from batchgen.outputs.time_limits import RemoteError


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Convert an OSError, such as a full disk, into a Stopped error that names the folder."""
    try:
        yield
    except OSError as error:
        raise Stopped(f"cannot write to {folder}: {disk.describe(error)}") from error


def _if_readable(read: Callable[[], Manifest | None]) -> Manifest | None:
    """Return a manifest, or None if it is lost, damaged or too new. A store that fails is still an error."""
    try:
        return read()
    except RemoteError:
        raise
    except Refused:
        return None


class Store:
    """The output folder of a run that has the job to itself.

    A run calls `find`, then `create` or `resume`, then `start_run`. It publishes rows through `shard_index`
    and calls `save` as it goes. It ends with `finish` and `close`.

    The lock turns a second run away. Where the file system has no locks, the second run revokes the first
    one's scratch folder instead, and the first stops at its next write.
    """

    manifest: Manifest  # this and `shard_index` are set by `create` or `resume`
    shard_index: ShardIndex
    shares_lock = False

    def __init__(self, folder: Path, mirror: str | None, notify: Callable[[str], None]) -> None:
        self.folder, self._notify = folder, notify
        self._mirror = Mirror(mirror, folder, notify) if mirror else None
        self.scratch = folder  # until `_claim` makes one
        self._resources = ExitStack()
        self._has_lock = self._has_started = self._mirror_is_outdated = False
        # A finished job needs no writing, so this is raised only once there is something to write.
        self._write_error: BatchgenError | None = None

    def find(self, inputs: Sequence[str], overwrite: bool) -> Manifest | None:
        """Return the manifest of the job to resume, from the folder or the mirror, or None for a new job.

        Refuse if the folder or the mirror holds files that the job could harm. `inputs` are the job's local
        input paths, which must lie outside the folder.
        """
        self._check_location(inputs)
        if overwrite or not (self.folder / MANIFEST).exists():
            self.check_writable()
        if (self.folder / MANIFEST).exists() or (self.folder / disk.LOCK).exists():
            with self._write_error_deferred():
                self._take_lock()
                updates.complete(self.folder)
        if overwrite:
            self.check_writable()
            self._check_shards_belong(_if_readable(lambda: Manifest.read(self.folder)))
            if self._mirror:
                self._mirror.check(_if_readable(self._mirror.manifest))
            return None
        is_vacant = self._is_vacant()  # checked first, since a --part run may create the job at any moment
        local = self._read_manifest() if (self.folder / MANIFEST).exists() or not is_vacant else None
        self._check_shards_belong(local)
        if self._mirror is None:
            return local
        remote = self._mirror.manifest()
        if local and remote and local.created in remote.replaces:
            raise Refused(
                f"{self._mirror.url} holds an update of the job in {self.folder}: to go on with that, "
                "move the folder away or choose another --output"
            )
        self._mirror_is_outdated = bool(local and remote and remote.created in local.replaces)
        if remote:
            is_other_job = (
                not self._mirror_is_outdated and local is not None and local.created != remote.created
            )
        else:
            is_other_job = not self._mirror.accepts(local)
        self._mirror.check(remote or (None if is_other_job else local))
        if is_other_job and not local:
            raise Refused(f"{self._mirror.url}/{MANIFEST} is missing or damaged: {RECOVERY}")
        if is_other_job:
            raise Refused(
                f"{self._mirror.url} holds another job: choose another --mirror, or pass --overwrite"
            )
        return local or remote

    def _read_manifest(self) -> Manifest:
        """Return the folder's manifest. If that is lost or damaged, the mirror's copy can stand in for it."""
        try:
            return Manifest.read(self.folder)
        except Unreadable as error:
            unreadable = error
        salvaged = _if_readable(lambda: Output.read(self.folder, salvage=True).manifest)
        if salvaged or (self.folder / MANIFEST).exists():
            copy = self._mirror.manifest() if self._mirror else None
            if copy and (salvaged is None or salvaged.created == copy.created):
                self._notify(f"{unreadable.cause}, so the mirror's copy is used")
                return copy
            raise Refused(f"{unreadable.cause}: {RECOVERY}")
        raise Refused(f"{self.folder} has other files in it: choose another --output, or pass --overwrite")

    def _check_location(self, inputs: Sequence[str]) -> None:
        """Refuse a folder that contains an input or cannot be made, and note one that is read-only."""
        folder = self.folder.resolve()
        for path in inputs:
            if Path(path).resolve().is_relative_to(folder):
                raise Refused(f"the output folder {self.folder} holds the input {path}: choose another")
        nearest = disk.nearest(folder)
        if not nearest.is_dir():
            raise Refused(f"cannot make the output folder {self.folder}: {nearest} is a file")
        if not os.access(nearest, os.W_OK):
            self._write_error = Refused(f"cannot write to {self.folder}: {nearest} is read-only")

    def check_writable(self) -> None:
        """Raise the error that an earlier attempt to write has met, if there was one."""
        if self._write_error:
            raise self._write_error

    @contextmanager
    def _write_error_deferred(self) -> Iterator[None]:
        """Keep the error of a read-only or full disk for `check_writable`."""
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT):
                raise
            kind = Stopped if error.errno in (errno.ENOSPC, errno.EDQUOT) else Refused
            self._write_error = kind(f"cannot write to {self.folder}: {disk.describe(error)}")

    def _check_shards_belong(self, manifest: Manifest | None) -> None:
        def footer_of(name: str) -> bytes:
            path = self.folder / shards.DATA / name
            if not path.is_file():
                return b""
            with open(path, "rb") as file:
                file.seek(max(0, path.stat().st_size - shards.FOOTER_BYTES))
                return file.read()

        check_shards_belong(shard_names(self.folder), manifest, footer_of, self.folder)

    def _is_vacant(self) -> bool:
        """Return whether the folder is empty, apart from what a job creates before it writes its manifest."""
        found = {*self.folder.glob("[!.]*"), *self.folder.glob(f"{shards.DATA}/[!.]*")}
        first = [f"{shards.DATA}/{shards.name_of(0, 0, each)}" for each in ("arrow", "parquet")]
        return found <= {self.folder / name for name in (shards.DATA, "lost+found", *first)}

    def _take_lock(self) -> None:
        if not (self._has_lock or self._write_error):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._resources.enter_context(disk.locked(self.folder, self.shares_lock))
            self._has_lock = True

    def _claim(self) -> None:
        """Make this run's scratch folder, and revoke those of other runs unless the job is shared.

        The folder is made first. Of two runs that do this at the same time, at least one then sees the other.
        """
        self._take_lock()
        if self.scratch == self.folder and not self._write_error:
            self.scratch = disk.make_scratch(self.folder)
            self._resources.callback(self._remove_scratch)
            if not self.shares_lock:
                disk.sweep(self.folder, self.scratch)

    def _remove_scratch(self) -> None:
        with suppress(OSError):  # the next run sweeps it away
            disk.revoke(self.scratch)

    def _check_same_job(self, manifest: Manifest) -> None:
        """Refuse if another job has replaced this one since `find`, which only a lack of locks allows."""
        on_disk = _if_readable(lambda: Manifest.read(self.folder))
        if on_disk and on_disk.created != manifest.created:
            raise Refused(f"another process has just begun a job in {self.folder}")

    def _open(self, manifest: Manifest) -> None:
        """Take on a manifest, with an index that has read no shard yet."""
        self.manifest, self.shard_index = manifest, ShardIndex(self.folder, manifest, self.scratch)

    def create(self, manifest: Manifest, overwrite: bool) -> Manifest:
        """Start a new job in the folder, deleting any earlier one, and return the manifest to use."""
        self.check_writable()
        self._take_lock()
        if not overwrite and (self.folder / MANIFEST).exists():
            raise Refused(f"another process has just begun a job in {self.folder}")
        self._claim()
        if self._mirror and overwrite:
            self._mirror.clear()
            updates.remove_all_from_mirror(self._mirror.url, self._notify)
        if overwrite:
            updates.remove_all(self.folder)
        self._clear()
        # The empty shard is written first, because without one `datasets` loads the manifest as data.
        self._open(manifest)
        self.shard_index.start()
        self.save()
        disk.sync(self.folder.resolve().parent)
        return manifest

    def _clear(self) -> None:
        """Delete the files that batchgen wrote. The manifest goes last, because it identifies the shards."""
        self._delete_partial_rows()
        for name in reversed(shard_names(self.folder)):
            disk.delete(self.folder / shards.DATA / name, self.scratch)
        if (self.folder / shards.DATA).is_dir():
            disk.sync(self.folder / shards.DATA)
        disk.delete(self.folder / MANIFEST, self.scratch)

    def _delete_partial_rows(self) -> None:
        for name in partial_rows.names(self.folder):
            disk.delete(self.folder / name, self.scratch)

    def _tidy_partial_rows(self) -> None:
        """Delete the files of partial rows that are damaged, or whose rows are all done."""
        for name in [] if self._write_error else partial_rows.names(self.folder):
            try:
                rows = partial_rows.rows_in(self.folder, name, self.manifest.created)
                if not self.shard_index.are_done(rows).all():
                    continue
            except FileNotFoundError:  # another part's
                continue
            except shards.Damaged as damage:
                self._notify(
                    f"{self.folder / name} is damaged ({damage}), so the unfinished rows in it start again"
                )
            disk.delete(self.folder / name, self.scratch)

    def _claim_and_open(self, manifest: Manifest) -> None:
        self._check_same_job(manifest)  # so that a run which will be refused does not stop another
        with self._write_error_deferred():
            self._claim()
        self._check_same_job(manifest)  # from here on, a new job revokes this run
        self._open(manifest)

    def _check_no_foreign_shard(self) -> None:
        """Refuse shards of another job. They are not deleted, since they may be the only copy of its rows."""
        for name in sorted(self.shard_index.foreign):
            raise Refused(
                f"the shard {self.shard_index.path(name)} belongs to another job than {MANIFEST} does: "
                "move it, or start again with --overwrite"
            )

    def resume(self, manifest: Manifest) -> None:
        """Index the existing shards, delete the damaged ones, and download those that only the mirror has."""
        self._claim_and_open(manifest)
        self.shard_index.read()
        self._check_no_foreign_shard()
        (self.folder / shards.DATA).mkdir(exist_ok=True)
        if _if_readable(lambda: Manifest.read(self.folder)) is None:  # it has come from the mirror
            self._write_manifest()
        if self.shard_index.damaged:
            self.check_writable()
            for name, cause in self.shard_index.damaged.items():
                self._notify(f"the shard {self.shard_index.path(name)} is damaged ({cause}), and is replaced")
            self.shard_index.remove(self.shard_index.damaged)
        if self._mirror:
            if self._mirror_is_outdated:  # It holds the job that an update has replaced.
                self._mirror.clear()
            self._mirror.restore(self.shard_index)
            self._mirror.restore_partial_rows(
                lambda name, content: disk.publish(self.folder / name, content, self.scratch)
            )
        self._tidy_partial_rows()
        self.shard_index.start()

    def start_run(self, manifest: Manifest, retry_errors: bool) -> None:
        """Save this run's manifest and start the mirror. With `retry_errors`, delete the failed rows.

        The manifest can differ from the stored one by a higher `--limit` or by the settings of a retry.
        """
        if any(self.manifest.settings.get(name) != manifest.settings.get(name) for name in PROMPT_LIMITS):
            self._delete_partial_rows()  # Their tokens may have followed another prompt.
        self.manifest, self._has_started = manifest, True
        self._save("running")
        if retry_errors:
            failed = [name for name, shard in self.shard_index.shards.items() if shard.failed]
            if self._mirror:  # the mirror goes first, or a resume after a crash would download them again
                self._mirror.remove(failed)
            self.shard_index.remove(failed)
            self.save()
        if self._mirror:
            self._mirror.start()

    def save(self) -> None:
        """Write the manifest with the current stats, and have the mirror catch up."""
        self._save("running")

    def _save(self, state: State) -> None:
        self.manifest = replace(self.manifest, state=state, stats=self.shard_index.stats())
        self._write_manifest()
        self._update_mirror()

    def _write_manifest(self) -> None:
        self.check_writable()
        disk.replace(self.folder / MANIFEST, self.manifest.encode(), self.scratch)

    def _update_mirror(self) -> None:
        if self._mirror:
            self._mirror.update(self.manifest, self.shard_index.shards.values())

    def finish(self) -> None:
        """Save the final state and complete the mirror, whether or not all rows are done."""
        try:
            if self._has_started:
                self._recount()
                self._tidy_partial_rows()
            stated = self.manifest.stats  # An earlier version stated fewer figures.
            agrees = "rows" in stated and stated.items() <= self.shard_index.stats().items()
            is_current = self.manifest.state == "finished" and agrees
            if not (is_current or self._write_error):
                self._save_final_state()
        finally:
            if self._mirror and self.scratch.is_dir():  # or the folder and the mirror are another run's now
                self._update_mirror()  # even if the disk is too full for the manifest
                self._mirror.finish()

    def _recount(self) -> None:
        """Index the shards afresh, because some may have been deleted or changed since they were written."""
        written, found = self.shard_index.shards, ShardIndex(self.folder, self.manifest, self.scratch)
        found.read(verify=False)
        self.shard_index = found
        if (lost := sorted(written.keys() - found.shards.keys())) and self.scratch.is_dir():
            others = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
            self._notify(f"deleted or damaged during the run: {self.shard_index.path(lost[0])}{others}")

    def _save_final_state(self) -> None:
        index = self.shard_index
        is_finished = index.rows >= self.manifest.rows and not (index.damaged or index.foreign)
        self._save("finished" if is_finished else "stopped")

    def check_complete(self, span: range) -> None:
        """After `finish`, raise Stopped unless the folder holds each row of `span` exactly once."""
        index = self.shard_index
        if missing := index.count_missing(span):
            raise Stopped(
                f"the job ended with {len(span) - missing:,} of its {counted(len(span), 'row')} written; "
                "the same command generates the rest"
            )
        causes = {**index.damaged, **dict.fromkeys(index.foreign, "it belongs to another job")}
        for name, cause in causes.items():
            if shards.Shard(name, {}, b"").range in index.ranges_of(span):
                raise Stopped(f"the shard {index.path(name)} cannot be used: {cause}")

    def close(self) -> None:
        """Stop the mirror, delete the scratch folder and release the job's lock."""
        if self._mirror:
            self._mirror.close()
        self._resources.close()


class PartStore(Store):
    """The output folder of a run with `--part`, which shares the job with other runs.

    It never deletes a shard, so it is safe even on a file system that has no locks.
    """

    shares_lock = True

    def __init__(self, folder: Path, span: Callable[[int], range], notify: Callable[[str], None]) -> None:
        """`span` takes the job's number of rows, and returns the rows of this part."""
        super().__init__(folder, None, notify)
        self._span = span

    def _is_vacant(self) -> bool:
        """Also require that there is no shard, since a killed run may have left one with another schema."""
        return super()._is_vacant() and not shard_names(self.folder)

    def create(self, manifest: Manifest, overwrite: bool) -> Manifest:
        """Start the job or join it. If several parts start together, the first manifest to appear is used."""
        self.check_writable()
        self._claim()
        with suppress(FileExistsError):
            disk.publish(self.folder / MANIFEST, manifest.encode(), self.scratch)
        disk.sync(self.folder.resolve().parent)
        self.resume(Manifest.read(self.folder))
        return self.manifest

    def resume(self, manifest: Manifest) -> None:
        """Index the existing shards, verifying only those of this part. Refuse if one of them is damaged."""
        self._claim_and_open(manifest)
        self.shard_index.read(only=self.shard_index.ranges_of(self._span(manifest.rows)))
        for name, cause in self.shard_index.damaged.items():
            raise Refused(
                f"the shard {self.shard_index.path(name)} is damaged ({cause}); "
                "a run without --part replaces it"
            )
        self.shard_index.read(verify=False)
        self._check_no_foreign_shard()
        self._tidy_partial_rows()
        self.shard_index.start()

    def save(self) -> None:
        """Leave the manifest until the end of the run, since correct stats need every part's shards."""

    def _save_final_state(self) -> None:
        # Another part may publish or save meanwhile. Reading again after each write makes sure that the last
        # manifest to be written counts every shard.
        written = None
        while written != len(self.shard_index.shards):
            written = len(self.shard_index.shards)
            super()._save_final_state()
            self.shard_index.read(verify=False)


def open_store(folder: Path, options: Options, notify: Callable[[str], None]) -> Store:
    """Return the kind of store that a run with these options needs."""
    if options.scale.part:
        return PartStore(folder, options.scale.span, notify)
    return Store(folder, options.job.mirror, notify)
