"""A job's output at an fsspec URL, such as a mirror in a bucket.

All requests to the store are made here. Each has a time limit, and none relies on a cached listing.
"""

import posixpath
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.core.errors import Refused
from batchgen.outputs import partial_rows, shards
from batchgen.outputs.manifest import MANIFEST, Manifest, Unreadable
from batchgen.outputs.shard_index import ShardIndex
from batchgen.outputs.time_limits import RemoteError, Requests

_RANGES_PER_REQUEST = 32
_FILES_PER_COMMIT = 100
_UNFINISHED = ".unfinished"


class RemoteFolder:
    """The manifest and the shards at a URL. A file is known by its bare name."""

    def __init__(self, url: str, notify: Callable[[str], None] | None = None) -> None:
        import fsspec

        self.url = url.rstrip("/")
        self._requests = Requests(self.url, notify)
        self._fs, root = self._requests.run(
            lambda: fsspec.core.url_to_fs(url)
        )  # some back ends connect at once
        self._root = root.rstrip("/")
        protocols = {self._fs.protocol} if isinstance(self._fs.protocol, str) else set(self._fs.protocol)
        self.local_path = Path(root) if "file" in protocols else None
        self.has_commits = "hf" in protocols and not self._root.startswith("buckets/")
        # An object store has no folders, and shows an object only once it is complete.
        self._is_object_store = "hf" in protocols or (self._fs.async_impl and "sftp" not in protocols)
        self.files_per_upload = _FILES_PER_COMMIT if self.has_commits else 1

    def _path(self, name: str) -> str:
        return f"{self._root}/{shards.DATA}/{name}" if shards.NAME.fullmatch(name) else f"{self._root}/{name}"

    def _list(self, folder: str) -> dict[str, int]:
        """Return the size in bytes of each entry of a folder, by name."""
        self._fs.invalidate_cache()
        try:
            entries = self._requests.run(
                lambda: self._fs.ls(folder, detail=True), passes=(FileNotFoundError,)
            )
        except FileNotFoundError:
            return {}
        return {posixpath.basename(each["name"]): each["size"] or 0 for each in entries}

    def entries(self) -> dict[str, int]:
        """Return the size in bytes of everything beside the manifest, by name."""
        return self._list(self._root)

    def partial_files(self) -> dict[str, int]:
        """Return the size in bytes of each file of partial rows."""
        return {name: size for name, size in self.entries().items() if partial_rows.NAME.fullmatch(name)}

    def sizes(self) -> dict[str, int]:
        """Return the size in bytes of each shard, sorted by name."""
        found = self._list(f"{self._root}/{shards.DATA}")
        return {name: size for name, size in sorted(found.items()) if shards.NAME.fullmatch(name)}

    def manifest(self) -> Manifest:
        """Return the manifest, or raise Unreadable if it is missing or damaged."""
        # It is looked up in a listing, because without the right to list the whole bucket, S3 may answer a
        # request for a missing key with "access denied".
        size = self._list(self._root).get(MANIFEST)
        if size is None:
            raise Unreadable.missing(self.url)
        return Manifest.decode(self.read(MANIFEST, size), f"{self.url}/{MANIFEST}")

    def check_bucket_exists(self) -> None:
        """Refuse a bucket or a hub repository that does not exist. batchgen never creates one."""
        if not self._is_object_store:
            return
        is_hub = "hf" in self._fs.protocol
        bucket = self._root if is_hub else self._root.partition("/")[0]
        look_up = self._fs.resolve_path if is_hub else self._fs.info
        try:
            self._requests.run(lambda: look_up(bucket), passes=(FileNotFoundError,))
        except FileNotFoundError:
            raise self._requests.error(
                "there is no such repository" if is_hub else "there is no such bucket"
            ) from None
        except RemoteError:
            pass  # credentials for one prefix may not ask about the bucket

    def read(self, name: str, size: int, start: int | None = None) -> bytes:
        """Return a file of `size` bytes, or its end from `start` on."""
        return bytes(self._requests.run(lambda: self._fs.cat_file(self._path(name), start=start), size))

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Return the bytes of each (name, start, end), fetched concurrently where the store allows."""
        found: list[bytes] = []
        for at in range(0, len(ranges), _RANGES_PER_REQUEST):
            names, starts, ends = map(list, zip(*ranges[at : at + _RANGES_PER_REQUEST], strict=True))
            paths = list(map(self._path, names))
            found += self._requests.run(partial(self._fs.cat_ranges, paths, starts, ends, on_error="raise"))
        return found

    def upload(self, files: Mapping[str, bytes]) -> None:
        """Write files in order, so that none ever appears incomplete. On the hub they form one commit."""
        if self.has_commits:
            return self._commit(files, [])
        for name, content in files.items():
            self._requests.run(partial(self._put, self._path(name), content), len(content))

    def _put(self, path: str, content: bytes) -> None:
        if self._is_object_store:  # where `makedirs` would create the bucket, or fail for lack of rights
            self._fs.pipe_file(path, content)
            return
        self._fs.makedirs(f"{self._root}/{shards.DATA}", exist_ok=True)
        temporary = self._path(f"{_UNFINISHED}-{uuid.uuid4().hex}")  # an abandoned request may still write
        self._fs.pipe_file(temporary, content)
        self._fs.mv(temporary, path)

    def remove(self, names: Sequence[str]) -> None:
        """Delete files in order. Those that do not exist are skipped."""
        if self.has_commits:
            present = {*self.sizes(), *self._list(self._root)} if names else set()
            names = [name for name in names if name in present]  # or the whole commit would fail
            for at in range(0, len(names), _FILES_PER_COMMIT):
                self._commit({}, names[at : at + _FILES_PER_COMMIT])
            return
        for name in names:
            with suppress(FileNotFoundError):
                self._requests.run(partial(self._fs.rm_file, self._path(name)), passes=(FileNotFoundError,))

    def clear(self) -> None:
        """Delete the job. The manifest goes last, because it identifies the shards."""
        self.sweep()
        self.remove([*self.partial_files(), *self.sizes(), MANIFEST])

    def sweep(self) -> None:
        """Delete the temporary files of uploads that were interrupted."""
        if not self._is_object_store:
            self.remove([name for name in self._list(self._root) if name.startswith(_UNFINISHED)])

    def _commit(self, added: Mapping[str, bytes], deleted: Sequence[str]) -> None:
        """Change several files of a hub repository at once. Its file system makes a commit for each."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        def commit() -> None:
            def in_repo(name: str) -> str:
                return str(self._fs.resolve_path(self._path(name)).path_in_repo)

            operations: list[Any] = [CommitOperationAdd(in_repo(name), added[name]) for name in added]
            operations += [CommitOperationDelete(in_repo(name)) for name in deleted]
            repo = self._fs.resolve_path(self._root)
            HfApi(self._fs.endpoint, self._fs.token).create_commit(
                repo.repo_id,
                operations,
                repo_type=repo.repo_type,
                revision=repo.revision,
                commit_message="Update the output of a batchgen job",
            )

        self._requests.run(commit, sum(map(len, added.values())))


class RemoteShardIndex(ShardIndex):
    """A read-only index of the shards at a URL. A shard is downloaded and verified whenever it is read."""

    def __init__(self, remote: RemoteFolder, manifest: Manifest) -> None:
        super().__init__(Path(), manifest)
        self._remote, self._sizes = remote, remote.sizes()

    def names(self) -> list[str]:
        return list(self._sizes)

    def inspect(self, name: str, verify: bool = False) -> tuple[shards.Shard, np.ndarray]:
        if name not in self._sizes:
            raise FileNotFoundError(name)
        return shards.decode(name, self.content(name))

    def content(self, name: str) -> bytes:
        return self._remote.read(name, self._sizes[name])

    def load(self, name: str, schema: pa.Schema | None) -> pa.Table:
        content = self.content(name)
        if name in self.shards and not shards.is_intact(self.shards[name], content):
            raise Refused(f"the shard {name} of {self._remote.url} changed while it was being read")
        return shards.read(name, pa.BufferReader(content), schema)
