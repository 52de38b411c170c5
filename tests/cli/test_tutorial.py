"""Runs docs/tutorial.md from top to bottom in one folder, with a tiny model as the default one."""

import json
import re
import shlex
import shutil
from pathlib import Path

import polars

from api_helpers import ROOT, command

PAGE = ROOT / "docs/tutorial.md"


def follow_the_tutorial():
    """Run every block of commands or Python as it is written, and return the names that Python defined."""
    Path("jobs").symlink_to(ROOT / "jobs")
    names = {}
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(text, names)
        for line in text.replace("\\\n", "").splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line)
            assert (program, command(*arguments)) == ("batchgen", 0), line
    return names


def test_the_tutorial(roomy_model, monkeypatch, capsys):
    # Noise would never end an answer, so every seventh token that is not ASCII becomes an end token.
    config = Path(shutil.copytree(roomy_model, "model"), "generation_config.json")
    vocabulary = json.loads(Path("model/tokenizer.json").read_text())["model"]["vocab"]
    ends = [token for text, token in vocabulary.items() if len(text) == 1 and "¡" <= text <= "ÿ"][::7]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": ends}))
    monkeypatch.setenv("BATCHGEN_MODEL", "model")

    names = follow_the_tutorial()

    labels = polars.read_csv("out/labels.csv")
    right = (labels["gold"] == labels["completion"]).sum()
    assert f"{right} of 16 rows" in re.findall("accuracy.*", capsys.readouterr().out)[-1]
    assert names["people"].schema["age"] == polars.Int64
    assert names["people"]["age"].is_between(0, 120).sum() > 0
    questions = polars.read_ndjson("jobs/questions.jsonl")["question"]
    chats = [json.loads(line)["messages"] for line in Path("out/train.jsonl").read_text().split("\n")[:-1]]
    assert [chat[0]["content"] for chat in chats] == [f"Answer in one sentence: {each}" for each in questions]
    for index, chat in enumerate(chats):
        own = names["verdicts"].filter(input_row_index=index)
        assert chat == own.row(own["probability_Yes"].arg_max(), named=True)["messages"]
