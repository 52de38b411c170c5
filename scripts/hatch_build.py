"""The build hook, which holds llguidance to its last release with a wheel for an old glibc.

pip prefers a newer source archive to an older wheel, and that archive needs a Rust compiler. No environment
marker names the C library, but `pip install .` builds on the machine that it installs on, so a hook can look.
"""

import platform
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def caps(library: str, version: str) -> list[str]:
    """The further requirements for a C library, as `platform.libc_ver` describes it."""
    is_old = library == "glibc" and tuple(map(int, version.split(".")[:2])) < (2, 31)
    return ["llguidance<1.7"] if is_old else []


class GlibcHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["dependencies"] += caps(*platform.libc_ver())
