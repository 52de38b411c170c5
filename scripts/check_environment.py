"""Exits with 0 if this Python can run the GPU tests and benchmarks, or else says what it lacks."""

import sys
from importlib import metadata
from pathlib import Path

NOT_NEEDED = {"datasets", "llguidance"}  # only `generate_dataset` and grammars import them
# Any version of the others is worth a try, on a host that may be unable to install another.
HELD_TO_RANGE = {"torch", "triton", "transformers"}


def lacking() -> list[str]:
    """Return the requirements that this environment does not meet."""
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs on whichever Python the host has)
        return ["python>=3.11"]
    import tomllib

    try:
        from packaging.requirements import Requirement
    except ModuleNotFoundError:
        return ["pytest"]  # which brings packaging

    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    unmet = []
    for each in map(Requirement, [*project["dependencies"], "pytest"]):
        if each.name in NOT_NEEDED or (each.marker and not each.marker.evaluate()):
            continue
        try:
            version = metadata.version(each.name)
            is_met = each.name not in HELD_TO_RANGE or each.specifier.contains(version, prereleases=True)
        except metadata.PackageNotFoundError:
            is_met = False
        if not is_met:
            unmet.append(f"{each.name}{each.specifier}")
    return unmet


if __name__ == "__main__":
    if unmet := lacking():
        sys.exit(f"{sys.executable} lacks {' '.join(unmet)}; to use it even so, pass PYTHON={sys.executable}")
