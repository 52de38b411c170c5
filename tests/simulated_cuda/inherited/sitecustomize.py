"""Puts a new Python process on its parent's simulated card. Python imports this file as it starts."""

import atexit
import importlib.util
import os
import sys
import traceback
from pathlib import Path


def enter():
    # tests/ stays off the path, where its folders would hide packages of the same names.
    spec = importlib.util.spec_from_file_location("simulated_cuda", Path(__file__).parents[1] / "__init__.py")
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    simulation = package.simulated(package.Card.inherited())
    simulation.__enter__()
    atexit.register(leave, simulation, package.Fault)


def leave(simulation, fault):
    try:
        simulation.__exit__(None, None, None)
    except fault:
        fail()


def fail():
    """Python would only print an error from here, and go on."""
    traceback.print_exc()
    sys.stdout.flush()
    os._exit(70)


if "SIMULATED_CUDA" in os.environ:
    try:
        enter()
    except Exception:
        fail()
