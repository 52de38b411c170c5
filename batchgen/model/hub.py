"""Finds a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download
from huggingface_hub.utils import tqdm

from batchgen.core.errors import Refused

# Everything but the weights. No code is among them, and none is ever run.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "*.index.json",
]
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
SAMPLES, SAMPLE_BYTES = 64, 4096


class ModelFiles:
    """The small files are fetched at once, and the weights only when they are asked for."""

    def __init__(self, model: str, revision: str | None) -> None:
        self.name = model
        self.revision: str | None = None  # the commit, for a model from the hub
        self.folder = Path(os.path.expanduser(model))
        if self.folder.is_dir():
            if revision:
                raise Refused(f"--revision is for models on the hub, and {model} is a folder")
        elif self.folder.exists():
            raise Refused(f"--model {model} is a file; give the folder that holds config.json")
        elif model.startswith((".", "/", "~")):
            raise Refused(f"there is no model folder {model}")
        else:
            with self._hub_errors(revision):
                self.folder = Path(
                    snapshot_download(
                        model, revision=revision, allow_patterns=SMALL_FILES, tqdm_class=_SilentProgress
                    )
                )
            self.revision = self.folder.name

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.folder / name
        if not path.exists():
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise Refused(f"{path} cannot be read: {error}") from None
        if not isinstance(content, dict):
            raise Refused(f"{path} is not a JSON object")
        return content

    def weights(self, names: tuple[str, ...] = WEIGHT_FILES) -> list[Path]:
        for name in names:
            if file := self._fetch(name):
                return [file]
            if index := self.read_json(f"{name}.index.json"):
                shards = {
                    shard: self._fetch(shard) for shard in sorted(set(index.get("weight_map", {}).values()))
                }
                if missing := [shard for shard, file in shards.items() if file is None]:
                    raise Refused(f"{self.name} lacks {missing[0]}, which {name}.index.json lists")
                return [file for file in shards.values() if file]
        raise Refused(f"{self.name} has no weights: expected {' or '.join(names)}")

    def fingerprint(self) -> str:
        """Tells models apart by their contents, wherever they lie."""
        if self.revision:
            return self.revision
        digest = hashlib.sha256()
        patterns = [*SMALL_FILES, "*.safetensors", "*model*.bin"]
        for file in sorted(
            {file for pattern in patterns for file in self.folder.glob(pattern) if file.is_file()}
        ):
            size = file.stat().st_size
            digest.update(f"{file.name} {size}".encode())
            with file.open("rb") as content:
                for start in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
                    content.seek(start)
                    digest.update(content.read(SAMPLE_BYTES))
        return digest.hexdigest()[:40]

    def _fetch(self, name: str) -> Path | None:
        file = self.folder / name
        if file.is_file() or not self.revision:
            return file if file.is_file() else None
        if (self.folder / f"{name}.index.json").exists():
            return None
        with self._hub_errors(self.revision):
            try:
                return Path(hf_hub_download(self.name, name, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                return None

    @contextmanager
    def _hub_errors(self, revision: str | None) -> Iterator[None]:
        name, log_in = self.name, "run `hf auth login` or set HF_TOKEN"
        try:
            yield
        except errors.GatedRepoError:
            raise Refused(
                f"{name} is gated: accept its terms at https://huggingface.co/{name}, then {log_in}"
            ) from None
        except errors.RevisionNotFoundError:
            raise Refused(f"{name} has no revision {revision!r}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise Refused(
                f"{name!r} is neither a folder nor a model on the hub; if it is private, {log_in}"
            ) from None
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if response is not None:
                raise Refused(
                    f"the hub answered {response.status_code} for {name}: check the name, "
                    f"and if it is private, {log_in}"
                ) from None
            raise Refused(
                f"{name} is not in the cache, and the hub cannot be reached: check the network and "
                "HF_HUB_OFFLINE, or give --model a folder"
            ) from None
        except (
            Exception
        ) as error:  # a broken transfer or a full disk, in the words of whichever client is in use
            raise Refused(f"{name} could not be downloaded: {error}") from None


def find_in_background(model: str, revision: str | None) -> Future[ModelFiles]:
    """On a daemon thread, so that a hub which does not answer cannot hold up an interrupt."""
    found: Future[ModelFiles] = Future()

    def find() -> None:
        try:
            found.set_result(ModelFiles(model, revision))
        except Exception as error:
            found.set_exception(error)

    threading.Thread(target=find, daemon=True).start()
    return found


class _SilentProgress(tqdm):
    """The small files need no progress bar."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})
