"""Implements `--mirror`, a copy of the output folder at an fsspec URL.

A background thread uploads each new shard. A job on a new machine resumes by downloading the shards.
"""

import mmap
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from batchgen.core.errors import BatchgenError, Refused, Stopped
from batchgen.outputs import shards
from batchgen.outputs.disk import describe
from batchgen.outputs.manifest import MANIFEST, Manifest
from batchgen.outputs.shard_index import ShardIndex, check_shards_belong

RETRY_SECONDS = 0.25  # the wait after a first failure, which doubles with each further one
_MAX_RETRY_SECONDS = 60.0
_FINAL_ATTEMPTS = 5  # at the end of a run, give up after this many attempts without progress


class Mirror:
    """The remote copy of one output folder."""

    def __init__(self, url: str, folder: Path, notify: Callable[[str], None]) -> None:
        import fsspec

        self.url, self._folder, self._notify = url, folder, notify
        with self._remote_errors():
            self._fs, root = fsspec.core.url_to_fs(url)
        self._root = root.rstrip("/")
        if "file" in self._fs.protocol and Path(root).resolve().is_relative_to(folder.resolve()):
            raise Refused("--mirror must lie outside the output folder")
        self._copied: set[str] = set()  # the files that the mirror is known to have
        self._changed, self._closing = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    @contextmanager
    def _remote_errors(self) -> Iterator[None]:
        """Convert any exception from the remote file system into a refusal that names the mirror."""
        try:
            yield
        except BatchgenError:
            raise
        except Exception as error:  # each fsspec back end has exceptions of its own
            raise Refused(f"cannot use the mirror {self.url}: {describe(error)}") from error

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name == MANIFEST else f"{self._root}/{shards.DATA}/{name}"

    def manifest(self) -> Manifest | None:
        """Return the mirror's manifest, or None if it has none."""
        with self._remote_errors(), suppress(FileNotFoundError):
            return Manifest.decode(self._fs.cat_file(self._path(MANIFEST)), f"{self.url}/{MANIFEST}")
        return None

    def sizes(self) -> dict[str, int]:
        """Return the size in bytes of each shard in the mirror, by name."""
        with self._remote_errors(), suppress(FileNotFoundError):
            self._fs.invalidate_cache()
            entries = self._fs.ls(f"{self._root}/{shards.DATA}", detail=True)
            found = {posixpath.basename(each["name"]): each["size"] for each in entries}
            return {name: size for name, size in sorted(found.items()) if shards.NAME.fullmatch(name)}
        return {}

    def check_shards_belong(self, manifest: Manifest | None) -> None:
        """Refuse if a file in the mirror is named like a shard but does not belong to the job."""
        sizes = self.sizes()

        def footer_of(name: str) -> bytes:
            with self._remote_errors():
                return bytes(
                    self._fs.cat_file(self._path(name), start=max(0, sizes[name] - shards.FOOTER_BYTES))
                )

        check_shards_belong(sizes, manifest, footer_of, self.url.rstrip("/"))

    def restore(self, shard_index: ShardIndex) -> None:
        """Download the shards that only the mirror has, and delete its damaged or outdated ones.

        If both sides have a row, a successful result replaces a failed one. Otherwise the local row is kept.
        """
        sizes, fetched = self.sizes(), 0
        self._copied = self._equal_to_local(shard_index, sizes)
        for name in [name for name in sizes if name not in self._copied]:
            with self._remote_errors():
                content = self._fs.cat_file(self._path(name))
            try:
                shard, rows = shards.decode(name, content)
                superseded = shard_index.superseded(shard, rows)
            except shards.Damaged as damage:
                self._notify(f"the mirror's shard {name} is not used: {damage}")
                self.remove([name])
                continue
            if superseded:
                self.remove(self._copied.intersection(superseded))
                shard_index.remove(superseded)
            if shard_index.adopt(shard, rows, content):
                self._copied.add(name)
                fetched += 1
            else:
                self.remove([name])
        if fetched:
            self._notify(f"fetched {fetched:,} shards from {self.url}")

    def _equal_to_local(self, shard_index: ShardIndex, sizes: dict[str, int]) -> set[str]:
        """Return the names of the shards that are the same locally and in the mirror.

        Two machines that resumed from one mirror can give the same name to different shards, so the checksums
        are compared. Only the bytes of each checksum are downloaded.
        """
        names = [
            name for name in shard_index.shards if sizes.get(name) == os.path.getsize(shard_index.path(name))
        ]
        if not names:
            return set()
        checksums = [shard_index.shards[name].checksum for name in names]
        starts = []
        for name, checksum in zip(names, checksums, strict=True):
            with (
                open(shard_index.path(name), "rb") as file,
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view,
            ):
                starts.append(view.rfind(checksum))
        ends = [start + len(checksum) for start, checksum in zip(starts, checksums, strict=True)]
        with self._remote_errors():
            remote = self._fs.cat_ranges([self._path(name) for name in names], starts, ends, on_error="raise")
        return {name for name, local, other in zip(names, checksums, remote, strict=True) if local == other}

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with self._remote_errors(), suppress(FileNotFoundError):
                self._fs.rm_file(self._path(name))
            self._copied.discard(name)

    def clear(self) -> None:
        """Delete the job from the mirror. The manifest goes last, because it identifies the shards."""
        self.remove([*self.sizes(), MANIFEST])

    def start(self, shard_index: ShardIndex) -> None:
        """Start the upload thread. During an outage the job goes on, and shards wait on the local disk."""
        self._thread = threading.Thread(
            target=self._upload_loop, args=(shard_index,), name="mirror", daemon=True
        )
        self._thread.start()
        self.wake()

    def wake(self) -> None:
        """Tell the upload thread that there is something new to copy."""
        self._changed.set()

    def _upload_loop(self, shard_index: ShardIndex) -> None:
        failures = 0
        while self._changed.wait() and not self._closing.is_set():
            self._changed.clear()
            try:
                self._copy(shard_index)
                failures = 0
            except Exception as error:
                failures += 1
                if failures == 3:
                    self._notify(f"copying to {self.url} fails, and is being retried: {describe(error)}")
                self._closing.wait(min(RETRY_SECONDS * 2 ** min(failures - 1, 16), _MAX_RETRY_SECONDS))
                self._changed.set()
            if self._closing.is_set():
                return

    def finish(self, shard_index: ShardIndex) -> None:
        """Stop the upload thread and copy the remaining shards. Raise Stopped if that keeps failing."""
        self._closing.set()
        self.wake()
        if self._thread:
            self._thread.join()
        failures = 0
        while True:
            copied = len(self._copied)
            try:
                return self._copy(shard_index)
            except Exception as error:
                failures = 1 if len(self._copied) > copied else failures + 1
                if failures == _FINAL_ATTEMPTS:
                    raise Stopped(
                        f"cannot copy to the mirror {self.url}: {describe(error)}; the rows are safe in "
                        f"{self._folder}, and the same command copies them"
                    ) from error
                time.sleep(RETRY_SECONDS * 2 ** (failures - 1))

    def _copy(self, shard_index: ShardIndex) -> None:
        """Upload the shards that the mirror lacks, and then the current manifest."""
        if MANIFEST not in self._copied:  # first, so that the mirror never has shards of an unknown job
            self._fs.makedirs(f"{self._root}/{shards.DATA}", exist_ok=True)
            self._put(MANIFEST, self._folder / MANIFEST)
        for name in list(shard_index.shards):
            if name not in self._copied:
                self._put(name, shard_index.path(name))
        self._put(MANIFEST, self._folder / MANIFEST)

    def _put(self, name: str, local: Path) -> None:
        """Upload one file so that it never appears incomplete under its real name."""
        if self._fs.async_impl or "hf" in self._fs.protocol:  # uploads to object stores are atomic
            self._fs.pipe_file(self._path(name), local.read_bytes())
        else:
            temporary = f"{self._root}/.unfinished"
            self._fs.pipe_file(temporary, local.read_bytes())
            self._fs.mv(temporary, self._path(name))
        self._copied.add(name)
