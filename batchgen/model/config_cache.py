"""Remembers what a config.json came to, so that later runs need not import transformers' config classes.

Those bring in much of transformers and of torch.distributed, which takes longer than loading a small model.
"""

import hashlib
import json
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from batchgen.model.spec import Spec
from batchgen_kernels import disk_cache


@dataclass(frozen=True)
class ResolvedConfig:
    """All that running a model on text needs of its config, with transformers' defaults applied."""

    spec: Spec
    model_type: str
    is_native: bool  # whether batchgen's decoder knows the family
    dtype: str  # the name of the weights' type, or "None"
    has_vision_config: bool
    has_attn_factor: bool


def remembered(resolve: Callable[[], ResolvedConfig], *inputs: Any) -> ResolvedConfig:
    """Return `resolve()`, or what it returned for the same `inputs` and the same code in an earlier run."""
    # Classes that are imported cost nothing more, and the program may have registered its own. Unreleased
    # code changes without changing its version.
    if "transformers.configuration_utils" in sys.modules or "dev" in transformers.__version__:
        return resolve()
    path = disk_cache.folder("configs") / _key(inputs)
    if content := disk_cache.read(path):
        return pickle.loads(content)  # This trusts the folder no more than running the kernels in it does.
    resolved = resolve()
    if type(resolved.spec) is Spec:  # transformers' own layers need the classes anyway
        disk_cache.write(path, pickle.dumps(resolved))
    return resolved


def _key(inputs: tuple[Any, ...]) -> str:
    # torch computes RoPE's frequencies, whose last bit may depend on its version and on the processor.
    arithmetic = torch.__version__, torch.backends.cpu.get_cpu_capability(), str(torch.get_default_dtype())
    digest = hashlib.sha256(json.dumps([inputs, transformers.__version__, arithmetic]).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]
