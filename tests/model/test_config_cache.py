"""A config that transformers resolved in an earlier run, against one that it resolves now."""

import copy
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

import batchgen
import tiny
from batchgen.model import checkpoint, config_cache
from batchgen.model.checkpoint import Checkpoint
from batchgen_kernels import disk_cache
from job_helpers import jsonl, rows_of


@pytest.fixture
def resolutions(tmp_path, monkeypatch):
    """The configs that transformers has been given, in a process that seems not to have imported them."""
    kernels = disk_cache.folder("kernels")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    disk_cache.folder("kernels").parent.mkdir(parents=True)
    disk_cache.folder("kernels").symlink_to(kernels)
    monkeypatch.setattr(config_cache, "sys", SimpleNamespace(modules={}))
    given, original = [], checkpoint.read_config
    monkeypatch.setattr(checkpoint, "read_config", lambda stored: given.append(stored) or original(stored))
    return given


def saved(variant="llama", **changes):
    family, settings = tiny.VARIANTS[variant]
    transformers.AutoConfig.for_model(family, **copy.deepcopy(settings)).save_pretrained("model")
    file = Path("model/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return "model"


def facts(opened):
    return opened.spec, opened.dtype, opened.eos, opened.notices, opened.has_vision_tower


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_a_later_run_learns_the_same_without_transformers(resolutions, variant):
    folder = saved(variant, dtype="bfloat16")
    first, later = Checkpoint(folder), Checkpoint(folder)
    assert facts(later) == facts(first)
    assert len(resolutions) == 1
    assert later.spec == checkpoint.read_spec(transformers.AutoConfig.from_pretrained(folder))
    assert later.config.to_dict() == first.config.to_dict()


def test_another_config_or_option_is_resolved_afresh(resolutions):
    assert Checkpoint(saved()).spec.eps != 0.25
    assert Checkpoint(saved(rms_norm_eps=0.25)).spec.eps == 0.25
    assert Checkpoint("model", max_length=17).spec.max_length == 17
    for _ in range(2):
        assert Checkpoint("model", model_impl="transformers").notices
    assert len(resolutions) == 5


def test_other_code_resolves_it_afresh(resolutions, monkeypatch, tmp_path):
    Checkpoint(saved())
    monkeypatch.setattr(config_cache.transformers, "__version__", "5.999.0")
    Checkpoint("model")
    assert len(resolutions) == 2

    monkeypatch.setattr(config_cache, "__file__", str(tmp_path / "config_cache.py"))
    (tmp_path / "families").mkdir()
    for source in ("one", "other", "other"):
        (tmp_path / "families/llama.py").write_text(source)
        Checkpoint("model")
    assert len(resolutions) == 4

    monkeypatch.setattr(config_cache.transformers, "__version__", "5.999.0.dev0")
    Checkpoint("model"), Checkpoint("model")
    assert len(resolutions) == 6


def test_a_damaged_file_or_a_folder_that_cannot_be_written_only_costs_time(resolutions, monkeypatch):
    expected = facts(Checkpoint(saved()))
    [file] = disk_cache.folder("configs").iterdir()
    file.write_bytes(file.read_bytes()[:-10])
    assert facts(Checkpoint("model")) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert facts(Checkpoint("model")) == expected
    assert len(resolutions) == 3


def test_a_config_is_refused_every_time(resolutions):
    for _ in range(2):
        with pytest.raises(batchgen.BatchgenError, match="bidirectional"):
            Checkpoint(saved(is_causal=False))


def test_a_later_command_imports_no_config_class_and_gives_the_same_rows(resolutions, tiny_model):
    name = jsonl([{"prompt": "count to 3"}])
    batchgen.run(name, output="first", model=tiny_model, device="cpu", max_tokens=6, logprobs=0)
    assert len(resolutions) == 1
    slow = {"transformers.configuration_utils", "transformers.models", "torch._dynamo", "sympy", "accelerate"}
    script = (
        "import atexit, sys; from batchgen import cli; "
        f"atexit.register(lambda: print(sorted({slow} & set(sys.modules)))); cli.main()"
    )
    arguments = ["run", name, "-o", "later", "--model", tiny_model, "--device", "cpu"]
    arguments += ["--max-tokens", 6, "--logprobs", 0]
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr
    assert rows_of("later") == rows_of("first")
