"""Finds a model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import tqdm

from batchgen.core.errors import Refused
from batchgen.core.status import announce
from batchgen.model.quantized import INSTEAD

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
# These are not in SMALL_FILES, which decide stored fingerprints.
_MORE_SMALL_FILES = ["additional_chat_templates/*.jinja", "*quant_config.json", "quantize_config.json"]
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
SAMPLES, SAMPLE_BYTES = 64, 4096


class ModelFiles:
    """A model's files. The small ones are fetched at once, and the weights only when they are asked for."""

    def __init__(self, model: str, revision: str | None) -> None:
        self.name = model
        self.revision: str | None = None  # the commit, for a model from the hub
        self.folder = Path(os.path.expanduser(model))
        if self.folder.is_dir():
            if revision:
                raise Refused(f"--revision is for models on the hub, and {model} is a folder")
        elif model.lower().endswith(".gguf"):
            raise _gguf_refusal(model)
        elif self.folder.exists():
            raise Refused(f"--model {model} is a file; give the folder that holds config.json")
        elif model.startswith((".", "/", "~")):
            raise Refused(f"there is no model folder {model}")
        else:
            with self._hub_errors(revision):
                self.folder = _download_small_files(model, revision)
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
        """Return the files of the first of these formats that the model has, downloading them if need be."""
        try:
            for name in names:
                if files := self._fetch_format(name):
                    return files
        except Refused:
            # Without the hub there is no telling which formats exist, but a later one may be in the cache.
            for name in names if self.revision else ():
                cached = [self.folder / each for each in self._shard_names(name) or [name]]
                if all(file.is_file() for file in cached):
                    return cached
            raise
        self.refuse_gguf(has_config=False)
        raise Refused(f"{self.name} has no weights: expected {' or '.join(names)}")

    def refuse_gguf(self, has_config: bool) -> None:
        """Refuse a model that has only GGUF files. On the hub, its name has to tell that."""
        if self.revision:
            is_gguf = "gguf" in self.name.lower() and not has_config
        else:
            has_others = has_config and any(any(self.folder.glob(f"{name}*")) for name in WEIGHT_FILES)
            is_gguf = not has_others and any(self.folder.glob("*.gguf"))
        if is_gguf:
            raise _gguf_refusal(self.name)

    def fingerprint(self) -> str:
        """Return a hash that identifies the model by its contents: its commit, or samples of its files."""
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

    def _shard_names(self, name: str) -> list[str]:
        """Return the files into which a format is split, or none if it has no index."""
        return sorted(set((self.read_json(f"{name}.index.json") or {}).get("weight_map", {}).values()))

    def _fetch_format(self, name: str) -> list[Path]:
        """Return the one file or the shards of a format, or none if the model lacks that format."""
        if file := self._fetch(name):
            return [file]
        shards = {shard: self._fetch(shard) for shard in self._shard_names(name)}
        if missing := [shard for shard, file in shards.items() if file is None]:
            raise Refused(f"{self.name} lacks {missing[0]}, which {name}.index.json lists")
        return [file for file in shards.values() if file]

    def _fetch(self, name: str) -> Path | None:
        """Return a file of the model, or None if it has no such file."""
        file = self.folder / name
        if file.is_file() or not self.revision:
            return file if file.is_file() else None
        if (self.folder / f"{name}.index.json").exists():
            return None
        announce(f"downloading {name} of {self.name}")
        with self._hub_errors(self.revision):
            try:
                return Path(hf_hub_download(self.name, name, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                return None

    @contextmanager
    def _hub_errors(self, revision: str | None) -> Iterator[None]:
        """Turn the hub client's exceptions into refusals that say what to do."""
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
        except Exception as error:  # such as a broken transfer or a full disk
            raise Refused(f"{name} could not be downloaded: {error}") from None


def _gguf_refusal(model: str) -> Refused:
    return Refused(f"{model} is in GGUF, llama.cpp's format; {INSTEAD}")


def _download_small_files(model: str, revision: str | None) -> Path:
    """Return the model's folder in the hub's cache. Without the hub, it has only what was cached before."""
    patterns = [*SMALL_FILES, *_MORE_SMALL_FILES, *PROCESSOR_FILES]
    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=patterns, tqdm_class=_SilentProgress)
        )
    except errors.LocalEntryNotFoundError as error:
        # A cache that transformers filled has only the files that it read, which may be fewer than these.
        for name in ("config.json", "adapter_config.json"):
            if isinstance(cached := try_to_load_from_cache(model, name, revision=revision), str):
                logging.getLogger("batchgen").warning(
                    f"running {model} with the files that are cached: {error}"
                )
                return Path(cached).parent
        raise


def find_in_background(model: str, revision: str | None) -> Future[ModelFiles]:
    """Find a model on a daemon thread, so that a hub which does not answer cannot delay an interrupt."""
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
