"""Implements `--mirror`, a copy of the output folder at an fsspec URL.

A background thread uploads each new shard. A job on a new machine resumes by downloading the shards.
"""

import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from batchgen.core.errors import Refused, Stopped
from batchgen.core.plurals import counted
from batchgen.outputs import partial_rows, shards, time_limits
from batchgen.outputs.disk import describe
from batchgen.outputs.manifest import MANIFEST, Manifest, Unreadable
from batchgen.outputs.remote import RemoteFolder
from batchgen.outputs.shard_index import ShardIndex, check_shards_belong
from batchgen.outputs.shards import Shard
from batchgen.outputs.time_limits import RemoteError

RETRY_SECONDS = 0.25  # the wait after a first failure, which doubles with each further one
_MAX_RETRY_SECONDS = 60.0
_FINAL_ATTEMPTS = 5  # at the end of a run, give up after this many attempts without progress
COMMIT_SECONDS = 300.0  # between commits to the hub, which limits their rate
_MAX_UPLOAD_BYTES = 256 << 20  # a commit's files are held in memory


class Mirror:
    """The remote copy of one output folder."""

    def __init__(self, url: str, folder: Path, notify: Callable[[str], None]) -> None:
        self._remote = RemoteFolder(url, notify)
        self.url, self._folder, self._notify = self._remote.url, folder, notify
        if (path := self._remote.local_path) and path.resolve().is_relative_to(folder.resolve()):
            raise Refused("--mirror must lie outside the output folder")
        self._wanted: tuple[Manifest, list[Shard]] | None = None  # what the mirror should come to hold
        self._copied: dict[str, Shard] = {}  # the shards that it is known to have
        self._copied_manifest: Manifest | None = None
        self._copied_partial: set[str] = set()  # its files of partial rows
        self._changed, self._finishing = threading.Event(), threading.Event()
        self._is_closed = False
        self._thread: threading.Thread | None = None

    def manifest(self) -> Manifest | None:
        """Return the mirror's manifest, or None if it is missing or damaged."""
        with suppress(Unreadable):
            return self._remote.manifest()
        return None

    def accepts(self, manifest: Manifest | None) -> bool:
        """Return whether a mirror without a readable manifest is empty, or has shards of this job."""
        sizes = self._remote.sizes()
        for name in sorted(sizes, key=sizes.__getitem__) if manifest else ():
            with suppress(shards.Damaged):
                shard, _ = shards.decode(name, self._remote.read(name, sizes[name]))
                return manifest is not None and shard.job == manifest.created
        return not sizes

    def check(self, manifest: Manifest | None) -> None:
        """Refuse a bucket that does not exist, or a file that is named like a shard but is not the job's."""
        sizes = self._remote.sizes()
        if not sizes:
            self._remote.check_bucket_exists()

        def footer_of(name: str) -> bytes:
            start = max(0, sizes[name] - shards.FOOTER_BYTES)
            return self._remote.read(name, sizes[name] - start, start) if sizes[name] else b""

        check_shards_belong(sizes, manifest, footer_of, self.url)

    def restore(self, shard_index: ShardIndex) -> None:
        """Download the shards that only the mirror has, and delete its damaged or outdated ones.

        If both sides have a row, a successful result replaces a failed one. Otherwise the local row is kept.
        """
        self._remote.sweep()
        sizes, fetched = self._remote.sizes(), 0
        self._copied = self._equal_to_local(shard_index, sizes)
        for name in [name for name in sizes if name not in self._copied]:
            content = self._remote.read(name, sizes[name])
            try:
                shard, rows = shards.decode(name, content)
                if not shard_index.is_own(shard):
                    raise Refused(
                        f"the shard {name} of {self.url} belongs to another job: move it, or choose "
                        "another --mirror"
                    )
                superseded = shard_index.superseded(shard, rows)
            except shards.Damaged as damage:
                self._notify(f"the mirror's shard {name} is not used: {damage}")
                self.remove([name])
                continue
            if superseded:
                self.remove(self._copied.keys() & superseded)
                shard_index.remove(superseded)
            if shard_index.adopt(shard, rows, content):
                self._copied[name] = shard
                fetched += 1
            else:
                self.remove([name])
        if fetched:
            self._notify(f"fetched {counted(fetched, 'shard')} from {self.url}")

    def restore_partial_rows(self, write: Callable[[str, bytes], None]) -> None:
        """Pass `write` the name and the bytes of each file of partial rows that only the mirror has."""
        sizes = self._remote.partial_files()
        self._copied_partial = set(sizes)
        for name in sizes.keys() - partial_rows.names(self._folder):
            write(name, self._remote.read(name, sizes[name]))

    def _equal_to_local(self, shard_index: ShardIndex, sizes: dict[str, int]) -> dict[str, Shard]:
        """Return the shards that are the same locally and in the mirror.

        Two machines that resumed from one mirror can give the same name to different shards, so the checksums
        are compared. Only the bytes of each checksum are downloaded, since a store guards its own objects
        against decay. A plain disk does not, so there each shard is verified.
        """
        if self._remote.local_path:
            both = [shard for name, shard in shard_index.shards.items() if name in sizes]
            contents = ((shard, self._remote.read(shard.name, sizes[shard.name])) for shard in both)
            return {shard.name: shard for shard, content in contents if shards.is_intact(shard, content)}
        candidates, ranges = [], []
        for name, shard in shard_index.shards.items():
            if sizes.get(name) == os.path.getsize(path := shard_index.path(name)):
                with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view:
                    start = view.rfind(shard.checksum)
                candidates.append(shard)
                ranges.append((name, start, start + len(shard.checksum)))
        checksums = zip(candidates, self._remote.read_ranges(ranges), strict=True)
        return {shard.name: shard for shard, checksum in checksums if shard.checksum == checksum}

    def remove(self, names: Iterable[str]) -> None:
        names = list(names)
        self._remote.remove(names)
        for name in names:
            self._copied.pop(name, None)

    def clear(self) -> None:
        """Delete the job from the mirror."""
        self._remote.clear()
        self._copied, self._copied_partial = {}, set()

    def update(self, manifest: Manifest, local_shards: Iterable[Shard]) -> None:
        """Tell the upload thread what the output folder holds now."""
        self._wanted = manifest, list(local_shards)
        self._changed.set()

    def start(self) -> None:
        """Start the upload thread. During an outage the job goes on, and shards wait on the local disk."""
        self._thread = threading.Thread(target=self._upload_loop, name="mirror", daemon=True)
        self._thread.start()

    def _upload_loop(self) -> None:
        failures = 0
        while self._changed.wait() and not self._finishing.is_set():
            self._changed.clear()
            try:
                self._copy()
                failures, pause = 0, COMMIT_SECONDS if self._remote.has_commits else 0.0
            except Exception as error:
                if not failures:
                    self._notify(f"copying to {self.url} fails, and is being retried: {_cause(error)}")
                failures, pause = (
                    failures + 1,
                    min(RETRY_SECONDS * 2 ** min(failures, 16), _MAX_RETRY_SECONDS),
                )
                self._changed.set()
            if self._finishing.wait(pause):
                return

    def finish(self) -> None:
        """Stop the upload thread and copy the last update. Raise Stopped if that keeps failing."""
        self._finishing.set()
        self._changed.set()
        if self._thread:
            self._thread.join()
        failures, progressed_at = 0, time.monotonic()
        while True:
            copied = len(self._copied)
            try:
                self._forget_deleted()
                return self._copy()
            except Exception as error:
                if len(self._copied) > copied:
                    failures, progressed_at = 0, time.monotonic()
                failures += 1
                if (
                    failures == _FINAL_ATTEMPTS
                    or time.monotonic() - progressed_at >= time_limits.TIMEOUT_SECONDS
                ):
                    raise Stopped(
                        f"cannot copy to the mirror {self.url}: {_cause(error)}; the rows are safe in "
                        f"{self._folder}, and the same command copies them"
                    ) from error
                time.sleep(RETRY_SECONDS * 2 ** (failures - 1))

    def close(self) -> None:
        """Have the upload thread end after its current request, without waiting for it."""
        self._is_closed = True
        self._finishing.set()
        self._changed.set()

    def _forget_deleted(self) -> None:
        """Arrange for files that were deleted from the mirror during the run to be uploaded again."""
        present = self._remote.sizes()
        self._copied = {name: shard for name, shard in self._copied.items() if name in present}
        self._copied_manifest = None

    def _copy(self) -> None:
        """Upload the shards that the mirror lacks, and then the manifest."""
        assert self._wanted
        manifest, local_shards = self._wanted
        if not self._copied and self._copied_manifest is None:
            # The manifest also goes first, so that a new machine can resume from the first shard on.
            self._upload({}, replace(manifest, state="running"))
        batch: dict[Shard, bytes] = {}
        for shard in local_shards:
            if self._copied.get(shard.name) != shard and (content := self._content_of(shard)):
                is_full = sum(map(len, batch.values())) + len(content) > _MAX_UPLOAD_BYTES
                if batch and (is_full or len(batch) == self._remote.files_per_upload):
                    self._upload(batch, None)
                    batch = {}
                batch[shard] = content
        if batch or manifest != self._copied_manifest:
            self._upload(batch, manifest)
        self._copy_partial_rows()

    def _copy_partial_rows(self) -> None:
        """Upload the new files of partial rows, and only then delete those that they have replaced."""
        local, batch = set(partial_rows.names(self._folder)), dict[str, bytes]()
        waiting = sorted(local - self._copied_partial)
        while waiting and not self._is_closed:
            try:
                batch[waiting[-1]] = (self._folder / waiting[-1]).read_bytes()
            except FileNotFoundError:  # A later file has just replaced it, and `update` is about to say so.
                return
            waiting.pop()
            is_full = sum(map(len, batch.values())) >= _MAX_UPLOAD_BYTES
            if not waiting or is_full or len(batch) == self._remote.files_per_upload:
                self._remote.upload(batch)
                self._copied_partial.update(batch)
                batch = {}
        if (replaced := self._copied_partial - local) and not self._is_closed:
            self._remote.remove(sorted(replaced))
            self._copied_partial -= replaced

    def _upload(self, batch: dict[Shard, bytes], manifest: Manifest | None) -> None:
        """Upload some shards, and then the manifest if one is given."""
        if self._is_closed:
            return
        files = {shard.name: content for shard, content in batch.items()}
        self._remote.upload(files | ({MANIFEST: manifest.encode()} if manifest else {}))
        self._copied.update((shard.name, shard) for shard in batch)
        self._copied_manifest = manifest or self._copied_manifest

    def _content_of(self, shard: Shard) -> bytes | None:
        """Return a local shard's bytes, or None if it has been deleted or changed since it was written."""
        with suppress(FileNotFoundError):
            content = (self._folder / shards.DATA / shard.name).read_bytes()
            if shards.is_intact(shard, content):
                return content
        return None


def _cause(error: Exception) -> str:
    return error.cause if isinstance(error, RemoteError) else describe(error)
