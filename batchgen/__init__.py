"""Offline batch generation for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchgen.api import Generator, run
    from batchgen.errors import BatchgenError
    from batchgen.hf import generate_dataset
    from batchgen.map_step import MapStep
    from batchgen.records import Completion, Result

__version__ = "0.1.0"
__all__ = ["BatchgenError", "Completion", "Generator", "MapStep", "Result", "generate_dataset", "run"]

_HOMES = {
    "BatchgenError": "errors",
    "Completion": "records",
    "Generator": "api",
    "MapStep": "map_step",
    "Result": "records",
    "generate_dataset": "hf",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, so that `import batchgen` takes no time."""
    if name not in _HOMES:
        raise AttributeError(f"module 'batchgen' has no attribute {name!r}")
    if name != "BatchgenError":  # a caller needs that one to catch the refusal
        import_module("batchgen.platforms").check_platform()
    return getattr(import_module(f"batchgen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
