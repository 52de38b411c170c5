import json
import shlex
import subprocess
from pathlib import Path

import pyarrow.dataset

from batchgen.cli import commands

ROOT = Path(__file__).parents[1]


def command(*arguments):
    return commands.execute([str(each) for each in arguments])


def jsonl(rows, name="in.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def rows_of(folder="out"):
    return pyarrow.dataset.dataset(folder, format="arrow").to_table().sort_by("row_index").to_pylist()


def chat_tokens(tokenizer, text, **variables):
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False, **variables)


def make_commands(*arguments):
    """The batchgen commands that the project's make would run, from the working folder."""
    if not Path("jobs").exists():
        Path("jobs").symlink_to(ROOT / "jobs")
    line = ["make", "--dry-run", "--assume-old=.venv/installed", "PYTHON=", "ARGS=", *arguments]
    printed = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return [shlex.split(each) for each in printed.splitlines() if each.startswith(".venv/bin/batchgen ")]
