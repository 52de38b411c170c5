"""The script behind `make bench-gpu`, with parts that stand in for the real ones."""

import json
import shlex
import sys

import pytest

from benchmarks import gpu


def part(seconds, program):
    return gpu.Part(seconds, f"timeit -n 1 -r 1 {shlex.quote(program)}")


@pytest.fixture
def bench(tmp_path, monkeypatch):
    parts = {
        "stuck": part(4, "import time; print('{\"cell\": 1}'); time.sleep(600)"),
        "broken": part(60, "print('12'); 1 / 0"),
        "fine": part(60, "print('{\"cell\": 2}')"),
    }
    monkeypatch.setattr(gpu, "PARTS", parts)
    monkeypatch.setattr(gpu.signal, "signal", lambda *_: None)

    def run(*arguments, card="first"):
        monkeypatch.setattr(gpu, "describe", lambda toy: {"card": card})
        monkeypatch.setattr(sys, "argv", ["gpu", "--out", str(tmp_path / "gpu.json"), *arguments])
        with pytest.raises(SystemExit) as ended:
            gpu.main()
        return ended.value.code, json.loads((tmp_path / "gpu.json").read_text())["parts"]

    return run


def test_a_part_that_hangs_or_fails_keeps_its_figures_and_the_others_run(bench):
    failed, parts = bench()
    assert failed
    assert {name: (each["status"], each["figures"]) for name, each in parts.items()} == {
        "stuck": ("timed out", [{"cell": 1}]),
        "broken": ("failed", []),
        "fine": ("passed", [{"cell": 2}]),
    }
    assert "12" in parts["broken"]["log"]


def test_a_later_run_goes_on_where_the_time_ran_out(bench, capsys, tmp_path):
    bench("--parts", "fine")
    _, parts = bench("--minutes", "0.005")
    assert [(name, each["status"]) for name, each in parts.items()] == [
        ("fine", "passed"),
        ("stuck", "interrupted"),
    ]
    capsys.readouterr()
    bench()
    assert [line for line in capsys.readouterr().out.splitlines() if "==" in line] == [
        "== stuck",
        "== broken",
    ]

    assert list(bench("--parts", "fine", card="second")[1]) == ["fine"]
    [kept] = tmp_path.glob("gpu-*.json")
    assert len(json.loads(kept.read_text())["parts"]) == 3
