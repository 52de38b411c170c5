"""Creates, resumes and finishes a job's output folder and its mirror, while holding the job's lock.

The steps of each change are ordered so that a crash between any two of them leaves a job that resumes.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from batchgen.core.errors import Refused, Stopped
from batchgen.outputs import disk, shards
from batchgen.outputs.manifest import MANIFEST, Manifest, State
from batchgen.outputs.mirror import Mirror
from batchgen.outputs.shard_index import ShardIndex, check_shards_belong, shard_names


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Convert an OSError, such as a full disk, into a Stopped error that names the folder."""
    try:
        yield
    except OSError as error:
        raise Stopped(f"cannot write to {folder}: {disk.describe(error)}") from error


def _if_readable(read: Callable[[], Manifest | None]) -> Manifest | None:
    with suppress(Refused):
        return read()
    return None


class Store:
    """The output folder of a run that has the job to itself.

    A run calls `find`, then `create` or `resume`, then `start_run`. It publishes rows through `shard_index`
    and calls `save` as it goes. It ends with `finish` and `close`.
    """

    manifest: Manifest  # this and `shard_index` are set by `create` or `resume`
    shard_index: ShardIndex
    shares_lock = False

    def __init__(self, folder: Path, mirror: str | None, notify: Callable[[str], None]) -> None:
        self.folder, self._notify = folder, notify
        self._mirror = Mirror(mirror, folder, notify) if mirror else None
        self._lock: ExitStack | None = None

    def find(self, inputs: Sequence[str], overwrite: bool) -> Manifest | None:
        """Return the manifest of the job to resume, from the folder or the mirror, or None for a new job.

        Refuse if the folder or the mirror holds files that the job could harm. `inputs` are the job's local
        input paths, which must lie outside the folder.
        """
        self._check_location(inputs)
        if (self.folder / MANIFEST).exists() or (self.folder / disk.LOCK).exists():
            self._take_lock()
        if overwrite:
            self._check_shards_belong(_if_readable(lambda: Manifest.read(self.folder)))
            if self._mirror:
                self._mirror.check_shards_belong(_if_readable(self._mirror.manifest))
            return None
        is_vacant = self._is_vacant()  # checked first, since a --part run may create the job at any moment
        local = Manifest.read(self.folder) if (self.folder / MANIFEST).exists() else None
        if local is None and not is_vacant:
            raise Refused(
                f"{self.folder} has other files in it: choose another --output, or pass --overwrite"
            )
        self._check_shards_belong(local)
        if self._mirror is None:
            return local
        remote = self._mirror.manifest()
        self._mirror.check_shards_belong(remote)
        if remote:
            is_other_job = local is not None and local.created != remote.created
        else:
            is_other_job = bool(self._mirror.sizes())  # a job copies its manifest before any shard
        if is_other_job:
            raise Refused(
                f"{self._mirror.url} holds another job: choose another --mirror, or pass --overwrite"
            )
        return local or remote

    def _check_location(self, inputs: Sequence[str]) -> None:
        """Refuse an output folder that contains an input or cannot be written to."""
        folder = self.folder.resolve()
        for path in inputs:
            if Path(path).resolve().is_relative_to(folder):
                raise Refused(f"the output folder {self.folder} holds the input {path}: choose another")
        nearest = disk.nearest(folder)
        if not nearest.is_dir():
            raise Refused(f"cannot make the output folder {self.folder}: {nearest} is a file")
        if not os.access(nearest, os.W_OK):
            raise Refused(f"cannot write to {self.folder}: {nearest} is read-only")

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
        if self._lock is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = ExitStack()
            lock.enter_context(disk.locked(self.folder, self.shares_lock))
            self._lock = lock

    def create(self, manifest: Manifest, overwrite: bool) -> Manifest:
        """Start a new job in the folder, deleting any earlier one, and return the manifest to use."""
        self._take_lock()
        if not overwrite and (self.folder / MANIFEST).exists():
            raise Refused(f"another process has just begun a job in {self.folder}")
        if self._mirror and overwrite:
            self._mirror.clear()
        self._clear()
        # The empty shard is written first, because without one `datasets` loads the manifest as data.
        self.manifest, self.shard_index = manifest, ShardIndex(self.folder, manifest)
        self.shard_index.start()
        self.save()
        disk.sync(self.folder.resolve().parent)
        return manifest

    def _clear(self) -> None:
        """Delete the files that batchgen wrote. The manifest goes last, because it identifies the shards."""
        for name in reversed(shard_names(self.folder)):
            os.unlink(self.folder / shards.DATA / name)
        if (self.folder / shards.DATA).is_dir():
            disk.sync(self.folder / shards.DATA)
        (self.folder / MANIFEST).unlink(missing_ok=True)
        disk.sweep(self.folder)

    def resume(self, manifest: Manifest) -> None:
        """Index the existing shards, delete the damaged ones, and download those that only the mirror has."""
        self._take_lock()
        self.manifest, self.shard_index = manifest, ShardIndex(self.folder, manifest)
        disk.sweep(self.folder)
        (self.folder / shards.DATA).mkdir(exist_ok=True)
        if not (self.folder / MANIFEST).exists():
            manifest.write(self.folder)
        self.shard_index.read()
        for name, cause in self.shard_index.damaged.items():
            self._notify(f"the shard {self.shard_index.path(name)} is damaged ({cause}), and is replaced")
        self.shard_index.remove(self.shard_index.damaged)
        if self._mirror:
            self._mirror.restore(self.shard_index)
        self.shard_index.start()

    def start_run(self, manifest: Manifest, retry_errors: bool) -> None:
        """Save this run's manifest and start the mirror. With `retry_errors`, delete the failed rows.

        The manifest can differ from the stored one by a higher `--limit` or by the settings of a retry.
        """
        self.manifest = manifest
        self.save()
        if retry_errors:
            failed = [name for name, shard in self.shard_index.shards.items() if shard.failed]
            if self._mirror:  # the mirror goes first, or a resume after a crash would download them again
                self._mirror.remove(failed)
            self.shard_index.remove(failed)
            self.save()
        if self._mirror:
            self._mirror.start(self.shard_index)

    def save(self, ending: bool = False) -> None:
        """Write the manifest with the current state and stats. `ending` says that this run is over."""
        unfinished: State = "stopped" if ending else "running"
        state: State = "finished" if self.shard_index.rows >= self.manifest.rows else unfinished
        self.manifest = replace(self.manifest, state=state, stats=self.shard_index.stats())
        self.manifest.write(self.folder)
        if self._mirror:
            self._mirror.wake()

    def finish(self) -> None:
        """Save the final state and complete the mirror, whether or not all rows are done."""
        try:
            if self.manifest.stats != self.shard_index.stats() or self.manifest.state != "finished":
                self.save(ending=True)
        finally:
            if self._mirror:
                self._mirror.finish(self.shard_index)

    def close(self) -> None:
        """Release the job's lock."""
        if self._lock:
            self._lock.close()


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
        self._take_lock()
        with suppress(FileExistsError):
            disk.publish(self.folder / MANIFEST, manifest.encode(), self.folder)
        disk.sync(self.folder.resolve().parent)
        self.resume(Manifest.read(self.folder))
        return self.manifest

    def resume(self, manifest: Manifest) -> None:
        """Index the existing shards, verifying only those of this part. Refuse if one of them is damaged."""
        self._take_lock()
        self.manifest, self.shard_index = manifest, ShardIndex(self.folder, manifest)
        self.shard_index.read(only=self.shard_index.ranges_of(self._span(manifest.rows)))
        for name, cause in self.shard_index.damaged.items():
            raise Refused(
                f"the shard {self.shard_index.path(name)} is damaged ({cause}); "
                "a run without --part replaces it"
            )
        self.shard_index.read(verify=False)
        self.shard_index.start()

    def start_run(self, manifest: Manifest, retry_errors: bool) -> None:
        self.manifest = manifest
        super().save()

    def save(self, ending: bool = False) -> None:
        """Write the manifest only at the end of the run, since correct stats need every part's shards."""
        written = None
        # Another part may publish or save meanwhile. Reading again after each write makes sure that the last
        # manifest to be written counts every shard.
        while ending:
            self.shard_index.read(verify=False)
            if written == len(self.shard_index.shards):
                return
            super().save(ending)
            written = len(self.shard_index.shards)
