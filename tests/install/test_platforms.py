"""Systems and environments that lack something: Windows, an old glibc, a GPU host with few packages."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import batchgen
from batchgen.cli import commands
from scripts import check_environment

ROOT = Path(__file__).parents[2]
LACKING = "datasets hypothesis jsonschema llguidance matplotlib peft polars pydantic ray scipy xdist"


def python_without(modules, code):
    prelude = f"import sys; sys.modules.update(dict.fromkeys({modules.split()}))\n"
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}"}
    line = [sys.executable, "-c", prelude + code]
    return subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_on_windows_the_command_says_what_is_supported():
    entry = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["batchgen"]
    module, function = entry.split(":")
    ended = python_without("fcntl resource termios", f"import {module}; {module}.{function}()")
    assert ended.returncode == 2
    assert re.fullmatch(r"error: .*Linux.*macOS.*WSL\n", ended.stderr)


@pytest.mark.parametrize("name", ["Generator", "run", "MapStep", "generate_dataset"])
def test_on_windows_python_says_so_too(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "fcntl", None)
    with pytest.raises(batchgen.BatchgenError, match="WSL"):
        getattr(batchgen, name)


def test_only_a_job_with_a_grammar_needs_llguidance(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    monkeypatch.delitem(sys.modules, "batchgen.text.grammars", raising=False)
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    job = ["run", f"{ROOT}/jobs/sample.parquet", "--model", str(tiny_model), "-o", f"{tmp_path}/out"]
    job += ["--limit", "1", "--max-tokens", "2", "--device", "cpu"]
    for flags in (["--regex", "a+"], ["--json-schema", f"{tmp_path}/schema.json"]):
        assert commands.execute([*job, *flags]) == 2
        assert re.fullmatch(r"error: .*pip install .*llguidance.*", capsys.readouterr().err.splitlines()[-1])
    assert commands.execute(job) == 0


@pytest.mark.parametrize(
    ("libc", "newest"),
    [
        (("glibc", "2.28"), "1.6.1"),
        (("glibc", "2.31"), "1.9.1"),
        (("glibc", "2.100"), "1.9.1"),
        (("", ""), "1.9.1"),
    ],
)
def test_the_wheel_asks_for_an_llguidance_that_has_a_wheel_here(libc, newest, tmp_path, monkeypatch):
    build = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(platform, "libc_ver", lambda: libc)
    with zipfile.ZipFile(tmp_path / build.build_wheel(str(tmp_path))) as wheel:
        metadata = message_from_bytes(wheel.read(f"batchgen-{batchgen.__version__}.dist-info/METADATA"))
    # There must be just one, since pip would fetch the newest release that the first of two allows.
    [asked] = [Requirement(each) for each in metadata.get_all("Requires-Dist") if "llguidance" in each]
    assert asked.marker is None
    assert list(asked.specifier.filter(["1.6.1", "1.7.0", "1.9.1"]))[-1] == newest


@pytest.mark.slow
def test_no_gpu_test_needs_a_package_that_a_gpu_host_may_lack(monkeypatch):
    flags = ["-m", "gpu", "--collect-only", "-q", "-rs", "--assert", "plain", "-p", "no:cacheprovider"]
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    ended = python_without(LACKING, f"import pytest; sys.exit(pytest.main({flags}))")
    assert ended.returncode == 0, ended.stdout[-3000:]
    skipped = re.findall(r"(tests/\S+\.py) needs", ended.stdout)
    assert "tests/schedule/test_properties.py" in skipped
    on_a_gpu = re.compile(r"mark\.gpu|def test_\w+\([^)]*\bbackend\b")  # that fixture brings the mark
    assert not [each for each in skipped if on_a_gpu.search((ROOT / each).read_text())]


@pytest.mark.parametrize(
    ("versions", "unmet"),
    [
        ({"datasets": None, "llguidance": None, "typer": "0.1"}, []),
        ({"torch": "2.12.0a0+git1234"}, []),
        ({"torch": "2.4.1", "pyarrow": None}, ["torch", "pyarrow"]),
    ],
)
def test_an_environment_is_judged_by_what_a_gpu_job_needs(versions, unmet, monkeypatch):
    installed = check_environment.metadata.version

    def version(name):
        if name in versions and versions[name] is None:
            raise check_environment.metadata.PackageNotFoundError(name)
        return versions.get(name) or installed(name)

    monkeypatch.setattr(check_environment.metadata, "version", version)
    assert [Requirement(each).name for each in check_environment.lacking()] == unmet


@pytest.fixture
def dry_make(tmp_path):
    """What make would run in a clone with no .venv, where python3 passes or fails its check."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")

    def run(*arguments, python3_will_do=True):
        (tmp_path / "python3").write_text(f"#!/bin/sh\nexit {int(not python3_will_do)}\n")
        (tmp_path / "python3").chmod(0o755)
        environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        line = ["make", "--dry-run", *arguments]
        return subprocess.check_output(line, cwd=tmp_path, env=environment, text=True)

    return run


def test_every_target_can_use_an_environment_that_is_there(dry_make):
    params = (ROOT / "Makefile").read_text() + (ROOT / "jobs/recipes.mk").read_text()
    targets = set(re.findall(r"^([a-z-]+):.*## ", params, re.MULTILINE)) - {"help", "install"}
    assert {"test-gpu", "bench-gpu", "run", "label"} < targets
    lines = dry_make(*targets, "PYTHON=/theirs/python").splitlines()
    assert len(lines) >= len(targets) and all(line.startswith("/theirs/python ") for line in lines)


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
def test_the_gpu_targets_install_only_if_they_must(dry_make, target):
    assert re.fullmatch(r"python3 -m (pytest|benchmarks).*\n", dry_make(target))
    assert "pip install" in dry_make(target, python3_will_do=False)


def test_make_run_installs_no_development_packages(dry_make):
    assert "pip install" in dry_make("run") and "[dev]" not in dry_make("run")
    assert "[dev]" in dry_make("test")
