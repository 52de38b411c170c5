"""Names that come to mean something else, and things that get another name."""

import os
import shutil
from pathlib import Path

import pytest

from batchgen.core.errors import Refused
from batchgen.job.definition import parse_arguments
from job_helpers import assert_complete, jsonl, run, write
from stand_in import StandIn


class Reading(StandIn):
    def __init__(self, options, *, today=None):
        super().__init__(options, today=today)
        self.fingerprint = Path(options.model, "weights").expanduser().read_text()


@pytest.mark.parametrize("model", ["best/final", "~/best/final"])
@pytest.mark.parametrize("swapped", ["best", "best/final", "best/final/weights"])
@pytest.mark.parametrize("put", [os.symlink, os.rename])
def test_a_finished_job_notices_an_older_model_under_the_same_name(put, swapped, model, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    write("older/final/weights", "one")
    write("best/final/weights", "two")
    run(jsonl([{"prompt": "a"}]), Reading, model=model)
    assert run("in.jsonl", Reading, model=model).engines == []
    os.rename(swapped, "aside")
    put(os.path.abspath(swapped.replace("best", "older")), swapped)
    with pytest.raises(Refused, match="began with the --model"):
        run("in.jsonl", Reading, model=model)


def test_a_finished_job_outlives_its_model():
    write("model/weights", "one")
    run(jsonl([{"prompt": "a"}]), Reading, model="model")
    shutil.rmtree("model")
    assert run("in.jsonl", Reading, model="model").said("already finished")


@pytest.mark.parametrize(
    ("old", "new", "text"), [("in.jsonl", "in.json", '"a"\n"b"\n'), ("in.csv", "in.txt", "prompt\na\nb\n")]
)
def test_an_input_may_get_another_suffix(old, new, text):
    run(write(old, text), limit=1)
    os.rename(old, new)
    run(new)
    assert_complete(["a", "b"])


def test_a_tilde_that_names_no_user_is_part_of_the_name():
    jsonl([{"prompt": "a"}], "jobs/~prompts.jsonl")
    write("jobs/~labels.txt", "yes\nno\n")
    write("jobs/job.toml", 'inputs = "~prompts.jsonl"\nchoices_file = "~labels.txt"\n')
    assert parse_arguments((), {"job": "jobs/job.toml"})[0] == ["jobs/~prompts.jsonl"]
    run("jobs/~prompts.jsonl", output="~results")
    assert_complete(["a"], os.path.abspath("~results"))
