"""Checks that batchgen can run on this operating system."""

from importlib.util import find_spec

from batchgen.core.errors import Refused


def check_operating_system() -> None:
    """Refuse a system without POSIX file locks, before a module that needs them fails to import."""
    if find_spec("fcntl") is None:
        raise Refused("batchgen runs on Linux and macOS, and on Windows only inside WSL")
