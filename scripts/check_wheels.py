"""Checks that batchgen installs from published wheels alone on each supported platform. It installs nothing.

For each platform and Python it resolves the pins of `make install`. It then takes the versions that
`pip install .` would take, which are the newest with a wheel or a source archive, and asks for their wheels.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from scripts.hatch_build import narrowed

ROOT = Path(__file__).parents[1]
# Each of uv's names for a platform, with its C library.
PLATFORMS = {
    "x86_64-manylinux_2_28": ("glibc", "2.28"),
    "x86_64-manylinux_2_31": ("glibc", "2.31"),
    "aarch64-manylinux_2_28": ("glibc", "2.28"),
    "aarch64-manylinux_2_31": ("glibc", "2.31"),
    "aarch64-apple-darwin": ("", ""),
}
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
OLDEST_MACOS = "14.0"
WHEELS_ONLY = ["--only-binary", ":all:"]
SHOWN = ("torch==", "triton==", "llguidance==")


def resolve(platform: str, python: str, *arguments: str | Path) -> list[str]:
    """Return the `name==version` lines of a solution. Raises CalledProcessError if there is none."""
    # Without --no-config, uv would follow settings in pyproject.toml that pip does not read.
    command = [sys.executable, "-m", "uv", "pip", "compile", "--no-config", "--no-header", "--no-annotate"]
    return subprocess.run(
        [*command, "--python-platform", platform, "--python-version", python, *arguments],
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    ).stdout.splitlines()


def resolve_pinned(platform: str, python: str, constraints: Path) -> list[str]:
    return resolve(platform, python, "pyproject.toml", "--extra", "dev", "-c", constraints, *WHEELS_ONLY)


def resolve_newest(platform: str, python: str) -> list[str]:
    ranges = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    with tempfile.TemporaryDirectory() as folder:
        requirements = Path(folder, "requirements.txt")
        requirements.write_text("\n".join(narrowed(ranges, *PLATFORMS[platform])))
        requirements.write_text("\n".join(resolve(platform, python, requirements)))
        return resolve(platform, python, requirements, *WHEELS_ONLY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platforms", nargs="+", choices=PLATFORMS, default=list(PLATFORMS))
    parser.add_argument("--pythons", nargs="+", default=PYTHONS)
    parser.add_argument("--constraints", type=Path, default=ROOT / "constraints.txt")
    options = parser.parse_args()
    failures = 0
    for platform, python, kind in itertools.product(options.platforms, options.pythons, ("pinned", "newest")):
        try:
            if kind == "pinned":
                solution = resolve_pinned(platform, python, options.constraints.resolve())
            else:
                solution = resolve_newest(platform, python)
            outcome = " ".join(line for line in solution if line.startswith(SHOWN))
        except subprocess.CalledProcessError as error:
            failures += 1
            outcome = f"FAILED\n{error.stderr}"
        print(f"{platform:24}{python:6}{kind:8}{outcome}", flush=True)
    sys.exit(f"{failures} of these do not install from wheels" if failures else 0)


if __name__ == "__main__":
    main()
