"""The output folder and its mirror, as the one process that holds the job's lock changes them.

The steps of each change are ordered so that a crash between any two leaves a job that resumes.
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
from batchgen.outputs.shard_index import ShardIndex, check_own, shard_names


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Stopped(f"cannot write to {folder}: {disk.describe(error)}") from error


def _if_readable(read: Callable[[], Manifest | None]) -> Manifest | None:
    with suppress(Refused):
        return read()
    return None


class Store:
    manifest: Manifest  # these two exist after `resume` or `create`
    shard_index: ShardIndex
    shares_lock = False

    def __init__(self, folder: Path, mirror: str | None, notify: Callable[[str], None]) -> None:
        self.folder, self._notify = folder, notify
        self._mirror = Mirror(mirror, folder, notify) if mirror else None
        self._lock: ExitStack | None = None

    def find(self, inputs: Sequence[str], overwrite: bool) -> Manifest | None:
        """Return the job to resume, from here or from the mirror. `inputs` are its local input paths."""
        self._check_place(inputs)
        if (self.folder / MANIFEST).exists() or (self.folder / disk.LOCK).exists():
            self._take_lock()
        if overwrite:
            self._check_own(_if_readable(lambda: Manifest.read(self.folder)))
            if self._mirror:
                self._mirror.check_own(_if_readable(self._mirror.manifest))
            return None
        is_vacant = self._is_vacant()  # first, since a part may begin the job at any moment
        local = Manifest.read(self.folder) if (self.folder / MANIFEST).exists() else None
        if local is None and not is_vacant:
            raise Refused(
                f"{self.folder} has other files in it: choose another --output, or pass --overwrite"
            )
        self._check_own(local)
        if self._mirror is None:
            return local
        remote = self._mirror.manifest()
        self._mirror.check_own(remote)
        if remote:
            is_foreign = local is not None and local.created != remote.created
        else:
            is_foreign = bool(self._mirror.sizes())  # a job copies its manifest before any shard
        if is_foreign:
            raise Refused(
                f"{self._mirror.url} holds another job: choose another --mirror, or pass --overwrite"
            )
        return local or remote

    def _check_place(self, inputs: Sequence[str]) -> None:
        folder = self.folder.resolve()
        for path in inputs:
            if Path(path).resolve().is_relative_to(folder):
                raise Refused(f"the output folder {self.folder} holds the input {path}: choose another")
        nearest = disk.nearest(folder)
        if not nearest.is_dir():
            raise Refused(f"cannot make the output folder {self.folder}: {nearest} is a file")
        if not os.access(nearest, os.W_OK):
            raise Refused(f"cannot write to {self.folder}: {nearest} is read-only")

    def _check_own(self, manifest: Manifest | None) -> None:
        def footer_of(name: str) -> bytes:
            path = self.folder / shards.DATA / name
            if not path.is_file():
                return b""
            with open(path, "rb") as file:
                file.seek(max(0, path.stat().st_size - shards.FOOTER_BYTES))
                return file.read()

        check_own(shard_names(self.folder), manifest, footer_of, self.folder)

    def _is_vacant(self) -> bool:
        """Whether there is no more than a job leaves that is killed before it writes its manifest."""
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
        """Begin a job, and give the manifest that stands."""
        self._take_lock()
        if not overwrite and (self.folder / MANIFEST).exists():
            raise Refused(f"another process has just begun a job in {self.folder}")
        if self._mirror and overwrite:
            self._mirror.clear()
        self._clear()
        # The empty shard comes first: without one, `datasets` takes the manifest for the data.
        self.manifest, self.shard_index = manifest, ShardIndex(self.folder, manifest)
        self.shard_index.start()
        self.save()
        disk.sync(self.folder.resolve().parent)
        return manifest

    def _clear(self) -> None:
        """Delete what batchgen wrote, and nothing else. The manifest goes last, as shards need it."""
        for name in reversed(shard_names(self.folder)):
            os.unlink(self.folder / shards.DATA / name)
        if (self.folder / shards.DATA).is_dir():
            disk.sync(self.folder / shards.DATA)
        (self.folder / MANIFEST).unlink(missing_ok=True)
        disk.sweep(self.folder)

    def resume(self, manifest: Manifest) -> None:
        """Read the shards, drop the damaged ones, and fetch what only the mirror has."""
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
        """Take on a longer --limit or the settings of a retry, and get ready for shards."""
        self.manifest = manifest
        self.save()
        if retry_errors:
            failed = [name for name, shard in self.shard_index.shards.items() if shard.failed]
            if self._mirror:  # first, or the next resume would fetch them back
                self._mirror.remove(failed)
            self.shard_index.remove(failed)
            self.save()
        if self._mirror:
            self._mirror.follow(self.shard_index)

    def save(self, ending: bool = False) -> None:
        """Copy the shards' sums into the manifest."""
        unfinished: State = "stopped" if ending else "running"
        state: State = "finished" if self.shard_index.rows >= self.manifest.rows else unfinished
        self.manifest = replace(self.manifest, state=state, stats=self.shard_index.stats())
        self.manifest.write(self.folder)
        if self._mirror:
            self._mirror.wake()

    def finish(self) -> None:
        """End a run, whether or not the job is complete."""
        try:
            if self.manifest.stats != self.shard_index.stats() or self.manifest.state != "finished":
                self.save(ending=True)
        finally:
            if self._mirror:
                self._mirror.finish(self.shard_index)

    def close(self) -> None:
        if self._lock:
            self._lock.close()


class PartStore(Store):
    """It only ever adds files, so it is safe even where the file system has no locks."""

    shares_lock = True

    def __init__(self, folder: Path, span: Callable[[int], range], notify: Callable[[str], None]) -> None:
        """`span` gives the part's rows, from the number in the job."""
        super().__init__(folder, None, notify)
        self._span = span

    def _is_vacant(self) -> bool:
        """A whole run that was killed at its start may have left a shard with another schema."""
        return super()._is_vacant() and not shard_names(self.folder)

    def create(self, manifest: Manifest, overwrite: bool) -> Manifest:
        """Of parts that begin together, the first to publish its manifest decides for all."""
        self._take_lock()
        with suppress(FileExistsError):
            disk.publish(self.folder / MANIFEST, manifest.encode(), self.folder)
        disk.sync(self.folder.resolve().parent)
        self.resume(Manifest.read(self.folder))
        return self.manifest

    def resume(self, manifest: Manifest) -> None:
        self._take_lock()
        self.manifest, self.shard_index = manifest, ShardIndex(self.folder, manifest)
        self.shard_index.read(only=self.shard_index.ranges_of(self._span(manifest.rows)))
        for name, cause in self.shard_index.damaged.items():
            raise Refused(
                f"the shard {self.shard_index.path(name)} is damaged ({cause}); a run without --part replaces it"
            )
        self.shard_index.read(verify=False)
        self.shard_index.start()

    def start_run(self, manifest: Manifest, retry_errors: bool) -> None:
        self.manifest = manifest
        super().save()

    def save(self, ending: bool = False) -> None:
        """Only at the end: to keep the sums true, every part would have to read every other's shards."""
        written = None
        # Another part may save in between. Whichever writes last looks again, and so has seen every shard.
        while ending:
            self.shard_index.read(verify=False)
            if written == len(self.shard_index.shards):
                return
            super().save(ending)
            written = len(self.shard_index.shards)
