"""Runs the GPU tests and every GPU measurement, the most valuable first. It downloads nothing.

Each part runs in a process of its own, so it has the whole GPU and can be killed at its time limit. All
results go to one JSON file, which is rewritten after every figure. If the GPU and the code are unchanged, the
same command resumes with the parts that did not finish.
"""

import argparse
import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
LOG_LINES = 80  # that are kept of each part's output
ABOUT = """
import importlib.metadata, json, sys, torch
torch.cuda.is_available() or sys.exit("torch sees no GPU")
versions = {name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")}
print(json.dumps({"card": torch.cuda.get_device_name(), **versions}))
"""


class Part(NamedTuple):
    seconds: int
    command: str  # the arguments of `python -m`
    toy: str = "--toy"  # what is added to them for a trial at a toy size


def _cells(shapes: str, more: str = "") -> str:
    return f"benchmarks.yardstick --json --shapes {shapes} {more}"


SMALL, BOTH, TESTS = "qwen3-0.6b", "qwen3-0.6b llama-8b", "pytest -q -m gpu"
# The limits of the first four add up to less than ten minutes.
PARTS = {
    "doctor": Part(90, "batchgen doctor --device cuda", ""),
    "smoke": Part(90, f"{TESTS} tests/device/test_gpu_path.py -k main_job", ""),
    "small": Part(150, _cells(SMALL)),
    "large": Part(240, _cells("llama-8b")),
    "kernel-tests": Part(240, f"{TESTS} tests/kernels", "-k 'bfloat16 and normalize'"),
    "engine-tests": Part(360, f"{TESTS} tests --ignore tests/kernels", "-k main_job"),
    "text": Part(180, _cells(SMALL, "--workloads chat stop logprobs schema")),
    "long": Part(180, _cells(BOTH, "--workloads long")),
    "long-split": Part(180, _cells(BOTH, "--workloads long --optimizations split_kv")),
    "split": Part(150, _cells(BOTH, "--workloads chat --optimizations split_kv")),
    "trim": Part(150, _cells(BOTH, "--workloads label short --optimizations trim_last_layer")),
    "copy": Part(150, _cells(BOTH, "--workloads label prefix --optimizations copy_partial_blocks")),
    "plan-late": Part(90, _cells(SMALL, "--without overlap_scheduling")),
    "fp8": Part(300, _cells(BOTH, "--fp8")),
    "awq": Part(300, _cells("llama-8b-awq")),
    "packed": Part(60, "benchmarks.packed products"),
    "command": Part(300, "benchmarks.command"),
    "experts": Part(60, "benchmarks.experts"),
    "mixture": Part(240, _cells("qwen3-30b-a3b", "--workloads label chat")),
    "gemma4": Part(300, _cells("gemma4-26b-a4b", "--workloads label chat prefix")),
    "latent": Part(300, _cells("glm-4.7-flash", "--workloads label chat prefix")),
    "hybrid": Part(300, _cells("qwen3.5-0.8b qwen3.5-9b", "--workloads label chat prefix samples")),
    "overflow": Part(540, _cells(BOTH, "--workloads chat --times 10")),
}


class Report:
    """The results file. It identifies the GPU and the code, and has each part's status, figures and log."""

    def __init__(self, path: Path, about: dict[str, Any]) -> None:
        self._path, self._about = path, about
        self.parts: dict[str, dict[str, Any]] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            earlier = json.loads(path.read_text())
            if earlier["about"] == about:
                self.parts = earlier["parts"]
            else:
                kept = path.rename(path.with_stem(f"{path.stem}-{int(path.stat().st_mtime)}"))
                print(f"The card or the code has changed, so the earlier results are now in {kept}.")

    def write(self) -> None:
        unfinished = self._path.with_suffix(".tmp")
        unfinished.write_text(json.dumps({"about": self._about, "parts": self.parts}, indent=1))
        unfinished.replace(self._path)


def run_part(name: str, command: str, seconds: float, report: Report) -> None:
    """Run a command, and record each line that it prints: a JSON object as a figure, any other as text."""
    report.parts[name] = part = {"command": command, "status": "interrupted", "figures": [], "log": []}
    report.write()
    began, timed_out = time.monotonic(), threading.Event()
    process = subprocess.Popen(
        [sys.executable, "-um", *shlex.split(command)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,  # so that its own children end with it, and free the card
    )

    def kill() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(seconds, lambda: (timed_out.set(), kill()))
    timer.start()
    try:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            try:
                part["figures"].append({**json.loads(line)})
            except (ValueError, TypeError):
                part["log"] = [*part["log"][1 - LOG_LINES :], line.rstrip()]
            report.write()
        status = process.wait()
        part["status"] = "passed" if not status else "timed out" if timed_out.is_set() else "failed"
    finally:
        timer.cancel()
        kill()
        part["seconds"] = round(time.monotonic() - began, 1)
        report.write()


def describe(toy: bool) -> dict[str, Any]:
    """Return what the figures depend on. A copy of the project may have no commit, so the code is hashed."""
    asked = subprocess.run([sys.executable, "-c", ABOUT], stdout=subprocess.PIPE, text=True)
    if asked.returncode:
        sys.exit(1)
    folders = "batchgen", "kernels", "benchmarks", "tests"
    sources = sorted(file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    code = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:12]
    return json.loads(asked.stdout) | {"code": code, "toy": toy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="run these, even if they have run before")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after so many in all")
    parser.add_argument("--out", type=Path, default=Path("out/gpu.json"))
    parser.add_argument("--toy", action="store_true", help="try the script on tiny shapes, without limits")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # which ends the running part too
    report = Report(options.out, describe(options.toy))

    def status(name: str) -> str:
        return report.parts.get(name, {}).get("status", "not run")

    for name in options.parts or [name for name in PARTS if status(name) in ("not run", "interrupted")]:
        part, left = PARTS[name], deadline - time.monotonic()
        if left <= 0:
            break
        print(f"== {name}", flush=True)
        command, limit = (f"{part.command} {part.toy}", 3600) if options.toy else (part.command, part.seconds)
        run_part(name, command.strip(), min(limit, left), report)
        if status(name) == "timed out" and left < limit:  # it did not get its time, so it runs again
            report.parts[name]["status"] = "interrupted"
            report.write()
    names = options.parts or list(PARTS)
    print(*(f"{name:14}{status(name)}" for name in names), f"The results are in {options.out}.", sep="\n")
    sys.exit(any(status(name) in ("failed", "timed out") for name in names))


if __name__ == "__main__":
    main()
