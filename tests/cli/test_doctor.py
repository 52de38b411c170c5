"""`batchgen doctor` on a CPU. tests/device/test_self_check.py runs it on a simulated card."""

import shutil
import socket

import pytest
import torch

import batchgen
from api_helpers import command
from batchgen.cli.doctor import why_no_gpu
from batchgen.device.checks import self_check
from batchgen_kernels import cpu


def report(capsys):
    """The facts by name, and what went to stderr."""
    out, err = capsys.readouterr()
    return {line[:20].strip(): line[20:] for line in out.splitlines() if line.startswith("  ")}, err


def test_without_a_model_it_checks_every_kernel_with_no_network(monkeypatch, capsys):
    monkeypatch.delenv("BATCHGEN_MODEL", raising=False)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    assert command("doctor", "--device", "cpu", "--dtype", "float32") == 0
    facts, _ = report(capsys)
    assert [name for name in self_check.CHECKS if not facts[name].startswith("ok")] == [
        "quantized_linear",
        "packed_linear",
        "packed_experts",
    ]
    assert (facts["torch"], facts["batchgen"]) == (torch.__version__, batchgen.__version__)
    assert (
        facts["type"] == "float32" and "split_kv" in facts["optimizations"] and "free of" in facts["memory"]
    )


def test_it_needs_no_weights_and_follows_the_engines_flags(tiny_model, tmp_path, capsys):
    folder = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = "--device", "cpu", "--quantize", "fp8", "--kv-dtype", "fp8", "--tensor-parallel", 2
    assert command("doctor", "--model", folder, *flags) == 0
    facts, _ = report(capsys)
    assert facts["attention"] == "3 heads and 1 KV heads of 8" and facts["quantized_linear"].startswith("ok")
    assert "imitated" in facts["products"] and "imitating" in facts["KV cache type"]


def test_a_wrong_kernel_sets_the_exit_status(tiny_model, monkeypatch, capsys):
    normalize = cpu.normalize
    monkeypatch.setattr(cpu, "normalize", lambda *given: 1.01 * normalize(*given))
    assert command("doctor", "--model", tiny_model, "--device", "cpu") == 1
    facts, error = report(capsys)
    assert facts["normalize"].startswith("FAILED") and facts["attend"].startswith("ok")
    assert error.startswith("error: not all checks passed (normalize)") and error.count("\n") == 1


def test_a_cpu_graph_that_replays_nothing_is_found(tiny_model, monkeypatch, capsys):
    from batchgen_kernels.cpu import graphs

    if graphs.IN_PARALLEL is None:
        pytest.skip("this build of torch has no OpenMP for CPU graphs")
    doctor = "doctor", "--model", tiny_model, "--device", "cpu", "--dtype", "float32"
    assert command(*doctor) == 0
    assert report(capsys)[0]["graphs"].startswith("ok")
    monkeypatch.setattr(graphs, "_replay", lambda *_: None)
    assert command(*doctor) == 1
    assert report(capsys)[0]["graphs"].startswith("FAILED")


def test_a_job_on_a_cpu_runs_no_check(tiny_model, monkeypatch):
    monkeypatch.setattr(self_check, "run_check", lambda *_: pytest.fail("a check ran"))
    with batchgen.Generator(tiny_model, device="cpu") as generator:
        assert generator.generate(["one"], max_tokens=1)[0].error is None


@pytest.mark.parametrize(
    ("built_for", "visible", "reason"),
    [(None, "0", "built without CUDA"), ("13.0", "", "hides every GPU"), ("13.0", "0", "no NVIDIA driver")],
)
def test_it_says_why_there_is_no_gpu(built_for, visible, reason, monkeypatch, capsys):
    def init():
        raise RuntimeError("Found no NVIDIA driver on your system. Please check that you have one")

    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    for name, answer in {"init": init, "is_available": lambda: False, "device_count": lambda: 0}.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    assert reason in why_no_gpu()
    assert command("doctor", "--device", "cuda") == 2
    facts, error = report(capsys)
    assert reason in error and "torch" in facts
