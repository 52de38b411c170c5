"""Whatever transformers loads from the hub's cache with HF_HUB_OFFLINE=1, batchgen loads too."""

import json

import pytest
import torch
import transformers
from huggingface_hub import constants

import tiny
from batchgen.core.errors import Refused
from batchgen.model.hub import ModelFiles

NAME, COMMIT = "someone/model", "c0ffee" * 6 + "abcd"


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Return the folder of a cached model with everything but its weights, and that model's tensors."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository, model = tmp_path / "models--someone--model", tiny.build("llama")
    tiny.save(model, folder := repository / "snapshots" / COMMIT)
    (folder / "model.safetensors").unlink()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    return folder, model.state_dict()


def write_index(folder, name, tensors, shard):
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard)}
    (folder / f"{name}.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("revision", [None, COMMIT])
@pytest.mark.parametrize("file", ["pytorch_model.bin", "pytorch_model-00001-of-00001.bin"])
def test_weights_in_the_older_format(snapshot, file, revision):
    folder, tensors = snapshot
    torch.save(tensors, folder / file)
    if file != "pytorch_model.bin":
        write_index(folder, "pytorch_model.bin", tensors, file)
    transformers.AutoModelForCausalLM.from_pretrained(
        NAME, revision=revision, cache_dir=constants.HF_HUB_CACHE
    )
    files = ModelFiles(NAME, revision)
    assert (files.revision, files.weights()) == (COMMIT, [folder / file])

    # `batchgen plan` caches the index of every format, but no weights.
    write_index(folder, "model.safetensors", tensors, "model-00001-of-00001.safetensors")
    assert files.weights() == [folder / file]
    (folder / file).unlink()
    with pytest.raises(Refused, match="not in the cache"):
        files.weights()


def test_a_cache_that_lacks_a_small_file_runs_with_a_warning(snapshot, caplog):
    tree_cache = pytest.importorskip("huggingface_hub._tree_cache")
    folder, _ = snapshot
    listing = {
        name: tree_cache.TreeCacheEntry(size=1, blob_id="0" * 40) for name in ("config.json", "vocab.json")
    }
    tree_cache.write_tree_cache(str(folder.parents[1]), COMMIT, listing)
    transformers.AutoTokenizer.from_pretrained(NAME, cache_dir=constants.HF_HUB_CACHE)
    assert ModelFiles(NAME, None).folder == folder
    assert "vocab.json" in caplog.text
