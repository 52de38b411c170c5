"""Each recipe, through make. Its commands run in this process, which has torch imported already."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest

import tiny_vision
from api_helpers import ROOT, command, jsonl, make_commands, rows_of
from batchgen.job.progress import ProgressDisplay


def make(target, *variables):
    short = [] if target == "extract" else ["ARGS=--max-tokens 8"]  # noise never ends
    return [command(*line[1:]) for line in make_commands(target, *variables, *short)]


def has_a_label(row):
    return row["completion"] in ("Positive", "Negative") and len(row["choices"]) == 2


def has_a_person(row):
    schema = json.loads((ROOT / "jobs/person.schema.json").read_text())
    return jsonschema.Draft202012Validator(schema).is_valid(json.loads(row["completion"]))


@pytest.mark.parametrize(
    ("target", "count", "check"),
    [
        ("label", 4, has_a_label),
        ("extract", 3, has_a_person),
        ("synthesize", 3, lambda row: len({each["text"] for each in row["completions"]}) == 4),
        ("translate", 3, lambda row: row["completions"][0]["score"] < 0),
        ("best-of-n", 12, lambda row: row["completion"] in ("Yes", "No") and row["input_row_index"] < 3),
    ],
)
def test_a_recipe_runs_and_then_does_nothing(roomy_model, target, count, check, loads):
    assert set(make(target, f"MODEL={roomy_model}")) == {0}
    rows = rows_of(f"out/{target}")
    assert len(rows) == count and all(map(check, rows))

    def state():
        return len(loads), {path: path.stat().st_mtime_ns for path in Path("out").rglob("[!.]*.*")}

    before = state()
    assert set(make(target, f"MODEL={roomy_model}")) == {0}
    assert state() == before


def test_the_recipe_for_images(tmp_path):
    assert make("caption", f"MODEL={tiny_vision.Tiny('smolvlm', tmp_path / 'model').folder}") == [0]
    rows = rows_of("out/caption")
    assert [Path(row["image"]).name for row in rows] == sorted(os.listdir(ROOT / "jobs/pictures"))
    assert len({row["completions"][0]["logprob"] for row in rows}) == 4


def test_a_recipe_takes_an_input_and_resumes(roomy_model, monkeypatch, capsys):
    source = jsonl([{"question": None}, {"question": "why"}], "my questions.jsonl")
    variables = [f"INPUT={source}", f"MODEL={roomy_model}", "OUTPUT=my best", "ARGS=--max-tokens 8"]

    def interrupt(self, progress):
        if progress.rows:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ProgressDisplay, "advance", interrupt)
        assert command(*make_commands("best-of-n", *variables)[0][1:]) == 130
    assert make("best-of-n", *variables) == [0, 0]
    assert "resuming: 1 row is" in capsys.readouterr().err
    assert [row["input_row_index"] for row in rows_of("my best")] == [0, 1, 1, 1, 1]


def test_the_recipes_work_in_another_makefile(roomy_model):
    shutil.copytree(ROOT / "jobs", "mine")
    Path("Makefile").write_text("include mine/recipes.mk\n")
    assert make("label", f"MODEL={roomy_model}") == [0]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    line = shlex.split(f"make label MODEL={roomy_model} 'ARGS=--max-tokens 8'")
    again = subprocess.run(line, capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert again.returncode == 0 and "already finished" in again.stderr


@pytest.mark.parametrize("path", sorted((ROOT / "jobs").glob("*.toml")), ids=lambda path: path.name)
def test_a_job_file_fits_the_schema_that_it_names(path):
    named = path.parent / path.read_text().split()[1]
    jsonschema.validate(tomllib.loads(path.read_text()), json.loads(named.read_text()))
