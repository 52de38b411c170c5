"""A job saves the tokens of its unfinished rows, and a resume goes on from them to the same results."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from test_update import rounded, shared_engine

from batchgen.core.errors import Stopped
from batchgen.job import pipeline
from job_helpers import Watch, jsonl, rows_of

SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 3}
KINDS = [
    {},
    {"n": 3, "temperature": 1, "stop": ["ee", "t "], "logprobs": 2, "frequency_penalty": 0.5},
    {"temperature": 1, "json_schema": SCHEMA},
    {"temperature": 1, "regex": "[ab]{9}c+"},
    {"beam": 2, "max_tokens": 12},
]


class Interrupting(Watch):
    """Ends the run after some steps, by SIGINT or else by an error, which saves nothing on its way out."""

    def __init__(self, steps, by_signal=True):
        super().__init__()
        self.steps, self.by_signal, self.tokens = steps, by_signal, 0

    def advance(self, progress):
        self.steps, self.tokens = self.steps - bool(progress.tokens), self.tokens + progress.tokens
        if self.steps == 0 and progress.tokens:
            if not self.by_signal:
                raise Stopped("the machine is gone")
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def run(tiny_model):
    jsonl(
        {"prompt": f"Say {at}.", "turns": [f"Say {at}.", "More."], "how": how} for at, how in enumerate(KINDS)
    )

    def run(output="out", observer=None, **options):
        usual = {
            "model": tiny_model,
            "device": "cpu",
            "kv_cache": "1MiB",
            "max_tokens": 20,
            "row_options": "how",
            "make_engine": shared_engine,
        }
        return pipeline.run("in.jsonl", output=output, observer=observer, **usual | options).stats

    return run


def saves(folder="out"):
    return sorted(Path(folder).glob(".partial-*"))


@pytest.mark.parametrize(("options", "steps"), [({}, [7, 5]), ({"turns": "turns"}, [7, 19])])
def test_a_job_that_is_interrupted_twice_has_the_same_results(options, steps, run):
    whole = run("whole", **options)
    for count in steps:
        with pytest.raises(KeyboardInterrupt):
            run(observer=Interrupting(count), **options)
        assert saves()
    stats = run(**options)
    assert rows_of() == rounded(rows_of("whole"))
    assert stats["output_tokens_computed"] == whole["output_tokens"]
    assert not saves()


def test_a_new_machine_goes_on_from_the_last_timed_save(run, monkeypatch):
    monkeypatch.setattr("batchgen.job.worker.SAVE_SECONDS", 0)
    whole = run("whole", limit=4)
    with pytest.raises(Stopped):
        run(observer=(lost := Interrupting(5, by_signal=False)), mirror="mirror", limit=4)
    assert not rows_of()
    assert len(saves()) == len(saves("mirror")) == 1
    shutil.rmtree("out")
    stats = run(mirror="mirror", limit=4)
    assert rows_of() == rounded(rows_of("whole"))
    assert stats["tokens_generated"] == whole["tokens_generated"] - lost.tokens
    assert sorted(os.listdir("mirror")) == ["_job.json", "data"]


def test_a_damaged_save_is_dropped_with_a_notice_and_another_jobs_is_not_used(run):
    whole = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("other", observer=Interrupting(5), seed=1)
    with pytest.raises(KeyboardInterrupt):
        run(observer=Interrupting(5))
    [save] = saves()
    content = bytearray(save.read_bytes())
    content[len(content) // 2] ^= 1
    save.write_bytes(content)
    shutil.copy(*saves("other"), "out")
    stats = run(observer=(watch := Watch()))
    assert watch.said(f"{save} is damaged (its checksum is wrong)")
    assert rows_of() == rounded(rows_of("whole"))
    assert stats["tokens_generated"] == whole["tokens_generated"]
