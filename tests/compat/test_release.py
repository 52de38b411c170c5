"""What users wrote for batchgen 0.1.0, or stored with it, keeps working and gives the same results.

The files in release/ were made by that version (see make_release_files.py). Never make them with a later one.
"""

import json
import pickle
import runpy
import shutil
import subprocess
import sys
from dataclasses import field, make_dataclass
from pathlib import Path

import datasets
import pytest

from batchgen.core import options
from job_helpers import ROOT, manifest_of, rows_of, shards_of

RELEASE = Path(__file__).with_name("release")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def release_files(scratch_folder):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["batchgen", *arguments])
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("batchgen", run_name="__main__")
    assert not ending.value.code


def assert_same_rows_as_the_release(folder):
    expected = json.loads(json.dumps(EXPECTED["job"]))
    for completion in (each for row in expected for each in row["completions"]):
        completion["logprob"] = pytest.approx(completion["logprob"], abs=1e-3)
    assert rows_of(folder) == expected


def test_a_program_gives_the_same_results():
    assert runpy.run_path("program.py")["main"]() == EXPECTED["program"]


def test_a_job_file_gives_the_same_rows_and_the_same_identity(monkeypatch):
    run_command(monkeypatch, "run", "--job", "job.toml", "-o", "out")
    assert_same_rows_as_the_release("out")
    ours, theirs = manifest_of("out"), manifest_of("half")
    for key in ("model", "inputs"):
        assert ours[key] == theirs[key]
    assert ours["settings"].items() >= theirs["settings"].items()


def test_a_half_finished_output_folder_resumes(monkeypatch):
    stored = {shard: shard.read_bytes() for shard in shards_of("half")}
    assert len(rows_of("half")) == 3
    run_command(monkeypatch, "run", "--job", "job.toml", "-o", "half")
    assert_same_rows_as_the_release("half")
    assert manifest_of("half")["state"] == "finished"
    assert {shard: shard.read_bytes() for shard in stored} == stored


def test_a_pickled_map_step_gives_the_same_results():
    step = pickle.loads(Path("step.pickle").read_bytes())
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    try:
        mapped = datasets.Dataset.from_list(rows).map(step, batched=True)
    finally:
        step.close()
    assert list(mapped["completion"]) == EXPECTED["step"]


def test_a_pickled_map_step_loads_before_batchgen_is_imported(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'kernels'}")
    code = "import pickle; print(type(pickle.load(open('step.pickle', 'rb'))).__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "MapStep\n"


def test_options_that_a_pickled_map_step_lacks_take_their_defaults(monkeypatch):
    # A default from a factory is the hard case, because the class has no attribute to fall back on.
    for name in ("Prompting", "Options"):
        added = [("added", dict, field(default_factory=lambda: {"a": 1}))]
        later = make_dataclass(name, added, bases=(getattr(options, name),), frozen=True)
        monkeypatch.setattr(options, name, later)
    loaded = pickle.loads(Path("step.pickle").read_bytes())._options
    assert loaded.added == loaded.prompting.added == {"a": 1}
    assert loaded.prompting.system == "Be brief."
