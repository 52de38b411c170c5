"""A build hook that limits llguidance to its last release with a wheel for an old glibc.

pip prefers a newer source archive to an older wheel, and that archive needs a Rust compiler. No environment
marker names the C library, but `pip install .` builds on the machine that it installs on, so a hook can look.
"""

import platform
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


def narrowed(requirements: list[str], library: str, version: str) -> list[str]:
    """Return the requirements for a C library, which is given as `platform.libc_ver` describes it."""
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) >= (2, 31):
        return requirements
    # A second requirement would not do: pip starts to build for the first before it reads the second.
    return [f"{each},<1.7" if each.startswith("llguidance") else each for each in requirements]


class GlibcHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        metadata["dependencies"] = narrowed(metadata["dependencies"], *platform.libc_ver())
