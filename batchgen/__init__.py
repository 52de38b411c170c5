"""Offline batch generation for language models.

The public names are imported when they are first used, so that `import batchgen` takes no time.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchgen.api.dataset import generate_dataset
    from batchgen.api.generator import Generator, run
    from batchgen.api.map_step import MapStep
    from batchgen.api.read import read
    from batchgen.core.errors import BatchgenError
    from batchgen.core.records import Completion, Result

__version__ = "0.2.0"
__all__ = ["BatchgenError", "Completion", "Generator", "MapStep", "Result", "generate_dataset", "read", "run"]

# The module that defines each public name.
_HOMES = {
    "BatchgenError": "core.errors",
    "Completion": "core.records",
    "Generator": "api.generator",
    "MapStep": "api.map_step",
    "Result": "core.records",
    "generate_dataset": "api.dataset",
    "read": "api.read",
    "run": "api.generator",
}

# A pickle names each class by its module. These are the modules of a `MapStep` that 0.1.0 pickled, each with
# the module that defines its classes now.
_MOVED = {
    "contents": ("core.option_files", ["Entries"]),
    "map_step": ("api.map_step", ["MapStep"]),
    "options": ("core.options", ["EngineOptions", "JobOptions", "Options", "Prompting"]),
    "scale": ("core.options", ["ScaleOptions"]),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'batchgen' has no attribute {name!r}")
    if name != "BatchgenError":  # a caller needs that one to catch the refusal
        import_module("batchgen.core.operating_system").check_operating_system()
    return getattr(import_module(f"batchgen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def _moved_class(old_module: str, name: str) -> Any:
    """Returns a class that an old pickle asks for. Other names import nothing: tools probe every module."""
    home, names = _MOVED[old_module]
    if name not in names:
        raise AttributeError(f"module 'batchgen.{old_module}' has no attribute {name!r}")
    return getattr(import_module(f"batchgen.{home}"), name)


for _old in _MOVED:
    _alias = sys.modules[f"batchgen.{_old}"] = ModuleType(f"batchgen.{_old}")
    vars(_alias)["__getattr__"] = partial(_moved_class, _old)
