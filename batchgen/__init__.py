"""Offline batch generation for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchgen.api.dataset import generate_dataset
    from batchgen.api.generator import Generator, run
    from batchgen.api.map_step import MapStep
    from batchgen.core.errors import BatchgenError
    from batchgen.core.records import Completion, Result

__version__ = "0.1.0"
__all__ = ["BatchgenError", "Completion", "Generator", "MapStep", "Result", "generate_dataset", "run"]

_HOMES = {
    "BatchgenError": "core.errors",
    "Completion": "core.records",
    "Generator": "api.generator",
    "MapStep": "api.map_step",
    "Result": "core.records",
    "generate_dataset": "api.dataset",
    "run": "api.generator",
}


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, so that `import batchgen` takes no time."""
    if name not in _HOMES:
        raise AttributeError(f"module 'batchgen' has no attribute {name!r}")
    if name != "BatchgenError":  # a caller needs that one to catch the refusal
        import_module("batchgen.core.operating_system").check_operating_system()
    return getattr(import_module(f"batchgen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
