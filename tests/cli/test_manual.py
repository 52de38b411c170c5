"""Runs the examples of the README and of docs/, with a tiny model in place of the one that they name.

Each block of commands gets a fresh folder of inputs, and a Python block goes on from the one before.
"""

import gzip
import re
import shlex
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiny
import tiny_vision
from api_helpers import ROOT, command, jsonl, make_commands
from batchgen.api import map_step
from batchgen.model import families
from batchgen.model.config import ConfigReader

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES.remove(ROOT / "docs/tutorial.md")  # its blocks share one folder, so it has a test of its own
MODEL = r"(?<=--model )\S+|(?<=MODEL=)\S+|HuggingFaceTB/[\w.-]+|Qwen/[\w.-]+"
REMOTE = {r"s3://": "memory://", r"hf://\S+": "prompts.parquet"}
# These start other processes, which have tests of their own. Here their jobs are only planned.
SPREAD = {"--workers", "--ray-address", "--tensor-parallel", "--part", "--device"}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def enter_folder_of_inputs(folder, monkeypatch):
    (folder / "reviews").mkdir(parents=True)
    monkeypatch.chdir(folder)
    Path("jobs").symlink_to(ROOT / "jobs")
    pq.write_table(pa.table({"prompt": ["one", "two"]}), "prompts.parquet")
    jsonl([{"question": "one"}], "questions.jsonl")
    jsonl(
        [{"custom_id": "a", "params": {"messages": [{"role": "user", "content": "one"}]}}], "requests.jsonl"
    )
    jsonl([{"question": "one", "answer": "two"}], "pairs.jsonl")
    jsonl([{"title": "one", "messages": [{"role": "user", "content": "two"}]}], "chats.jsonl")
    Path("reviews/b.jsonl.gz").write_bytes(
        gzip.compress(Path(jsonl([{"text": "a"}], "reviews/a.jsonl")).read_bytes())
    )
    Path("photos").mkdir()
    tiny_vision.picture(0).save("photos/dog.jpg")
    pq.write_table(pa.table({"image": [Path("photos/dog.jpg").read_bytes()]}), "pages.parquet")
    Path("reviews.csv").write_text("text\nfine\n")
    shutil.copy("reviews.csv", "extra.csv")
    Path("titles.txt").write_text("\n".join(f"title {number}" for number in range(20)))


def check_family(source):
    """The manual's example of a model family gives the same spec as the real one."""
    name = re.match(r"def (\w+)", source)[1]
    names = dict(families.FAMILIES[name].__globals__)
    exec(source, names)
    config = tiny.build(name).config
    assert names[name](ConfigReader(config)) == families.FAMILIES[name](ConfigReader(config))


def run_line(line):
    """False for a line that is not ours to run, such as `pip install`."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":  # a dry run shows that the target exists, and gives its batchgen commands
        for each in make_commands(*arguments):
            run_line(shlex.join(each))
    elif Path(program).name != "batchgen":
        return False
    elif spread := SPREAD.intersection(arguments):
        for flag in spread & {"--tensor-parallel", "--device"}:  # these need the hardware even for a plan
            del arguments[arguments.index(flag) : arguments.index(flag) + 2]
        assert command("plan", *arguments[1:], "--no-trial") == 0, line
    else:
        is_long = arguments[0] == "run" and not {"--json-schema", "--choices-file"} & set(arguments)
        assert command(*arguments, *(["--max-tokens", 6] if is_long else [])) == 0, line  # noise never ends
    return True


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_work(page, roomy_model, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHGEN_MODEL", str(roomy_model))
    monkeypatch.setattr(map_step, "_engines", {})
    enter_folder_of_inputs(tmp_path / "start", monkeypatch)
    names, unrun = {}, []
    stand_ins = {MODEL: str(roomy_model), **REMOTE}
    if any("SmolVLM" in text for _, text in blocks(page)):
        seeing = str(tiny_vision.Tiny("smolvlm", tmp_path / "SmolVLM").folder)
        stand_ins = {MODEL: lambda name: seeing if "SmolVLM" in name[0] else str(roomy_model), **REMOTE}
    if any("--reasoning-effort" in text for _, text in blocks(page)):
        thinking = shutil.copytree(roomy_model, tmp_path / "thinking")
        (thinking / "chat_template.jinja").write_text("{{ reasoning_effort }}" + tiny.CHAT_TEMPLATE)
        stand_ins[MODEL] = str(thinking)
    for number, (language, text) in enumerate(blocks(page)):
        for pattern, stand_in in stand_ins.items():
            text = re.sub(pattern, stand_in, text)
        if language == "python" and "-> Spec:" in text:
            check_family(text)
        elif language == "python":
            if "OUTPUT" in text:
                run_line("batchgen run prompts.parquet --max-tokens 2 -o OUTPUT")
            exec(compile(text, f"{page.name}, block {number}", "exec"), names)
        elif language == "toml":
            enter_folder_of_inputs(tmp_path / str(number), monkeypatch)
            Path(name := text.split()[1]).write_text(text)
            run_line(f"batchgen run --job {name}")
        elif language == "sh" or re.search(r"^(batchgen|make) ", text, re.MULTILINE):
            enter_folder_of_inputs(tmp_path / str(number), monkeypatch)
            lines = [
                each for each in text.replace("\\\n", "").splitlines() if shlex.split(each, comments=True)
            ]
            unrun += [line for line in lines if not run_line(line)]
    assert not [line for line in unrun if re.search(r"\bbatchgen (run|score|plan|show|export)\b", line)]
