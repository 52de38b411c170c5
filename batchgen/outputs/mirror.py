"""`--mirror`: a copy of the output at an fsspec URL, kept up in the background and resumed from."""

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
from batchgen.outputs.shard_index import ShardIndex, check_own

RETRY_SECONDS = 0.25  # the first wait after a failure; each next one is twice as long
_LONGEST_WAIT = 60.0
_LAST_TRIES = 5


class Mirror:
    def __init__(self, url: str, folder: Path, notify: Callable[[str], None]) -> None:
        import fsspec

        self.url, self._folder, self._notify = url, folder, notify
        with self._reaching():
            self._fs, root = fsspec.core.url_to_fs(url)
        self._root = root.rstrip("/")
        if "file" in self._fs.protocol and Path(root).resolve().is_relative_to(folder.resolve()):
            raise Refused("--mirror must lie outside the output folder")
        self._copied: set[str] = set()
        self._changed, self._closing = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except BatchgenError:
            raise
        except Exception as error:  # each fsspec back end has exceptions of its own
            raise Refused(f"cannot use the mirror {self.url}: {describe(error)}") from error

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name == MANIFEST else f"{self._root}/{shards.DATA}/{name}"

    def manifest(self) -> Manifest | None:
        with self._reaching(), suppress(FileNotFoundError):
            return Manifest.decode(self._fs.cat_file(self._path(MANIFEST)), f"{self.url}/{MANIFEST}")
        return None

    def sizes(self) -> dict[str, int]:
        """The shards that are there."""
        with self._reaching(), suppress(FileNotFoundError):
            self._fs.invalidate_cache()
            entries = self._fs.ls(f"{self._root}/{shards.DATA}", detail=True)
            found = {posixpath.basename(each["name"]): each["size"] for each in entries}
            return {name: size for name, size in sorted(found.items()) if shards.NAME.fullmatch(name)}
        return {}

    def check_own(self, manifest: Manifest | None) -> None:
        sizes = self.sizes()

        def footer_of(name: str) -> bytes:
            with self._reaching():
                return bytes(
                    self._fs.cat_file(self._path(name), start=max(0, sizes[name] - shards.FOOTER_BYTES))
                )

        check_own(sizes, manifest, footer_of, self.url.rstrip("/"))

    def restore(self, shard_index: ShardIndex) -> None:
        """Fetch what only the mirror has. An answer beats a failure, and otherwise the local row stands."""
        sizes, fetched = self.sizes(), 0
        self._copied = self._equal_to_local(shard_index, sizes)
        for name in [name for name in sizes if name not in self._copied]:
            with self._reaching():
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
        """Two machines that resumed from one mirror give one name to different shards: compare checksums."""
        names = [
            name for name in shard_index.shards if sizes.get(name) == os.path.getsize(shard_index.path(name))
        ]
        if not names:
            return set()
        sums = [shard_index.shards[name].checksum for name in names]
        starts = []
        for name, checksum in zip(names, sums, strict=True):
            with (
                open(shard_index.path(name), "rb") as file,
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view,
            ):
                starts.append(view.rfind(checksum))
        ends = [start + len(checksum) for start, checksum in zip(starts, sums, strict=True)]
        with self._reaching():
            theirs = self._fs.cat_ranges([self._path(name) for name in names], starts, ends, on_error="raise")
        return {name for name, ours, other in zip(names, sums, theirs, strict=True) if ours == other}

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with self._reaching(), suppress(FileNotFoundError):
                self._fs.rm_file(self._path(name))
            self._copied.discard(name)

    def clear(self) -> None:
        self.remove([*self.sizes(), MANIFEST])

    def follow(self, shard_index: ShardIndex) -> None:
        """Start copying. An outage never holds up the job: its shards wait on the local disk."""
        self._thread = threading.Thread(target=self._keep_up, args=(shard_index,), name="mirror", daemon=True)
        self._thread.start()
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    def _keep_up(self, shard_index: ShardIndex) -> None:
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
                self._closing.wait(min(RETRY_SECONDS * 2 ** min(failures - 1, 16), _LONGEST_WAIT))
                self._changed.set()
            if self._closing.is_set():
                return

    def finish(self, shard_index: ShardIndex) -> None:
        """Copy what is left, or raise Stopped."""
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
                if failures == _LAST_TRIES:
                    raise Stopped(
                        f"cannot copy to the mirror {self.url}: {describe(error)}; the rows are safe in "
                        f"{self._folder}, and the same command copies them"
                    ) from error
                time.sleep(RETRY_SECONDS * 2 ** (failures - 1))

    def _copy(self, shard_index: ShardIndex) -> None:
        if MANIFEST not in self._copied:  # first, so that the mirror never has shards of an unknown job
            self._fs.makedirs(f"{self._root}/{shards.DATA}", exist_ok=True)
            self._put(MANIFEST, self._folder / MANIFEST)
        for name in list(shard_index.shards):
            if name not in self._copied:
                self._put(name, shard_index.path(name))
        self._put(MANIFEST, self._folder / MANIFEST)

    def _put(self, name: str, local: Path) -> None:
        if self._fs.async_impl or "hf" in self._fs.protocol:  # a store shows an object only when it is whole
            self._fs.pipe_file(self._path(name), local.read_bytes())
        else:
            draft = f"{self._root}/.unfinished"
            self._fs.pipe_file(draft, local.read_bytes())
            self._fs.mv(draft, self._path(name))
        self._copied.add(name)
