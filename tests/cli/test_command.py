"""The command line: flags, job files, what is printed, and exit statuses."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest

from batchgen.cli import schemas
from batchgen.core.option_parsing import declared, flag
from batchgen.core.options import GROUPS
from job_helpers import (
    HERE,
    ROOT,
    Watch,
    assert_complete,
    command,
    jsonl,
    manifest_of,
    numbered,
    parquet,
    rows_of,
    shards_of,
    spawn,
    wait_for,
    write,
)
from stand_in import StandIn


def modules_after(*arguments):
    script = (
        "import sys; from stand_in import StandIn; from batchgen.cli import commands as cli\n"
        f"assert cli.execute({list(arguments)}, StandIn) == 0; print(*sys.modules, file=sys.stderr)"
    )
    path = {"PYTHONPATH": f"{ROOT}{os.pathsep}{HERE}"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | path, capture_output=True, text=True, check=True
    )
    return set(done.stderr.splitlines()[-1].split())


def test_help_imports_nothing_heavy():
    assert not modules_after("--help") & {"torch", "pyarrow", "transformers"}


def test_the_job_layer_imports_no_extras():
    modules = modules_after("run", jsonl([{"prompt": "a"}]))
    assert "pyarrow" in modules
    assert not modules & {"torch", "datasets", "ray", "llguidance", "pydantic"}


def test_every_option_has_a_flag_and_is_documented(capsys):
    assert command("run", "--help-all") == 0
    shown, manual = capsys.readouterr().out, (ROOT / "docs/options.md").read_text()
    # Only a row's first column counts, since one option's description may mention another.
    in_help = " ".join(re.findall(r"^[│|] (--\S+(?: +--\S+)?)", shown, re.MULTILINE))
    in_manual = " ".join(re.findall(r"^\| (`-.*?) \|", manual, re.MULTILINE))
    declared_flags = {flag(name) for group in GROUPS for name in declared(group)}
    for text, others in ((in_help, {"--job", "--help", "--help-all"}), (in_manual, set())):
        flags = {each.replace("--no-", "--") for each in re.findall(r"--[a-z-]+", text)}
        assert flags - others == declared_flags


def test_flags_reach_the_settings(capsys):
    flags = ["--n", 2, "--beam", 3, "--stop", "---", "--stop", "b", "--length-penalty", -1, "--no-chat"]
    flags += [
        "--chat-option",
        "think=false",
        "--early-stopping",
        "never",
        "--kv-cache",
        "64MiB",
        "--no-prefix-sharing",
    ]
    watch = Watch()
    assert command("run", jsonl([{"prompt": "a"}], "data/my.set.jsonl"), *flags, engine=watch) == 0
    settings = manifest_of("my.set-completions")["settings"]
    assert (settings["stop"], settings["length_penalty"], settings["chat"]) == (["---", "b"], -1, False)
    assert (settings["chat_option"], settings["early_stopping"]) == ({"think": False}, "never")
    assert (watch.engines[0].options.kv_cache, watch.engines[0].options.prefix_sharing) == (64 << 20, False)
    printed = capsys.readouterr()
    assert printed.out == ""
    for words in ("column 'prompt'", "n=2", "beam=3", "dtype=float32", "1 of 1 row, 0 failed"):
        assert words in printed.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "no input"),
        (["absent.jsonl"], "absent.jsonl does not exist"),
        (["in.jsonl", "--model", "unknown"], "no model 'unknown'"),
        (["in.jsonl", "--column", "promt"], "did you mean 'prompt'"),
        (["in.jsonl", "--n", 5, "--beam", 4], "--n 5"),
        (["in.jsonl", "--n", "many"], "--n"),
        (["in.jsonl", "--n", 10**9], "at most"),
        (["in.jsonl", "--beam", 10**6], "at most"),
        (["in.jsonl", "--max-tokens", 0], "at least 1"),
        (["in.jsonl", "--temperature", "nan"], "a number"),
        (["in.jsonl", "--temprature", 1], "--temperature"),
        (["in.jsonl", "--format", "csv"], "arrow, parquet"),
        (["in.jsonl", "--column", "a", "--template", "{a}"], "together"),
        (["in.jsonl", "--keep", "a", "--drop", "b"], "together"),
        (["in.jsonl", "-o", "s3://bucket/x"], "--mirror"),
        (["in.jsonl", "-o", "."], "holds the input"),
        (["in.jsonl", "-o", "in.jsonl/x"], "is a file"),
        (["in.jsonl", "--job", "absent.toml"], "absent.toml"),
        (["in.jsonl", "--mirror", "nowhere://x"], "nowhere"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(arguments, words, capsys):
    jsonl([{"prompt": "a"}])
    assert command("run", *arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
    assert os.listdir() == ["in.jsonl"]


def test_the_summary_counts_failures_and_warns_of_cut_completions(capsys):
    assert command("run", parquet({"prompt": numbered(20, bad_every=10)}), "--max-tokens", 2) == 0
    printed = capsys.readouterr().err
    assert "2 failed with empty, such as row 3" in printed
    assert "warning: 18 of 18 completions" in printed
    assert command("run", "in.parquet", "--overwrite") == 0
    assert "warning" not in capsys.readouterr().err


def test_show_prints_row_text_as_text(capsys):
    command(
        "run",
        jsonl([{"prompt": "[bold]x[/nope] :smile: \x1b[31mred\x07\u202e"}, {"prompt": ""}]),
        "-o",
        "out",
    )
    capsys.readouterr()
    assert command("show", "out") == 0
    shown = capsys.readouterr().out
    assert r"[bold]x[/nope] :smile: \x1b[31mred\x07\u202e" in shown
    assert rows_of()[0]["completion"] in shown
    assert "finished, 2 of 2 rows, 1 failed" in shown
    assert command("show", ".") == 2


def test_a_job_file_gives_inputs_and_options_and_flags_win():
    jsonl([{"text": "a"}], "recipes/in.jsonl")
    text = 'inputs = "in.jsonl"\ntemplate = "Say {text}"\nmax-tokens = 9\nn = 2\n'
    text += 'stop = "x"\nchat = false\nkv_cache = "1MiB"'
    assert command("run", "--job", write("recipes/job.toml", text), "--n", 3, "--chat", "-o", "out") == 0
    settings = manifest_of()["settings"]
    assert [settings[name] for name in ("max_tokens", "n", "stop", "chat")] == [9, 3, ["x"], True]
    jsonschema.validate(tomllib.loads(text), json.loads(schemas.generate()["job.schema.json"]))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_tokns = 3", "did you mean 'max_tokens'"),
        ("n = ", "job.toml"),
        ("n = 'two'", "whole number"),
        ("inputs = 3", "paths"),
    ],
)
def test_a_wrong_job_file_is_refused(text, words, capsys):
    assert command("run", jsonl([{"prompt": "a"}]), "--job", write("job.toml", text)) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_finished_rows(number):
    prompts = numbered(4000)
    # No flush is due in this run, so only the signal can save its rows.
    with spawn("run", parquet({"prompt": prompts}), "-o", "out", pause=0.1, flush=600) as job:
        progress = next(line for line in job.stderr if "tokens/s" in line)
        job.send_signal(number)
        assert job.stderr.read().splitlines() == ["interrupted; the same command resumes"]
    assert job.returncode == 128 + number
    assert " left, KV 50%" in progress
    assert int(progress.split("/")[0].replace(",", "")) <= len(rows_of()) < len(prompts)
    assert manifest_of()["state"] == "stopped"
    assert command("run", "in.parquet", "-o", "out") == 0
    assert_complete(prompts)


def test_a_running_job_can_be_shown_but_not_run_again(capsys):
    prompts = numbered(4000)
    with spawn("run", parquet({"prompt": prompts}), "-o", "out", pause=0.1) as job:
        try:
            wait_for(lambda: len(shards_of()) > 2)
            assert command("show", "out") == 0
            assert "out: running" in capsys.readouterr().out
            for more in ([], ["--overwrite"]):
                assert command("run", "in.parquet", "-o", "out", *more) == 2
                assert "another process" in capsys.readouterr().err
        finally:
            job.kill()
    assert command("show", "out") == 0
    assert "out: stopped" in capsys.readouterr().out
    assert command("run", "in.parquet", "-o", "out") == 0
    assert_complete(prompts)


def test_a_terminal_gets_a_live_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    with spawn("run", parquet({"prompt": numbered(400)}), pause=0.02, stderr=theirs) as job:
        os.close(theirs)
        shown = b""
        while b"finished" not in shown:
            shown += os.read(ours, 1 << 16)
        job.wait()
    os.close(ours)
    assert job.returncode == 0
    assert b"\r|" in shown
    assert b"/400 rows" in shown
    assert b"KV 50%" in shown


def test_a_failing_engine_is_one_line_and_status_1(capsys):
    class Failing(StandIn):
        def answer(self, row, *settings):
            if len(self.seen) == 40:
                raise MemoryError("out of\nmemory")
            return super().answer(row, *settings)

    assert command("run", parquet({"prompt": numbered(90)}), "-o", "out", engine=Failing) == 1
    assert capsys.readouterr().err.splitlines()[-1] == "error: MemoryError: out of memory"
    assert len(rows_of()) == 40
    assert not list(Path("out").glob(".unfinished*"))
