"""Times the whole command on one row: the first time, with an empty kernel cache, and on later runs.

Each round also times `import torch` alone, which no run can avoid, and which shows the machine's pace.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import constants

import batchgen
import batchgen_kernels
from batchgen.model.checkpoint import Checkpoint


def seconds(arguments: list[str], folder: Path) -> float:
    """Return how long Python takes with these arguments, and with batchgen's caches in this folder."""
    caches = {"XDG_CACHE_HOME": str(folder / "cache"), "HF_HOME": constants.HF_HOME}
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=os.environ | caches, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="each begins with an empty cache")
    parser.add_argument("--later", type=int, default=3, help="the runs that follow the first in a round")
    options = parser.parse_args()

    Checkpoint(options.model).weights()  # downloads them
    for package in (batchgen, batchgen_kernels):  # as pip does when it installs them
        compileall.compile_dir(package.__path__[0], quiet=1)

    times: dict[str, list[float]] = {"first run": [], "later run": [], "import torch": []}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "row.jsonl").write_text(json.dumps({"prompt": "Explain why the sky is blue."}))
            job = ["-m", "batchgen", "run", f"{folder}/row.jsonl", "--model", options.model]
            job += ["--max-tokens", "32", "--ignore-eos"]
            for run in range(1 + options.later):
                whole = seconds([*job, "-o", f"{folder}/out-{run}"], folder)
                times["later run" if run else "first run"].append(whole)
            times["import torch"].append(seconds(["-c", "import torch"], folder))
    for label, each in times.items():
        print(f"{label}: {statistics.median(each):.2f} s (from {min(each):.2f} to {max(each):.2f})")


if __name__ == "__main__":
    main()
