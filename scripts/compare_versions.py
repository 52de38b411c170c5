"""Runs jobs on the lowest or the newest versions that pyproject.toml allows, and on this environment's.

It installs the project's wheel in a separate environment, and fails if any completion's text differs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.dataset

ROOT = Path(__file__).parents[1]
RESOLUTIONS = {"lowest": "lowest-direct", "newest": "highest"}
JOBS = {
    "beams": ["--n", "4", "--beam", "4", "--max-tokens", "48"],
    "regex": ["--regex", r"[A-Z][a-z]{1,9}( [a-z]{1,9}){2,5}\.", "--temperature", "0", "--max-tokens", "48"],
}


def install(resolution: str, folder: Path) -> Path:
    """Create or update an environment with the project at that resolution, and return its Python."""
    uv, python = [sys.executable, "-m", "uv"], folder / "bin/python"
    if not python.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    into = [*uv, "pip", "install", "--python", python]
    # The dependencies go first and by themselves, so that uv counts them as direct.
    ranges = ["--upgrade", "--resolution", resolution, "--only-binary", ":all:", "-r", "pyproject.toml"]
    subprocess.run([*into, *ranges], cwd=ROOT, check=True)
    subprocess.run([*into, "--reinstall", "--no-deps", ROOT], check=True)
    return python


def texts(command: list[str | Path], arguments: list[str], environment: dict[str, str]) -> list[str]:
    """Run a job on the sample prompts, and return the text of every completion in order."""
    with tempfile.TemporaryDirectory() as folder:
        job = ["run", ROOT / "jobs/sample.parquet", *arguments, "--output", f"{folder}/out"]
        subprocess.run([*command, *job], env=environment, check=True)
        table = pyarrow.dataset.dataset(f"{folder}/out", format="arrow").to_table().sort_by("row_index")
    return [each["text"] for row in table["completions"].to_pylist() for each in row]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", choices=RESOLUTIONS)
    parser.add_argument("--venv", type=Path, help="the environment's folder (default: out/venv-VERSIONS)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    folder = (options.venv or ROOT / f"out/venv-{options.versions}").absolute()
    python = install(RESOLUTIONS[options.versions], folder)
    without_checkout = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    differing = 0
    for name, flags in JOBS.items():
        arguments = [*flags, "--model", options.model, "--device", "cpu"]
        expected = texts([sys.executable, "-m", "batchgen"], arguments, dict(os.environ))
        found = texts([python.with_name("batchgen")], arguments, without_checkout)
        equal = sum(one == other for one, other in zip(expected, found, strict=True))
        print(f"{name}: {equal} of {len(expected)} texts are equal on the {options.versions} versions")
        differing += len(expected) - equal
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
