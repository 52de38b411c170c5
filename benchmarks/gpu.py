"""The GPU tests and every GPU measurement, in parts of under ten minutes. Nothing is downloaded.

Each part is a process of its own, so it has the whole card, and writes one JSON file.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

YARDSTICK = "benchmarks.yardstick --json {} --shapes"
PARTS = {
    "kernel-tests": "pytest -q -m gpu tests/kernels",
    "family-tests": "pytest -q -m gpu tests/model/test_families.py",
    "engine-tests": "pytest -q -m gpu tests/model --ignore tests/model/test_families.py",
    "small": f"{YARDSTICK} qwen3-0.6b",
    "large": f"{YARDSTICK} llama-8b",
    "plan-early": f"{YARDSTICK} qwen3-0.6b llama-8b --tricks plan_early",
    "trim": f"{YARDSTICK} qwen3-0.6b llama-8b --tricks trim_last_layer --workloads label short",
    "split": f"{YARDSTICK} qwen3-0.6b llama-8b --tricks split_keys --workloads chat",
    "copy": f"{YARDSTICK} qwen3-0.6b llama-8b --tricks copy_beginnings --workloads label prefix",
    "fp8": f"{YARDSTICK} qwen3-0.6b llama-8b --fp8",
    "overflow": f"{YARDSTICK} qwen3-0.6b llama-8b --workloads chat --times 10",
    "mixture": f"{YARDSTICK} qwen3-30b-a3b --workloads label chat",
    "experts": "benchmarks.experts --json {}",
    "command": "benchmarks.command --json {}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("out/gpu"))
    options = parser.parse_args()
    if subprocess.call([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]):
        sys.exit("torch sees no GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    statuses = {}
    for part in options.parts:
        print(f"== {part}", flush=True)
        arguments = [word.format(options.out / f"{part}.json") for word in PARTS[part].split()]
        statuses[part] = subprocess.call([sys.executable, "-m", *arguments])
        (options.out / "statuses.json").write_text(json.dumps(statuses))
    sys.exit(any(statuses.values()))


if __name__ == "__main__":
    main()
