"""A setting of a checkpoint's generation config that goes unused is named, once."""

import json
import shutil
from pathlib import Path

import pytest

from batchgen.engine.text_engine import TextEngine
from batchgen.model.generation_config import GenerationConfig
from job_helpers import command, jsonl


@pytest.mark.parametrize("verb", ["run", "plan"])
def test_a_temperature_without_do_sample_is_named_and_not_used(verb, tiny_model, capsys):
    file = Path(shutil.copytree(tiny_model, "model")) / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"temperature": 0.7}))
    name = jsonl([{"prompt": "a"}] * 3)
    assert command(verb, name, "--model", "model", "--max-tokens", 1, engine=TextEngine) == 0
    said = "".join(capsys.readouterr())
    assert said.count("pass --temperature 0.7") == 1
    assert "temperature=0.0" in said


def test_settings_that_are_never_used_are_named_with_their_options():
    [notice] = GenerationConfig({"num_beams": 4, "no_repeat_ngram_size": 3}).notices({})
    assert "num_beams=4, no_repeat_ngram_size=3, which batchgen does not apply; see --beam" in notice


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        ({"temperature": 0.7, "do_sample": True}, {}),
        ({"temperature": 0.7}, {"temperature": 0.2}),
        ({"top_p": 0.9}, {"temperature": 0}),
        ({"num_beams": 4}, {"beam": 2}),
        ({"temperature": 1.0, "top_k": 50, "num_beams": 1, "stop_strings": []}, {}),
    ],
)
def test_a_setting_that_is_used_replaced_or_neutral_is_not_named(stored, given):
    assert GenerationConfig(stored).notices(given) == []
