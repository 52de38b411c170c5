"""The output folder as one part of a job changes it, while other parts may be doing the same."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from batchgen.core.errors import Refused
from batchgen.outputs import disk
from batchgen.outputs.manifest import MANIFEST, Manifest
from batchgen.outputs.shard_index import ShardIndex, shard_names
from batchgen.outputs.store import Store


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

    def proceed(self, manifest: Manifest, retry_errors: bool) -> None:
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
